import errno
import os
import random
import shutil
import stat
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stagewise_worker.common.errors import ConfigError, StoreError
from stagewise_worker.data.cache.leases import Cache
from stagewise_worker.data.errors import CacheBusy, Cancelled, NoRoom, VersionGone
from stagewise_worker.data.listing import Listing
from stagewise_worker.data.transfer import download
from stagewise_worker.data.versions import pin, version_id
from stagewise_worker.stores.base import Entry
from stagewise_worker.stores.directory import DirectoryStore

FILES = {"big": random.Random(0).randbytes(3_500_000), "empty": b"", "sub/a #%é": b"aaaa", "sub/b": b"bbbb"}
SIZE = sum(map(len, FILES.values()))


def publish(folder, files):
    for name, data in files.items():
        DirectoryStore(folder).put(name, data)
    return pin(str(folder), DirectoryStore)


def lease(cache, listing, **options):
    return cache.lease(version_id(listing), lambda: listing, DirectoryStore, **options)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def use(cache, listing):
    with lease(cache, listing) as held:
        return held


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", keep_free=0)


@pytest.fixture
def listing(tmp_path):
    return publish(tmp_path / "data", FILES)


def test_a_hit_needs_neither_listing_nor_store(cache, listing):
    assert cache.held() == []
    told = []
    with lease(cache, listing, progress=lambda *figures: told.append(figures)) as first:
        assert (first.hit, first.bytes_fetched, first.path.name) == (False, SIZE, "data")
        assert stat.S_IMODE((first.path / "big").stat().st_mode) == 0o400
        assert stat.S_IMODE(first.path.stat().st_mode) == 0o500
    assert told[-1] == (SIZE, SIZE)
    with cache.lease(version_id(listing), None, None) as second:
        assert (second.hit, second.bytes_fetched, contents(second.path)) == (True, 0, FILES)
    assert cache.held() == [version_id(listing)]


def test_a_lone_file_keeps_its_name(cache, listing):
    path = use(cache, pin(f"{listing.url}/sub/b", DirectoryStore)).path
    assert (path.name, path.read_bytes()) == ("b", b"bbbb")


def test_eight_at_once_fetch_once(cache, listing):
    def read(_):
        with lease(Cache(cache.folder, keep_free=0), listing) as held:
            assert contents(held.path) == FILES
            return held.bytes_fetched

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(read, range(8))) == [0] * 7 + [SIZE]


