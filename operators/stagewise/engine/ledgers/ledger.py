"""One JSON object that several watchers change, with no leader."""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable
from typing import Any

from stagewise_worker.common.errors import NotFound, StoreUnavailable
from stagewise_worker.stores.base import Store, to_json

Sheet = dict[str, Any]


class Ledger:
    def __init__(self, store: Store, key: str, empty: Sheet) -> None:
        self._store = store
        self._key = key
        self._empty = to_json(empty)
        self._next_write = 0.0

    def read(self) -> Sheet:
        return self._fetch()[0]

    def update(self, change: Callable[[Sheet], None]) -> Sheet | None:
        """The sheet with `change` applied and stored; or None, if that must be asked again in a moment.

        A change may be applied twice, so it must say what should hold rather than what to add.
        """
        sheet, before, generation = self._fetch()
        change(sheet)
        after = to_json(sheet)
        if after == before:
            return sheet
        if time.monotonic() < self._next_write:
            return None
        stored = self._store.replace(self._key, after, generation)
        # Only a bucket limits the writes of one object. The jitter keeps rival watchers out of step.
        pause = self._store.pace if self._store.pace >= 1 else 0
        self._next_write = time.monotonic() + pause * (1 if stored else random.uniform(0.5, 1.5))
        return sheet if stored else None

    def insist(self, change: Callable[[Sheet], None], timeout: float = 120) -> Sheet:
        """`update`, for a task that can wait."""
        deadline = time.monotonic() + timeout
        while (sheet := self.update(change)) is None:
            if time.monotonic() > deadline:
                raise StoreUnavailable(f"{self._store.url}/{self._key} is changing too fast to be written.")
            time.sleep(self._store.pace / 2)
        return sheet

    def _fetch(self) -> tuple[Sheet, bytes, str | None]:
        try:
            data, generation = self._store.read(self._key)
        except NotFound:
            return json.loads(self._empty), self._empty, None
        try:
            return json.loads(data), data, generation
        except ValueError:  # It says only what holds now, and the watchers will enter that again.
            return json.loads(self._empty), b"", generation
