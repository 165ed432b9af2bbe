"""Who may run now: the one piece of scheduling that Airflow's pools cannot express.

A slots ledger holds:

- `plans`: by plan id, its `workers`, `owner` and `backfill`, and `halted` if no new call may start.
- `slots`: by attempt id, a request for `cpus` and `gpus`; `granted` and `yield` are set here, and
  `turn`, which numbers the requests that found no room when their turn came.
- `capacity`: the `cpus` and `gpus` that all its plans share, if it belongs to a `Capacity`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise.engine.ledgers.ledger import Sheet

Slot = dict[str, Any]
_RESOURCES = ("cpus", "gpus")
_ROUNDING = 1e-6


def admit(ledger: Sheet) -> None:
    """Grant what fits, and ask holders to yield where a limit or a fair share requires. No grant is taken back."""
    slots = sorted(ledger["slots"].values(), key=_seniority)
    shares = _Shares(ledger, (slot for slot in slots if slot["granted"]))
    waiting = [slot for slot in slots if not slot["granted"] and not is_too_large(ledger, slot)]
    for slot in shares.in_turn(waiting):
        if shares.has_room(slot):
            slot["granted"] = True
            shares.add(slot)
        else:
            slot["turn"] = slot["turn"] or 1 + max(other["turn"] for other in waiting)
            shares.set_aside(slot)
    _ask_to_yield(ledger, slots, [slot for slot in waiting if not slot["granted"]])


def is_too_large(ledger: Sheet, slot: Slot) -> bool:
    """Whether a request exceeds the whole capacity, which may have shrunk since the stage was planned."""
    capacity = ledger["capacity"] or {}
    return any(
        capacity.get(name) is not None and slot[name] > capacity[name] + _ROUNDING for name in _RESOURCES
    )


def _ask_to_yield(ledger: Sheet, slots: list[Slot], waiting: list[Slot]) -> None:
    """Play `admit` forward as if those who yield had left, so that a long batch cannot sit on another's share."""
    shares, staying = _Shares(ledger, ()), []
    for slot in slots:
        if slot["granted"] and not slot["yield"]:
            slot["yield"] = not (shares.is_allowed(slot["plan"]) and shares.has_room(slot))
            if not slot["yield"]:
                shares.add(slot)
                staying.append(slot)
    holding = {ledger["plans"][slot["plan"]]["owner"] for slot in slots if slot["granted"]}
    for slot in shares.in_turn(waiting):
        empty_handed = (owner := ledger["plans"][slot["plan"]]["owner"]) not in holding
        holding.add(owner)
        while not shares.has_room(slot):
            donors = [
                donor
                for donor in reversed(staying)
                if not donor["yield"] and shares.owes(donor, slot, empty_handed)
            ]
            if not donors:
                return
            donor = max(donors, key=shares.precedence)
            donor["yield"] = True
            shares.add(donor, -1)
        shares.add(slot)


def _seniority(slot: Slot) -> tuple[bool, float, float]:
    return not slot["retry"], slot["turn"] or math.inf, slot["since"]


class _Shares:
    """Who holds how much."""

    def __init__(self, ledger: Sheet, holders: Iterable[Slot]) -> None:
        capacity = ledger["capacity"] or {}
        self._plans = ledger["plans"]
        self._limits = {name: capacity[name] for name in _RESOURCES if capacity.get(name) is not None}
        self._free = dict(self._limits)
        self._held: dict[tuple[str, str], float] = defaultdict(float)
        self._workers: Counter[str] = Counter()
        self._blocked: set[str] = set()
        for slot in holders:
            self.add(slot)

    def add(self, slot: Slot, sign: int = 1) -> None:
        self._workers[slot["plan"]] += sign
        for name in self._limits:
            self._free[name] -= sign * slot[name]
            self._held[self._plans[slot["plan"]]["owner"], name] += sign * slot[name]

    def set_aside(self, slot: Slot) -> None:
        """Its turn has come, so keep room for it: smaller requests would starve it otherwise."""
        self._blocked.add(slot["plan"])
        for name in self._limits:
            self._free[name] -= slot[name]

    def has_room(self, slot: Slot) -> bool:
        return all(not slot[name] or slot[name] <= free + _ROUNDING for name, free in self._free.items())

    def is_allowed(self, plan_id: str) -> bool:
        plan = self._plans[plan_id]
        return (
            not plan["halted"] and plan_id not in self._blocked and self._workers[plan_id] < plan["workers"]
        )

    def in_turn(self, requests: Iterable[Slot]) -> Iterator[Slot]:
        """The owner who holds least; then retries, then the oldest request, with backfills last."""
        queues: dict[str, deque[Slot]] = defaultdict(deque)
        for slot in requests:
            queues[slot["plan"]].append(slot)
        while heads := [queue[0] for id, queue in queues.items() if queue and self.is_allowed(id)]:
            first = min(heads, key=lambda slot: (*self.precedence(slot), *_seniority(slot)))
            yield queues[first["plan"]].popleft()

    def precedence(self, slot: Slot) -> tuple[float, bool]:
        return self._share(slot), self._plans[slot["plan"]]["backfill"]

    def owes(self, holder: Slot, waiter: Slot, empty_handed: bool) -> bool:
        """Whether the holder should make way. Owners who cannot all fit take turns, a call at a time."""
        if not any(holder[name] and waiter[name] > free + _ROUNDING for name, free in self._free.items()):
            return False
        holding, waiting = self._plans[holder["plan"]], self._plans[waiter["plan"]]
        if holding["owner"] == waiting["owner"]:
            return bool(holding["backfill"] and not waiting["backfill"])
        return (empty_handed and holder["started"]) or self._share(holder, -1) >= self._share(waiter, +1)

    def _share(self, slot: Slot, sign: int = 0) -> float:
        """The largest part of any resource that the slot's owner holds, with or without the slot."""
        owner = self._plans[slot["plan"]]["owner"]
        parts = (
            (self._held[owner, name] + sign * slot[name]) / limit
            for name, limit in self._limits.items()
            if limit
        )
        return round(max(parts, default=0), 6)
