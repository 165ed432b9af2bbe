"""Enters one watcher's requests and releases in a slots ledger."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from stagewise.engine.ledgers.admit import SharedCapacity, Slot, SlotsLedger, Tenant, admit
from stagewise.engine.tasks.task import Task, load_job
from stagewise_worker.common.text import count_text
from stagewise_worker.protocol.documents import Job
from stagewise_worker.protocol.layout import PlanFolder, capacity_key

_RENEW_SECONDS, _LAPSE_SECONDS = 20, 60


@dataclass(frozen=True)
class Claim:
    """What one task needs the ledger to say."""

    task: Task
    holds: bool
    """Its last attempt needs a slot, or still uses one."""
    workers: int
    """How many its stage may have."""
    starting_since: float | None = None
    """When `start_timeout`'s clock started; 0 while it is stopped, and None if this watcher does not know."""


def ledger_key(folder: PlanFolder, job: Job) -> str:
    capacity = job.backend.get("capacity")
    return capacity_key(capacity["name"]) if capacity else folder.ledger


def reconcile(
    ledger: SlotsLedger, watcher: str, claims: list[Claim], freed: Collection[str], now: float
) -> None:
    """`freed` are attempts that no watcher follows, and that have been seen to be over."""
    if not claims:
        ledger.watchers.pop(watcher, None)
    elif now - ledger.watchers.get(watcher, 0) > _RENEW_SECONDS:
        ledger.watchers[watcher] = now
    ledger.watchers = {id: seen for id, seen in ledger.watchers.items() if now - seen < _LAPSE_SECONDS}
    _drop_unwanted(ledger, watcher, claims, freed)
    for claim in claims:
        _define_capacity(ledger, claim.task)
        if claim.holds:
            _request(ledger, watcher, claim)
    for claim in {claim.task.folder: claim for claim in claims}.values():
        folder, plan = claim.task.folder, claim.task.plan
        ledger.plans[folder.id] = Tenant(
            f"{plan.dag_id}.{plan.stage}",
            plan.owner,
            claim.workers,
            plan.backfill,
            folder.path,
            plan.installation,
        )
    in_use = {slot.plan for slot in ledger.slots.values()}
    ledger.plans = {id: tenant for id, tenant in ledger.plans.items() if id in in_use}
    admit(ledger)


def why_waiting(ledger: SlotsLedger, plan_id: str) -> str:
    workers = ledger.plans[plan_id].workers
    holders = [ledger.plans[slot.plan] for slot in ledger.slots.values() if slot.granted]
    if not ledger.capacity or sum(holder is ledger.plans[plan_id] for holder in holders) >= workers:
        return f"a free worker: the stage may have {count_text(workers, 'worker')}"
    names = sorted({f"{holder.owner} ({holder.label})" for holder in holders})
    return f"room in the capacity {ledger.capacity.name!r}, which is held by {', '.join(names)}"


def _define_capacity(ledger: SlotsLedger, task: Task) -> None:
    """The newest definition counts. A cleared task gives one only if it brings another size than its plan did."""
    job, opened = task.state.job, task.state.opened
    if job and opened and (capacity := job.backend.get("capacity")):
        is_planned = opened.job == task.plan.job
        is_planned = is_planned or capacity == load_job(task.store, task.plan.job).backend.get("capacity")
        defined = task.plan.created if is_planned else opened.at
        if ledger.capacity is None or defined > ledger.capacity.defined:
            ledger.capacity = SharedCapacity(**capacity, defined=defined)


def _drop_unwanted(ledger: SlotsLedger, watcher: str, claims: list[Claim], freed: Collection[str]) -> None:
    # A task wants a new attempt only once its last has stopped, so all below this number are over.
    first_wanted = {
        (claim.task.folder.id, claim.task.index): claim.task.state.attempt.number + (not claim.holds)
        for claim in claims
        if claim.task.state.attempt
    }
    for id, slot in list(ledger.slots.items()):
        wanted = first_wanted.get((slot.plan, slot.task))
        if wanted is None and slot.watcher == watcher:
            slot.watcher = None
        lapsed = not slot.granted and slot.watcher not in ledger.watchers and wanted is None
        if lapsed or id in freed or (wanted is not None and slot.number < wanted):
            del ledger.slots[id]


def _request(ledger: SlotsLedger, watcher: str, claim: Claim) -> None:
    task, job, attempt = claim.task, claim.task.state.job, claim.task.state.attempt
    assert job is not None and attempt is not None
    id, started = task.ref(attempt.number).id, attempt.start is not None
    if id not in ledger.slots and not attempt.close:
        slot = Slot(task.folder.id, task.index, attempt.number, job.cpu, job.gpus, attempt.want.at, watcher)
        ledger.slots[id], slot.retry, slot.granted = slot, bool(task.state.history), started
    if held := ledger.slots.get(id):
        held.watcher = held.watcher if held.watcher in ledger.watchers else watcher
        held.started |= started
        if claim.starting_since is not None:
            held.starting_since = claim.starting_since and (held.starting_since or claim.starting_since)
