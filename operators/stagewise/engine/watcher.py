"""One thread that serves all of a process's triggers for one back end and store.

Each pass reads the journals that have news, settles the slots, and lets the driver act. So the requests
that it makes grow with what happens, not with the number of tasks.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from stagewise.engine.driver import Driver, Sighting, Site
from stagewise.engine.heartbeats import Heartbeats
from stagewise.engine.ledgers import slots
from stagewise.engine.ledgers.ledger import Ledger, Sheet
from stagewise.engine.ledgers.worker_target import read_target
from stagewise.engine.orphans import Orphans
from stagewise.engine.tasks import steps
from stagewise.engine.tracker import Pursuit, Verdict
from stagewise_worker.common.errors import ConfigError, StoreError, StoreUnavailable
from stagewise_worker.protocol.journal import Cause
from stagewise_worker.stores.base import Store

_LINGER_SECONDS = 30
_PATIENCE_SECONDS = 1800
_log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, store: Store, installation: str, make_driver: Callable[[Site], Driver]) -> None:
        self._id = uuid.uuid4().hex[:12]
        self._store = store
        self._pool = ThreadPoolExecutor(16, "stagewise-watcher")
        self._heartbeats = Heartbeats(store, installation, self._pool)
        self._heartbeats_by_installation = {installation: self._heartbeats}
        self._wake = threading.Event()
        self._driver = make_driver(Site(store, installation, self._heartbeats, self._pool, self._wake.set))
        self._lock = threading.Lock()
        self._pursuits: dict[Pursuit, str] = {}
        self._ledgers: dict[str, tuple[Ledger, Orphans]] = {}
        self._faults: dict[object, float] = {}
        self._closed = False
        self._next_poll = self._passed = 0.0
        self._again = False

    def start(self) -> None:
        # A thread starts with an empty context, so its log lines go to no one trigger's task.
        threading.Thread(target=self._watch, name="stagewise-watcher", daemon=True).start()

    def add(self, pursuit: Pursuit) -> bool:
        """False if this watcher has ended for want of work."""
        assert pursuit.task.state.job is not None
        with self._lock:
            if self._closed:
                return False
            self._pursuits[pursuit] = slots.ledger_key(pursuit.task.folder, pursuit.task.state.job)
        self._wake.set()
        return True

    def drop(self, pursuit: Pursuit) -> None:
        """Stop following a task, and leave its work running."""
        with self._lock:
            self._pursuits.pop(pursuit, None)

    def step(self) -> None:
        """Listen for news, and make a pass if there is any, or if a second has gone by."""
        woken, now = self._wake.is_set(), time.monotonic()
        self._wake.clear()
        with self._lock:
            pursuits = dict(self._pursuits)
        try:
            if now >= self._next_poll:
                self._next_poll = now + self._store.pace
                woken |= (
                    sum(heartbeats.poll() for heartbeats in self._heartbeats_by_installation.values()) > 0
                )
            if woken or self._again or now - self._passed >= 1:
                self._passed, self._again = now, self._pass(pursuits)
            self._faults.pop(self, None)
        except Exception as error:
            self._next_poll, self._passed, self._again = now + 1, now, False
            self._suffer(self, list(pursuits), error)

    def _watch(self) -> None:
        busy = time.monotonic()
        while self._is_needed(time.monotonic() - busy):
            cpu = time.thread_time()
            busy = time.monotonic() if self._pursuits else busy
            self.step()
            # However many tasks there are, leave most of the interpreter to the triggerer's event loop.
            time.sleep(min(1, 2 * (time.thread_time() - cpu)))
            self._wake.wait(self._store.pace / 10 if self._again else self._next_poll - time.monotonic())
        self._driver.close()
        self._pool.shutdown(wait=False)

    def _is_needed(self, idle: float) -> bool:
        with self._lock:
            exiting = not threading.main_thread().is_alive()
            self._closed = exiting or (not self._pursuits and idle > _LINGER_SECONDS)
        return not self._closed

    def _pass(self, pursuits: dict[Pursuit, str]) -> bool:
        """Whether another pass should follow at once."""
        due = [pursuit for pursuit in pursuits if not pursuit.finished and pursuit.is_due(self._heartbeats)]
        again = any(list(self._pool.map(self._advance, due)))
        by_ledger: dict[str, list[Pursuit]] = defaultdict(list, {key: [] for key in self._ledgers})
        for pursuit, key in pursuits.items():
            if pursuit.finished:
                self.drop(pursuit)
            else:
                by_ledger[key].append(pursuit)
        for key, members in by_ledger.items():
            again |= self._settle(key, members)
        return self._drive([pursuit for members in by_ledger.values() for pursuit in members]) or again

    def _advance(self, pursuit: Pursuit) -> bool:
        position = pursuit.task.position
        try:
            pursuit.advance(self._heartbeats)
            self._faults.pop(pursuit, None)
        except Exception as error:
            self._suffer(pursuit, [pursuit], error)
        return pursuit.task.position != position

    def _settle(self, key: str, members: list[Pursuit]) -> bool:
        if key not in self._ledgers:
            self._ledgers[key] = (
                Ledger(self._store, key, slots.EMPTY),
                Orphans(self._store, self._heartbeats_of),
            )
        ledger, orphans = self._ledgers[key]
        elastic = {p.task.folder for p in members if p.task.state.job and p.task.state.job.elastic}
        targets = {folder: read_target(self._store, folder) for folder in elastic}
        claims = [pursuit.claim(targets.get(pursuit.task.folder)) for pursuit in members]
        sheet = ledger.update(
            lambda sheet: slots.reconcile(sheet, self._id, claims, orphans.freed, time.time())
        )
        if sheet is None:
            return True
        if not members:
            del self._ledgers[key]
            return False
        orphans.review(sheet)
        return self._announce(sheet, members)

    def _announce(self, sheet: Sheet, members: list[Pursuit]) -> bool:
        standing = cache(lambda id: slots.standing(sheet["plans"][id]))
        why_waiting = cache(lambda id: slots.why_waiting(sheet, id))
        changed = False
        for pursuit in members:
            id = pursuit.task.folder.id
            changed |= pursuit.hear_ledger(standing(id), sheet["slots"], lambda: why_waiting(id))  # noqa: B023
        return changed

    def _drive(self, pursuits: list[Pursuit]) -> bool:
        launches = {pursuit: launch for pursuit in pursuits if (launch := pursuit.launch())}
        unstarted = [launch for launch in launches.values() if not (launch.started or launch.stopping)]
        try:
            sightings = self._driver.sync(list(launches.values()))
        except ConfigError as error:
            sightings = dict.fromkeys(
                (launch.id for launch in unstarted), Sighting("ended", str(error), Cause.FATAL)
            )
        except StoreError:
            raise
        except Exception as error:
            _log.warning("The back end failed; trying again.", exc_info=True)
            trouble = Sighting("starting", f"the back end, which failed with {type(error).__name__}: {error}")
            sightings = dict.fromkeys((launch.id for launch in unstarted), trouble)
        for pursuit, launch in launches.items():
            if launch.id in sightings:
                pursuit.see(launch, sightings[launch.id])
        return any(sighting.state == "ended" for sighting in sightings.values())

    def _heartbeats_of(self, installation: str) -> Heartbeats:
        """A capacity may be shared with another installation, whose workers report elsewhere."""
        if installation not in self._heartbeats_by_installation:
            self._heartbeats_by_installation[installation] = Heartbeats(self._store, installation, self._pool)
            self._heartbeats_by_installation[installation].poll()
        return self._heartbeats_by_installation[installation]

    def _suffer(self, source: object, pursuits: list[Pursuit], error: Exception) -> None:
        """Wait out a passing fault. Any other ends the try; running calls go on, and their outcomes count."""
        lasted = time.monotonic() - self._faults.setdefault(source, time.monotonic())
        if isinstance(error, StoreUnavailable):
            self._heartbeats.excuse_silence()
        if not isinstance(error, StoreError) and pursuits:
            _log.error("A fault in stagewise's watcher.", exc_info=error)
        for pursuit in pursuits:
            if isinstance(error, StoreUnavailable) and lasted < _PATIENCE_SECONDS:
                pursuit.wait(f"the store: {error}")
            elif not pursuit.finished:
                lasting = isinstance(error, StoreError) and not isinstance(error, StoreUnavailable)
                pursuit.finish(
                    Verdict(steps.FAILED if lasting else steps.RETRY, "store", f"{error!s}" or repr(error))
                )
                self._faults.pop(pursuit, None)
                self.drop(pursuit)
