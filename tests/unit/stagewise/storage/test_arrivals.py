import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from devtools.waiting import wait_for
from stagewise import Local
from stagewise.sensors import NewFilesSensor, NewFilesTrigger
from stagewise.storage.arrivals import Claims, Holder, Watch
from stagewise.storage.run_stamp import RunStamp
from stagewise_worker.common.errors import ConfigError, StagewiseError, StoreError, StoreUnavailable
from stagewise_worker.stores.base import Entry
from stagewise_worker.stores.directory import DirectoryStore
from stagewise_worker.stores.gcs import GcsStore
from tests.support.simulators.cloud import AIRFLOW_ACCOUNT, Cloud, set_env

NOW = 1_700_000_000


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def claims(tmp_path):
    return Claims(DirectoryStore(tmp_path / "store"), "here", "dag", "sensor")


def arrive(inbox, name, age=100, data=b"x"):
    (inbox / name).write_bytes(data)
    os.utime(inbox / name, (NOW - age, NOW - age))


def take(claims, run_id, watch, now=NOW):
    files = claims.take(
        claims.holder(run_id), lambda: watch.look(claims, DirectoryStore, now).ready, RunStamp()
    )
    return [os.path.basename(file.key) for file in files]


def test_a_run_keeps_its_files_and_later_runs_get_only_new_ones(inbox, claims):
    watch = Watch(str(inbox), "*.jpg")
    for name in ("a10.JPG", "a2.jpg", "notes.txt", "._a2.jpg"):
        arrive(inbox, name)
    assert take(claims, "one", watch) == ["a2.jpg", "a10.JPG"]
    assert take(claims, "two", watch) == []

    arrive(inbox, "ancient.jpg", age=10**8)
    arrive(inbox, "a2.jpg", age=50, data=b"y")
    (inbox / "a10.JPG").unlink()
    assert take(claims, "one", watch) == ["a2.jpg", "a10.JPG"]
    assert take(claims, "two", Watch(f"{inbox}/", "*.jpg")) == ["a2.jpg", "ancient.jpg"]
    assert claims.held_by(Holder("one"))[0].generation != claims.held_by(Holder("two"))[0].generation
    assert set(claims.open_holders()) == {Holder("one"), Holder("two")}


def test_files_are_given_back_unless_they_are_settled(inbox, claims):
    watch = Watch(str(inbox))
    for name in "ab":
        arrive(inbox, name)
        assert take(claims, name, watch) == [name]
    claims.settle(Holder("a"))
    assert [len(claims.end(Holder(run))) for run in "abb"] == [0, 1, 0]
    assert take(claims, "next", watch) == ["b"]
    assert (claims.end(Holder("b")), claims.open_holders()) == ([], [Holder("next")])
    arrive(inbox, "c")
    assert [take(claims, run, watch) for run in "ba"] == [["c"], []]


def test_an_overwrite_that_keeps_size_and_time_is_new_and_a_touch_is_not(inbox, claims):
    def change(action):
        before = (inbox / "a").stat().st_ctime_ns
        wait_for(lambda: action() or (inbox / "a").stat().st_ctime_ns != before, "the file's clock to move")

    watch = Watch(str(inbox))
    arrive(inbox, "a", data=b"1")
    assert take(claims, "first", watch) == ["a"]
    change(lambda: (inbox / "a").chmod(0o640))
    assert take(claims, "touched", watch) == []
    change(lambda: arrive(inbox, "a", data=b"2"))
    assert [take(claims, run, watch) for run in ("overwritten", "again")] == [["a"], []]


def test_sensors_do_not_share_claims(inbox, tmp_path):
    arrive(inbox, "a")
    store = DirectoryStore(tmp_path / "store")
    for names in (("i", "d", "s"), ("j", "d", "s"), ("i", "d.", "s"), ("i", "d/", "s"), ("i", "d", "../s")):
        assert take(Claims(store, *names), f"run {names}", Watch(str(inbox))) == ["a"]


