"""An elastic stage's last good number of workers. Tasks write it, and watchers read it."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass

from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store, to_json


@dataclass(frozen=True)
class WorkerTarget:
    workers: int
    at: float
    final: bool = False
    """Nothing will refresh it, so it may not pause the stage."""

    @property
    def allowed(self) -> int:
        return max(self.workers, int(self.final))


def read_target(store: Store, folder: PlanFolder) -> WorkerTarget | None:
    found = store.find_intact_json(folder.target)
    return WorkerTarget(**found) if found else None


def write_target(store: Store, folder: PlanFolder, workers: int, *, final: bool) -> None:
    store.put(folder.target, to_json(asdict(WorkerTarget(workers, time.time(), final))))
