import json
import random

import google_crc32c
import pytest

from stagewise_worker.common.errors import ConfigError
from stagewise_worker.data.checksums import Crc32c
from stagewise_worker.data.listing import Listing, describe_no_match, list_url, locate, matching
from stagewise_worker.data.versions import StoredListing, check_names, pin, version_id
from stagewise_worker.protocol.codec import decode
from stagewise_worker.stores.base import Entry
from stagewise_worker.stores.directory import DirectoryStore

NAMES = ["a #%20é.JPG", "Input-2", "input-3", "Input-10", "sub/b.jpg", "sub/deep/c.jpg"]


@pytest.fixture
def data(tmp_path):
    store = DirectoryStore(tmp_path)
    for name in (*NAMES, ".DS_Store", "sub/._b.jpg", "__MACOSX/x", "sub_$folder$"):
        store.put(f"data/{name}", b"x")
    store.put("data2/other", b"x")
    return f"{tmp_path}/data"


def keys(files):
    return [file.key for file in files]


def test_a_folder_lists_in_natural_order_without_litter_or_neighbours(data):
    listing = list_url(data, DirectoryStore)
    assert keys(listing.files) == NAMES
    assert list_url(f"{data}/", DirectoryStore) == listing


def test_a_file_lists_as_itself(data):
    listing = list_url(f"{data}/sub/b.jpg", DirectoryStore)
    assert (listing.is_file, keys(listing.files)) == (True, ["b.jpg"])
    assert listing.url_of(listing.files[0]) == f"{data}/sub/b.jpg"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.jpg", [NAMES[0], "sub/b.jpg", "sub/deep/c.jpg"]),
        ("/*.jpg", [NAMES[0]]),
        ("SUB/*", ["sub/b.jpg"]),
        ("sub/**/*.jpg", ["sub/b.jpg", "sub/deep/c.jpg"]),
        ("input-?", ["Input-2", "input-3"]),
        ("*e\u0301*", [NAMES[0]]),
    ],
)
def test_patterns(data, pattern, expected):
    assert keys(matching(list_url(data, DirectoryStore).files, pattern)) == expected


def test_no_match_shows_names(data):
    assert "'Input-2'" in describe_no_match(list_url(data, DirectoryStore), "*.png")


def test_a_missing_path_is_an_error_and_an_empty_folder_is_not(data, tmp_path):
    with pytest.raises(ConfigError, match=r"no file or folder at .*/dat\..*'data', 'data2'"):
        list_url(data[:-1], DirectoryStore)
    with pytest.raises(ConfigError, match="is a file"):
        list_url(f"{data}/Input-2/", DirectoryStore)
    (tmp_path / "empty").mkdir()
    assert list_url(f"{tmp_path}/empty", DirectoryStore).files == ()
    with pytest.raises(ConfigError, match="nothing to cache"):
        pin(f"{tmp_path}/empty", DirectoryStore)


@pytest.mark.parametrize("url", ["", "gs://", "gs:/bucket", "s3://bucket/key"])
def test_other_urls_are_refused(url):
    with pytest.raises(ConfigError, match="gs://bucket/name or a path"):
        locate(url)


def test_a_version_survives_json_and_changes_only_with_the_data(data):
    first = pin(data, DirectoryStore)
    assert decode(StoredListing, json.loads(StoredListing.of(first).to_bytes()), "").listing() == first
    assert version_id(pin(f"{data}/", DirectoryStore)) == version_id(first)
    DirectoryStore(data).put("Input-2", b"y")
    assert version_id(pin(data, DirectoryStore)) != version_id(first)


@pytest.mark.parametrize("names", [["../x"], ["/x"], ["a//b"], ["a/./b"], ["é" * 128], ["a", "a/b"]])
def test_names_that_cannot_be_files_are_refused(names):
    with pytest.raises(ConfigError, match="cannot be a local file"):
        check_names(Listing("gs://b/data", False, tuple(Entry(name, "1", 1, 0) for name in names)))


@pytest.mark.parametrize("size", [0, 1, 3, 4, 5, 6689, 209 * 4096, 210 * 4096, 2_000_003])
def test_crc32c_agrees_with_googles(size):
    data = random.Random(size).randbytes(size)
    ours = Crc32c()
    for block in (data[:2], data[2:70_001], data[70_001:]):
        ours.update(block)
    assert ours.hexdigest() == f"{google_crc32c.value(data):08x}"
