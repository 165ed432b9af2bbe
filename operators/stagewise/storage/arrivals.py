"""Which files are new, and the claims that give each version of a file to exactly one run.

A holder is a run, or a run's later turn once it has given its files back. Below
`v1/taken/<installation>/<dag>/<sensor>/`:

    wants/<holder>/<n>   the files that it is about to claim, so that it can finish after dying half-way
    files/<version>      the holder of one version of one file; empty once it has been given back
    runs/<holder>        all that it took
    open/<holder>        there until its files are known to be processed, or are given back
    ended/<run>/<n>      the run's nth turn is over
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count

from stagewise.storage.run_stamp import RunStamp, Stamped
from stagewise_worker.common.errors import ConfigError, Damaged, NotFound, StoreError
from stagewise_worker.data.checksums import Checksum
from stagewise_worker.data.listing import (
    describe_no_match,
    list_url,
    locate,
    matching,
    natural_key,
)
from stagewise_worker.protocol.codec import Document, decode, find, read
from stagewise_worker.protocol.layout import digest, slug
from stagewise_worker.stores.base import ROOT, Entry, OpenStore, Store, to_json

_THREADS = 16
_CLOCK_SECONDS = 5
"""How far the clocks of a folder and of the store may be apart."""


@dataclass(frozen=True)
class Look:
    """What one poll found. Here and below, an entry's key is the file's whole URL."""

    ready: list[Entry]
    """Settled and not taken, oldest first."""
    settling: int
    summary: str
    """A sentence for the log."""


@dataclass
class Watch:
    """What a sensor looks for. Keep one across polls: it remembers when it first saw each unsettled file."""

    url: str
    pattern: str = "*"
    settle: float = 10
    since: float | None = None
    """A POSIX time. Files last written before it are ignored."""
    limit: int | None = None
    _first_seen: dict[str, float] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.limit is not None and (not isinstance(self.limit, int) or self.limit < 1):
            raise ConfigError(f"`limit` must be None or a whole number of at least 1, not {self.limit!r}.")
        if not self.settle >= 0:
            raise ConfigError(f"`settle` must be at least 0 seconds, not {self.settle!r}.")

    def look(self, claims: Claims, open_store: OpenStore, now: float | None = None) -> Look:
        """Two listings and no write. A folder that is not there yet is an empty one."""
        now = time.time() if now is None else now
        listing = list_url(self.url, open_store, missing_ok=True)
        # A store in the watched folder would otherwise give every run the claims of the one before.
        theirs = tuple(file for file in listing.files if not claims.is_in_store(listing.url_of(file)))
        listing = replace(listing, files=theirs)
        matched = [replace(file, key=listing.url_of(file)) for file in matching(listing.files, self.pattern)]
        if not matched:
            return Look([], 0, describe_no_match(listing, self.pattern))
        recent = [file for file in matched if self.since is None or file.updated >= self.since]
        new = claims.untaken(recent)
        ready = sorted(self._settled(new, now), key=lambda file: (file.updated, natural_key(file.key)))
        settling = len(new) - len(ready)
        summary = (
            f"Files in {listing.url} that match {self.pattern!r}: {len(ready):,} new, {settling:,} written "
            f"in the last {self.settle:g} s, {len(recent) - len(new):,} already taken"
        )
        older = f", {len(matched) - len(recent):,} older than `since`." if self.since is not None else "."
        return Look(ready[: self.limit], settling, summary + older)

    def _settled(self, files: list[Entry], now: float) -> list[Entry]:
        """A file stamped by a clock that runs ahead settles by being seen unchanged for long enough."""
        seen = {version: self._first_seen.get(version, now) for version in map(_version, files)}
        self._first_seen = seen
        return [file for file in files if now - min(file.updated, seen[_version(file)]) >= self.settle]


@dataclass(frozen=True)
class Holder(Document):
    run_id: str
    turn: int = 0

    @property
    def id(self) -> str:
        return f"{self.run_id}\n{self.turn}" if self.turn else self.run_id


@dataclass
class FileList(Stamped):
    run: str
    files: list[Entry]


@dataclass(frozen=True)
class _Claim(Document):
    run: str | None
    """Its holder's id. None for a file whose rights or links alone have changed since it was taken."""
    url: str = ""
    generation: str = ""
    changed: int | None = None
    md5: str | None = None