def edit_and_put_the_time_back(path):
    before = (path / "sub/b").stat()
    (path / "sub/b").chmod(0o644)
    (path / "sub/b").write_bytes(b"BBBB")
    (path / "sub/b").chmod(0o444)
    os.utime(path / "sub/b", ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_a_folder_for_a_link(path):
    (path / "sub").rename(path.parents[4] / "outside")
    (path / "sub").symlink_to(path.parents[4] / "outside")


def swap_a_file_for_a_folder(path):
    (path / "sub/b").unlink()
    (path / "sub/b/c").mkdir(parents=True)


@pytest.mark.parametrize(
    ("spoil", "fetched"),
    [
        (edit_and_put_the_time_back, 4),
        (swap_a_folder_for_a_link, 8),
        (swap_a_file_for_a_folder, 4),
        (lambda path: (path / "sub/b").unlink(), 4),
        (lambda path: (path / "sub/a #%é").replace(path / "sub/b"), 8),
        (lambda path: (path / "sub/added").write_text("x"), 0),
        (lambda path: (path / "added").mkdir(), 0),
        (lambda path: (path / "big").chmod(0o666), 0),
        (lambda path: (path / "sub").chmod(0o700), 0),
        (lambda path: os.link(path / "big", path.parents[4] / "linked"), 0),
        (lambda path: shutil.rmtree(path.parent), SIZE),
    ],
)
def test_a_spoiled_copy_is_repaired_with_the_least_fetching(cache, listing, spoil, fetched):
    spoil(use(cache, listing).path)
    again = use(cache, listing)
    assert (again.repaired, again.bytes_fetched, contents(again.path)) == (True, fetched, FILES)
    assert sorted(os.listdir(again.path)) == ["big", "empty", "sub"]
    assert use(cache, listing).hit


def test_a_new_version_fetches_only_changes_and_leaves_the_old_alone(cache, listing):
    with lease(cache, listing) as old:
        new = use(cache, publish(listing.url, {"sub/b": b"BBBB"}))
        assert (new.bytes_fetched, contents(new.path)) == (4, {**FILES, "sub/b": b"BBBB"})
        assert contents(old.path) == FILES
    assert use(cache, listing).hit


@pytest.mark.parametrize("size_limit", [None, SIZE + 100])
def test_a_new_version_reuses_only_unspoiled_files_even_if_the_old_must_go(tmp_path, listing, size_limit):
    cache = Cache(tmp_path / "cache", size_limit, keep_free=0)
    edit_and_put_the_time_back(use(cache, listing).path)
    new = use(cache, publish(listing.url, {"more": b"12"}))
    assert (new.bytes_fetched, contents(new.path)) == (6, {**FILES, "more": b"12"})
    assert len(cache.held()) == (1 if size_limit else 2)


def test_a_version_that_is_gone_says_so(cache, listing):
    publish(listing.url, {"sub/b": b"BBBB"})
    with pytest.raises(VersionGone, match="sub/b no longer exists"):
        use(cache, listing)
    assert cache.held() == []


def test_a_source_overwritten_while_it_is_read_is_not_used(cache, tmp_path):
    class BusyDisk(DirectoryStore):
        def open(self, key, **options):
            stream = super().open(key, **options)
            Path(self.url, key).write_bytes(b"newer")
            return stream

    listing = publish(tmp_path / "data", {"a": b"old"})
    with pytest.raises(VersionGone), cache.lease(version_id(listing), lambda: listing, BusyDisk):
        pass


def test_the_least_recently_used_idle_copy_goes(tmp_path):
    cache = Cache(tmp_path / "cache", 3000, keep_free=0)
    a, b, c, d, big = (
        publish(tmp_path / name, {"file": b"x" * size})
        for name, size in {"a": 1000, "b": 1000, "c": 1000, "d": 1000, "big": 2500}.items()
    )
    with lease(cache, a):
        for listing in (b, c, b, d):
            use(cache, listing)
        with pytest.raises(CacheBusy, match=r"in use: .*/a \(1000 B\)"):
            use(cache, big)
        assert set(cache.held()) == set(map(version_id, (a, b, d)))
    use(cache, big)
    assert cache.held() == [version_id(big)]


def test_what_cannot_fit_fails_before_fetching_or_evicting(cache, listing):
    with pytest.raises(NoRoom, match=r"needs 3.338 MiB, but the cache may hold 1 KiB"):
        use(Cache(cache.folder, 1024, keep_free=0), listing)
    with pytest.raises(NoRoom, match="must stay free"):
        use(Cache(cache.folder, keep_free=1), listing)
    use(cache, listing)
    with pytest.raises(NoRoom, match=r"needs 1024 TiB, .* has .* free"):
        use(cache, Listing("/nowhere", True, (Entry("nowhere", "1", 2**50, 0),)))
    assert cache.held() == [version_id(listing)]


def test_a_disk_that_fills_in_mid_fetch_is_named_and_leaves_no_usable_copy(
    cache, listing, monkeypatch, tmp_path
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for fetch in (
            lambda: use(cache, listing),
            lambda: download(listing, tmp_path / "own", DirectoryStore),
        ):
            with pytest.raises(NoRoom, match=r"The disk of .* is full"):
                fetch()
    assert cache.held() == []
    assert contents(use(cache, listing).path) == FILES


def test_a_cancelled_fetch_can_be_finished(cache, listing):
    def stop(done, total):
        raise Cancelled

    with pytest.raises(Cancelled), lease(cache, listing, progress=stop):
        pass
    assert cache.held() == []
    assert contents(use(cache, listing).path) == FILES


def test_bad_ids_listings_and_folders_are_refused(cache, listing, tmp_path):
    with pytest.raises(StoreError, match="not the id"), cache.lease("../x", None, None):
        pass
    with pytest.raises(StoreError, match="is not version"), cache.lease("abc", lambda: listing, None):
        pass
    with pytest.raises(ConfigError, match="cannot be a local file"):
        use(cache, Listing(listing.url, False, (Entry("../../../x", "1", 1, 0),)))
    with pytest.raises(ConfigError, match="cache_dir"):
        use(Cache(tmp_path / "data/big"), listing)


def test_download_gives_files_of_ones_own(listing, tmp_path):
    paths = download(listing, tmp_path / "mine", DirectoryStore)
    assert (paths[0], contents(tmp_path / "mine")) == (tmp_path / "mine/big", FILES)


def as_user(uid, work):
    """Run in another process with a private umask, and as another user where we may become one."""
    if (pid := os.fork()) == 0:
        try:
            os.umask(0o077)
            if os.getuid() == 0:
                os.setgid(uid)
                os.setuid(uid)
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_each_user_has_a_private_cache_that_its_calls_cannot_write_to():
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        listing, other = publish(f"{shared}/data", FILES), publish(f"{shared}/other", {"a": b"a"})

        def work():
            cache = Cache(shared, SIZE, keep_free=0)
            with pytest.raises(PermissionError):
                (use(cache, listing).path / "added").touch()
            use(cache, other)
            assert cache.held() == [version_id(other)]

        for uid in (50001, 50002):
            as_user(uid, work)
        assert {stat.S_IMODE(folder.stat().st_mode) for folder in Path(shared).glob("user-*")} == {0o700}


def test_a_cache_that_somebody_else_has_laid_out_is_refused(cache, listing, tmp_path):
    cache.folder.mkdir()
    (cache.folder / f"user-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="belongs to another user"):
        use(cache, listing)
