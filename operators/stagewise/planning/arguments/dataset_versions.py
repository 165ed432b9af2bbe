"""Which version of each `Cached` dataset a run reads.

A run's pins of one URL are numbered listings, each written once. The last one counts. Beside them, each stage
notes which it took, and that is how a retried `plan` is told from a cleared one. A run that is deleted and made
again finds the first one's pins, and knows them by their start.
"""

from __future__ import annotations

from dataclasses import dataclass

from stagewise.planning.run import Run
from stagewise.storage.run_stamp import Stamped
from stagewise_worker.data.listing import Listing, locate
from stagewise_worker.data.references import Cached
from stagewise_worker.data.versions import StoredListing, pin, version_id
from stagewise_worker.protocol.codec import find_intact, read
from stagewise_worker.protocol.layout import PlanFolder, digest, run_data_folder, slug
from stagewise_worker.stores.base import Store, to_json

_READERS = "readers/"


@dataclass(kw_only=True)
class _Pin(StoredListing, Stamped):
    stage: str


@dataclass
class _Reader(Stamped):
    stage: str
    max_tries: int
    pin: int


class DatasetVersions:
    def __init__(self, store: Store, folder: PlanFolder, run: Run, *, renewing: bool = False) -> None:
        """When `renewing` one task, the versions are those that the rest of its stage reads."""
        self._renewing = renewing
        self._store = store
        self._folder = folder
        self._run = run
        self._pinned: dict[str, Cached] = {}
        self.sizes: dict[str, int] = {}
        self.notes: list[str] = []
        """For the log."""

    def pinned(self, cached: Cached) -> Cached:
        """The run's version."""
        if cached.url not in self._pinned:
            self._pinned[cached.url] = self.exactly(self._listing(cached.url))
        return self._pinned[cached.url]

    def exactly(self, listing: Listing) -> Cached:
        version = version_id(listing)
        if version not in self.sizes:
            self._store.put(self._folder.listing(version), StoredListing.of(listing).to_bytes())
            self.sizes[version] = listing.size
            self.notes.append(f"The stage reads version {version} of {listing.url}: {listing.describe()}.")
        return Cached.pinned(listing.url, version)

    def _listing(self, url: str) -> Listing:
        run = self._run
        prefix = (
            f"{run_data_folder(run.installation, run.dag_id, run.run_id)}{digest(to_json(locate(url)), 32)}/"
        )
        keys = {entry.key for entry in self._store.entries(prefix)}
        readers = {key for key in keys if key.startswith(prefix + _READERS)}
        own, number = prefix + _READERS + slug(run.stage), len(keys - readers) - 1
        before = find_intact(_Reader, self._store, own) if own in readers else None
        if self._renewing and before:
            return read(_Pin, self._store, f"{prefix}{before.pin:06d}").listing()
        last = find_intact(_Pin, self._store, f"{prefix}{number:06d}") if number >= 0 else None
        if last and self._holds(number, last, before, readers - {own}):
            listing = last.listing()
        else:
            number += 1
            listing = self._pin_anew(url, f"{prefix}{number:06d}", last)
        reader = _Reader(run.stage, run.max_tries, number, clears=run.stamp.clears, started=run.stamp.started)
        self._store.put(own, reader.to_bytes())
        return listing

    def _pin_anew(self, url: str, key: str, last: _Pin | None) -> Listing:
        listing, stamp = pin(url, self._store.open_other), self._run.stamp
        own = _Pin(
            **vars(StoredListing.of(listing)),
            stage=self._run.stage,
            clears=stamp.clears,
            started=stamp.started,
        )
        if not self._store.create(key, own.to_bytes()):
            listing = read(_Pin, self._store, key).listing()
        if last and stamp.clears and version_id(last.listing()) != version_id(listing):
            self.notes.append(
                f"{listing.url} has changed since this run first read it. Stages that were not cleared keep "
                "their results from the earlier version."
            )
        return listing

    def _holds(self, number: int, last: _Pin, before: _Reader | None, others: set[str]) -> bool:
        run = self._run
        no_clear_since = run.stamp.is_same(last)
        if before is None or run.stamp.is_predecessors(before):
            # If all that read it were cleared, they are about to pin anew.
            readers = filter(None, (find_intact(_Reader, self._store, key) for key in others))
            return no_clear_since or any(
                each.pin == number and run.is_planned(each.stage) for each in readers
            )
        if before.max_tries == run.max_tries:
            return True
        # Any clear is counted, so a pin from upstream may belong with this stage's though the count has moved on.
        return before.pin < number and (no_clear_since or last.stage in run.upstream)
