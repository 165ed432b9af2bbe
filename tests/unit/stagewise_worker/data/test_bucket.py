"""Listing and fetching from Cloud Storage, with its faults."""

import gzip
import math
import random
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace

import google_crc32c
import pytest

from stagewise_worker.common.errors import ConfigError, StoreError
from stagewise_worker.data.cache.leases import Cache
from stagewise_worker.data.errors import Cancelled, NoRoom, VersionGone
from stagewise_worker.data.listing import list_url
from stagewise_worker.data.versions import pin, version_id
from stagewise_worker.stores.base import Entry
from stagewise_worker.stores.gcs import GcsStore
from tests.support.simulators.cloud import Cloud, set_env

URL = "gs://bucket/data"
DATA = random.Random(0).randbytes(6 << 20)
FETCHER = """
import sys
from stagewise_worker.data.cache.leases import Cache
from stagewise_worker.data.versions import pin, version_id
from stagewise_worker.stores.gcs import GcsStore
listing = pin(sys.argv[1], GcsStore)
with Cache(sys.argv[2], keep_free=0, streams=1).lease(version_id(listing), lambda: listing, GcsStore):
    pass
"""


@pytest.fixture
def cloud(monkeypatch):
    with Cloud() as cloud:
        set_env(monkeypatch, cloud.worker_env())
        cloud.storage.create_bucket("bucket")
        yield cloud


@pytest.fixture
def fetch(tmp_path):
    def fetch(listing=None, size_limit=None, **options):
        listing = listing or pin(URL, GcsStore)
        cache = Cache(tmp_path, size_limit, keep_free=0)
        with cache.lease(version_id(listing), lambda: listing, GcsStore, **options) as lease:
            return lease

    return fetch


def test_placeholders_and_neighbours_are_left_out(cloud, fetch):
    for name in ("data", "data/", "data/sub", "data/sub/", "data/sub/a #%2Fé", "data2/b", "empty/"):
        cloud.storage.put("bucket", name, b"")
    assert [file.key for file in pin(URL, GcsStore).files] == ["sub/a #%2Fé"]
    assert (fetch().path / "sub/a #%2Fé").is_file()
    assert list_url("gs://bucket/empty", GcsStore).files == ()
    assert (fetch(pin("gs://bucket", GcsStore)).path / "data2/b").is_file()
    with pytest.raises(ConfigError, match="no file or folder"):
        pin("gs://bucket/dat", GcsStore)


def test_a_name_that_leads_outside_is_refused(cloud):
    cloud.storage.put("bucket", "data/../../x", b"x")
    with pytest.raises(ConfigError, match="cannot be a local file"):
        pin(URL, GcsStore)


@pytest.mark.parametrize("data", [DATA[:100], DATA], ids=["whole", "in ranges"])
def test_a_corrupted_download_is_fetched_again_but_not_for_ever(cloud, fetch, data):
    cloud.storage.put("bucket", "data", data)
    cloud.storage.damage_downloads = math.inf
    with pytest.raises(StoreError, match="corrupted 3 times"):
        fetch()
    cloud.storage.damage_downloads = 1
    lease = fetch()
    assert (lease.path.read_bytes() == data, lease.bytes_fetched) == (True, 2 * len(data))


def test_a_composite_object_is_checked_by_its_crc32c(cloud, fetch):
    @dataclass(frozen=True)
    class Composite(Entry):
        crc32c: str | None = None

    cloud.storage.put("bucket", "data", DATA, composite=True)
    listing = pin(URL, GcsStore)
    file = Composite(**{**asdict(listing.files[0]), "crc32c": f"{google_crc32c.value(DATA):08x}"})
    cloud.storage.damage_downloads = 1
    assert fetch(replace(listing, files=(file,))).path.read_bytes() == DATA


def test_broken_connections_cost_nothing_more(cloud, fetch):
    cloud.storage.put("bucket", "data", DATA)
    cloud.truncate("GET", "alt=media", 300_000, times=4)
    lease = fetch()
    assert (lease.path.read_bytes() == DATA, lease.bytes_fetched) == (True, len(DATA))


def test_an_object_replaced_in_mid_fetch_is_never_mixed(cloud, fetch):
    cloud.storage.put("bucket", "data", DATA, composite=True)
    cloud.truncate("GET", "alt=media", 1000, then=lambda: cloud.storage.put("bucket", "data", DATA[::-1]))
    with pytest.raises(VersionGone, match="gs://bucket/data no longer exists"):
        fetch()
    assert fetch().path.read_bytes() == DATA[::-1]


def test_the_same_bytes_uploaded_again_are_not_fetched_again(cloud, fetch):
    cloud.storage.put("bucket", "data", DATA)
    fetch()
    cloud.storage.put("bucket", "data", DATA)
    lease = fetch()
    assert (lease.hit, lease.bytes_fetched, lease.path.read_bytes() == DATA) == (False, 0, True)


def test_gzip_encoded_objects_are_unzipped_within_the_cap(cloud, fetch):
    files = {"big": DATA[: 2 << 20], "zeros": bytes(4 << 20)}
    for name, data in files.items():
        cloud.storage.put("bucket", f"data/{name}", gzip.compress(data, 1), contentEncoding="gzip")
    with pytest.raises(NoRoom, match="cache_size"):
        fetch(size_limit=5 << 20)
    path = fetch(size_limit=9 << 20).path
    assert all((path / name).read_bytes() == data for name, data in files.items())
    assert fetch().hit

    cloud.storage.put("bucket", "data/false", b"plain", contentEncoding="gzip")
    with pytest.raises(StoreError, match="cannot be unzipped"):
        fetch()


def test_a_fetch_can_be_cancelled_half_way(cloud, fetch):
    cloud.storage.put("bucket", "data", DATA)
    cloud.bytes_per_second, told = 1 << 20, [0]

    def stop_once_begun(done, total):
        told.append(done)
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        fetch(progress=stop_once_begun)
    assert 0 < told[-1] < len(DATA)
    cloud.bytes_per_second = None
    assert fetch().path.read_bytes() == DATA


def test_a_waiter_follows_a_fetch_and_resumes_it_when_the_fetcher_is_killed(cloud, fetch, tmp_path):
    cloud.storage.put("bucket", "data", DATA)
    cloud.bytes_per_second = 3 << 20
    with subprocess.Popen([sys.executable, "-c", FETCHER, URL, tmp_path]) as fetcher:
        while not cloud.count("GET", "alt=media") and fetcher.poll() is None:
            time.sleep(0.01)

        def kill_past_two_ranges(done, total):
            if done > 2 << 20:
                fetcher.kill()
                cloud.bytes_per_second = None

        lease = fetch(progress=kill_past_two_ranges)
    assert lease.path.read_bytes() == DATA
    assert 0 < lease.bytes_fetched <= 4 << 20
