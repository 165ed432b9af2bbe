"""Whoever may edit an XCom must not choose what is unpickled. So the DAG says where a stage's data is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from stagewise.backends.base import Backend
from stagewise.storage.address import AddressJson, StoreAddress
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.data.downloads import Downloader, download_as

if TYPE_CHECKING:
    pass


class PlanHandle(TypedDict):
    """What `plan` pushes for the stage's other tasks."""

    store: AddressJson
    folder: str
    job: str
    clears: int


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
