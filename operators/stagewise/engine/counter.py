"""Keeps one watcher's trackers of a plan in step with that plan's progress ledger."""

from __future__ import annotations

from stagewise.engine.ledgers import progress
from stagewise.engine.ledgers.ledger import Ledger
from stagewise.engine.ledgers.worker_target import read_target
from stagewise.engine.tracker import Tracker
from stagewise_worker.common.clock import Clock
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store

_REREAD_SECONDS = 3
"""With nothing of its own to say, a watcher learns within this time that another has halted the stage."""


class Counter:
    def __init__(self, store: Store, folder: PlanFolder, watcher: str, clock: Clock) -> None:
        self._store, self._folder, self._watcher, self._clock = store, folder, watcher, clock
        self._ledger = Ledger(store, folder.progress, progress.Progress, clock)
        self._due = 0.0

    @property
    def workers(self) -> int:
        return self._ledger.latest.workers

    def update(self, trackers: list[Tracker]) -> bool:
        """Whether another pass should follow at once. Unless it is due, this makes no request for a fixed stage."""
        known, now = self._ledger.latest, self._clock.monotonic()
        elastic = any(each.task.state.job and each.task.state.job.elastic for each in trackers)
        target = read_target(self._store, self._folder) if elastic else None
        waiting = {each.task: each.waiting_for(self._watcher) for each in trackers}
        if not (
            now >= self._due
            or (target and target.at > known.target_at)
            or any(each.needs_progress for each in trackers)
            or any(why not in (None, known.waiting.get(str(task.index), "")) for task, why in waiting.items())
        ):
            return False
        self._due = 0  # Until it is stored.
        stored = self._ledger.update(lambda each: progress.enter(each, waiting, target, self._clock.time()))
        self._due = now + _REREAD_SECONDS if stored else 0
        standing = self._ledger.latest.standing
        return sum(each.hear_progress(standing, stored=bool(stored)) for each in trackers) > 0 or not stored
