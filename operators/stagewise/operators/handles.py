"""Whoever may edit an XCom must not choose what is unpickled. So the DAG says where a stage's data is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stagewise import airflow_compat, options, settings
from stagewise.backends.base import Backend
from stagewise.stores import StoreAddress
from stagewise_worker.data.downloads import Downloader, download_as
from stagewise_worker.errors import ConfigError

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def find_backend(on: Any, operator: BaseOperator, context: Mapping[str, Any]) -> Backend:
    """As `operator` would find it. `context` may be that of another task of the run."""
    if hasattr(on, "iter_references"):
        on = airflow_compat.resolve(on, context)
    elif options.is_template(on):
        own: Any = {**context, "task": operator, "params": airflow_compat.params_of(operator, context)}
        on = operator.render_template(on, own)
    if isinstance(on, str) and on.strip() in ("", "None"):
        on = None
    return settings.find_backend(options.CHECKS["on"]("on", on), operator.executor)


def own_store(handle: Any, backend: Backend, task_id: str, is_own: bool) -> StoreAddress:
    """`is_own` says whether the keys in a task's XCom are those of this run."""
    address = backend.store_address()
    named = handle.get("store") if isinstance(handle, dict) else None
    if not (is_own and isinstance(named, dict) and named.get("url") == address.url):
        raise ConfigError(
            f"The XCom of {task_id} does not name this run's data in {address.url}. Either it was edited, or the "
            "back end has had another store since. Clear the stage's plan task, with its downstream."
        )
    return address


def mark_downloads(context: Mapping[str, Any]) -> None:
    """For a task that is handed `File`s."""
    ti = context["ti"]
    download_as(Downloader(f"{ti.dag_id}/{ti.run_id}", f"{ti.task_id}/{ti.map_index}", str(ti.id)))
