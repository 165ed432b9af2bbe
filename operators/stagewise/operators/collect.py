"""`collect`: decide the stage, and hand its results downstream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stagewise.definition import options
from stagewise.exceptions import StageFailed
from stagewise.operators.base import StageOperator
from stagewise.operators.plan import PlanOperator
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.text import count_text
from stagewise_worker.protocol.layout import PlanFolder

if TYPE_CHECKING:
    from airflow.sdk import Context

    from stagewise.execution.collect import Collection
    from stagewise.storage.results import ResultsHandle


class CollectOperator(StageOperator):
    custom_operator_name = "@stage collect"

    def execute(self, context: Context) -> ResultsHandle:
        from stagewise.execution.collect import gather
        from stagewise.execution.metrics import send_metrics
        from stagewise.storage.results import make_handle
        from stagewise_worker.protocol.documents import tolerated_calls

        found = self.find_plan(context)
        address, folder = StoreAddress.from_json(found["store"]), PlanFolder(found["folder"])
        with self.failing_for_good():
            store = address.reopen()
            collection = gather(store, folder)
            for line in [collection.headline(), *collection.failures(tracebacks=True)]:
                self.log.info("%s", line)
            send_metrics(self.dag_id, self.stage_id, collection.report, collection.store_report())
            # From the DAG as it is now, so that raising `tolerate` and clearing this task accepts the stage.
            tolerate = options.CHECKS["tolerate"]("tolerate", self.stage.options.get("tolerate", 0))
            tolerated = tolerated_calls(tolerate, collection.plan.calls)
            accepted = collection.counts["failed"] <= tolerated
            self._release(collection, accepted)
            if accepted:
                handle = make_handle(address, collection.publish())
                self._settle_arrivals(context)
                return handle
        failed = count_text(collection.counts["failed"], "call")
        verdict = f"{failed} failed, and {self.stage_id} tolerates {tolerated:,}."
        self.reported(
            StageFailed(f"{verdict} Fix the cause and clear the failed tasks: finished calls are kept.")
        )
        raise StageFailed("\n".join([verdict, *collection.failures(tracebacks=False)]))

    def _settle_arrivals(self, context: Context) -> None:
        """Now, since the run may be deleted before the next one looks at it."""
        for task in self.get_flat_relatives(upstream=True):
            if hasattr(task, "note_success"):
                task.note_success(context)

    def _release(self, collection: Collection, accepted: bool) -> None:
        from stagewise.backends.registry import backend_from_json

        later = [task for task in self.get_flat_relatives(upstream=False) if isinstance(task, PlanOperator)]
        needed = accepted and any(
            task.stage.options.get("on") == self.stage.options.get("on") for task in later
        )
        try:
            backend = backend_from_json(collection.job.backend)
            backend.platform.release(
                collection.store,
                collection.plan.installation,
                collection.folder,
                collection.job,
                needed=needed,
            )
        except Exception as error:
            self.log.warning(
                "The stage's machines could not be released now, and will end by themselves: %s", error
            )
