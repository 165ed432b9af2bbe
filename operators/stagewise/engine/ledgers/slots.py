"""Folds one watcher's requests, releases and counts into a slots ledger. `admit` has its shape."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from stagewise.engine.ledgers.admit import Slot, admit, is_too_large
from stagewise.engine.ledgers.ledger import Ledger, Sheet
from stagewise.engine.ledgers.worker_target import WorkerTarget
from stagewise.engine.tasks.steps import Standing, give_up_limit
from stagewise.engine.tasks.task import Task, load_job, load_plan
from stagewise_worker.common.text import count_text
from stagewise_worker.protocol.documents import Job
from stagewise_worker.protocol.journal import Cause
from stagewise_worker.protocol.layout import PlanFolder, capacity_key
from stagewise_worker.stores.base import Store

EMPTY: Sheet = {"capacity": None, "watchers": {}, "plans": {}, "slots": {}}
_RENEW_SECONDS, _LAPSE_SECONDS = 20, 60
_FORGET_PLAN_SECONDS = 3600
_SAME_CLEAR_SECONDS = 30


@dataclass(frozen=True)
class Claim:
    """What one task needs the ledger to say."""

    task: Task
    holds: bool
    """Its last attempt needs a slot, or still uses one."""
    starting_since: float | None = None
    """When `start_timeout`'s clock started; 0 while it is stopped, and None if this watcher does not know."""
    target: WorkerTarget | None = None
    waiting: str = ""
    """What its granted attempt waits for, to show on the Stages tab."""


def ledger_key(folder: PlanFolder, job: Job) -> str:
    capacity = job.backend.get("capacity")
    return capacity_key(capacity["name"]) if capacity else folder.ledger


def reconcile(ledger: Sheet, watcher: str, claims: list[Claim], freed: Collection[str], now: float) -> None:
    """`freed` are attempts that no watcher follows, and that have been seen to be over."""
    if not claims:
        ledger["watchers"].pop(watcher, None)
    elif now - ledger["watchers"].get(watcher, 0) > _RENEW_SECONDS:
        ledger["watchers"][watcher] = now
    ledger["watchers"] = {id: seen for id, seen in ledger["watchers"].items() if now - seen < _LAPSE_SECONDS}
    for claim in claims:
        _enter_task(ledger, claim.task, now)
        _follow_target(ledger["plans"][claim.task.folder.id], claim.target)
    _drop_unwanted(ledger, watcher, claims, freed)
    for claim in claims:
        if claim.holds:
            _request(ledger, watcher, claim)
    in_use = {slot["plan"] for slot in ledger["slots"].values()} | {claim.task.folder.id for claim in claims}
    for id, plan in list(ledger["plans"].items()):
        if id in in_use:
            _give_up_if_due(plan)
        elif ledger["capacity"] and now - plan["changed"] > _FORGET_PLAN_SECONDS:
            del ledger["plans"][id]
    admit(ledger)


def standing(plan: dict[str, Any]) -> Standing:
    tallies = plan["tasks"].values()
    failed = sum(failed for _, failed, round, _ in tallies if round == plan["round"])
    return Standing(sum(tally[0] for tally in tallies), failed, plan["halted"])


def progress(store: Store, folder: PlanFolder) -> dict[str, int]:
    """How many of a stage's calls are `waiting`, `running` and `done`, from one object."""
    plan = load_plan(store, folder.plan)
    ledger = Ledger(store, ledger_key(folder, load_job(store, plan.job)), EMPTY).read()
    tallies = ledger["plans"].get(folder.id, {"tasks": {}})["tasks"].values()
    done = sum(ok + failed for ok, failed, *_ in tallies)
    running = sum(slot["granted"] and slot["plan"] == folder.id for slot in ledger["slots"].values())
    return {"waiting": max(0, plan.calls - done - running), "running": running, "done": done}


def orphans(ledger: Sheet) -> dict[str, Slot]:
    return {id: slot for id, slot in ledger["slots"].items() if slot["watcher"] not in ledger["watchers"]}


def why_waiting(ledger: Sheet, plan_id: str) -> str:
    plan = ledger["plans"][plan_id]
    granted = [slot for slot in ledger["slots"].values() if slot["granted"]]
    if not ledger["capacity"] or sum(slot["plan"] == plan_id for slot in granted) >= plan["workers"]:
        return f"a free worker: the stage may have {count_text(plan['workers'], 'worker')}"
    holders = sorted(
        {f"{p['owner']} ({p['label']})" for p in (ledger["plans"][slot["plan"]] for slot in granted)}
    )
    return f"room in the capacity {ledger['capacity']['name']!r}, which is held by {', '.join(holders)}"


