"""Who may run now: the one piece of scheduling that Airflow's pools cannot express."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stagewise_worker.protocol.codec import Document

_ROUNDING = 1e-6


@dataclass
class Slot:
    """One attempt's request for a worker."""

    plan: str
    task: int
    number: int
    cpus: float
    gpus: int
    since: float
    watcher: str | None
    retry: bool = False
    granted: bool = False
    must_yield: bool = False
    turn: int = 0
    """Numbers the requests that found no room when their turn came."""
    started: bool = False
    starting_since: float | None = None
    """When the clock of `start_timeout` began to run."""

    def needs(self, resource: str) -> float:
        return self.cpus if resource == "cpus" else self.gpus


@dataclass
class Tenant:
    """A plan that holds slots, or asks for them."""

    label: str
    owner: str
    workers: int
    backfill: bool = False
    folder: str = ""
    installation: str = ""


@dataclass
class SharedCapacity:
    name: str
    cpus: float | None
    gpus: int | None
    defined: float = 0


@dataclass
class SlotsLedger(Document):
    """That of one plan, or of all the plans that share a `Capacity`."""

    capacity: SharedCapacity | None = None
    watchers: dict[str, float] = field(default_factory=dict)
    """When each last renewed its requests."""
    plans: dict[str, Tenant] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    """By attempt id."""

    @property
    def limits(self) -> dict[str, float]:
        sizes = {"cpus": self.capacity.cpus, "gpus": self.capacity.gpus} if self.capacity else {}
        return {resource: size for resource, size in sizes.items() if size is not None}


def admit(ledger: SlotsLedger) -> None:
    """Grant what fits, and ask holders to yield where a limit or a fair share requires. No grant is taken back."""
    slots = sorted(ledger.slots.values(), key=_seniority)
    shares = _Shares(ledger, (slot for slot in slots if slot.granted))
    waiting = [slot for slot in slots if not slot.granted and not is_too_large(ledger, slot)]
    for slot in shares.in_turn(waiting):
        if shares.has_room(slot):
            slot.granted = True
            shares.add(slot)
        else:
            slot.turn = slot.turn or 1 + max(other.turn for other in waiting)
            shares.set_aside(slot)
    _ask_to_yield(ledger, slots, [slot for slot in waiting if not slot.granted])


def is_too_large(ledger: SlotsLedger, slot: Slot) -> bool:
    """Whether a request exceeds the whole capacity, which may have shrunk since the stage was planned."""
    return any(slot.needs(name) > limit + _ROUNDING for name, limit in ledger.limits.items())


def _ask_to_yield(ledger: SlotsLedger, slots: list[Slot], waiting: list[Slot]) -> None:
    """Play `admit` forward as if those who yield had left, so that a long batch cannot sit on another's share."""
    shares, staying = _Shares(ledger, ()), []
    for slot in slots:
        if slot.granted and not slot.must_yield:
            slot.must_yield = not (shares.is_allowed(slot.plan) and shares.has_room(slot))
            if not slot.must_yield:
                shares.add(slot)
                staying.append(slot)
    holding = {ledger.plans[slot.plan].owner for slot in slots if slot.granted}
    for slot in shares.in_turn(waiting):
        empty_handed = (owner := ledger.plans[slot.plan].owner) not in holding
        holding.add(owner)
        while not shares.has_room(slot):
            donors = [
                donor
                for donor in reversed(staying)
                if not donor.must_yield and shares.owes(donor, slot, empty_handed)
            ]
            if not donors:
                return
            donor = max(donors, key=shares.precedence)
            donor.must_yield = True
            shares.add(donor, -1)
        shares.add(slot)


def _seniority(slot: Slot) -> tuple[bool, float, float]:
    return not slot.retry, slot.turn or math.inf, slot.since


class _Shares:
    """Who holds how much."""

    def __init__(self, ledger: SlotsLedger, holders: Iterable[Slot]) -> None:
        self._plans = ledger.plans
        self._limits = ledger.limits
        self._free = dict(self._limits)
        self._held: dict[tuple[str, str], float] = defaultdict(float)
        self._workers: Counter[str] = Counter()
        self._blocked: set[str] = set()
        for slot in holders:
            self.add(slot)

    def add(self, slot: Slot, sign: int = 1) -> None:
        self._workers[slot.plan] += sign
        for name in self._limits:
            self._free[name] -= sign * slot.needs(name)
            self._held[self._plans[slot.plan].owner, name] += sign * slot.needs(name)

    def set_aside(self, slot: Slot) -> None:
        """Its turn has come, so keep room for it: smaller requests would starve it otherwise."""
        self._blocked.add(slot.plan)
        for name in self._limits:
            self._free[name] -= slot.needs(name)

    def has_room(self, slot: Slot) -> bool:
        return all(
            not slot.needs(name) or slot.needs(name) <= free + _ROUNDING for name, free in self._free.items()
        )

    def is_allowed(self, plan_id: str) -> bool:
        return plan_id not in self._blocked and self._workers[plan_id] < self._plans[plan_id].workers

    def in_turn(self, requests: Iterable[Slot]) -> Iterator[Slot]:
        """The owner who holds least; then retries, then the oldest request, with backfills last."""
        queues: dict[str, deque[Slot]] = defaultdict(deque)
        for slot in requests:
            queues[slot.plan].append(slot)
        while heads := [queue[0] for id, queue in queues.items() if queue and self.is_allowed(id)]:
            first = min(heads, key=lambda slot: (*self.precedence(slot), *_seniority(slot)))
            yield queues[first.plan].popleft()

    def precedence(self, slot: Slot) -> tuple[float, bool]:
        return self._share(slot), self._plans[slot.plan].backfill

    def owes(self, holder: Slot, waiter: Slot, empty_handed: bool) -> bool:
        """Whether the holder should make way. Owners who cannot all fit take turns, a call at a time."""
        if not any(
            holder.needs(name) and waiter.needs(name) > free + _ROUNDING for name, free in self._free.items()
        ):
            return False
        holding, waiting = self._plans[holder.plan], self._plans[waiter.plan]
        if holding.owner == waiting.owner:
            return holding.backfill and not waiting.backfill
        return (empty_handed and holder.started) or self._share(holder, -1) >= self._share(waiter, +1)

    def _share(self, slot: Slot, sign: int = 0) -> float:
        """The largest part of any resource that the slot's owner holds, with or without the slot."""
        owner = self._plans[slot.plan].owner
        parts = (
            (self._held[owner, name] + sign * slot.needs(name)) / limit
            for name, limit in self._limits.items()
            if limit
        )
        return round(max(parts, default=0), 6)