def test_limit_takes_the_oldest_and_since_ignores_older(inbox, claims):
    for name, age in {"a": 20, "b": 40, "c": 30, "d": 30, "old": 500}.items():
        arrive(inbox, name, age)
    watch = Watch(str(inbox), since=NOW - 100, limit=2)
    assert [take(claims, run, watch) for run in "123"] == [["b", "c"], ["a", "d"], []]
    assert "4 already taken, 1 older" in watch.look(claims, DirectoryStore, NOW).summary


@pytest.mark.parametrize("clock_ahead", [0, 3600])
def test_a_growing_file_waits_until_it_settles(inbox, claims, clock_ahead):
    watch = Watch(str(inbox), settle=10)
    arrive(inbox, "a", age=-clock_ahead)
    assert watch.look(claims, DirectoryStore, NOW).settling == 1
    arrive(inbox, "a", age=-clock_ahead - 8, data=b"longer")
    assert take(claims, "run", watch, NOW + 8) == []
    assert take(claims, "run", watch, NOW + 17) == []
    assert take(claims, "run", watch, NOW + 18) == ["a"]


def test_no_match_names_what_is_there(inbox, claims):
    arrive(inbox, "cat.png")
    assert "'cat.png'" in Watch(str(inbox), "*.jpg").look(claims, DirectoryStore).summary
    assert "no files" in Watch(str(inbox / "later")).look(claims, DirectoryStore).summary


def test_a_wildcard_in_the_url_is_pointed_out(inbox, claims):
    assert "no wildcard" in Watch(f"{inbox}/*.png").look(claims, DirectoryStore).summary


def test_a_store_in_the_watched_folder_is_not_taken_for_arrivals(inbox):
    arrive(inbox, "a")
    claims, watch = (
        Claims(DirectoryStore(inbox / "store"), "here", "dag", "sensor"),
        Watch(str(inbox), settle=0),
    )
    assert [take(claims, run, watch, now=None) for run in "12"] == [["a"], []]


@pytest.mark.parametrize(
    ("soft_fail", "ending"), [(False, AirflowSensorTimeout), (True, AirflowSkipException)]
)
def test_a_sensor_times_out_only_once_its_trigger_has_stopped_claiming(
    inbox, claims, tmp_path, soft_fail, ending
):
    async def event_of(run_id):
        (tmp_path / "store/v1").mkdir(parents=True, exist_ok=True)
        store = Local(store=tmp_path / "store").store_address().to_json()
        watch = {"url": str(inbox), "settle": 0}
        search = {"store": store, "sensor": ["here", "dag", "sensor"], "run_id": run_id, "watch": watch}
        (event,) = [event async for event in NewFilesTrigger(search, 600, True, time.time() + 0.1).run()]
        return event.payload

    sensor = NewFilesSensor(task_id="sensor", url=inbox, wait=True, soft_fail=soft_fail)
    with pytest.raises(ending):
        sensor.resume_execution("resume", {"event": asyncio.run(event_of("early"))}, RunStamp())
    arrive(inbox, "a")
    asyncio.run(event_of("late"))
    assert [len(claims.held_by(Holder(run))) for run in ("early", "late")] == [0, 1]


def test_soft_fail_hides_neither_a_missing_bucket_nor_a_refusal(monkeypatch, tmp_path):
    async def event_of(url):
        (tmp_path / "store/v1").mkdir(parents=True, exist_ok=True)
        store = Local(store=tmp_path / "store").store_address().to_json()
        watch = {"url": url, "settle": 0}
        search = {"store": store, "sensor": ["here", "dag", "sensor"], "run_id": "run", "watch": watch}
        (event,) = [event async for event in NewFilesTrigger(search, 600, True, time.time() + 60).run()]
        return event.payload

    def fails(url, message):
        sensor = NewFilesSensor(task_id="sensor", url=url, wait=True, soft_fail=True)
        with pytest.raises(StagewiseError, match=message):
            sensor.resume_execution("resume", {"event": asyncio.run(event_of(url))}, RunStamp())

    with Cloud() as cloud:
        set_env(monkeypatch, cloud.airflow_env())
        cloud.storage.create_bucket("bucket")
        fails("gs://no-bucket/in/", "does not exist")
        cloud.tokens.deny(AIRFLOW_ACCOUNT, "storage.objects.list")
        fails("gs://bucket/in/", r"storage\.objects\.list")


