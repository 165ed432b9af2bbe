"""Pure decisions: which record the trigger appends to a task's journal next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stagewise.engine.tasks.state import CallHistory, TaskState
from stagewise_worker.common.text import count_text, shorten
from stagewise_worker.protocol.documents import Job, tolerated_calls
from stagewise_worker.protocol.journal import Cause, Record
from stagewise_worker.values.blobs import checksum_in

SUCCESS, RETRY, FAILED = "success", "retry", "failed"
DETAILS = "\nIn this task: "
"""Divides what a message says of the stage from what it says of one task."""
MAX_FALSE_STARTS = 20
_FAILURES_NAMED = 5


@dataclass(frozen=True)
class Try:
    """What Airflow says of the try that a trigger serves."""

    number: int
    max_tries: int
    retries: int
    job: str


@dataclass(frozen=True)
class Standing:
    """How the whole stage is doing."""

    ok: int = 0
    failed: int = 0
    halted: str | None = None


def close(cause: str, detail: str) -> Record:
    return {"kind": "close", "cause": cause, "detail": detail}


def opening(state: TaskState, airflow: Try, job: Job) -> Record:
    """The `open` for a new try. Clearing is what changes `max_tries`; a retry leaves it."""
    last = state.opened
    clear = last is not None and (
        last["max_tries"] != airflow.max_tries
        # Lowering `retries` before a clear can bring `max_tries` back to what it was.
        or (last["retries"] != airflow.retries and state.last_verdict in (SUCCESS, FAILED))
    )
    kept = last if last and not clear else {"job": airflow.job, "retries": airflow.retries}
    return {
        "kind": "open",
        "try": airflow.number,
        "max_tries": airflow.max_tries,
        "retries": kept["retries"],
        "job": kept["job"],
        "clear": clear,
        "recompute": clear and state.last_verdict == SUCCESS,
        "new_code": clear and state.job is not None and not _may_resume(state.job, job),
    }


def _may_resume(before: Job, now: Job) -> bool:
    """Whether a checkpoint of one job is good for the other."""
    same = (before.fingerprint, before.env) == (now.fingerprint, now.env)
    # A job from the first release has no environment, only what that was made from.
    same &= before.environment == now.environment if before.environment else before.image == now.image
    checksums = [
        job.shared and {name: checksum_in(ref) for name, ref in job.shared.items()} for job in (before, now)
    ]
    return same and checksums[0] == checksums[1] and not now.runs_in.unknown


def next_record(state: TaskState, standing: Standing, calls: int, now: float) -> Record | None:
    """With no attempt open: a `want`, an `end`, or None while a retry's delay runs. `calls` is the stage's."""
    job, unfinished = state.job, state.unfinished
    assert job is not None
    if not unfinished:
        return _end(SUCCESS, "", f"{count_text(len(state.calls), 'call')} done.")
    if len(state.failed) < len(unfinished) and (interrupted := _interruption(state, job, standing)):
        return interrupted
    if runnable := state.runnable:
        return _want(state, job, runnable, standing, calls) if now >= state.retry_at else None
    if len(state.failed) == len(unfinished):
        return _end(FAILED, "calls", _failures(state, unfinished, "failed"))
    delay = _retry_delay(job, max(state.history[index].errors for index in unfinished))
    return _end(RETRY, "calls", _failures(state, unfinished, f"failed; retrying in {delay:g} s"), now + delay)


def _interruption(state: TaskState, job: Job, standing: Standing) -> Record | None:
    attempt = state.attempt if state.try_attempts else None
    closed = attempt.close if attempt and attempt.close else close(Cause.FINISHED, "")
    if closed["cause"] in (Cause.FATAL, Cause.EXPIRED, Cause.STOPPED):
        return _end(FAILED, closed["cause"], closed["detail"])
    if len(state.losses) > job.preemptions:
        attempts = "".join(f"\n  {number}. {loss}" for number, loss in enumerate(state.losses, 1))
        return _end(
            FAILED,
            Cause.LOST,
            f"The task lost {count_text(len(state.losses), 'machine')}, which is more than "
            f"preemptions={job.preemptions} allows. Raise it, or use steadier machines.{DETAILS}{attempts}",
        )
    if standing.halted:
        own = DETAILS + _failures(state, state.failed, "failed here") if state.failed else ""
        return _end(FAILED, "halted", standing.halted + own)
    if state.false_starts > MAX_FALSE_STARTS:
        cause = (
            f"{state.false_starts} attempts in a row ended before they began. The last: {closed['detail']}"
        )
        return _end(FAILED, Cause.EXPIRED, cause)
    if attempt and attempt.start and attempt.remaining and closed["cause"] == Cause.LOST:
        return _end(
            RETRY,
            Cause.LOST,
            f"Lost the machine {state.losses[-1]}. That is preemption {len(state.losses)} of {job.preemptions}; "
            f"the next try runs {count_text(len(state.unfinished) - len(state.failed), 'unfinished call')}.",
        )
    return None


def _want(state: TaskState, job: Job, runnable: list[int], standing: Standing, calls: int) -> Record:
    fresh = CallHistory()
    rung = min(state.history.get(index, fresh).rung for index in runnable)
    chosen = [index for index in runnable if state.history.get(index, fresh).rung == rung]
    past: dict[str, dict[str, Any]] = {
        str(index): {
            "attempts": state.history.get(index, fresh).attempts,
            "errors": state.history.get(index, fresh).errors,
            "checkpoint": state.checkpoints.get(index),
        }
        for index in chosen
        if index in state.history or index in state.checkpoints
    }
    limit = give_up_limit(job, calls)
    assert state.opened is not None
    return {
        "kind": "want",
        "job": state.opened["job"],
        "calls": chosen,
        "past": past,
        "memory": job.memory[rung] if job.memory else None,
        "careful": state.careful,
        "barren_losses": state.barren_losses,
        "give_up": None if limit is None else [limit, standing.ok, standing.failed],
    }


def give_up_limit(job: Job, calls: int) -> int | None:
    return None if job.give_up_after is None else max(job.give_up_after, tolerated_calls(job.tolerate, calls))


def _retry_delay(job: Job, errors: int) -> float:
    delay: float = job.retry_delay * (job.retry_backoff or 1) ** min(errors - 1, 30)
    return min(delay, job.max_retry_delay or max(job.retry_delay, 86400))


def _failures(state: TaskState, indexes: list[int], verb: str) -> str:
    lines = [f"{count_text(len(indexes), 'call')} of {len(state.calls):,} {verb}:"]
    for index in indexes[:_FAILURES_NAMED]:
        error = state.history[index].error or {}
        lines.append(f"  {call_label(index, error)}: {shorten(error['error'], 600)}")
    return "\n".join(lines + ["  ..."] * (len(indexes) > _FAILURES_NAMED))


def call_label(index: int, error: dict[str, Any]) -> str:
    return f"call {index}" + (f" ({shorten(error['arguments'], 300)})" if error["arguments"] else "")


def _end(verdict: str, cause: str, message: str, retry_at: float = 0) -> Record:
    return {"kind": "end", "verdict": verdict, "cause": cause, "message": message, "retry_at": retry_at}
