"""Making a copy equal to its version. A first fetch, a resumed one and a repair are all this one job."""

from __future__ import annotations

import os
import stat
import threading
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

from stagewise_worker.common.disk import PRIVATE_FOLDER, remove, walk, write_whole
from stagewise_worker.data.cache.copies import About, Copy, Record, fingerprint, signature
from stagewise_worker.data.cache.room import Room
from stagewise_worker.data.checksums import Checksum
from stagewise_worker.data.errors import CacheBusy, NoRoom
from stagewise_worker.data.listing import Listing, parents
from stagewise_worker.data.transfer import Progress, Transfer
from stagewise_worker.data.versions import is_plain_name
from stagewise_worker.stores.base import Entry, OpenStore, to_json

_READ_ONLY, _READ_ONLY_FOLDER = 0o400, 0o500


class Filling:
    """The caller holds the copy's `fill` lock. Calls may be reading the copy meanwhile."""

    def __init__(self, copy: Copy, listing: Listing, room: Room, open_store: OpenStore, streams: int) -> None:
        self._copy = copy
        self._listing = listing
        self._room = room
        self._transfer = Transfer(listing, open_store, copy.drafts, streams)
        base = listing.url.rpartition("/")[2]
        self._name = listing.files[0].key if listing.is_file else base if is_plain_name(base) else "data"
        self._prefix = "" if listing.is_file else f"{self._name}/"
        self._files = {self._prefix + file.key: file for file in listing.files}
        self._folders = parents(self._files)
        self._records = copy.records()
        self._donors: dict[str, tuple[Path, Record]] = {}
        self._lock = threading.Lock()
        self._reserved = self._size = listing.size
        self._kept = 0

    def run(self, progress: Progress) -> int:
        """Fill and seal the copy, and give the bytes fetched."""
        copy, transfer, total = self._copy, self._transfer, self._listing.size
        self._reserve(max(total, copy.about().size))
        remove(copy.seal)
        copy.drafts.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self._find_donors()
        self._tidy_tree()
        with copy.records_file.open("ab", buffering=0) as self._log:
            transfer.run(
                self._complete,
                self._files,
                lambda: progress(min(total, self._kept + transfer.resumed + transfer.fetched), total),
            )
        self._seal()
        progress(total, total)
        return transfer.fetched

    def _reserve(self, size: int) -> None:
        about = About(self._listing.url, self._name, size)
        self._room.reserve(self._copy, about, len(self._files), self._salvage)
        self._reserved = size

    def _grow(self, added: int) -> None:
        """A gzip-encoded file's real size shows only as it is unzipped."""
        with self._lock:
            self._size += added
            if self._size > self._reserved:
                try:
                    self._reserve(self._size + self._size // 8)
                except (NoRoom, CacheBusy):
                    self._reserve(self._size)

    def _shared_with(self, other: Copy) -> list[Record]:
        if other.about().url != self._listing.url:
            return []
        return [
            record
            for name, record in other.records().items()
            if name in self._files and record.origin == _origin(self._files[name])
        ]

    def _find_donors(self) -> None:
        for other in self._room.others(self._copy):
            for record in self._shared_with(other):
                self._donors[record.name] = (other.tree, record)

    def _salvage(self, evicted: Copy) -> None:
        """Take unchanged files from an older version that must go, so that both need not fit at once."""
        self._copy.drafts.mkdir(PRIVATE_FOLDER, exist_ok=True)
        for record in self._shared_with(evicted):
            with suppress(OSError):
                (evicted.tree / record.name).parent.chmod(PRIVATE_FOLDER)
                (evicted.tree / record.name).rename(self._salvaged(record.name))
                self._records.setdefault(record.name, record)

    def _salvaged(self, name: str) -> Path:
        return self._transfer.draft_of(self._files[name]).with_suffix(".salvaged")

    def _tidy_tree(self) -> None:
        tree = self._copy.tree
        for folder in (tree, *(tree / name for name in sorted(self._folders))):
            if folder.is_symlink() or not folder.is_dir():
                remove(folder)
                folder.mkdir()
            folder.chmod(PRIVATE_FOLDER)
        strays = [
            name
            for name, status in walk(tree)
            if name not in self._folders and not (name in self._files and stat.S_ISREG(status.st_mode))
        ]
        for name in strays:
            remove(tree / name)

    def _complete(self, name: str) -> None:
        file, record = self._files[name], self._records.get(name)
        if (record and self._keep(record)) or self._adopt(name) or self._borrow(name):
            with self._lock:
                self._kept += file.size
            self._grow(self._records[name].size - file.size)
        else:
            self._place(name, *self._transfer.fetch(file, self._grow))

    def _keep(self, record: Record) -> bool:
        """Keep a file that is untouched, or that was only linked to or given a new time or mode."""
        path = self._copy.tree / record.name
        try:
            status = path.lstat()
            if signature(status) == record.signature:
                return True
            if stat.S_IMODE(status.st_mode) != _READ_ONLY:
                path.chmod(_READ_ONLY)
                status = path.lstat()
        except (FileNotFoundError, PermissionError):
            return False
        if not self._has_content(path, record):
            return False
        self._record(record._replace(signature=signature(status)))
        return True

    def _adopt(self, name: str) -> bool:
        record = self._records.get(name)
        if record is None or not self._has_content(salvaged := self._salvaged(name), record):
            return False
        self._place(name, salvaged, record.checksum)
        return True

    def _borrow(self, name: str) -> bool:
        """Copy a file from another version. A hard link would let a call on one spoil the other."""
        if name not in self._donors:
            return False
        tree, record = self._donors[name]
        draft = self._transfer.draft_of(self._files[name]).with_suffix(".borrowed")
        try:
            if not _looks_like(tree / name, record):
                return False
            with (tree / name).open("rb") as source:
                blocks = self._transfer.blocks(source.read)
                found = self._transfer.write(draft, blocks, Checksum(record.checksum))
        except (FileNotFoundError, PermissionError):
            return False
        if found != record.checksum:
            draft.unlink()
            return False
        self._place(name, draft, found)
        return True

    def _has_content(self, path: Path, record: Record) -> bool:
        if not _looks_like(path, record):
            return False
        checksum = Checksum(record.checksum)
        with path.open("rb") as source:
            for block in self._transfer.blocks(source.read):
                checksum.update(block)
        return checksum.value() == record.checksum

    def _place(self, name: str, draft: Path, checksum: str) -> None:
        path = self._copy.tree / name
        draft.chmod(_READ_ONLY)
        draft.replace(path)
        status = path.lstat()
        self._record(Record(name, _origin(self._files[name]), checksum, status.st_size, signature(status)))

    def _record(self, record: Record) -> None:
        self._records[record.name] = record
        self._log.write(_line(record))

    def _seal(self) -> None:
        """The seal comes from the records, not the tree, so a change made meanwhile is still caught."""
        copy, records = self._copy, [self._records[name] for name in self._files]
        remove(copy.drafts)
        for name in ("", *self._folders):
            (copy.tree / name).chmod(_READ_ONLY_FOLDER)
        copy.describe(About(self._listing.url, self._name, sum(record.size for record in records)))
        write_whole(copy.records_file, map(_line, records))
        _outwait_file_clock(copy.records_file)
        folders = ((name, _READ_ONLY_FOLDER) for name in self._folders)
        files = ((record.name, record.signature) for record in records)
        write_whole(copy.seal, fingerprint(chain(folders, files)))


def _line(record: Record) -> bytes:
    # The break comes first, so that a line cut short by a kill does not take the next with it.
    return b"\n" + to_json(record)


def _origin(file: Entry) -> str:
    return f"{file.md5 or (file.generation, file.changed)}{' gzip' if file.encoded else ''}"


def _looks_like(path: Path, record: Record) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size == record.size and os.access(path, os.R_OK)


def _outwait_file_clock(newest: Path) -> None:
    """File times are coarse, so an edit in the tick of the last write would leave a signature as it was."""
    written = newest.stat().st_ctime_ns
    while newest.stat().st_ctime_ns == written:
        time.sleep(0.002)
        os.utime(newest)
