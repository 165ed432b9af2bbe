"""`Cached` through real stages on `Local`."""

import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from devtools.waiting import wait_for
from stagewise import Cached, File, current
from stagewise.exceptions import ConfigError
from stagewise.storage.run_stamp import RunStamp

URL = "gs://bucket/data"
BIG = random.Random(0).randbytes(3 << 20)


def reader():
    return lambda data, x=None: (current().machine, (data / "sub/b").read_text())


def counts(stage):
    total = Counter()
    for entry in stage.store.entries(stage.folder.journals):
        total.update(stage.store.get_json(entry.key).get("counts", {}))
    return dict(total)


def version(rig, corpus, **run):
    return rig.plan(reader(), shared={"data": Cached(corpus)}, run=run).plan.datasets["*"]


def test_a_machine_fetches_once_and_keeps_its_copy_when_its_process_ends(rig, local, corpus):
    on, shared = local(machines=3, cpus=4), {"data": Cached(f"{corpus}/")}
    first = rig.run(reader(), {"x": range(8)}, shared, on=on, batch_size=2, require=["local-2"])
    assert set(first.collect()) == {("local-2", "beta")}
    assert counts(first) == {"cache_hits": 7, "cache_misses": 1, "bytes_fetched": 9}
    wait_for(lambda: not machines(rig), "the machine to end")
    other = {"dag_id": "other"}
    second = rig.run(reader(), {"x": range(4)}, {"data": Cached(corpus)}, on=on, run=other, batch_size=1)
    assert set(second.collect()) == {("local-2", "beta")}
    assert "Cached data: 4 hits, 0 missed, 0 B fetched." in second.summary.headline()
    assert counts(second) == {"cache_hits": 4, "cache_misses": 0, "bytes_fetched": 0}


def test_nested_and_mapped_datasets_become_paths_and_steer_their_own_tasks(rig, corpus):
    def sizes(own, shared):
        return own[0].name, len(own[0].read_text()), shared["all"].name

    columns = {"own": [(Cached(corpus / "sub/b"),), (Cached(corpus / "a #%é.txt"),)]}
    stage = rig.run(sizes, columns, {"shared": {"all": Cached(corpus)}})
    assert list(stage.collect()) == [("b", 4, "corpus"), ("a #%é.txt", 5, "corpus")]
    (everyone, first), (again, second) = map(stage.plan.datasets_of, (0, 1))
    assert everyone == again
    assert len({everyone, first, second}) == 3


def test_a_call_that_changes_the_copy_fails_and_the_next_reads_it_whole(rig, corpus):
    def vandal(data, x):
        seen = (data / "sub/b").read_text()
        if x == "edit":
            (data / "sub/b").chmod(0o644)
            (data / "sub/b").write_text("BETA")
        elif x == "for a moment":
            data.chmod(0o700)
            (data / "index").touch()
            (data / "index").unlink()
        return seen

    stage = rig.run(vandal, {"x": ["edit", "", "for a moment", ""]}, {"data": Cached(corpus)}, batch_size=4)
    results = stage.collect()
    assert list(results[1::2]) == ["beta"] * 2
    assert all("changed the cached copy" in failure.error for failure in results[::2])


