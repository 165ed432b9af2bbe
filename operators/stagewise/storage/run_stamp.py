"""Tells a run from an earlier one that had its id and was deleted. Airflow gives a task no other id of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunStamp:
    """A run, as one try of one of its tasks finds it."""

    clears: int = 0
    """How often any of its tasks were cleared."""
    started: float | None = None
    """This changes only with `clears`."""
    first_try: bool = True

    @classmethod
    def of(cls, context: Mapping[str, Any]) -> RunStamp:
        run = context["dag_run"]
        started = run.start_date.timestamp() if run.start_date else None
        return cls(run.clear_number or 0, started, context["ti"].try_number <= 1)

    @property
    def stamp(self) -> dict[str, Any]:
        return {"clears": self.clears, "started": self.started}

    def is_same(self, record: Mapping[str, Any]) -> bool:
        """Whether a stamped record is from this run, with no clear since."""
        return (record.get("clears"), record.get("started")) == (self.clears, self.started)

    def is_predecessors(self, record: Mapping[str, Any]) -> bool:
        """Whether a record of this very task is from an earlier run."""
        clears = record.get("clears", -1)
        return self.first_try or clears > self.clears or (clears == self.clears and not self.is_same(record))
