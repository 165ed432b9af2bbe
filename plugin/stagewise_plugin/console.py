"""Finds a try's pod or VM in the Google Cloud console."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote, urlencode

from stagewise.backends.fleet.driver import ledgers
from stagewise.backends.kubernetes.pod.manifest import pod_name
from stagewise.engine.driver import Launch
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.report.digest import read_digest
from stagewise.report.reader import open_store
from stagewise.storage.address import StoreAddress
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder
from stagewise_worker.stores.base import Store

_PATIENCE = 5
_pool = ThreadPoolExecutor(4)
_log = logging.getLogger(__name__)


def console_link(address: StoreAddress, folder: PlanFolder, task: int, try_number: int) -> str:
    """Empty if the try has had no pod or VM on Google Cloud, or if the store cannot say."""
    if not address.url.startswith("gs://") or task < 0:
        return ""
    link = _pool.submit(lambda: find_link(open_store(address), folder, task, try_number))
    try:
        return link.result(_PATIENCE)
    except Exception as error:
        link.cancel()
        _log.warning("There is no Cloud console link for a task in %s: %r", address.url, error)
        return ""


def find_link(store: Store, folder: PlanFolder, task: int, try_number: int) -> str:
    stays = [stay for stay in read_digest(store, folder, task)["stays"] if stay["try"] == try_number]
    if not stays:
        return ""
    stay, plan = stays[-1], load_plan(store, folder.plan)
    job = load_job(store, store.get_json(folder.record(task, stay["attempt"]))["job"])
    backend = job.backend
    if backend["backend"] == "gke":
        launch = Launch(AttemptRef(folder, task, stay["attempt"]), plan, job, None, 0, 0, True, False)
        where = backend["location"], backend["cluster"], _namespace(backend), pod_name(launch)
        return _url(backend, "kubernetes", "pod", *where, "details")
    if backend["backend"] != "compute_engine":
        return ""
    if zone := _zone(store, plan.installation, backend, stay["machine"]):
        return _url(backend, "compute", "instancesDetail", "zones", zone, "instances", stay["machine"])
    return _url(backend, "compute", "instances")  # The VM has gone, and its own page with it.


def _namespace(backend: dict[str, Any]) -> str:
    template = backend["pod_template"] if isinstance(backend["pod_template"], dict) else {}
    return str(backend["namespace"] or template.get("metadata", {}).get("namespace") or "default")


def _zone(store: Store, installation: str, backend: dict[str, Any], name: str) -> str | None:
    if len(backend["zones"]) == 1:
        return str(backend["zones"][0])
    fleets = (ledger for _, ledger in ledgers(store, installation, backend["backend"]))
    machines = (machine for ledger in fleets for machine in ledger["machines"].values())
    return next((machine["zone"] for machine in machines if machine["name"] == name), None)


def _url(backend: dict[str, Any], *path: str) -> str:
    page = "/".join(quote(part, safe="") for part in path)
    return f"https://console.cloud.google.com/{page}?{urlencode({'project': backend['project']})}"
