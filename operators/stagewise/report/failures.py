"""Failed calls, grouped by cause."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stagewise.engine.tasks import steps
from stagewise.engine.tasks.state import TaskState
from stagewise_worker.common.text import shorten

Group = dict[str, Any]
"""A `cause`, its `count`, one `error` and `traceback`, and a few `examples`."""

CAUSES_KEPT = 10
_EXAMPLES_KEPT = 5


def why_unfinished(state: TaskState, index: int) -> dict[str, Any]:
    """The error that stands in the place of a call with no outcome."""
    past, ended = state.history.get(index), state.ended
    if past and past.error:
        return past.error
    if ended and ended["verdict"] == steps.FAILED:
        why = ended["message"].partition(steps.DETAILS)[0]
    else:
        why = "Its task was ended in Airflow, or has not run since the stage was planned."
    return {
        "kind": "unfinished",
        "error": shorten(f"Not finished. {why}", 3000),
        "traceback": "",
        "arguments": "",
    }


def group_of(task: int, index: int, error: dict[str, Any]) -> Group:
    # Messages often differ by a value, so the same exception from the same line is one cause.
    frames = [line for line in error["traceback"].splitlines() if line.lstrip().startswith("File ")]
    return {
        "cause": frames[-1] + error["error"].partition(":")[0] if frames else error["error"],
        "count": 1,
        "error": error["error"],
        "traceback": error["traceback"],
        "examples": [{"call": index, "task": task, "arguments": error["arguments"]}],
    }


def commonest(groups: Iterable[Group]) -> list[Group]:
    merged: dict[str, Group] = {}
    for group in groups:
        known = merged.setdefault(group["cause"], {**group, "count": 0, "examples": []})
        known["count"] += group["count"]
        known["examples"] += group["examples"][: _EXAMPLES_KEPT - len(known["examples"])]
    return sorted(merged.values(), key=lambda group: -group["count"])[:CAUSES_KEPT]
