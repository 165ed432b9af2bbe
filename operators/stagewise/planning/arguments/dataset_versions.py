"""Which version of each `Cached` dataset a run reads.

A run's pins of one URL are numbered listings, each written once. The last one counts. Beside them, each stage
notes which it took, and that is how a retried `plan` is told from a cleared one. A run that is deleted and made
again finds the first one's pins, and knows them by their start.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stagewise_worker.data.listing import Listing, locate
from stagewise_worker.data.references import Cached
from stagewise_worker.data.versions import ListingJson, listing_from_json, listing_to_json, pin, version_id
from stagewise_worker.protocol.layout import PlanFolder, digest, run_data_folder, slug
from stagewise_worker.stores.base import Store, to_json

if TYPE_CHECKING:
    from stagewise.planning.run import Run

_READERS = "readers/"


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
            self._store.put(self._folder.listing(version), to_json(listing_to_json(listing)))
            self.sizes[version] = listing.size
            self.notes.append(f"It reads version {version} of {listing.url}: {listing.describe()}.")
        return Cached.pinned(listing.url, version)

    def _listing(self, url: str) -> Listing:
        run = self._run
        prefix = (
            f"{run_data_folder(run.installation, run.dag_id, run.run_id)}{digest(to_json(locate(url)), 32)}/"
        )
        keys = {entry.key for entry in self._store.entries(prefix)}
        readers = {key for key in keys if key.startswith(prefix + _READERS)}
        own, number = prefix + _READERS + slug(run.stage), len(keys - readers) - 1
        before = self._store.find_intact_json(own) if own in readers else None
        if self._renewing and before:
            return listing_from_json(self._store.get_json(f"{prefix}{before['pin']:06d}"))
        last = self._store.find_intact_json(f"{prefix}{number:06d}") if number >= 0 else None
        if last and self._holds(number, last, before, readers - {own}):
            listing = listing_from_json(last)
        else:
            number += 1
            listing = self._pin_anew(url, f"{prefix}{number:06d}", last)
        self._store.put(
            own, to_json({**run.life.stamp, "stage": run.stage, "max_tries": run.max_tries, "pin": number})
        )
        return listing

    def _pin_anew(self, url: str, key: str, last: ListingJson | None) -> Listing:
        listing = pin(url, self._store.open_other)
        record = {**listing_to_json(listing), **self._run.life.stamp, "stage": self._run.stage}
        if not self._store.create(key, to_json(record)):
            listing = listing_from_json(self._store.get_json(key))
        if last and self._run.life.clears and version_id(listing_from_json(last)) != version_id(listing):
            self.notes.append(
                f"{listing.url} has changed since this run first read it. Stages that were not cleared keep "
                "their results from the earlier version."
            )
        return listing

    def _holds(
        self, number: int, record: dict[str, Any], before: dict[str, Any] | None, others: set[str]
    ) -> bool:
        run = self._run
        no_clear_since = run.life.is_same(record)
        if before is None or run.life.is_predecessors(before):
            # If all that read it were cleared, they are about to pin anew.
            readers = filter(None, map(self._store.find_intact_json, others))
            return no_clear_since or any(o["pin"] == number and run.is_planned(o["stage"]) for o in readers)
        if before["max_tries"] == run.max_tries:
            return True
        # Any clear is counted, so a pin from upstream may belong with this stage's though the count has moved on.
        return before["pin"] < number and (no_clear_since or record["stage"] in run.upstream)
