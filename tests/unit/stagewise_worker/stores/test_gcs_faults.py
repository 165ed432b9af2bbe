"""The Cloud Storage store, as a machine and as Airflow, against a service that misbehaves."""

import gzip
import math
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from stagewise.storage.credentials import ConnectionLogin
from stagewise_worker.common.errors import ConfigError, NotFound, StoreError, StoreUnavailable
from stagewise_worker.google.transfers import CHUNK
from stagewise_worker.stores.gcs import GcsStore
from tests.support.simulators.cloud import AIRFLOW_ACCOUNT
from tests.support.simulators.metadata import WORKER_ACCOUNT

MIB = 1 << 20
BIG = random.Random(0).randbytes(CHUNK + MIB + 7)


@pytest.fixture(params=["machine", "connection"])
def kind(request, cloud):
    return GcsStore if request.param == "machine" else partial(GcsStore, login=ConnectionLogin())


@pytest.fixture
def store(kind):
    return kind("gs://bucket")


def same(one, other):
    """Spares a failing test from comparing megabytes in its report."""
    return one == other


def operations(store):
    return {
        "create": lambda: store.create("key", b"x"),
        "get": lambda: store.get("key"),
        "open": lambda: store.open("key").close(),
        "stat": lambda: store.stat("key"),
        "entries": lambda: list(store.entries("")),
        "folders": lambda: store.folders(""),
        "delete": lambda: store.delete("key"),
    }


@pytest.mark.parametrize("status", [403, 408, 429, 500, 502, 503, 504])
def test_a_passing_fault_only_delays(cloud, store, status):
    fault = cloud.fail("POST", "/upload/", status, reason="rateLimitExceeded" if status == 403 else "other")
    assert store.create("key", b"x")
    assert fault.hits == 1


def test_every_operation_outlasts_a_fault_and_an_expired_token(cloud, store):
    for name, operation in operations(store).items():
        fault = cloud.fail(None, "/storage/", 503)
        cloud.tokens.expire_all()
        operation()
        assert fault.hits == 1, name
    assert cloud.count(status=401) == len(operations(store)) - 1
    assert (cloud.storage.writes["bucket", "key"], cloud.storage.names("bucket")) == (1, [])


def test_an_outage_ends_at_the_deadline(cloud, kind):
    store = kind("gs://bucket", patience=0.3)
    cloud.fail(None, "/storage/", 503, times=math.inf, message="Backend down")
    with pytest.raises(StoreUnavailable, match=r"gs://bucket/key.*Backend down"):
        store.get("key")
    assert cloud.count(status=503) <= 6


def test_a_redirect_is_never_taken_for_an_answer(cloud, kind):
    store = kind("gs://bucket")
    cloud.fail(None, "/storage/", 302, times=math.inf, message="Log in first")
    for operation in (lambda: list(store.entries("")), lambda: store.get("key"), lambda: store.delete("key")):
        with pytest.raises(StoreError, match="HTTP 302"):
            operation()


def test_a_silent_server_ends_at_the_deadline(cloud, kind):
    store = kind("gs://bucket", patience=0.01, timeout=0.1)
    cloud.latency = 3
    with pytest.raises(StoreUnavailable, match="No answer"):
        store.stat("key")


def test_a_missing_right_fails_at_once_and_is_named(cloud, store):
    for account in (AIRFLOW_ACCOUNT, WORKER_ACCOUNT):
        cloud.tokens.allow(account)
    for operation in operations(store).values():
        with pytest.raises(
            StoreError, match=r"storage\.objects\.\w+ access.*Grant .*roles/storage"
        ) as caught:
            operation()
        assert caught.type is StoreError
    assert cloud.count(status=403) == len(operations(store))


def test_a_missing_bucket_is_not_a_missing_object(kind):
    for operation in operations(kind("gs://misspelt/folder")).values():
        with pytest.raises(StoreError, match="the bucket misspelt does not exist") as caught:
            operation()
        assert caught.type is StoreError


