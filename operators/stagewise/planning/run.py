"""What a plan needs to know of the Airflow run that it belongs to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stagewise.storage.run_stamp import RunStamp
from stagewise_worker.protocol.layout import runs_folder, stage_path


@dataclass(frozen=True)
class Run:
    installation: str
    dag_id: str
    run_id: str
    stage: str
    values: Mapping[str, Any]
    """By the names in `RUN_VALUES`."""
    owner: str = ""
    backfill: bool = False
    max_calls: int = 1_000_000
    max_map_length: int = 1024
    stamp: RunStamp = field(default_factory=RunStamp)
    upstream: frozenset[str] = frozenset()
    """The stages that this one follows."""
    max_tries: int = 0
    """Of this stage's `plan` task. It changes when that task is cleared, and not when it is retried."""
    is_planned: Callable[[str], bool] = lambda stage: True
    """Whether a stage's `plan` task has succeeded, and has not been cleared since."""

    @property
    def plans_folder(self) -> str:
        return runs_folder(self.installation) + stage_path(self.dag_id, self.run_id, self.stage)
