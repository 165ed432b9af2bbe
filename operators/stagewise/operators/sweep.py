"""Removes the machines and pods that no attempt needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagewise import settings
from stagewise.backends.base import Backend
from stagewise.operators.upkeep import UpkeepOperator
from stagewise_worker.common.text import count_text

if TYPE_CHECKING:
    from airflow.sdk import Context


def sweep(backend: Backend, installation: str, *, dry_run: bool) -> tuple[list[str], list[str]]:
    """The orphans, and the lines that report them."""
    orphans = backend.platform.sweep(backend.store_address().open(), installation, dry_run=dry_run)
    headline = f"{'Would remove' if dry_run else 'Removed'} {count_text(len(orphans), 'orphan')}."
    return orphans, [headline, *(f"  {orphan}" for orphan in orphans)]


class SweepOperator(UpkeepOperator):
    """Sweeps one back end, and returns a description of each orphan. `on` is as for a stage."""

    def execute(self, context: Context) -> list[str]:
        backend = self.find_backend()
        orphans, lines = sweep(backend, settings.installation(), dry_run=self.only_report)
        for line in lines:
            self.log.info("%s", line)
        return orphans
