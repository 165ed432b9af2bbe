"""Removes old runs' data from a back end's store."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from stagewise import airflow_compat, checks, settings
from stagewise.operators.upkeep import UpkeepOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class CleanOperator(UpkeepOperator):
    """`older_than` is a timedelta, seconds, or text such as "30d"."""

    def __init__(self, *, older_than: timedelta | float | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.older_than = checks.age("older_than", older_than)

    def execute(self, context: Context) -> None:
        from stagewise.storage.retention import clean

        store, installation = self.find_backend().store_address().open(), settings.installation()
        for line in clean(
            store, installation, self.older_than, airflow_compat.run_is_live, dry_run=self.only_report
        ):
            self.log.info("%s", line)
