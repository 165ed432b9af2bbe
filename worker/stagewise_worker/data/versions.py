"""A dataset's version: its listing at one moment, under a short id."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, fields
from typing import Any

from stagewise_worker.common.errors import ConfigError, StagewiseError, TemporaryError
from stagewise_worker.data.listing import Listing, list_url, parents
from stagewise_worker.protocol.codec import Document
from stagewise_worker.stores.base import Entry, OpenStore, to_json

MAX_FILES = 1_000_000
_LONGEST_NAME = 255
_COLUMNS = [field.name for field in fields(Entry)]


@dataclass
class StoredListing(Document):
    url: str
    is_file: bool
    columns: list[str]
    files: list[list[Any]]
    """Rows, since a million objects would repeat each name."""

    @classmethod
    def of(cls, listing: Listing) -> StoredListing:
        rows = [[getattr(file, column) for column in _COLUMNS] for file in listing.files]
        return cls(listing.url, listing.is_file, _COLUMNS, rows)

    def listing(self) -> Listing:
        files = (Entry(**dict(zip(self.columns, row))) for row in self.files)
        return Listing(self.url, self.is_file, tuple(files))


def pin(url: str, open_store: OpenStore) -> Listing:
    """The dataset as it is now, checked to be one that a machine can hold as files."""
    listing = list_url(url, open_store)
    if not listing.files:
        raise ConfigError(f"There are no files in {url}, so there is nothing to cache.")
    if len(listing.files) > MAX_FILES:
        raise ConfigError(
            f"{url} has {len(listing.files):,} files, and a cached dataset may have {MAX_FILES:,}. "
            "Pack them into archives, or cache a smaller folder."
        )
    check_names(listing)
    return listing


def version_id(listing: Listing) -> str:
    """Equal for equal files at one URL, whoever pins them and whenever."""
    digest = hashlib.sha256(to_json([listing.url, listing.is_file]))
    for file in listing.files:
        changed = [] if file.changed is None else [file.changed]
        digest.update(to_json([file.key, file.generation, file.size, file.encoded, *changed]))
    return digest.hexdigest()[:20]


def version_now(url: str, open_store: OpenStore) -> str | None:
    """None if there is no file at the URL or below it, or none that can be listed."""
    try:
        listing = list_url(url, open_store, missing_ok=True)
    except TemporaryError:
        raise
    except StagewiseError:
        return None
    return version_id(listing) if listing.files else None


def check_names(listing: Listing) -> None:
    """Refuse names that a bucket allows but that cannot be files below one folder."""
    folders = parents(file.key for file in listing.files)
    for file in listing.files:
        if file.key in folders:
            fault = "it is also the name of a folder"
        elif not all(map(is_plain_name, file.key.split("/"))):
            fault = f"a part of its name is empty, '.', '..' or over {_LONGEST_NAME} bytes"
        else:
            continue
        raise ConfigError(f"{listing.url_of(file)!r} cannot be a local file: {fault}. Rename or delete it.")


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "\0" not in name and len(os.fsencode(name)) <= _LONGEST_NAME
