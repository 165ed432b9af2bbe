"""What the operators that look after a back end share."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseOperator

from stagewise import checks, settings
from stagewise.backends.base import Backend
from stagewise.definition import options


class UpkeepOperator(BaseOperator):
    template_fields = ("conn_id",)

    def __init__(self, *, on: Backend | str | None = None, dry_run: bool = False, **kwargs: Any) -> None:
        """`on` is as for a stage."""
        super().__init__(**kwargs)
        on = options.CHECKS["on"]("on", on)
        self.backend = on if isinstance(on, Backend) else None
        self.conn_id = on if isinstance(on, str) else None
        # BaseOperator has a method named dry_run.
        self.only_report = checks.flag("dry_run", dry_run)

    def find_backend(self) -> Backend:
        return settings.find_backend(self.backend or self.conn_id, self.executor)