def _enter_task(ledger: Sheet, task: Task, now: float) -> None:
    state, job = task.state, task.state.job
    assert job is not None and state.opened is not None
    options = {
        "code": job.fingerprint,
        "workers": job.workers,
        "give_up": give_up_limit(job, task.plan.calls),
        "halted": None,
    }
    if task.folder.id not in ledger["plans"]:
        facts = {"label": f"{task.plan.dag_id}.{task.plan.stage}", "owner": task.plan.owner}
        ledger["plans"][task.folder.id] = {
            **facts,
            **options,
            "backfill": task.plan.backfill,
            "round": 0,
            "tasks": {},
        }
    plan = ledger["plans"][task.folder.id]
    before = plan["tasks"].get(str(task.index))
    if before and before[3] < state.epoch:
        # A clear forgives the stage its failures: once, however many tasks were cleared together.
        together = before[2] < plan["round"] and now - plan["changed"] < _SAME_CLEAR_SECONDS
        if not together or plan["code"] != options["code"]:
            plan.update(options, round=plan["round"] + 1)
    tally = [state.successes, len(state.failed), plan["round"], state.epoch]
    if tally != before and not (before and before[3] > state.epoch):
        plan["tasks"][str(task.index)], plan["changed"] = tally, now
    closed = state.attempt.close if state.attempt and state.try_attempts else None
    if closed and closed["cause"] == Cause.FATAL:
        plan["halted"] = plan["halted"] or closed["detail"]
    if capacity := job.backend.get("capacity"):
        # A cleared task defines it anew only if it brings another size than its plan did.
        changed = state.opened["job"] != task.plan.job and capacity != _planned_capacity(task)
        defined = state.opened["at"] if changed else task.plan.created
        if defined > (ledger["capacity"] or {"defined": 0})["defined"]:
            ledger["capacity"] = {**capacity, "defined": defined}


def _planned_capacity(task: Task) -> Any:
    return load_job(task.store, task.plan.job).backend.get("capacity")


def _follow_target(plan: dict[str, Any], target: WorkerTarget | None) -> None:
    # Another watcher may have read a newer one.
    if target and target.at >= plan.get("target_at", 0):
        plan.update(workers=target.allowed, target_at=target.at)


def _drop_unwanted(ledger: Sheet, watcher: str, claims: list[Claim], freed: Collection[str]) -> None:
    # A task wants a new attempt only once its last has stopped, so all below this number are over.
    first_wanted = {
        (claim.task.folder.id, claim.task.index): claim.task.state.attempt.number + (not claim.holds)
        for claim in claims
        if claim.task.state.attempt
    }
    for id, slot in list(ledger["slots"].items()):
        wanted = first_wanted.get((slot["plan"], slot["task"]))
        if wanted is None and slot["watcher"] == watcher:
            slot["watcher"] = None
        lapsed = not slot["granted"] and slot["watcher"] not in ledger["watchers"] and wanted is None
        if lapsed or id in freed or (wanted is not None and slot["number"] < wanted):
            del ledger["slots"][id]


def _request(ledger: Sheet, watcher: str, claim: Claim) -> None:
    task, job, attempt = claim.task, claim.task.state.job, claim.task.state.attempt
    assert job is not None and attempt is not None
    ref = task.ref(attempt.number)
    if ref.id not in ledger["slots"] and not attempt.close:
        ledger["slots"][ref.id] = {
            "plan": task.folder.id,
            "task": task.index,
            "number": attempt.number,
            "cpus": job.cpu,
            "gpus": job.gpus,
            "retry": bool(task.state.history),
            "turn": 0,
            "since": attempt.want["at"],
            "watcher": watcher,
            "granted": attempt.start is not None,
            "yield": False,
            "starting_since": None,
        }
        ledger["plans"][task.folder.id].update(folder=task.folder.path, installation=task.plan.installation)
    if slot := ledger["slots"].get(ref.id):
        if slot["watcher"] not in ledger["watchers"]:
            slot["watcher"] = watcher
        slot["started"] = slot.get("started") or attempt.start is not None
        if slot["watcher"] == watcher:
            slot["waiting"] = claim.waiting if slot["granted"] and not slot["started"] else ""
        if not slot["granted"]:
            slot["too_large"] = is_too_large(ledger, slot)
        if claim.starting_since is not None:
            slot["starting_since"] = claim.starting_since and (slot["starting_since"] or claim.starting_since)


def _give_up_if_due(plan: dict[str, Any]) -> None:
    counts = standing(plan)
    if not plan["halted"] and plan["give_up"] is not None and counts.failed > max(plan["give_up"], counts.ok):
        plan["halted"] = (
            f"The stage gave up: {count_text(counts.failed, 'call')} had failed and {counts.ok:,} succeeded. "
            "Mend the cause and clear the red tasks, or raise give_up_after."
        )
