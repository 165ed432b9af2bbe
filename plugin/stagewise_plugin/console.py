"""Finds the page about a try's pod or machine."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor

from stagewise.backends.registry import backend_from_json
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.report.digest import read_digest
from stagewise.report.reader import open_store
from stagewise.storage.address import StoreAddress
from stagewise_worker.protocol.codec import read
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder
from stagewise_worker.protocol.records import Want
from stagewise_worker.stores.base import Store

_PATIENCE = 5
_pool = ThreadPoolExecutor(4)
_log = logging.getLogger(__name__)


def console_link(address: StoreAddress, folder: PlanFolder, task: int, try_number: int) -> str:
    """Empty if the try's back end has no such page, or if the store cannot say."""
    if task < 0:
        return ""
    link = _pool.submit(lambda: find_link(open_store(address), folder, task, try_number))
    try:
        return link.result(_PATIENCE)
    except Exception as error:
        link.cancel()
        _log.warning("There is no Cloud console link for a task in %s: %r", address.url, error)
        return ""


def find_link(store: Store, folder: PlanFolder, task: int, try_number: int) -> str:
    stays = [stay for stay in read_digest(store, folder, task).stays if stay.try_number == try_number]
    if not stays:
        return ""
    stay, plan = stays[-1], load_plan(store, folder.plan)
    job = load_job(store, read(Want, store, folder.record(task, stay.attempt)).job)
    attempt = AttemptRef(folder, task, stay.attempt)
    return backend_from_json(job.backend).platform.console_link(store, plan, attempt, stay.machine)
