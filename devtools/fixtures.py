"""The logic of the pytest fixtures for a live Airflow, for any folder's `conftest.py`."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import pytest

from devtools.airflow import COMPONENTS, LocalAirflow

# Airflow would take up to five minutes to hand on the work of a component that a test has killed.
QUICK_RECOVERY = {
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "5",
    "AIRFLOW__TRIGGERER__JOB_HEARTBEAT_SEC": "2",
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "10",
}
# No task resumes sooner than this, plus two seconds, after it defers. Most tries in the tests are that short.
PROMPT_SUPERVISORS = {"AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1"}


@contextmanager
def shared_airflow(
    request: pytest.FixtureRequest,
    env: Mapping[str, str] | None = None,
    database: str | None = None,
    python: Path | str = sys.executable,
) -> Iterator[LocalAirflow]:
    """An Airflow in a temporary folder, with the users `admin` and `viewer`."""
    home = request.getfixturevalue("tmp_path_factory").mktemp("airflow")
    env = {
        **QUICK_RECOVERY,
        **PROMPT_SUPERVISORS,
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        **(env or {}),
    }
    airflow = LocalAirflow(home, home / "dags", env, python, database, users={"viewer": "viewer"})
    capture = request.config.pluginmanager.get_plugin("capturemanager")
    with ExitStack() as stack:
        # So that a wait for another Airflow shows on the terminal.
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            stack.enter_context(airflow)
        yield airflow


def restore(airflow: LocalAirflow) -> None:
    """Leave exactly the usual components running, whatever a test killed or added."""
    for extra in set(airflow.running()) - set(COMPONENTS):
        airflow.kill(extra)
    airflow.start(*COMPONENTS)
