"""Frees the slots of attempts whose triggers have gone, for the sake of whoever shares their ledger."""

from __future__ import annotations

from collections.abc import Callable

from stagewise.engine.heartbeats import Heartbeats
from stagewise.engine.ledgers.admit import SlotsLedger
from stagewise.engine.tasks.task import Task
from stagewise_worker.common.clock import Clock
from stagewise_worker.common.errors import Damaged, NotFound
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.protocol.records import Cause, Close
from stagewise_worker.stores.base import Store

_LOOK_SECONDS = 10
_UNSTARTED_SECONDS = 120
_LOOKS_AT_ONCE = 20


class Orphans:
    def __init__(self, store: Store, heartbeats_of: Callable[[str], Heartbeats], clock: Clock) -> None:
        self._clock = clock
        self._store = store
        self._heartbeats_of = heartbeats_of
        self._seen: dict[str, tuple[float, float]] = {}
        self._tasks: dict[str, Task] = {}
        self.freed: set[str] = set()

    def review(self, ledger: SlotsLedger) -> None:
        """Most are taken over by a new trigger within seconds, so none is looked at straight away."""
        found = {id: slot for id, slot in ledger.slots.items() if slot.watcher not in ledger.watchers}
        now = self._clock.monotonic()
        self._seen = {id: self._seen.get(id, (now, now)) for id in found}
        self._tasks = {id: task for id, task in self._tasks.items() if id in found}
        self.freed &= found.keys()
        due = [id for id, (_, looked) in self._seen.items() if now - looked >= _LOOK_SECONDS]
        for id in due[:_LOOKS_AT_ONCE]:
            first = self._seen[id][0]
            self._seen[id] = first, now
            slot, plan = found[id], ledger.plans[found[id].plan]
            try:
                if id not in self._tasks:
                    self._tasks[id] = Task(self._store, PlanFolder(plan.folder), slot.task, clock=self._clock)
                if _is_over(
                    self._tasks[id], slot.number, self._heartbeats_of(plan.installation), now - first
                ):
                    self.freed.add(id)
            except (NotFound, Damaged):
                self.freed.add(id)


def _is_over(task: Task, number: int, heartbeats: Heartbeats, orphaned: float) -> bool:
    task.catch_up()
    attempt = task.state.attempt
    if attempt is None or attempt.number != number:
        return True
    silent = attempt.start is not None and heartbeats.is_silent(attempt.start.by)
    if attempt.close:
        return silent or task.ref(number).id not in heartbeats.running
    if silent:
        return task.append(Close(Cause.LOST, "it stopped showing signs of life"))
    if attempt.start is None and orphaned > _UNSTARTED_SECONDS:
        return task.append(Close(Cause.YIELDED, "no Airflow trigger was watching the attempt"))
    return False
