import os
import time
from datetime import timedelta
from pathlib import Path

import pytest

from devtools.waiting import wait_for
from stagewise import Results, checks
from stagewise.exceptions import ConfigError, StoreError
from stagewise.storage import retention

DAY = 86400


@pytest.fixture
def history(rig):
    """Runs a stage in a run, and makes that run so many days old."""

    def make(run_id, days, xs, **options):
        stage = rig.run(
            lambda x: bytes([x]) * 1000, {"x": xs}, run={"run_id": run_id, "stage": "s"}, **options
        )
        results = stage.collect()
        ledger = Path(rig.backend.store, stage.folder.ledger)
        wait_for(lambda: not stage.store.get_json(stage.folder.ledger)["watchers"], "the watcher to let go")
        for path in ledger.parents[2].rglob("*"):
            os.utime(path, (time.time() - days * DAY,) * 2)
        return results

    return make


def clean(rig, live=(), installation=None, dry_run=False):
    store = rig.backend.store_address().open()
    is_live = lambda dag_id, run_id: run_id in live  # noqa: E731
    return retention.clean(store, installation or rig.installation, 30 * DAY, is_live, dry_run=dry_run)


def test_old_runs_go_unless_they_are_live_or_relied_on(rig, history):
    old, live = history("old", 40, [1], reuse=True), history("live", 40, [2])
    history("origin", 40, [3], reuse=True)
    reuser = history("reuser", 1, [3], reuse=True)
    (taken := Path(rig.backend.store, "v1/taken/x")).parent.mkdir(parents=True)
    taken.touch()
    os.utime(taken, (0, 0))

    assert clean(rig, installation="another")[0].startswith("Removed 0 runs")
    assert any(line.startswith("Would remove dag run old") for line in clean(rig, ["live"], dry_run=True))
    assert len(Results.open(rig.backend.store, "dag", "old", "s")) == 1
    assert [line.rpartition(": ")[0] for line in clean(rig, ["live"])[:-1]] == [
        "Kept dag run live",
        "Removed dag run old",
        "Kept dag run origin",
    ]
    assert (list(live), list(reuser), taken.exists()) == ([b"\2" * 1000], [b"\3" * 1000], True)
    assert [path.name for path in Path(rig.backend.store).glob("v1/runs/*/*/old-*/*/*/*")] == ["removed"]
    assert len(list(Path(rig.backend.store).glob("v1/reuse/*/*/*"))) == 1
    for reading in (lambda: old[0], lambda: Results.open(rig.backend.store, "dag", "old", "s")):
        with pytest.raises(StoreError, match=r"was removed from .* Clear its plan task"):
            reading()
    assert list(history("again", 0, [1], reuse=True)) == [b"\1" * 1000]


def test_a_plan_that_arrives_during_a_clean_keeps_what_it_relies_on(rig, history):
    history("origin", 40, [3], reuse=True)
    late = []

    def is_live(dag_id, run_id):
        late.append(history("late", 0, [3], reuse=True))
        return False

    retention.clean(rig.backend.store_address().open(), rig.installation, 30 * DAY, is_live, dry_run=False)
    assert list(late[0]) == [b"\3" * 1000]
    history("after the mark", 0, [3], reuse=True)
    assert [stage.plan.reused for stage in rig.stages] == [0, 1, 0]


def test_reuse_from_run_to_run_does_not_keep_them_all(rig, history):
    for day in range(4):
        latest = history(f"day{day}", 40 if day < 3 else 0, [day, day + 1], reuse=True, batch_size=2)
    assert [line.split()[0] for line in clean(rig)[:-1]] == ["Removed", "Removed", "Kept"]
    assert [value[0] for value in latest] == [3, 4]


def test_ages():
    assert [checks.age("age", v) for v in ("30d", "1.5h", timedelta(weeks=1), 60)] == [
        30 * DAY,
        5400,
        7 * DAY,
        60,
    ]
    for bad in ("30", "-1d", "soon", None):
        with pytest.raises(ConfigError):
            checks.age("age", bad)
