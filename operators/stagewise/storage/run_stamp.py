"""Tells a run from an earlier one that had its id and was deleted. Airflow gives a task no other id of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stagewise_worker.protocol.codec import Document


@dataclass(kw_only=True)
class Stamped(Document):
    """A document that says which run wrote it."""

    clears: int = -1
    """How often any of the run's tasks had been cleared."""
    started: float | None = None
    """This changes only with `clears`."""


@dataclass(frozen=True)
class RunStamp:
    """A run, as one try of one of its tasks finds it."""

    clears: int = 0
    started: float | None = None
    first_try: bool = True

    @classmethod
    def of(cls, context: Mapping[str, Any]) -> RunStamp:
        run = context["dag_run"]
        started = run.start_date.timestamp() if run.start_date else None
        return cls(run.clear_number or 0, started, context["ti"].try_number <= 1)

    def is_same(self, document: Stamped) -> bool:
        """Whether it is from this run, with no clear since."""
        return (document.clears, document.started) == (self.clears, self.started)

    def is_predecessors(self, document: Stamped) -> bool:
        """Whether a document of this very task is from an earlier run."""
        return self.first_try or (document.clears >= self.clears and not self.is_same(document))
