"""One Airflow try of one task, from the watcher's side."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from stagewise.engine.driver import Launch, Sighting
from stagewise.engine.heartbeats import SILENCE_SECONDS, Heartbeats
from stagewise.engine.ledgers.admit import Slot
from stagewise.engine.ledgers.slots import Claim
from stagewise.engine.ledgers.worker_target import WorkerTarget
from stagewise.engine.tasks import steps
from stagewise.engine.tasks.state import Attempt
from stagewise.engine.tasks.task import Task
from stagewise_worker.common.text import count_text, shorten, size_text
from stagewise_worker.protocol.journal import Cause, Record

_REMIND_SECONDS = 300
_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Verdict:
    verdict: str
    cause: str
    message: str


Event = str | int | Verdict
"""A line for the log, the number of an attempt that has new output, or the end."""


class Pursuit:
    """Only the watcher's pass changes it. The trigger takes `events`, and may set `killed`."""

    def __init__(self, task: Task, start_timeout: float, notify: Callable[[], None]) -> None:
        self.task = task
        self.try_number = task.state.try_number
        self.events: deque[Event] = deque(task.state.try_attempts)
        self.killed = False
        self.finished = False
        self.sighting: Sighting | None = None
        self._notify = notify
        self._start_timeout = start_timeout
        self._standing: steps.Standing | None = None
        self._slot: Slot | None = None
        self._attempt = task.state.attempt
        """The attempt that may still hold a slot or a machine. It may be an earlier try's."""
        self._stale = False
        self._log_chunks = 0
        self._yield_asked = False
        self._starting_since: float | None = None
        self._waiting: tuple[str, float, float | None] = "", 0, None

    def claim(self, target: WorkerTarget | None) -> Claim:
        reason, _, said = self._waiting
        waiting = shorten(reason, 200) if said is not None and self.sighting else ""
        return Claim(self.task, self._holds_slot(), self._starting_since, target, waiting)

    def hear_ledger(
        self, standing: steps.Standing, slots: dict[str, Slot], why_waiting: Callable[[], str]
    ) -> bool:
        """Whether the task can now move on."""
        first, self._standing = self._standing is None, standing
        attempt, had = self._attempt, self._slot
        self._slot = slots.get(self.task.ref(attempt.number).id) if attempt else None
        if attempt and attempt.close and self._slot is None and self._has_ended():
            self._attempt, self.sighting = None, None
            return True
        if self._slot and not self._slot["granted"]:
            self._stale |= bool(had and had["granted"])  # Another watcher has seen it end.
            self.wait(why_waiting())
        return first

    def launch(self) -> Launch | None:
        attempt, state = self._attempt, self.task.state
        if attempt is None or state.job is None or self._has_ended():
            return None
        if not (attempt.close or attempt.start or self._may_start()):
            return None
        return Launch(
            self.task.ref(attempt.number),
            self.task.plan,
            state.job,
            attempt.want["memory"],
            attempt.want["at"],
            attempt.want["barren_losses"],
            started=attempt.start is not None,
            stopping=attempt.close is not None,
            vault=self.task.vault,
        )

    def see(self, launch: Launch, sighting: Sighting) -> None:
        if launch.stopping and sighting.state == "ended":
            sighting = Sighting("ended", cause=Cause.STOPPED)
        self.sighting = sighting
        if not (launch.started or launch.stopping) and sighting.state != "ended":
            self.wait(sighting.detail or "the worker to start")
            self._starting_since = 0 if sighting.state == "queued" else self._starting_since or time.time()

    def is_due(self, heartbeats: Heartbeats) -> bool:
        """Whether `advance` has anything to do. It costs no request."""
        state, attempt = self.task.state, self._attempt
        if self._stale or attempt is None:
            ready = self._standing is not None and (self._standing.halted or time.time() >= state.retry_at)
            if not ready and state.retry_at > time.time():
                self.wait(f"retry_delay, until {time.strftime('%H:%M:%S UTC', time.gmtime(state.retry_at))}")
            return bool(self._stale or self.killed or ready or state.ended)
        if attempt.close:
            return False
        marks = heartbeats.running.get(self.task.ref(attempt.number).id, {})
        if marks.get("log", 0) > self._log_chunks:
            self._log_chunks = marks["log"]
            self.emit(attempt.number)
        return (
            marks.get("journal", 0) > self.task.position
            or self._must_yield(attempt)
            or self._reason_to_close(attempt, heartbeats) is not None
        )

    def advance(self, heartbeats: Heartbeats) -> None:
        self._stale = True  # Until this has gone through: a write that raised may have been applied.
        for record in self.task.new_records():
            self._narrate(record)
        state = self.task.state
        if state.try_number != self.try_number:
            self.finish(
                Verdict(steps.RETRY, "superseded", f"Try {state.try_number} has taken this task over.")
            )
        elif attempt := state.open_attempt:
            if closing := self._reason_to_close(attempt, heartbeats):
                return self._append(closing)
            if self._must_yield(attempt):
                self.task.store.create(self.task.ref(attempt.number).yield_flag, b"")
                self._yield_asked = True
        elif self._attempt is None:
            return self._conclude_or_want()
        self._stale = False
        return None

    def wait(self, reason: str) -> None:
        """Say what the task waits for, once that has lasted a moment, and again now and then."""
        now = time.monotonic()
        known, since, said = self._waiting
        if reason != known:
            since, said = (now if said is not None or not known else since), None
        if now - since >= _QUIET_SECONDS and (said is None or now - said >= _REMIND_SECONDS):
            self.emit(f"Waiting for {reason.rstrip('.')}.")
            said = now
        self._waiting = reason, since, said

    def emit(self, event: Event) -> None:
        self.events.append(event)
        self._notify()

    def finish(self, verdict: Verdict) -> None:
        self.finished = True
        self.emit(verdict)

    def _conclude_or_want(self) -> None:
        state = self.task.state
        if state.ended:
            self.finish(Verdict(state.ended["verdict"], state.ended["cause"], state.ended["message"]))
        elif self.killed:
            self.finished = True
        elif self._standing and (
            record := steps.next_record(state, self._standing, self.task.plan.calls, time.time())
        ):
            return self._append(record)
        self._stale = False
        return None

    def _append(self, record: Record) -> None:
        if self.task.append(record):
            self._narrate(record)
            self._stale = False
            if record["kind"] == "end":
                self._conclude_or_want()

    def _narrate(self, record: Record) -> None:
        attempt = self.task.state.attempt
        if attempt is None or self.task.state.try_number != self.try_number:
            return
        if record["kind"] == "want":
            self._attempt, self._slot, self.sighting, self._starting_since = attempt, None, None, None
            self._log_chunks, self._yield_asked, self._waiting = 0, False, ("", 0, None)
        elif record["kind"] == "start":
            self.emit(_started(attempt, record["machine"]))
        elif record["kind"] == "close":
            if attempt.start:
                self.emit(attempt.number)
            if record["cause"] != Cause.FINISHED:
                self.emit(f"The attempt ended ({record['cause']}): {record['detail']}")
            if self.sighting and self.sighting.state == "ended":
                self.sighting = None  # The driver has yet to hear that it should clear up.

    def _reason_to_close(self, attempt: Attempt, heartbeats: Heartbeats) -> Record | None:
        if self.killed:
            return steps.close(Cause.STOPPED, "the task was cleared or marked in Airflow")
        fault = heartbeats.done.get(self.task.ref(attempt.number).id)
        if fault is not None:
            return steps.close(Cause.FATAL if fault else Cause.LOST, fault or "its worker ended")
        if self.sighting and self.sighting.state == "ended":
            return steps.close(self.sighting.cause, self.sighting.detail)
        if attempt.start:
            silent = heartbeats.is_silent(attempt.start["by"])
            return (
                steps.close(Cause.LOST, f"it showed no sign of life for {SILENCE_SECONDS} s")
                if silent
                else None
            )
        return self._reason_not_to_start()

    def _reason_not_to_start(self) -> Record | None:
        if self._slot and self._slot.get("too_large"):
            return steps.close(
                Cause.FATAL,
                "One call needs more than the whole capacity, as last defined. Enlarge it, or ask for less.",
            )
        if self._standing and self._standing.halted:
            return steps.close(Cause.YIELDED, "the stage starts no more calls")
        if self._slot and self._slot["yield"]:
            return steps.close(Cause.YIELDED, "the stage must give up a worker")
        since = self._slot and self._slot["starting_since"]
        if (
            since
            and self.sighting
            and self.sighting.state != "queued"
            and time.time() - since > self._start_timeout
        ):
            return steps.close(
                Cause.EXPIRED,
                f"The task did not start within start_timeout ({self._start_timeout:g} s). "
                f"It was waiting for {self._waiting[0]}.",
            )
        return None

    def _may_start(self) -> bool:
        return bool(self._slot and self._slot["granted"] and not self._slot["yield"])

    def _must_yield(self, attempt: Attempt) -> bool:
        return bool(attempt.start and self._slot and self._slot["yield"] and not self._yield_asked)

    def _has_ended(self) -> bool:
        """The journal is closed, and the driver has cleared up."""
        return self.sighting is not None and self.sighting.cause == Cause.STOPPED

    def _holds_slot(self) -> bool:
        attempt = self._attempt
        if attempt is None or attempt.close is None:
            return attempt is not None
        # A worker closes its own attempt only after its calls have stopped.
        return not (self._has_ended() or attempt.start is None or attempt.start["by"] == attempt.close["by"])


def _started(attempt: Attempt, machine: str) -> str:
    want = attempt.want
    resumed = sum(past["checkpoint"] is not None for past in want["past"].values())
    return (
        f"Running {count_text(len(want['calls']), 'call')} on {machine}"
        + (f" with {size_text(want['memory'])} of memory" if want["memory"] else "")
        + (f", resuming {resumed} from a checkpoint." if resumed else ".")
    )