class Claims:
    """One sensor's record of which run has which file."""

    def __init__(self, store: Store, installation: str, dag_id: str, sensor: str) -> None:
        self._store = store
        self._prefix = claims_folder(installation, dag_id, sensor)

    def holder(self, run_id: str) -> Holder:
        return Holder(run_id, len(list(self._store.entries(f"{self._prefix}ended/{slug(run_id)}/"))))

    def untaken(self, files: Sequence[Entry]) -> list[Entry]:
        keys = {key for file in files for key in self._claim_keys(file)}
        claims = {
            claim.key: claim for claim in self._store.entries(f"{self._prefix}files/") if claim.key in keys
        }
        return [file for file in files if self._is_free(file, claims)]

    def is_in_store(self, url: str) -> bool:
        return url.startswith(f"{self._store.url.rstrip('/')}/{ROOT}/")

    def take(self, holder: Holder, search: Callable[[], Sequence[Entry]], stamp: RunStamp) -> list[Entry]:
        """The holder's files in natural order: those it took before, or else what it wins of `search()`.

        `search` is called again if other runs win them all. A run that got nothing may ask again later.
        """
        if listed := find(FileList, self._store, self.list_key(holder)):
            return listed.files
        for number in count():
            wanted = self._wanted(holder, number, search, stamp)
            won = _those(wanted, lambda file: self._claim(holder, file))
            if won or not wanted:
                break
        won.sort(key=lambda file: natural_key(file.key))
        if won:
            # Claims never change hands while it runs, so a twin of this run that writes first has the same list.
            self._store.create(self.list_key(holder), FileList(holder.id, won).to_bytes())
        return won

    def held_by(self, holder: Holder) -> list[Entry]:
        """Its files, even if it died while claiming them. Claims nothing."""
        if listed := find(FileList, self._store, self.list_key(holder)):
            return listed.files
        wants = self._store.entries(self._wants(holder))
        wanted = [file for want in wants for file in read(FileList, self._store, want.key).files]
        held = _those(wanted, lambda file: self._held_claim(holder, file) is not None)
        return sorted(held, key=lambda file: natural_key(file.key))

    def beginning(self, holder: Holder) -> FileList | None:
        """Its first record, with its stamp, if it has ever set out to claim files."""
        return find(FileList, self._store, f"{self._wants(holder)}0")

    def open_holders(self) -> list[Holder]:
        entries = self._store.entries(f"{self._prefix}open/")
        return [holder for entry in entries if (holder := find(Holder, self._store, entry.key))]

    def settle(self, holder: Holder) -> None:
        """Its files are processed, and stay taken whatever becomes of its run."""
        self._store.delete(self._open_key(holder))

    def end(self, holder: Holder) -> list[Entry]:
        """End its turn, and give back its files unless they are settled. Repeating it is harmless."""
        self._store.create(f"{self._prefix}ended/{slug(holder.run_id)}/{holder.turn}", b"")
        files = self.held_by(holder) if self._store.stat(self._open_key(holder)) else []
        freed = _those(files, lambda file: self._free(holder, file))
        self.settle(holder)
        return freed

    def list_key(self, holder: Holder) -> str:
        return f"{self._prefix}runs/{slug(holder.id)}"

    def _is_free(self, file: Entry, claims: Mapping[str, Entry]) -> bool:
        first, touched = self._claim_keys(file)
        claim = claims.get(touched) or claims.get(first)
        if claim is None or not claim.size:
            return True
        if (
            claim.key == touched
            or file.changed is None
            or file.changed / 1e9 < claim.updated - _CLOCK_SECONDS
        ):
            return False
        record = read(_Claim, self._store, first)
        if record.changed in (None, file.changed):
            return False
        if self._with_checksum(file).md5 not in (None, record.md5):
            return True
        self._store.create(touched, _Claim(None).to_bytes())
        return False

    def _wanted(
        self, holder: Holder, number: int, search: Callable[[], Sequence[Entry]], stamp: RunStamp
    ) -> list[Entry]:
        key = f"{self._wants(holder)}{number}"
        if listed := find(FileList, self._store, key):
            return listed.files
        with ThreadPoolExecutor(_THREADS) as pool:
            found = list(pool.map(self._with_checksum, search()))
        if found:
            self._store.create(self._open_key(holder), holder.to_bytes())
            if self._store.create(
                key, FileList(holder.id, found, clears=stamp.clears, started=stamp.started).to_bytes()
            ):
                return found
        # A twin of this run may have got in first, and may be why nothing was left to find.
        return listed.files if (listed := find(FileList, self._store, key)) else []

    def _with_checksum(self, file: Entry) -> Entry:
        """On a disk, only its bytes tell a file that was overwritten with its time kept from one that was touched."""
        if file.changed is None:
            return file
        root, name = locate(file.key)
        checksum = Checksum()
        try:
            with self._store.open_other(root).open(name, generation=file.generation) as stream:
                while block := stream.read(1 << 20):
                    checksum.update(block)
        except StoreError:
            return file  # Its call will say so.
        return replace(file, md5=checksum.value().partition(":")[2])

    def _claim(self, holder: Holder, file: Entry) -> bool:
        claim = _Claim(holder.id, file.key, file.generation, file.changed, file.md5)
        for key in self._claim_keys(file):
            held, generation = None, None
            while not held:
                if self._store.replace(key, claim.to_bytes(), generation):
                    return True
                held, generation = self._read(key)
            if held.changed in (None, file.changed) or held.md5 == file.md5:
                return held.run == holder.id
        return False

    def _free(self, holder: Holder, file: Entry) -> bool:
        held = self._held_claim(holder, file)
        return held is not None and self._store.replace(held[0], b"", held[1]) is not None

    def _held_claim(self, holder: Holder, file: Entry) -> tuple[str, str | None] | None:
        for key in self._claim_keys(file):
            claim, generation = self._read(key)
            if claim and claim.run == holder.id:
                return key, generation
        return None

    def _read(self, key: str) -> tuple[_Claim | None, str | None]:
        try:
            data, generation = self._store.read(key)
            return decode(_Claim, json.loads(data), f"{self._store.url}/{key}") if data else None, generation
        except NotFound:
            return None, None
        except ValueError as error:
            raise Damaged(f"The claim {self._store.url}/{key} is damaged ({error}). Delete it.") from None

    def _claim_keys(self, file: Entry) -> tuple[str, str]:
        """The second is for a file that has been overwritten or touched since the first was taken."""
        first = f"{self._prefix}files/{_version(file)}"
        return first, f"{first}-{file.changed}"

    def _wants(self, holder: Holder) -> str:
        return f"{self._prefix}wants/{slug(holder.id)}/"

    def _open_key(self, holder: Holder) -> str:
        return f"{self._prefix}open/{slug(holder.id)}"


def claims_folder(installation: str, dag_id: str, sensor: str) -> str:
    return f"{ROOT}/taken/{slug(installation)}/{slug(dag_id)}/{slug(sensor)}/"


def _those(files: list[Entry], test: Callable[[Entry], bool]) -> list[Entry]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return [file for file, passed in zip(files, pool.map(test, files), strict=True) if passed]


def _version(file: Entry) -> str:
    return digest(to_json([file.key, file.generation]), 32)
