"""A run's stages with their reports: all that the tab and `status` show."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypedDict

from stagewise.report.reader import StageReader
from stagewise.report.schema import Report, Wait
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import NotFound, StagewiseError
from stagewise_worker.common.text import count_text
from stagewise_worker.protocol.layout import PlanFolder

NO_STAGES = "This run has no stages. Declare one with @stage, and its progress, failures and cost show here."
_UNPLANNED = {
    "pending": "Not started. It is planned once the tasks before it have finished.",
    "planning": "Its plan task is storing the code and the inputs.",
    "failed": "Its plan task failed, so no call ran. That task's log says why.",
    "upstream_failed": "A task before it failed, so no call ran.",
    "skipped": "It was skipped.",
    "removed": "It is no longer in the DAG.",
}
_NO_PLAN = "Its plan task is green, but left no plan. Clear that task, with its downstream."
_SLOW = "The store {} has not answered yet. If this lasts, check that Airflow's API server can reach it."
_HELD_BY_AIRFLOW = {
    "scheduled": "Airflow to start the task, which its pool or the stage's limit on active tasks may delay",
    "none": "Airflow's scheduler",
    "up_for_retry": "Airflow to start its next try",
}

_reader = lru_cache(maxsize=128)(StageReader)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str
    state: str
    place: tuple[StoreAddress, PlanFolder] | None = None
    idle_since: float | None = None
    """When the last of its `run` tasks ended, if `collect` has ended too."""
    task_states: dict[str, int] = field(default_factory=dict)
    red_tasks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    dag_id: str
    run_id: str
    state: str
    stages: list[Stage]


class ShownStage(TypedDict):
    name: str
    state: str
    red_tasks: list[int]
    report: Report | None
    notice: str | None
    complete: bool
    """Reading again would add nothing."""


class Overview(TypedDict):
    dag_id: str
    run_id: str
    state: str
    notice: str | None
    stages: list[ShownStage]


def overview(run: Run, patience: float | None = None) -> Overview:
    """It returns within about `patience` seconds, with whatever has been read by then."""
    deadline = None if patience is None else time.monotonic() + patience
    readers = {stage.name: _reader(*stage.place) for stage in run.stages if stage.place}
    for stage in run.stages:
        if stage.place:
            readers[stage.name].refresh(stage.idle_since)
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "state": run.state,
        "notice": None if run.stages else NO_STAGES,
        "stages": [_described(stage, readers.get(stage.name), deadline) for stage in run.stages],
    }


def _described(stage: Stage, reader: StageReader | None, deadline: float | None) -> ShownStage:
    found = ShownStage(
        name=stage.name, state=stage.state, red_tasks=stage.red_tasks, report=None, notice=None, complete=True
    )
    if not (reader and stage.place):
        return {**found, "notice": _UNPLANNED.get(stage.state, _NO_PLAN)}
    url = stage.place[0].url
    try:
        report = reader.report(None if deadline is None else max(0, deadline - time.monotonic()))
    except NotFound as error:
        return {**found, "notice": str(error)}
    except Exception as error:
        if not isinstance(error, StagewiseError):
            _log.exception("Could not read the stage %s in %s", stage.name, url)
        notice = f"The store {url} cannot be read from here. That does not stop running calls. {error}"
        return {**found, "notice": notice, "complete": False}
    if report is None:
        return {**found, "notice": _SLOW.format(url), "complete": False}
    report["waiting"] = report["waiting"] + [
        Wait(reason=reason, tasks=stage.task_states[state])
        for state, reason in _HELD_BY_AIRFLOW.items()
        if state in stage.task_states
    ]
    complete = not (report["stalled"] or report["unread_tasks"])
    return {**found, "report": report, "notice": _shortfall(report, url), "complete": complete}


def _shortfall(report: Report, url: str) -> str | None:
    if report["stalled"]:
        return _SLOW.format(url) + " These figures are from its last answer."
    if report["unread_tasks"]:
        return f"Still reading {count_text(report['unread_tasks'], 'task')}, so some figures are partial."
    return None
