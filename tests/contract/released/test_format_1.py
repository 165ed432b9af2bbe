"""Today's code opens a store that the first release wrote. If a test here fails, mend the code, not the store."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from stagewise import Cached, Failure, Local, Results
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.exceptions import StoreError
from stagewise.planning.renewal import renew_job
from stagewise.planning.run import Run as PlannedRun
from stagewise.storage import retention
from stagewise.storage.address import StoreAddress
from stagewise.storage.arrivals import Claims
from stagewise.storage.results import open_manifest
from stagewise.storage.run_stamp import RunStamp
from stagewise_plugin.status.overview import Run, Stage, overview
from stagewise_plugin.status.terminal import summary
from stagewise_worker.protocol.layout import PlanFolder
from tests.support.rig import Rig, Staged
from tests.support.simulators.cloud import Cloud, set_env

RELEASED = Path(__file__).with_name("format-1")
XCOM = json.loads((RELEASED / "xcom.json").read_text())
VALUES = [("t", b"x" * size) for size in (1, 1000, 270_000)]
"""One is inline, one is in a pack, and one has a blob of its own."""


@pytest.fixture(scope="module", autouse=True)
def cloud():
    """The bucket that the store was written in. It is empty, so a copy that leans on it fails."""
    with Cloud() as cloud, pytest.MonkeyPatch.context() as patch:
        set_env(patch, cloud.airflow_env())
        cloud.storage.create_bucket("released")
        yield cloud


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(RELEASED / "store", tmp_path / "moved")


@pytest.fixture
def rig(home, tmp_path):
    """It has the DAG folder that the store was written from."""
    with zipfile.ZipFile(next(home.glob("**/code/*.zip"))) as code:
        (tmp_path / "jobs.py").write_bytes(code.read("modules/jobs.py"))
    rig = Rig(Local(store=home, idle_timeout=1), tmp_path)
    rig.installation = "released"
    yield rig
    rig.close()


def results(home, stage):
    return Results.open(home, "dag", "run", stage)


def folder_of(home, stage):
    (path,) = home.glob(f"v1/runs/*/*/*/{stage}-*/*")
    return PlanFolder(str(path.relative_to(home)))


def open_handle(handle):
    return open_manifest(StoreAddress.from_json(handle["store"]), handle["manifest"])


def clean(rig):
    return retention.clean(rig.backend.store_address().open(), "released", 0, lambda *_: False, dry_run=False)


def test_values_failures_and_arguments(home):
    values = results(home, "values")
    (failure,) = values.failures
    assert list(values) == [*VALUES, failure]
    assert [arguments for arguments, _ in values.ok.items()] == [
        {"tag": t, "size": len(x)} for t, x in VALUES
    ]
    assert failure == Failure(3, {"tag": "t", "size": -1}, "ValueError: negative", failure.traceback)
    assert 'File "jobs.py", line 8, in values' in failure.traceback


def test_a_generators_parts_and_whole_results_as_an_argument(home):
    parts = results(home, "parts")
    assert list(parts) == [4, {1: {"a"}}]
    earlier = next(parts.items())[0]["earlier"]
    assert isinstance(earlier, Results) and not isinstance([], Results)
    assert list(earlier.ok) == VALUES


def test_a_kept_file_and_a_failure_that_passed_through(home, tmp_path):
    (arguments, file), (_, passed) = results(home, "kept").items()
    assert (file.name, file.size, file.download(tmp_path).read_text()) == ("note.txt", 5, "alpha")
    assert (arguments["pair"], arguments["data"].url) == ((VALUES[0], "a"), "gs://released/data")
    assert passed == results(home, "values")[3]


def test_a_handle_in_xcom(cloud, home, tmp_path):
    bucket = Local(store="gs://released/store").store_address().open()
    keys = [str(path.relative_to(home)) for path in home.rglob("*") if path.is_file()]
    try:
        for key in keys:
            cloud.storage.put("released", f"store/{key}", (home / key).read_bytes())
        assert list(open_handle(XCOM["values"]).ok) == VALUES
        assert list(open_handle(XCOM["parts"])) == [4, {1: {"a"}}]
    finally:
        for key in keys:
            bucket.delete(key)


def test_an_unfinished_task_resumes_from_its_checkpoint(rig, home):
    address, folder = rig.backend.store_address(), folder_of(home, "unfinished")
    store = address.open()
    plan = load_plan(store, folder.plan)
    stage = Staged(rig, address, store, folder, plan, load_job(store, plan.job))
    (task,) = stage.tasks
    assert (task.state().unfinished, task.state().open_attempt.start.machine) == ([1], "local-0")
    run = PlannedRun("released", "dag", "run", "unfinished", {})
    task.job = renew_job(store, folder, run, rig.recipe("jobs:unfinished"), {})
    task.try_number, task.max_tries = 2, task.max_tries + 1
    assert list(stage.start().wait(30).collect()) == [(0, None), (1, ["half", 1])]
    assert "Running 1 call on local-0, resuming 1 from a checkpoint." in stage.log


def test_outcomes_whose_environment_is_not_known_are_computed_again(rig):
    stage = rig.run(
        "jobs:values", {"size": [1, 1000, 270_000]}, {"tag": "t"}, {"run_id": "later"}, reuse=True
    )
    assert (stage.plan.reused, list(stage.collect())) == (0, VALUES)


def test_the_run_keeps_its_version_of_a_dataset(rig, home):
    stage = rig.plan("jobs:kept", shared={"pair": None, "data": Cached("gs://released/data")})
    assert stage.plan.dataset_bytes == load_plan(stage.store, folder_of(home, "kept").plan).dataset_bytes


def test_files_that_were_taken_stay_taken(rig):
    claims = Claims(rig.backend.store_address().open(), "released", "dag", "sensor")
    (file,) = claims.take(claims.holder("run"), list, RunStamp())
    assert (file.key, file.size) == ("gs://released/inbox/first", 4)
    assert (claims.untaken([file]), claims.open_holders()) == ([], [])


@pytest.mark.parametrize("idle_since", [0, None], ids=["stored", "from the journals"])
def test_the_tab_shows_a_report(rig, home, idle_since):
    stages = [
        Stage(name, "running", (rig.backend.store_address(), folder_of(home, name)), idle_since)
        for name in ("values", "unfinished")
    ]
    shown = overview(Run("dag", "run", "running", stages))
    values, unfinished = (stage["report"]["calls"] for stage in shown["stages"])
    assert (values["done"], values["failed"], unfinished["done"]) == (3, 1, 1)
    assert "ValueError: negative" in summary(shown)


def test_clean_removes_the_run_and_keeps_the_claims(rig, home):
    assert clean(rig)[0].startswith("Removed dag run run")
    left = [path.relative_to(home) for path in home.rglob("*") if path.is_file()]
    assert {"taken" if path.parts[1] == "taken" else path.name for path in left} == {"taken", "removed"}
    with pytest.raises(StoreError, match="was removed"):
        results(home, "values")


def test_a_later_format_is_refused_and_left_alone(rig, home):
    later, upgrade = 99, r"store format 99, and this stagewise reads up to \d+\. Upgrade"
    folder = home / folder_of(home, "values").path
    for path in (folder / "plan", home / XCOM["values"]["manifest"]):
        path.write_text(json.dumps({**json.loads(path.read_text()), "format": later}))
    before = set(home.rglob("*"))
    for action in (lambda: results(home, "values")[0], lambda: clean(rig)):
        with pytest.raises(StoreError, match=upgrade):
            action()
    assert set(home.rglob("*")) == before
