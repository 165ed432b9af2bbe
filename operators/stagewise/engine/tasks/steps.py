"""Pure decisions: which record the trigger appends to a task's journal next."""

from __future__ import annotations

from dataclasses import dataclass

from stagewise.engine.tasks.state import CallHistory, TaskState
from stagewise_worker.common.errors import StagewiseError
from stagewise_worker.common.text import count_text, shorten
from stagewise_worker.protocol.documents import Job, tolerated_calls
from stagewise_worker.protocol.records import Cause, Close, End, GiveUp, Open, Past, Verdict, Want, Why
from stagewise_worker.values.blobs import checksum_in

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


def opening(state: TaskState, airflow: Try, job: Job) -> Open:
    """The `Open` for a new try. Clearing is what changes `max_tries`; a retry leaves it."""
    last = state.opened
    clear = last is not None and (
        last.max_tries != airflow.max_tries
        # Lowering `retries` before a clear can bring `max_tries` back to what it was.
        or (last.retries != airflow.retries and state.last_verdict in (Verdict.SUCCESS, Verdict.FAILED))
    )
    kept = last if last and not clear else airflow
    return Open(
        airflow.number,
        airflow.max_tries,
        kept.retries,
        kept.job,
        clear=clear,
        recompute=clear and state.last_verdict is Verdict.SUCCESS,
        new_code=clear and state.job is not None and not _may_resume(state.job, job),
    )


def superseded(state: TaskState) -> End:
    """For a try that is no longer the task's latest. It is not stored."""
    return End(Verdict.RETRY, Why.SUPERSEDED, f"Try {state.try_number} has taken this task over.")


def after_fault(error: Exception) -> End:
    """For a try that cannot go on. It is not stored, and running calls go on."""
    lasting = isinstance(error, StagewiseError) and not error.retryable
    return End(Verdict.FAILED if lasting else Verdict.RETRY, Why.STORE, str(error) or repr(error))


def _may_resume(before: Job, now: Job) -> bool:
    """Whether a checkpoint of one job is good for the other."""
    same = (before.fingerprint, before.env) == (now.fingerprint, now.env)
    # A job of format 1 has no environment, only what that was made from.
    same &= before.environment == now.environment if before.environment else before.image == now.image
    checksums = [
        job.shared and {name: checksum_in(ref) for name, ref in job.shared.items()} for job in (before, now)
    ]
    return same and checksums[0] == checksums[1] and not now.runs_in.unknown


def next_record(state: TaskState, standing: Standing, calls: int, now: float) -> Want | End | None:
    """With no attempt open: a `Want`, an `End`, or None while a retry's delay runs. `calls` is the stage's."""
    job, unfinished = state.job, state.unfinished
    assert job is not None
    if not unfinished:
        return End(Verdict.SUCCESS, Why.NONE, f"{count_text(len(state.calls), 'call')} done.")
    if len(state.failed) < len(unfinished) and (interrupted := _interruption(state, job, standing)):
        return interrupted
    if runnable := state.runnable:
        return _want(state, job, runnable, standing, calls) if now >= state.retry_at else None
    if len(state.failed) == len(unfinished):
        return End(Verdict.FAILED, Why.CALLS, _failures(state, unfinished, "failed"))
    delay = _retry_delay(job, max(state.history[index].errors for index in unfinished))
    return End(
        Verdict.RETRY,
        Why.CALLS,
        _failures(state, unfinished, f"failed; retrying in {delay:g} s"),
        now + delay,
    )


def _interruption(state: TaskState, job: Job, standing: Standing) -> End | None:
    attempt = state.attempt if state.try_attempts else None
    closed = attempt.close if attempt and attempt.close else Close(Cause.FINISHED)
    if closed.cause in (Cause.FATAL, Cause.EXPIRED, Cause.STOPPED):
        return End(Verdict.FAILED, Why(closed.cause), closed.detail)
    if len(state.losses) > job.preemptions:
        attempts = "".join(f"\n  {number}. {loss}" for number, loss in enumerate(state.losses, 1))
        return End(
            Verdict.FAILED,
            Why.LOST,
            f"The task lost {count_text(len(state.losses), 'machine')}, which is more than "
            f"preemptions={job.preemptions} allows. Raise it, or use steadier machines.{DETAILS}{attempts}",
        )
    if standing.halted:
        own = DETAILS + _failures(state, state.failed, "failed here") if state.failed else ""
        return End(Verdict.FAILED, Why.HALTED, standing.halted + own)
    if state.false_starts > MAX_FALSE_STARTS:
        cause = (
            f"{state.false_starts} attempts in a row ended before their worker started. "
            f"The last reason: {closed.detail}"
        )
        return End(Verdict.FAILED, Why.EXPIRED, cause)
    if attempt and attempt.start and attempt.remaining and closed.cause == Cause.LOST:
        return End(
            Verdict.RETRY,
            Why.LOST,
            f"Lost the machine {state.losses[-1]}. That is preemption {len(state.losses)} of {job.preemptions}; "
            f"the next try runs {count_text(len(state.unfinished) - len(state.failed), 'unfinished call')}.",
        )
    return None


def _want(state: TaskState, job: Job, runnable: list[int], standing: Standing, calls: int) -> Want:
    fresh = CallHistory()
    rung = min(state.history.get(index, fresh).rung for index in runnable)
    chosen = {index: past for index in runnable if (past := state.history.get(index, fresh)).rung == rung}
    limit = give_up_limit(job, calls)
    assert state.opened is not None
    return Want(
        state.opened.job,
        list(chosen),
        past={
            str(index): Past(past.attempts, past.errors, state.checkpoints.get(index))
            for index, past in chosen.items()
            if past is not fresh or index in state.checkpoints
        },
        memory=job.memory[rung] if job.memory else None,
        careful=state.careful,
        barren_losses=state.barren_losses,
        give_up=None if limit is None else GiveUp(limit, standing.ok, standing.failed),
    )


def give_up_limit(job: Job, calls: int) -> int | None:
    return None if job.give_up_after is None else max(job.give_up_after, tolerated_calls(job.tolerate, calls))


def _retry_delay(job: Job, errors: int) -> float:
    delay: float = job.retry_delay * (job.retry_backoff or 1) ** min(errors - 1, 30)
    return min(delay, job.max_retry_delay or max(job.retry_delay, 86400))


def _failures(state: TaskState, indexes: list[int], verb: str) -> str:
    lines = [f"{count_text(len(indexes), 'call')} of {len(state.calls):,} {verb}:"]
    for index in indexes[:_FAILURES_NAMED]:
        if error := state.history[index].error:
            lines.append(f"  {call_label(index, error.arguments)}: {shorten(error.error, 600)}")
    return "\n".join(lines + ["  ..."] * (len(indexes) > _FAILURES_NAMED))


def call_label(index: int, arguments: str) -> str:
    return f"call {index}" + (f" ({shorten(arguments, 300)})" if arguments else "")
