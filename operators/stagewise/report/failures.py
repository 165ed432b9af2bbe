"""Failed calls, grouped by cause."""

from __future__ import annotations

from collections.abc import Iterable

from stagewise.engine.tasks import steps
from stagewise.engine.tasks.state import TaskState
from stagewise.report.schema import FailureGroup
from stagewise_worker.common.text import shorten
from stagewise_worker.protocol.outcomes import CallError, ErrorKind
from stagewise_worker.protocol.records import Verdict

CAUSES_KEPT = 10
_EXAMPLES_KEPT = 5


def why_unfinished(state: TaskState, index: int) -> CallError:
    """The error that stands in the place of a call with no outcome."""
    past, ended = state.history.get(index), state.ended
    if past and past.error:
        return past.error
    if ended and ended.verdict is Verdict.FAILED:
        why = ended.message.partition(steps.DETAILS)[0]
    else:
        why = "The call's task was ended in Airflow, or has not run since the stage was planned."
    return CallError(ErrorKind.UNFINISHED, shorten(f"Not finished. {why}", 3000))


def group_of(task: int, index: int, error: CallError) -> FailureGroup:
    # Messages often differ by a value, so the same exception from the same line is one cause.
    frames = [line for line in error.traceback.splitlines() if line.lstrip().startswith("File ")]
    return {
        "cause": frames[-1] + error.error.partition(":")[0] if frames else error.error,
        "count": 1,
        "error": error.error,
        "traceback": error.traceback,
        "examples": [{"call": index, "task": task, "arguments": error.arguments}],
    }


def commonest(groups: Iterable[FailureGroup]) -> list[FailureGroup]:
    merged: dict[str, FailureGroup] = {}
    for group in groups:
        known = merged.setdefault(group["cause"], {**group, "count": 0, "examples": []})
        known["count"] += group["count"]
        known["examples"] += group["examples"][: _EXAMPLES_KEPT - len(known["examples"])]
    return sorted(merged.values(), key=lambda group: -group["count"])[:CAUSES_KEPT]
