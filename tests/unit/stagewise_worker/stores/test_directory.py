import pytest

from stagewise_worker.common.errors import StoreError
from stagewise_worker.stores.directory import DirectoryStore


def test_a_loop_of_links_is_named(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(StoreError, match="Remove the link that leads back into itself"):
        list(DirectoryStore(tmp_path).entries(""))