def test_a_policy_that_forbids_a_write_is_not_another_writer(cloud, store):
    cloud.fail("POST", "/upload/", 412, reason="orgPolicyConstraintFailed", message="Violates a constraint")
    with pytest.raises(StoreError, match="Violates a constraint"):
        store.create("key", b"x")


@pytest.mark.parametrize("url", ["gs://", "gs://Upper/x", "gs:///folder", "s3://bucket/x"])
def test_a_bad_url_is_refused(kind, url):
    with pytest.raises(ConfigError, match="gs://BUCKET"):
        kind(url)


def test_a_lost_reply_is_recognised_as_our_own_write(cloud, store):
    cloud.drop_reply("POST", "/upload/")
    assert store.create("key", b"one")
    cloud.drop_reply("POST", "/upload/")
    generation = store.replace("key", b"two", store.stat("key").generation)
    assert store.read("key") == (b"two", generation)
    assert (cloud.count(status=412), cloud.storage.writes["bucket", "key"]) == (2, 2)


def test_a_lost_reply_does_not_claim_anothers_write(cloud, store):
    cloud.storage.put("bucket", "key", b"same")
    cloud.drop_reply("POST", "/upload/")
    assert not store.create("key", b"same")
    cloud.drop_reply("POST", "/upload/", then=lambda: cloud.storage.put("bucket", "key", b"later"))
    assert store.replace("key", b"ours", store.stat("key").generation) is None
    assert store.get("key") == b"later"


def test_a_fast_rewrite_waits_its_turn(cloud, store):
    store.put("key", b"one")
    cloud.storage.rewrite_interval = 0.5
    store.put("key", b"two")
    assert store.get("key") == b"two"
    assert cloud.count(status=429) <= 6


def test_a_resumable_upload_outlasts_faults_without_starting_again(cloud, store):
    cloud.storage.chunk_limit = 4 * MIB
    cloud.fail("PUT", "upload_id", 503, after=1)
    cloud.drop_reply("PUT", "upload_id", after=2, then=cloud.tokens.expire_all)
    assert store.create("key", BIG)
    assert same(cloud.storage.get("bucket", "key"), BIG)
    assert len(cloud.storage.sessions) == 1


def test_a_resumable_upload_survives_losing_its_last_reply(cloud, store):
    fault = cloud.drop_reply("PUT", "upload_id", after=1)
    assert store.create("key", BIG)
    assert (fault.hits, cloud.storage.writes["bucket", "key"]) == (1, 1)


def test_a_forgotten_upload_starts_again(cloud, store):
    cloud.drop_reply("PUT", "upload_id", then=cloud.storage.sessions.clear)
    assert store.create("key", BIG)
    assert same(cloud.storage.get("bucket", "key"), BIG)


def test_a_resumable_upload_loses_to_a_writer_that_finishes_first(cloud, store):
    cloud.drop_reply("PUT", "upload_id", then=lambda: cloud.storage.put("bucket", "key", b"first"))
    assert not store.create("key", BIG)
    assert store.get("key") == b"first"


@pytest.mark.parametrize("new_size", [CHUNK + 1, len(BIG)], ids=["shrinks", "changes"])
def test_a_file_that_changes_during_its_upload_is_not_stored(cloud, store, tmp_path, new_size):
    path = tmp_path / "file"
    path.write_bytes(BIG)
    cloud.drop_reply("PUT", "upload_id", then=lambda: path.write_bytes(bytes(new_size)))
    with pytest.raises(StoreError, match="while it was being uploaded"):
        store.put("key", path)
    assert store.stat("key") is None


def test_a_file_is_never_held_whole(store, tmp_path):
    size = 7 * CHUNK
    with open(tmp_path / "file", "wb") as file:
        file.truncate(size)
    tracemalloc.start()
    try:
        store.put("key", tmp_path / "file")
        with store.open("key") as stream:
            assert sum(map(len, iter(lambda: stream.read(MIB), b""))) == size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size * 0.75  # The simulator's copies of a chunk count too.


