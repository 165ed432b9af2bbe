"""What a task's journal adds up to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from stagewise_worker.protocol.documents import Job, Outcome, Ref
from stagewise_worker.protocol.journal import Cause, Record

Evidence = dict[str, tuple[str | None, str | None]]
"""By URL, the version that a call saw or left there, and its checksum if the call published it."""


@dataclass
class Attempt:
    number: int
    want: Record
    start: Record | None = None
    close: Record | None = None
    reported: set[int] = field(default_factory=set)
    running: int | None = None

    @property
    def remaining(self) -> list[int]:
        return [index for index in self.want["calls"] if index not in self.reported]


@dataclass
class CallHistory:
    """A call's attempts since the last clear."""

    attempts: int = 0
    errors: int = 0
    rung: int = 0
    """Its place in the `memory` list."""
    error: dict[str, Any] | None = None
    failed_in_try: int | None = None


@dataclass
class TaskState:
    calls: range
    given: dict[int, Outcome] = field(default_factory=dict)
    keep_values: bool = False
    """Only `collect` needs the outcomes themselves. Otherwise they are None."""

    def __post_init__(self) -> None:
        self.outcomes: dict[int, Any] = dict(self.given)
        self.computed_by: dict[int, str] = {}
        """With `keep_values`, the job of each outcome that was not given."""
        self.evidence: dict[int, Evidence] = {}
        """With `keep_values`, by call."""
        self.checkpoints: dict[int, Ref] = {}
        self.opened: Record | None = None
        self.ended: Record | None = None
        self.last_verdict: str | None = None
        self.job: Job | None = None
        self.epoch = 0
        """The number of the `open` record that began the task, or that followed its last clear."""
        self.attempt: Attempt | None = None
        self.try_attempts: list[int] = []
        self.counts: Counter[str] = Counter()
        """Whatever workers have counted, such as cache hits."""
        self._reset_budgets()

    def _reset_budgets(self) -> None:
        self.history: dict[int, CallHistory] = {}
        self.losses: list[str] = []
        self.barren_losses = 0
        """Losses in a row with nothing stored between them."""
        self.false_starts = 0
        self.careful = False
        self.retry_at = 0.0

    @property
    def try_number(self) -> int:
        return int(self.opened["try"]) if self.opened else 0

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempt if self.attempt and not self.attempt.close else None

    @property
    def unfinished(self) -> list[int]:
        return [index for index in self.calls if index not in self.outcomes]

    @property
    def failed(self) -> list[int]:
        """Calls with no retry left."""
        retries = self.job.retries if self.job else 0
        return sorted(
            i for i, past in self.history.items() if past.errors > retries and i not in self.outcomes
        )

    @property
    def runnable(self) -> list[int]:
        """Calls that this try still owes one run."""
        skip = {
            *self.failed,
            *(i for i, past in self.history.items() if past.failed_in_try == self.try_number),
        }
        return [index for index in self.unfinished if index not in skip]

    @property
    def successes(self) -> int:
        return len(self.outcomes) - sum(map(_is_passed, self.given.values()))

    def apply(self, number: int, record: Record, job: Job | None = None) -> None:
        """`job` is the one that an `open` record names."""
        kind = record["kind"]
        if kind == "open":
            self._open(number, record, job)
        elif kind == "want":
            self.attempt = Attempt(number, record)
            self.try_attempts.append(number)
        elif kind == "end":
            self.ended, self.last_verdict = record, record["verdict"]
            self.retry_at = record["retry_at"]
        elif self.attempt and kind == "start":
            self.attempt.start = record
        elif self.attempt and kind == "data":
            self._data(self.attempt, record)
        elif self.attempt and kind == "close":
            self._close(self.attempt, record)

    def _open(self, number: int, record: Record, job: Job | None) -> None:
        self.opened, self.ended, self.job, self.try_attempts = record, None, job, []
        if record["clear"]:
            self.epoch, self.last_verdict = number, None
            self._reset_budgets()
        if record["recompute"]:
            self.computed_by = {}
            self.outcomes = {index: outcome for index, outcome in self.given.items() if _is_passed(outcome)}
        if record["recompute"] or record["new_code"]:
            self.checkpoints = {}
        if record["clear"]:
            kept = self.outcomes.keys() | self.checkpoints.keys()
            self.evidence = {index: found for index, found in self.evidence.items() if index in kept}

    def _data(self, attempt: Attempt, record: Record) -> None:
        for index, ref in record.get("checkpoints", ()):
            self.checkpoints[index] = ref
        for index, url, version, checksum in record.get("evidence", ()) if self.keep_values else ():
            found = self.evidence.setdefault(index, {})
            # A resumed call has seen what its earlier attempts saw too.
            if checksum or url not in found:
                found[url] = version, checksum
        for index, outcome, *_ in record.get("outcomes", ()):
            self.outcomes[index] = outcome if self.keep_values else None
            if self.keep_values:
                self.computed_by[index] = attempt.want["job"]
            self.checkpoints.pop(index, None)
            attempt.reported.add(index)
        for index, error, *_ in record.get("errors", ()):
            self._blame(attempt, index, error)
        if "outcomes" in record or "checkpoints" in record:
            self.barren_losses = 0
        attempt.running = record.get("running", [attempt.running])[0]
        self.counts.update(record.get("counts", {}))
        self.false_starts = 0

    def _close(self, attempt: Attempt, record: Record) -> None:
        attempt.close, cause, remaining = record, record["cause"], attempt.remaining
        if not remaining:
            return
        if cause == Cause.LOST and attempt.start:
            self.losses.append(f"{attempt.start['machine']}: {record['detail']}")
            self.barren_losses += 1
            self.history.setdefault(remaining[0], CallHistory()).attempts += 1
        elif cause in (Cause.DIED, Cause.MEMORY) and attempt.start:
            self._container_died(
                attempt, remaining, "memory" if cause == Cause.MEMORY else "crash", record["detail"]
            )
        elif cause in (Cause.LOST, Cause.DIED, Cause.MEMORY):
            self.false_starts += 1

    def _container_died(self, attempt: Attempt, remaining: list[int], kind: str, detail: str) -> None:
        if len(remaining) > 1 and not attempt.want["careful"]:
            self.careful = True
            return
        culprit = attempt.running if attempt.running in remaining else remaining[0]
        assert culprit is not None
        self._blame(attempt, culprit, {"kind": kind, "error": detail, "traceback": "", "arguments": ""})

    def _blame(self, attempt: Attempt, index: int, error: dict[str, Any]) -> None:
        attempt.reported.add(index)
        past = self.history.setdefault(index, CallHistory())
        past.attempts += 1
        if error["kind"] == "memory" and self.job and past.rung + 1 < len(self.job.memory):
            past.rung += 1
        else:
            past.errors += 1
            past.error, past.failed_in_try = error, self.try_number


def _is_passed(outcome: Outcome) -> bool:
    return isinstance(outcome, dict) and "passed" in outcome
