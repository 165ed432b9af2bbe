"""A task's journal, as Airflow's side reads and writes it."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from functools import lru_cache

from stagewise.engine.tasks import steps
from stagewise.engine.tasks.state import TaskState
from stagewise_worker.common.clock import Clock
from stagewise_worker.common.errors import Damaged
from stagewise_worker.protocol.documents import Job, Plan, load
from stagewise_worker.protocol.journal import Journal
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder
from stagewise_worker.protocol.outcomes import Given
from stagewise_worker.protocol.records import Cause, Close, Open, Record
from stagewise_worker.stores.base import Store
from stagewise_worker.values.secret import Vault


# Neither document ever changes, and every task of a stage needs both.
@lru_cache(maxsize=64)
def load_plan(store: Store, key: str) -> Plan:
    return load(Plan, store, key)


@lru_cache(maxsize=64)
def load_job(store: Store, key: str) -> Job:
    return load(Job, store, key)


class Task:
    def __init__(
        self, store: Store, folder: PlanFolder, index: int, *, keep_values: bool = False, clock: Clock = time
    ) -> None:
        self.store = store
        self.folder = folder
        self.index = index
        self.plan = load_plan(store, folder.plan)
        given = load(list[Given], store, folder.given(index)) if index in self.plan.given else []
        self.state = TaskState(self.plan.calls_of(index), dict(given), keep_values)
        self.vault: Vault | None = None
        """Its job's secrets, once a trigger has decrypted them."""
        self._journal = Journal(store, folder, index, uuid.uuid4().hex[:12], clock=clock)

    @property
    def position(self) -> int:
        return self._journal.position

    def ref(self, number: int) -> AttemptRef:
        return AttemptRef(self.folder, self.index, number)

    def new_records(self) -> Iterator[Record]:
        """Each unread record, once it has been applied to `state`."""
        while record := self._journal.next():
            try:
                self._apply(record)
            except BaseException as error:
                self._journal.position -= 1
                if isinstance(error, ValueError):
                    key = self.folder.record(self.index, self.position)
                    raise Damaged(f"{self.store.url}/{key}", error) from error
                raise
            yield record

    def catch_up(self) -> None:
        for _ in self.new_records():
            pass

    def append(self, record: Record) -> bool:
        """False if the journal has moved on: catch up and decide again."""
        appended = self._journal.append(record)
        if appended:
            self._apply(record)
        return appended

    def open_try(self, airflow: steps.Try) -> bool:
        """Begin a try, ending what an earlier one left running. False if it, or a later one, had begun."""
        job, opened = load_job(self.store, airflow.job), False
        self.catch_up()
        while self.state.try_number < airflow.number:
            if self.state.open_attempt:
                self.append(Close(Cause.STOPPED, f"try {airflow.number} began"))
            else:
                opened = self.append(steps.opening(self.state, airflow, job))
            self.catch_up()
        return opened

    def close_attempt(self, cause: Cause, detail: str) -> bool:
        """Close whichever attempt is open, and say whether one was."""
        while True:
            self.catch_up()
            if not self.state.open_attempt:
                return False
            if self.append(Close(cause, detail)):
                return True

    def _apply(self, record: Record) -> None:
        job = load_job(self.store, record.job) if isinstance(record, Open) else None
        self.state.apply(self.position - 1, record, job)
