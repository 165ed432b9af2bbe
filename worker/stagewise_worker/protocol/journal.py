"""A task's journal: numbered records that are only ever created, so that two writers cannot both win.

Each record is a JSON object with `kind`, `at` (a Unix time) and `by` (its writer):

- `open` (trigger): an Airflow try begins, with this job.
- `want` (trigger): an attempt at these calls. The record's number is the attempt's.
- `start` (worker): it must directly follow its `want`, or the worker runs nothing.
- `data` (worker): outcomes, errors, checkpoints, and the files outside the store that calls read or published.
- `close` (anyone): the attempt is over, for one of the causes below.
- `end` (trigger): the try's verdict.
"""

from __future__ import annotations

import time
from typing import Any

from stagewise_worker.common.errors import Damaged, NotFound
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store, to_json

Record = dict[str, Any]


class Cause:
    """Why an attempt closed."""

    FINISHED = "finished"
    """Each of its calls ran once."""
    YIELDED = "yielded"
    """It left between calls. The rest need a new attempt, at no cost."""
    LOST = "lost"
    """Its machine went away. Before `start` this is free; after, it spends one of `preemptions`."""
    DIED = "died"
    """A call took the whole container down."""
    MEMORY = "memory"
    """The same, by running out of memory."""
    STOPPED = "stopped"
    """Airflow no longer wants it."""
    EXPIRED = "expired"
    """It did not start within `start_timeout`."""
    FATAL = "fatal"
    """No call of the stage can run until somebody mends something."""


class Journal:
    def __init__(self, store: Store, folder: PlanFolder, task: int, writer: str, position: int = 0) -> None:
        self._store = store
        self._folder = folder
        self._task = task
        self._writer = writer
        self.position = position
        """The number of the first record not yet read."""

    def next(self) -> Record | None:
        key = self._folder.record(self._task, self.position)
        try:
            record = self._store.get_json(key)
        except NotFound:
            return None
        if not isinstance(record, dict) or "kind" not in record:
            raise Damaged(f"{self._store.url}/{key}", "it is not a record")
        self.position += 1
        return record

    def has_more(self) -> bool:
        return self._store.stat(self._folder.record(self._task, self.position)) is not None

    def stamp(self, record: Record) -> Record:
        return {**record, "at": time.time(), "by": self._writer}

    def append(self, stamped: Record) -> bool:
        """False if another writer took the number. After a store fault, call again with the same record."""
        key, data = self._folder.record(self._task, self.position), to_json(stamped)
        ours = self._store.create(key, data) or self._store.get(key) == data
        if ours:
            self.position += 1
        return ours
