"""One document that several watchers change, with no leader."""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import tenacity

from stagewise_worker.common.clock import Clock
from stagewise_worker.common.errors import Damaged, NotFound, StoreError, TemporaryError
from stagewise_worker.protocol.codec import Document, decode
from stagewise_worker.stores.base import Store

D = TypeVar("D", bound=Document)


class Ledger(Generic[D]):
    def __init__(self, store: Store, key: str, kind: type[D], clock: Clock = time) -> None:
        self._store = store
        self._key = key
        self._kind = kind
        self._clock = clock
        self._next_write = 0.0
        self.latest = kind()
        """As the last `update` made it, even if that could not be stored."""

    def read(self) -> D:
        return self._fetch()[0]

    def update(self, change: Callable[[D], object]) -> D | None:
        """The document with `change` applied and stored; or None, if that must be asked again in a moment.

        A change may be applied twice, so it must say what should hold rather than what to add.
        """
        document, before, generation = self._fetch()
        change(document)
        self.latest, after = document, document.to_bytes()
        if after == before:
            return document
        if self._clock.monotonic() < self._next_write:
            return None
        stored = self._store.replace(self._key, after, generation)
        # Only a bucket limits the writes of one object. The jitter keeps rival watchers out of step.
        pause = self._store.pace if self._store.pace >= 1 else 0
        self._next_write = self._clock.monotonic() + pause * (1 if stored else random.uniform(0.5, 1.5))
        return document if stored else None

    def insist(self, change: Callable[[D], object], timeout: float = 120) -> D:
        """`update`, for a task that can wait."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda stored: stored is None),
            wait=tenacity.wait_fixed(self._store.pace / 2),
            stop=tenacity.stop_after_delay(timeout),
            retry_error_callback=lambda _: None,
        )
        if (stored := retrying(self.update, change)) is None:
            raise TemporaryError(f"{self._store.url}/{self._key} is changing too fast to be written.")
        return stored

    def _fetch(self) -> tuple[D, bytes, str | None]:
        try:
            data, generation = self._store.read(self._key)
        except NotFound:
            return self._kind(), self._kind().to_bytes(), None
        try:
            return decode(self._kind, json.loads(data), f"{self._store.url}/{self._key}"), data, generation
        except ValueError:  # It says only what holds now, and the watchers will enter that again.
            return self._kind(), b"", generation
        except Damaged as error:  # It is whole, so another version may be relying on it.
            raise StoreError(
                f"{self._store.url}/{self._key} is not a ledger that this stagewise can read. Upgrade "
                "airflow-provider-stagewise here, or delete that object while no stage runs."
            ) from error
