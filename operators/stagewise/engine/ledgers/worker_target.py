"""An elastic stage's last good number of workers. Tasks write it, and watchers read it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from stagewise_worker.protocol.codec import Document, find_intact
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store


@dataclass(frozen=True)
class WorkerTarget(Document):
    workers: int
    at: float
    final: bool = False
    """Nothing will refresh it, so it may not pause the stage."""

    @property
    def allowed(self) -> int:
        return max(self.workers, int(self.final))


def read_target(store: Store, folder: PlanFolder) -> WorkerTarget | None:
    return find_intact(WorkerTarget, store, folder.target)


def write_target(store: Store, folder: PlanFolder, workers: int, *, final: bool) -> None:
    store.put(folder.target, WorkerTarget(workers, time.time(), final).to_bytes())
