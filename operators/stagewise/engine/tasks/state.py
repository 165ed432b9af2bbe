"""What a task's journal adds up to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from stagewise_worker.protocol.documents import Job
from stagewise_worker.protocol.outcomes import CallError, ErrorKind, Outcome, Passed, Ref
from stagewise_worker.protocol.records import (
    Cause,
    Close,
    Data,
    End,
    Evidence,
    Open,
    Record,
    Start,
    Verdict,
    Want,
)


@dataclass
class Attempt:
    number: int
    want: Want
    start: Start | None = None
    close: Close | None = None
    reported: set[int] = field(default_factory=set)
    running: int | None = None

    @property
    def remaining(self) -> list[int]:
        return [index for index in self.want.calls if index not in self.reported]


@dataclass
class CallHistory:
    """A call's attempts since the last clear."""

    attempts: int = 0
    errors: int = 0
    rung: int = 0
    """Its place in the `memory` list."""
    error: CallError | None = None
    failed_in_try: int | None = None


@dataclass
class TaskState:
    calls: range
    given: dict[int, Outcome] = field(default_factory=dict)
    keep_values: bool = False
    """Only `collect` needs the outcomes themselves. Otherwise they are empty."""

    def __post_init__(self) -> None:
        self.outcomes = dict(self.given)
        self.computed_by: dict[int, str] = {}
        """With `keep_values`, the job of each outcome that was not given."""
        self.evidence: dict[int, dict[str, Evidence]] = {}
        """With `keep_values`, by call and subject."""
        self.checkpoints: dict[int, Ref] = {}
        self.opened: Open | None = None
        self.ended: End | None = None
        self.last_verdict: Verdict | None = None
        self.job: Job | None = None
        self.epoch = 0
        """The number of the `Open` record that began the task, or that followed its last clear."""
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
        return self.opened.try_ if self.opened else 0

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
        return len(self.outcomes) - sum(isinstance(outcome, Passed) for outcome in self.given.values())

    def apply(self, number: int, record: Record, job: Job | None = None) -> None:
        """`job` is the one that an `Open` names. A record that cannot be in this place raises `ValueError`."""
        match record, self.attempt:
            case Open() as opened, _:
                self._open(number, opened, job)
            case Want() as want, _:
                self.attempt = Attempt(number, want)
                self.try_attempts.append(number)
            case End() as end, _:
                self.ended, self.last_verdict, self.retry_at = end, end.verdict, end.retry_at
            case Start() as start, Attempt() as attempt:
                attempt.start = start
            case Data() as data, Attempt() as attempt:
                self._data(attempt, data)
            case Close() as close, Attempt() as attempt:
                self._close(attempt, close)
            case _:
                raise ValueError(f"{type(record).__name__} comes before any Want")

    def _open(self, number: int, record: Open, job: Job | None) -> None:
        self.opened, self.ended, self.job, self.try_attempts = record, None, job, []
        if record.clear:
            self.epoch, self.last_verdict = number, None
            self._reset_budgets()
        if record.recompute:
            self.computed_by = {}
            self.outcomes = {index: given for index, given in self.given.items() if isinstance(given, Passed)}
        if record.recompute or record.new_code:
            self.checkpoints = {}
        if record.clear:
            kept = self.outcomes.keys() | self.checkpoints.keys()
            self.evidence = {index: found for index, found in self.evidence.items() if index in kept}

    def _data(self, attempt: Attempt, record: Data) -> None:
        self.checkpoints.update(record.checkpoints)
        for evidence in record.evidence if self.keep_values else ():
            found = self.evidence.setdefault(evidence.call, {})
            # A resumed call has seen what its earlier attempts saw too.
            if evidence.checksum or evidence.subject not in found:
                found[evidence.subject] = evidence
        for finished in record.outcomes:
            self.outcomes[finished.call] = finished.outcome if self.keep_values else ""
            if self.keep_values:
                self.computed_by[finished.call] = attempt.want.job
            self.checkpoints.pop(finished.call, None)
            attempt.reported.add(finished.call)
        for failed in record.errors:
            self._blame(attempt, failed.call, failed.error)
        if record.outcomes or record.checkpoints:
            self.barren_losses = 0
        attempt.running = next(iter(record.running), attempt.running)
        self.counts.update(record.counts)
        self.false_starts = 0

    def _close(self, attempt: Attempt, record: Close) -> None:
        attempt.close, remaining = record, attempt.remaining
        if not remaining or record.cause not in (Cause.LOST, Cause.DIED, Cause.MEMORY):
            return
        if not attempt.start:
            self.false_starts += 1
        elif record.cause is Cause.LOST:
            self.losses.append(f"{attempt.start.machine}: {record.detail}")
            self.barren_losses += 1
            self.history.setdefault(remaining[0], CallHistory()).attempts += 1
        elif len(remaining) > 1 and not attempt.want.careful:
            self.careful = True
        else:
            culprit = next((index for index in remaining if index == attempt.running), remaining[0])
            kind = ErrorKind.MEMORY if record.cause is Cause.MEMORY else ErrorKind.CRASH
            self._blame(attempt, culprit, CallError(kind, record.detail))

    def _blame(self, attempt: Attempt, index: int, error: CallError) -> None:
        attempt.reported.add(index)
        past = self.history.setdefault(index, CallHistory())
        past.attempts += 1
        if error.kind is ErrorKind.MEMORY and self.job and past.rung + 1 < len(self.job.memory):
            past.rung += 1
        else:
            past.errors += 1
            past.error, past.failed_in_try = error, self.try_number