def test_overlapping_runs_and_their_twins_share_out_every_file_once(inbox, claims):
    names = [f"file-{number}" for number in range(120)]
    for name in names:
        arrive(inbox, name)
    runs = [f"run-{number}" for number in range(4)]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda run: take(claims, run, Watch(str(inbox), limit=40)), runs * 2))
    assert got[:4] == got[4:]
    rest = take(claims, "last", Watch(str(inbox)))
    assert sorted([name for files in got[:4] for name in files] + rest) == sorted(names)


class DyingStore(DirectoryStore):
    """A disk that goes away after some writes."""

    def __init__(self, path, writes):
        super().__init__(path)
        self.writes, self.counter = writes, count()

    def _write(self, *arguments):
        if next(self.counter) >= self.writes:
            raise StoreUnavailable("gone")
        return super()._write(*arguments)


@pytest.mark.parametrize("writes", range(7))
def test_a_claimer_that_dies_loses_and_repeats_nothing(inbox, claims, tmp_path, writes):
    for name in "abcd":
        arrive(inbox, name)
    watch = Watch(str(inbox))
    with pytest.raises(StoreUnavailable):
        take(Claims(DyingStore(tmp_path / "store", writes), "here", "dag", "sensor"), "dead", watch)
    held = [os.path.basename(file.key) for file in claims.held_by(Holder("dead"))]
    assert len(held) == max(0, writes - 2)
    assert claims.open_holders() == ([Holder("dead")] if writes else [])

    assert sorted(take(claims, "next", watch) + held) == list("abcd")
    arrive(inbox, "late")
    assert take(claims, "dead", watch) == (held or ["late"])


@pytest.mark.parametrize("options", [{"limit": 0}, {"limit": 1.5}, {"settle": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Watch("inbox", **options)


def test_a_claims_key_never_changes_or_old_files_would_become_new(claims, tmp_path):
    claims.take(Holder("run"), lambda: [Entry("gs://bucket/a", "1", 1, 0)], RunStamp())
    keys = [entry.key for entry in DirectoryStore(tmp_path / "store").entries("") if "/files/" in entry.key]
    assert keys == [
        "v1/taken/here-fcec915097/dag-512d0f2908/sensor-ca73f61034/files/2501526a64b5bc79a89d74d3fc6d832a"
    ]


def test_on_a_bucket_a_poll_costs_pages_not_files(monkeypatch):
    with Cloud() as cloud:
        set_env(monkeypatch, cloud.worker_env())
        claims = Claims(GcsStore(cloud.storage.create_bucket("bucket")), "here", "dag", "sensor")
        cloud.storage.page_size = 25
        for name in ("in/", "in2/x", *(f"in/{number}" for number in range(60))):
            cloud.storage.put("bucket", name, b"")
        watch = Watch("gs://bucket/in", settle=0)
        cloud.drop_reply("POST", "/upload", times=3)
        taken = claims.take(Holder("run"), lambda: watch.look(claims, GcsStore).ready, RunStamp())
        assert [file.key for file in taken] == [f"gs://bucket/in/{number}" for number in range(60)]

        before = cloud.count()
        assert watch.look(claims, GcsStore).ready == []
        assert cloud.count() - before == 1 + 3 + 3
        with pytest.raises(StoreError, match="does not exist"):
            Watch("gs://no-bucket/in/").look(claims, GcsStore)