@pytest.mark.parametrize("data", [b"small", BIG], ids=["whole", "resumable"])
def test_a_damaged_upload_is_sent_again(cloud, store, data):
    cloud.storage.damage_uploads = 1
    assert store.create("key", data)
    assert same(cloud.storage.get("bucket", "key"), data)
    assert cloud.count(status=400) == 1


def test_a_damaged_download_is_never_handed_over_whole(cloud, store):
    store.put("key", b"sound")
    cloud.storage.damage_downloads = 1
    assert store.get("key") == b"sound"
    cloud.storage.damage_downloads = 1
    with store.open("key") as stream, pytest.raises(StoreUnavailable, match="MD5"):
        stream.read(5)


def test_a_damaged_download_of_whole_chunks_is_noticed_without_reading_past_its_end(cloud, store):
    cloud.storage.put("bucket", "key", BIG[:CHUNK])
    cloud.storage.damage_downloads = 1
    with store.open("key") as stream, pytest.raises(StoreUnavailable, match="MD5"):
        stream.read(CHUNK)


def test_a_broken_download_resumes(cloud, store):
    cloud.storage.put("bucket", "key", BIG)
    fault = cloud.truncate("GET", "alt=media", MIB // 2, times=2)
    with store.open("key") as stream:
        assert same(stream.read(), BIG)
    assert fault.hits == 2
    cloud.truncate("GET", "alt=media", 100)
    assert same(store.get("key"), BIG)


def test_a_download_never_mixes_generations(cloud, store):
    cloud.storage.put("bucket", "key", BIG)
    cloud.truncate("GET", "alt=media", CHUNK)
    with store.open("key") as stream:
        cloud.storage.put("bucket", "key", bytes(len(BIG)))
        with pytest.raises(NotFound):
            stream.read()


def test_open_and_abandoned_streams_do_not_disturb_other_requests(cloud, store):
    cloud.storage.put("bucket", "big", BIG[:MIB])
    store.put("small", b"x")
    with store.open("big") as stream:
        assert stream.read(10) == BIG[:10]
        assert store.get("small") == b"x"
        assert stream.read(10) == BIG[10:20]
    assert store.get("small") == b"x"


def test_a_gzip_encoded_object_is_read_as_stored(cloud, store):
    packed = gzip.compress(b"text " * 1000)
    cloud.storage.put("bucket", "key", packed, contentEncoding="gzip")
    assert [(entry.encoded, entry.size) for entry in store.entries("")] == [(True, len(packed))]
    assert store.get("key") == packed
    with store.open("key", start=5, length=10) as stream:
        assert stream.read() == packed[5:15]


def test_an_ignored_range_is_not_taken_for_the_range(cloud):
    cloud.storage.put("bucket", "key", b"0123456789")
    cloud.storage.ignore_ranges = True
    store = GcsStore("gs://bucket", patience=0.05)
    with pytest.raises(StoreUnavailable, match="in place of the range"):
        store.open("key", start=3)
    with store.open("key", length=10) as stream:
        assert stream.read() == b"0123456789"


def test_a_composite_object_has_no_md5(cloud, store):
    cloud.storage.put("bucket", "key", b"parts", composite=True)
    assert (store.stat("key").md5, store.get("key")) == (None, b"parts")


def test_folder_placeholders_are_not_objects(cloud, store):
    for name in ("in/", "in/sub/", "in/file"):
        cloud.storage.put("bucket", name, b"")
    assert [entry.key for entry in store.entries("in/")] == ["in/file"]


def test_connections_are_reused_and_the_bucket_is_never_fetched(cloud, store, caplog):
    store.put("key", b"x")
    cloud.latency = 0.02
    with ThreadPoolExecutor(32) as pool:
        for _ in range(3):
            assert list(pool.map(store.get, ["key"] * 32)) == [b"x"] * 32
    assert cloud.connections <= 33  # One is for the token.
    cloud.hang_up()
    assert store.get("key") == b"x"
    assert cloud.count("GET", r"/b/bucket(\?|$)") == 0
    assert not caplog.records
