"""Everything that one attempt writes to the store."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from stagewise_worker.agent.host import Host
from stagewise_worker.agent.logs import AttemptLog
from stagewise_worker.common.backoff import patiently
from stagewise_worker.common.errors import StoreError
from stagewise_worker.protocol.journal import Journal
from stagewise_worker.protocol.layout import AttemptRef
from stagewise_worker.protocol.news import Written
from stagewise_worker.protocol.outcomes import Blob, CallError, Outcome, Ref
from stagewise_worker.protocol.records import (
    Cause,
    Checkpoint,
    Close,
    Data,
    Evidence,
    Failed,
    Finished,
    Record,
    Start,
)
from stagewise_worker.values.blobs import BlobWriter

_LONG_CALL = 1.0
_GROUP_SECONDS = 2.0


class Fenced(Exception):
    """Somebody else has closed the attempt, so nothing more that it does can count."""


class Recorder:
    def __init__(self, host: Host, attempt: AttemptRef) -> None:
        self._host = host
        self._attempt = attempt
        self._journal = Journal(
            host.store, attempt.folder, attempt.task, host.settings.process, attempt.number + 1
        )
        self.blobs = BlobWriter(self._put, attempt.blob)
        self.log = AttemptLog(
            lambda name, data: self._put(attempt.log(name), data),
            f"{host.store.url}/{attempt.log('')}",
            host.mask,
        )
        self._pending: Data | None = None
        self._pending_since = 0.0
        self._superseded: list[str] = []
        self._logged = self._looked = time.monotonic()
        self._announced = Written()

    def start(self) -> None:
        self._append(Start(self._host.settings.machine, os.cpu_count()))
        self._announce()

    def outcome(self, index: int, outcome: Outcome, began: float, cpu: float, peak: int) -> None:
        seconds = round(time.time() - began, 4)
        self._next().outcomes.append(Finished(index, outcome, round(began, 3), seconds, round(cpu, 4), peak))
        if seconds >= _LONG_CALL:
            self.flush()

    def error(self, index: int, error: CallError, began: float) -> None:
        seconds = round(time.time() - began, 4)
        self._next().errors.append(Failed(index, error, round(began, 3), seconds))
        if seconds >= _LONG_CALL:
            self.flush()

    def checkpoint(self, index: int, ref: Ref) -> None:
        self._next().checkpoints.append(Checkpoint(index, ref))
        self.flush()

    def supersede(self, checkpoint: Ref | None) -> None:
        """Delete a checkpoint once the next record, which replaces it, is stored. A pack may hold more than it."""
        if isinstance(checkpoint, Blob) and not checkpoint.key.endswith(".pack"):
            self._superseded.append(checkpoint.key)

    def evidence(self, index: int, subject: str, version: str | None, checksum: str | None = None) -> None:
        self._next().evidence.append(Evidence(index, subject, version, checksum))

    def count(self, **increments: int) -> None:
        """Add to the figures in the stage's summary."""
        counts = self._next().counts
        for name, increment in increments.items():
            counts[name] = counts.get(name, 0) + increment

    def running(self, index: int) -> None:
        """Name a call before it runs, so that it can be blamed if the whole container dies."""
        self._next().running = [index]
        self.flush()

    def tick(self) -> None:
        """Do whatever is due."""
        now, pace = time.monotonic(), self._host.store.pace
        if self._pending and now - self._pending_since >= _GROUP_SECONDS:
            self.flush()
        if now - self._logged >= max(0.5, 3 * pace):
            self._flush_log()
            self._announce()
        if now - self._looked >= 15 * pace:
            self.check_fence()

    def check_fence(self) -> None:
        self._looked = time.monotonic()
        if patiently(self._journal.has_more):
            raise Fenced

    def flush(self) -> None:
        if self._pending:
            self._flush_log()
            self.blobs.flush()
            self._append(self._pending)
            self._pending = None
            self._announce()
            while self._superseded:
                with suppress(StoreError):
                    self._host.store.delete(self._superseded.pop())

    def close(self, cause: Cause, detail: str) -> None:
        self.flush()
        self.log.flush(last=True)
        self._append(Close(cause, self._host.mask(detail)))

    def _next(self) -> Data:
        if self._pending is None:
            self._pending, self._pending_since = Data(), time.monotonic()
        return self._pending

    def _flush_log(self) -> None:
        self._logged = time.monotonic()
        self.log.flush()

    def _announce(self) -> None:
        marks = Written(self._journal.position, self.log.chunks)
        if marks != self._announced:
            self._announced = marks
            self._host.heartbeat.report(self._attempt.id, marks)

    def _append(self, record: Record) -> None:
        if not patiently(lambda: self._journal.append(record)):
            raise Fenced
        self._looked = time.monotonic()

    def _put(self, key: str, data: bytes | Path) -> None:
        patiently(lambda: self._host.store.put(key, data))