def test_an_overwrite_that_keeps_size_and_time_is_a_new_version(rig, corpus):
    shared, before = {"data": Cached(corpus), "file": File(corpus / "sub/b")}, (corpus / "sub/b").stat()

    def read(data, file):
        return (data / "sub/b").read_text() + file.read_text()

    assert rig.run(read, shared=shared, reuse=True).collect() == "betabeta"
    planned = rig.plan(lambda file: file.read_text(), shared={"file": shared["file"]})
    (corpus / "sub/b").write_text("BETA")
    os.utime(corpus / "sub/b", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (
        rig.run(read, shared=shared, reuse=True, run={"run_id": "next", "stamp": RunStamp(0, 1)}).collect()
        == "BETABETA"
    )
    assert "no longer exists" in planned.start().wait().collect().error


def test_a_run_keeps_its_version_and_a_new_run_fetches_only_what_changed(rig, local, corpus):
    shared = {"data": Cached(corpus)}
    rig.run(reader(), shared=shared)
    (corpus / "sub/b").write_text("BETA")
    assert rig.run(reader(), shared=shared).collect()[1] == "beta"
    cold = rig.run(reader(), shared=shared, on=local(cache_dir=str(corpus.parent / "cold")))
    assert "no longer exists" in cold.tasks[0].verdicts[-1].message
    later = rig.run(reader(), shared=shared, run={"run_id": "later"})
    assert later.collect()[1] == "BETA"
    assert counts(later)["bytes_fetched"] == 4


class RunInAirflow:
    """Plans stages and clears them, counting as Airflow does. The data changes before each `plan`."""

    def __init__(self, rig, corpus, started=0):
        self.rig, self.corpus, self.started = rig, corpus, started
        self.clears, self.max_tries, self.planned = 0, Counter(), set()
        self.tried = set()

    def plan(self, stage, after=(), **shared):
        (self.corpus / "sub/b").write_text((self.corpus / "sub/b").read_text() + "!")
        stamp = RunStamp(self.clears, self.started + self.clears, first_try=stage not in self.tried)
        self.tried.add(stage)
        self.planned.discard(stage)
        counts = {"stamp": stamp, "max_tries": self.max_tries[stage]}
        run = {"stage": stage, "upstream": set(after), "is_planned": self.planned.__contains__, **counts}
        plan = self.rig.plan(reader(), shared={"data": Cached(self.corpus), **shared}, run=run).plan
        self.planned.add(stage)
        return plan.datasets["*"]

    def clear(self, *stages):
        """With none, some other task is cleared."""
        self.clears += 1
        self.max_tries.update(self.tried & {*stages})
        self.planned -= {*stages}


@pytest.fixture
def run(rig, corpus):
    return RunInAirflow(rig, corpus)


def test_a_cleared_run_reads_the_data_as_it_is_now_in_all_its_stages(rig, run):
    old = run.plan("a")
    assert run.plan("b") == old
    run.clear("a", "b")
    new = run.plan("b")
    assert run.plan("a") == new != old
    run.clear("b")
    alone = run.plan("b", after="a")
    assert "has changed since this run first read it" in rig.stages[-1].plan.notes[0]
    run.clear("a", "b")
    whole = run.plan("a")
    run.clear()
    assert run.plan("b", after="a") == whole != alone != new


@pytest.mark.parametrize("other_clear", [False, True])
@pytest.mark.parametrize(("stage", "after"), [("a", ""), ("b", ""), ("b", "a")])
def test_a_retried_plan_keeps_the_runs_version(run, stage, after, other_clear):
    first = run.plan("a")
    run.plan("b", after)
    if other_clear:
        run.clear()
    assert run.plan(stage, after) == first


def test_a_stage_that_was_never_planned_goes_with_those_that_stand_or_with_the_clear(run):
    old = run.plan("a")
    assert run.plan("b") == old
    run.clear("a")
    assert run.plan("c") == old
    run.clear("a", "b", "c", "d")
    new = run.plan("d")
    assert run.plan("a") == new != old


def test_a_plan_that_failed_after_pinning_takes_the_data_as_it_is_once_cleared(rig, corpus, run):
    with pytest.raises(ConfigError, match="missing"):
        run.plan("a", x=File(corpus / "missing"))
    run.clear("a")
    assert run.plan("a") == version(rig, corpus, run_id="fresh")


@pytest.mark.parametrize("kind", [Cached, File])
def test_a_call_is_reused_until_its_data_changes(rig, corpus, kind):
    def outcome(run_id):
        shared, run = {"data": [kind(corpus / "sub/b")]}, {"run_id": run_id, "stage": "read"}
        return rig.run(
            lambda data: (data[0].read_text(), os.urandom(8)), None, shared, run, reuse=True
        ).collect()

    before = outcome("1")
    assert outcome("2") == before
    (corpus / "sub/b").write_text("BETA")
    assert outcome("3")[0] == "BETA"


def test_a_killed_fetch_resumes_and_a_damaged_download_is_fetched_again(rig, cloud):
    cloud.storage.put("bucket", "data/big", BIG, composite=True)
    stage = rig.plan(lambda data: (data / "big").read_bytes(), shared={"data": Cached(URL)}, timeout=1)
    cloud.bytes_per_second = 100_000
    stage.start().wait_for_line(f"Fetching {URL}")
    os.kill(machines(rig)[0].pid, signal.SIGKILL)
    cloud.bytes_per_second, cloud.storage.damage_downloads = None, 1
    assert stage.wait().collect() == BIG
    assert stage.tasks[0].outcomes == [("retry", "lost"), ("success", "")]
    assert counts(stage)["bytes_fetched"] == 2 * len(BIG)


def test_a_stopped_task_stops_fetching(rig, cloud, tmp_path):
    cloud.storage.put("bucket", "data/big", BIG * 20)
    stage = rig.plan(reader(), shared={"data": Cached(URL)})
    cloud.bytes_per_second = 400_000
    stage.start().wait_for_line(f"Fetching {URL}")
    stage.tasks[0].kill()
    wait_for(lambda: not machines(rig), "the machine to end")
    assert not list((tmp_path / "cache").rglob("seal"))


def test_calls_take_turns_at_a_cache_that_holds_one_dataset(rig, local, tmp_path):
    def slow(data):
        time.sleep(0.5)
        return data.read_text()[0]

    for name in "ab":
        (tmp_path / name).write_text(name * 600_000)
    both, on = [Cached(tmp_path / "a"), Cached(tmp_path / "b")], local(cache_size="1Mi")
    assert list(rig.run(slow, {"data": both}, on=on).collect()) == ["a", "b"]
    greedy = rig.run(lambda data: None, shared={"data": both}, on=on)
    assert "raise `cache_size`" in greedy.tasks[0].verdicts[-1].message


def test_a_dataset_over_the_cap_fails_at_once_with_both_sizes(rig, local, corpus):
    (corpus / "big").write_bytes(BIG)
    stage = rig.run(reader(), shared={"data": Cached(corpus)}, on=local(cache_size="1Mi"), retries=3)
    (verdict,) = stage.tasks[0].verdicts
    assert "needs 3 MiB, but the cache may hold 1 MiB" in verdict.message


def test_bad_urls_are_refused_early(rig, corpus):
    for url in ("s3://bucket/data", "", None):
        with pytest.raises(ConfigError, match="gs://bucket/name or a path"):
            Cached(url)
    with pytest.raises(ConfigError, match=r"no file or folder at .*corpse.*'corpus'"):
        rig.plan(reader(), shared={"data": Cached(corpus.parent / "corpse")})


def machines(rig):
    def is_ours(process):
        try:
            return rig.installation in "".join(process.cmdline()[-1:])
        except psutil.Error:
            return False

    return list(filter(is_ours, psutil.Process().children()))


@pytest.mark.parametrize("cleared_first", [False, True])
def test_a_run_that_is_made_again_under_its_id_starts_clean(rig, corpus, cleared_first):
    deleted, again = RunInAirflow(rig, corpus), RunInAirflow(rig, corpus, started=100)
    old = [deleted.plan(stage) for stage in "ab"]
    if cleared_first:
        again.clear()
    new = [again.plan(stage) for stage in "ba"]
    assert old[0] == old[1] != new[0] == new[1]
