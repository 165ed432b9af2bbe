"""Keeps a stage's report up to date, reading only what has changed, and never making its caller wait long."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any

from stagewise.engine.ledgers import slots
from stagewise.engine.ledgers.ledger import Ledger, Sheet
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.report.build import Report, build_report, report_key
from stagewise.report.digest import Digest, TracedTask, digests_folder
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import NotFound
from stagewise_worker.protocol.documents import Job, Plan, removal_error
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store

_READERS = 32
_SLOW_SECONDS = 10

open_store = lru_cache(maxsize=16)(StoreAddress.open)


class StageReader:
    """Any thread may use it."""

    def __init__(self, address: StoreAddress, folder: PlanFolder) -> None:
        self._address = address
        self._folder = folder
        self._lock = threading.Lock()
        self._refresh: Future[None] | None = None
        self._seen = False
        self._stored: Report | None = None
        self._progressed = time.monotonic()
        self._known: tuple[Plan, Job, Sheet] | None = None
        self._begun: set[int] = set()
        self._digests: dict[int, Digest] = {}
        self._signs: dict[int, Any] = {}
        self._followed: dict[int, TracedTask] = {}

    def refresh(self, idle_since: float | None = None) -> None:
        """Start reading, unless that is under way. A report that was stored after `idle_since` will do."""
        with self._lock:
            last = self._refresh
            # A slow store answers after its asker has left, so a fault is kept until somebody has seen it.
            if last is None or (last.done() and (self._seen or not last.exception())):
                self._refresh, self._seen, self._progressed = Future(), False, time.monotonic()
                threading.Thread(target=self._work, args=(self._refresh, idle_since), daemon=True).start()

    def report(self, patience: float | None = None) -> Report | None:
        """After `refresh`. Once `patience` is out it gives what has been read so far, or None if nothing has."""
        refresh = self._refresh
        assert refresh is not None
        if wait([refresh], patience).done:
            self._seen = True
            refresh.result()
        stalled = not refresh.done() and time.monotonic() - self._progressed > _SLOW_SECONDS
        stored, known, digests = self._stored, self._known, dict(self._digests)
        if stored or known is None:
            return stored and {**stored, "unread_tasks": 0, "stalled": stalled}
        plan, job, ledger = known
        ordered = [digests[task] for task in sorted(digests)]
        report = build_report(self._folder, plan, job, ordered, ledger, time.time())
        return {**report, "unread_tasks": len(self._begun - digests.keys()), "stalled": stalled}

    def _work(self, refresh: Future[None], idle_since: float | None) -> None:
        try:
            store = open_store(self._address)
            stored = None if idle_since is None else store.find_intact_json(report_key(self._folder))
            self._stored = stored if stored and stored["at"] >= idle_since else None
            if self._stored:
                self._known, self._digests, self._signs, self._followed = None, {}, {}, {}
            else:
                self._read_live(store)
        except Exception as error:
            refresh.set_exception(error)
        else:
            refresh.set_result(None)

    def _read_live(self, store: Store) -> None:
        folder = self._folder
        with ThreadPoolExecutor(_READERS) as pool:
            removed, planned = pool.submit(store.stat, folder.removed), pool.submit(store.stat, folder.plan)
            begun = pool.submit(store.folders, folder.journals)
            stored = pool.submit(lambda: list(store.entries(digests_folder(folder))))
            if removed.result():
                raise removal_error(store, folder)
            if not planned.result():
                raise NotFound(
                    f"This stage's data is not in {store.url}, as seen from here. If that is a folder, mount it "
                    "at the same path wherever Airflow runs. If it was deleted, clear the stage's plan task."
                )
            plan: Plan = load_plan(store, folder.plan)
            job = self._known[1] if self._known else load_job(store, plan.job)
            ledger = Ledger(store, slots.ledger_key(folder, job), slots.EMPTY).read()
            self._begun, self._known = set(map(int, begun.result())), (plan, job, ledger)
            generations = {int(entry.key.rpartition("/")[2]): entry.generation for entry in stored.result()}
            signs = _signs(self._begun, folder.id, ledger, generations)
            due = [task for task in signs if signs[task] != self._signs.get(task) or self._is_running(task)]
            due.sort(key=lambda task: not signs[task]["slots"])
            list(pool.map(lambda task: self._read_task(store, task, signs[task]), due))
        if jobs := [digest["job"] for digest in self._digests.values() if digest["job"]]:
            self._known = plan, load_job(store, max(jobs)[1]), ledger

    def _is_running(self, task: int) -> bool:
        """Workers go on while no watcher keeps the ledger."""
        followed = self._followed.get(task)
        attempt = followed.state.open_attempt if followed else None
        return bool(attempt and attempt.start)

    def _read_task(self, store: Store, task: int, sign: dict[str, Any]) -> None:
        digest = None
        if sign["digest"] and not sign["slots"]:
            digest = store.find_intact_json(f"{digests_folder(self._folder)}{task}")
        if digest and _is_current(digest, sign["tally"]):
            self._followed.pop(task, None)
        else:
            if task not in self._followed:
                self._followed[task] = TracedTask(store, self._folder, task)
            self._followed[task].catch_up()
            digest = self._followed[task].digest()
        self._digests[task], self._signs[task], self._progressed = digest, sign, time.monotonic()


def _signs(
    tasks: set[int], plan_id: str, ledger: Sheet, generations: dict[int, str]
) -> dict[int, dict[str, Any]]:
    """For each task, what changes when its journal has news."""
    tallies = ledger["plans"].get(plan_id, {}).get("tasks", {})
    signs: dict[int, dict[str, Any]] = {
        task: {"tally": tallies.get(str(task)), "digest": generations.get(task), "slots": []}
        for task in tasks
    }
    for slot in ledger["slots"].values():
        if slot["plan"] == plan_id and slot["task"] in signs:
            signs[slot["task"]]["slots"].append((slot["number"], slot["granted"], slot.get("started")))
    return signs


def _is_current(digest: Digest, tally: list[int] | None) -> bool:
    return tally is None or (digest["epoch"], digest["done"] + digest["reused"]) >= (tally[3], tally[0])
