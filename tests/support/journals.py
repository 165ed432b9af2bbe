"""Journals that are written out by hand, for table tests."""

from stagewise.engine.tasks.state import TaskState
from stagewise_worker.protocol.documents import Job
from stagewise_worker.protocol.outcomes import CallError, ErrorKind
from stagewise_worker.protocol.records import (
    Checkpoint,
    Close,
    Data,
    End,
    Failed,
    Finished,
    Open,
    Start,
    Want,
)

STARTED = Start("m")


def job(**options):
    return Job(**{"code": "", "fingerprint": "f", "worker": "", "backend": {}, **options})


def opened(number=1, **flags):
    return Open(number, 9, 9, "job", **flags)


def wanted(*calls, **fields):
    return Want("job", list(calls or range(3)), **fields)


def done(*calls):
    return Data([Finished(call, "value", 0, 0, 0, 0) for call in calls])


def raised(*calls, kind=ErrorKind.ERROR):
    return Data(errors=[Failed(call, CallError(kind, "bad", "", f"x={call}"), 0, 0) for call in calls])


def saved(call):
    return Data(checkpoints=[Checkpoint(call, "half")])


def ran(*data, cause, calls=(), **fields):
    """One whole attempt."""
    return [wanted(*calls, **fields), STARTED, *data, Close(cause, "why")]


def ended(verdict, retry_at=0):
    return End(verdict, "", "", retry_at)


def state_of(records, given=None, **options):
    """Of a task with three calls, whose first try has begun."""
    state = TaskState(range(3), given or {})
    for number, record in enumerate([opened(), *records]):
        state.apply(number, record, job(**options))
    return state
