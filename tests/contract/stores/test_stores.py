"""What every store does, in a directory or a bucket, on a machine or in Airflow."""

import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagewise_worker.common.errors import NotFound, StoreError
from stagewise_worker.protocol.codec import find


def at_once(count, function):
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_what_is_written_is_read_and_described(store):
    data = bytes(range(256)) + b"\r\n--\r\n"
    store.put("a/b", data)
    entry = store.stat("a/b")
    assert store.read("a/b") == (data, entry.generation)
    assert (entry.key, entry.size, entry.encoded) == ("a/b", len(data), False)
    assert entry.md5 in (None, hashlib.md5(data).hexdigest())
    assert entry.updated == pytest.approx(time.time(), abs=300)
    assert list(store.entries("a/")) == [entry]


@pytest.mark.parametrize("key", ["absent", "folder", "folder/", "", "folder/file/below"])
def test_what_is_not_an_object_is_not_found(store, key):
    store.put("folder/file", b"x")
    assert store.stat(key) is None
    assert find(dict, store, key) is None
    for length in (None, 0, 1):
        with pytest.raises(NotFound):
            store.open(key, length=length)
    store.delete(key)
    assert store.get("folder/file") == b"x"


def test_an_empty_object(store):
    assert store.create("empty", b"")
    assert store.get("empty") == b""
    for length in (None, 0, 5):
        with store.open("empty", length=length) as stream:
            assert stream.read() == b""


def test_ranges(store):
    data = b"0123456789"
    store.put("digits", data)
    for start in (0, 3, 9, 10, 50):
        for length in (None, 0, 1, 7, 100):
            with store.open("digits", start=start, length=length) as stream:
                assert stream.read() == data[start:][:length], (start, length)


def test_a_pinned_generation_is_read_or_gone(store):
    first = store.replace("key", b"one", None)
    with store.open("key", generation=first) as stream:
        assert stream.read() == b"one"
    store.put("key", b"two")
    for length in (None, 0, 1):
        with pytest.raises(NotFound):
            store.open("key", generation=first, length=length)


def test_a_generation_never_comes_back(store):
    seen = set()
    for _ in range(15):
        for write in (store.create, store.put):
            write("key", b"same")
            seen.add(store.stat("key").generation)
        store.delete("key")
    assert len(seen) == 30
    assert store.stat("key") is None


def test_one_of_many_creators_wins(store):
    def claim(key, number):
        data = b"%d" % number
        return store.create(key, data) if number % 2 else store.replace(key, data, None) is not None

    for key in "abc":
        won = at_once(16, lambda number, key=key: claim(key, number))
        assert won.count(True) == 1
        assert store.get(key) == b"%d" % won.index(True)


def test_creating_equal_bytes_again_is_refused(store):
    assert store.create("key", b"same")
    assert not store.create("key", b"same")


def test_replace_needs_the_live_generation(store):
    first = store.replace("key", b"one", None)
    second = store.replace("key", b"two", first)
    assert store.replace("key", b"stale", first) is None
    assert store.replace("key", b"stale", None) is None
    assert store.read("key") == (b"two", second)
    store.delete("key")
    assert store.replace("key", b"stale", second) is None
    assert store.stat("key") is None


def test_racing_replacements_lose_no_update(store):
    store.put("count", b"0")

    def increment(_):
        while True:
            data, generation = store.read("count")
            if store.replace("count", b"%d" % (int(data) + 1), generation):
                return

    at_once(8, increment)
    assert store.get("count") == b"8"


def test_odd_names(store):
    names = [
        "a b",
        "a+b",
        "a%2Fb",
        "100%",
        "q?x=1&y#z",
        "é/日本語😀",
        "'\"\\",
        "*[a]{b}",
        ".hidden",
        "a..b",
        "o/o",
    ]
    for name in names:
        assert store.create(f"odd &+%/{name}", name.encode())
    assert sorted(entry.key for entry in store.entries("odd &+%/")) == sorted(f"odd &+%/{n}" for n in names)
    for name in names:
        assert store.get(f"odd &+%/{name}") == name.encode()
        store.delete(f"odd &+%/{name}")
    assert list(store.entries("")) == []


@pytest.mark.parametrize("key", ["../outside", "/absolute", "a/../../outside"])
def test_a_name_cannot_leave_the_store(store, key):
    with pytest.raises(StoreError, match="leads outside"):
        store.put(key, b"")


def test_listings_cover_every_page_and_only_their_folder(store):
    inside = [f"run/{folder}/{name}" for folder in ("a", "a-1", "b", "c", "d") for name in ("x", "deep/y")]
    inside += ["run/file"]
    outside = ["run-2/x", "runs"]
    for key in inside + outside:
        store.put(key, b"")
    assert sorted(entry.key for entry in store.entries("run/")) == sorted(inside)
    assert sorted(entry.key for entry in store.entries("")) == sorted(inside + outside)
    assert store.folders("run/") == ["a", "a-1", "b", "c", "d"]
    assert store.folders("") == ["run", "run-2"]
    assert (list(store.entries("absent/")), store.folders("absent/")) == ([], [])


@pytest.mark.parametrize("size", [0, 10, 16 << 20, (16 << 20) + 5])
def test_a_file_is_uploaded_and_streamed_back(store, tmp_path, size):
    data = random.Random(size).randbytes(size)
    (tmp_path / "file").write_bytes(data)
    assert store.create("key", tmp_path / "file")
    assert not store.create("key", tmp_path / "file")
    for start in (0, 3):
        with store.open("key", start=start) as stream:
            assert hashlib.md5(stream.read()).digest() == hashlib.md5(data[start:]).digest()


def test_uploading_a_missing_file_stores_nothing(store, tmp_path):
    with pytest.raises(StoreError, match="No such file"):
        store.put("key", tmp_path / "absent")
    assert list(store.entries("")) == []
