"""What a trigger does: open its try, hand the task to the shared watcher, and relay the log until the end."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from stagewise.backends.registry import backend_from_json
from stagewise.engine.tasks import steps
from stagewise.engine.tasks.task import Task
from stagewise.engine.tracker import Pursuit, Verdict
from stagewise.engine.watcher import Watcher
from stagewise.report.digest import TracedTask
from stagewise.storage.address import StoreAddress
from stagewise.storage.vault import read_vault
from stagewise_worker.common.errors import ConfigError, NotFound, StoreError, StoreUnavailable
from stagewise_worker.common.text import count_text
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store, to_json

T = TypeVar("T")
_CURSOR_SECONDS = 5
_REOPEN_SECONDS = 600
_PATIENCE_SECONDS = 1800

# Not the loop's default pool: a slow store must not hold up other DAGs' triggers.
_threads = ThreadPoolExecutor(16, "stagewise-trigger")
_lock = threading.Lock()
_watchers: dict[tuple[StoreAddress, str, str], Watcher] = {}


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *args)


@lru_cache(maxsize=16)
def _shared_store(address: StoreAddress, period: int) -> Store:
    """Opened anew each period, so that an edited connection takes effect."""
    return address.open().expect(0)


class Follower:
    def __init__(self, address: StoreAddress, folder: PlanFolder, index: int, airflow: steps.Try) -> None:
        self._address = address
        self._folder = folder
        self._index = index
        self._try = airflow
        self._cursor = self._saved = (0, 0)
        """The next log chunk to relay, as (attempt, chunk)."""
        self._saved_at = time.monotonic()

    async def follow(self, log: Callable[[str], None]) -> Verdict:
        """If this is cancelled, the task's work goes on, and another follower can take it over."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        try:
            task = await self._patiently(log, self._open)
            if task.state.try_number != self._try.number:
                return Verdict(
                    steps.RETRY, "superseded", f"Try {task.state.try_number} has taken this task over."
                )
            log(_introduction(task))
            watcher, pursuit = await self._patiently(log, partial(self._join, task, notify))
            try:
                return await self._relay(pursuit, woken, log)
            finally:
                watcher.drop(pursuit)
                await asyncio.shield(in_thread(self._save_cursor, pursuit))
        except (ConfigError, StoreError) as error:
            return Verdict(
                steps.RETRY if isinstance(error, StoreUnavailable) else steps.FAILED, "store", str(error)
            )

    def stop(self, unless: Callable[[], bool] = bool) -> None:
        """End this try's work, after `follow` was cancelled. It returns at once, and a watcher sees it through."""
        _threads.submit(self._stop, unless)

    def _stop(self, unless: Callable[[], bool]) -> None:
        if unless():
            return
        task = Task(self._store(), self._folder, self._index)
        task.catch_up()
        if task.state.try_number == self._try.number and not task.state.ended:
            self._join(task, lambda: None, killed=True)

    async def _patiently(self, log: Callable[[str], None], action: Callable[[], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return await in_thread(action)
            except StoreUnavailable as error:
                if time.monotonic() > deadline:
                    raise
                log(f"Waiting for the store: {error}")
                await asyncio.sleep(5)

    def _store(self) -> Store:
        with _lock:
            return _shared_store(self._address, int(time.monotonic() // _REOPEN_SECONDS))

    def _open(self) -> Task:
        task = TracedTask(self._store(), self._folder, self._index)
        if not task.open_try(self._try):
            attempt, chunk = task.store.find_intact_json(self._folder.log_cursor(self._index)) or (0, 0)
            self._cursor = self._saved = attempt, chunk
        return task

    def _join(self, task: Task, notify: Callable[[], None], killed: bool = False) -> tuple[Watcher, Pursuit]:
        job, installation = task.state.job, task.plan.installation
        assert job is not None
        backend = backend_from_json(job.backend)
        task.vault = read_vault(task.store, job.vault) if job.vault and not killed else None
        pursuit = Pursuit(task, backend.start_seconds, notify)
        pursuit.killed = killed
        key = self._address, installation, backend.driver_key(job)
        with _lock:
            while key not in _watchers or not _watchers[key].add(pursuit):
                _watchers[key] = Watcher(
                    task.store, installation, lambda site: backend.platform.driver(site, job)
                )
                _watchers[key].start()
            return _watchers[key], pursuit

    async def _relay(self, pursuit: Pursuit, woken: asyncio.Event, log: Callable[[str], None]) -> Verdict:
        while True:
            woken.clear()
            while pursuit.events:
                event = pursuit.events.popleft()
                if isinstance(event, Verdict):
                    self._saved = self._cursor
                    return event
                if isinstance(event, str):
                    log(event)
                else:
                    await self._relay_output(pursuit, event, log)
            if self._cursor != self._saved and time.monotonic() - self._saved_at >= _CURSOR_SECONDS:
                await in_thread(self._save_cursor, pursuit)
            # A timer, because `wait_for` can swallow a cancellation or lose its message.
            timer = asyncio.get_running_loop().call_later(
                _CURSOR_SECONDS if self._cursor != self._saved else 3600, woken.set
            )
            try:
                await woken.wait()
            finally:
                timer.cancel()

    async def _relay_output(self, pursuit: Pursuit, attempt: int, log: Callable[[str], None]) -> None:
        self._cursor = max(self._cursor, (attempt, 0))
        while self._cursor[0] == attempt:
            key = pursuit.task.ref(attempt).log(self._cursor[1])
            try:
                chunk = await in_thread(pursuit.task.store.get, key)
            except NotFound:
                return
            except StoreError as error:
                log(f"Some output could not be read yet: {error}")
                return
            # A chunk is logged whole, so that the cursor is exact whenever this is cancelled.
            for line in chunk.decode(errors="replace").split("\n"):
                log(line)
            self._cursor = attempt, self._cursor[1] + 1

    def _save_cursor(self, pursuit: Pursuit) -> None:
        cursor, self._saved_at = self._cursor, time.monotonic()
        if cursor != self._saved:
            with suppress(StoreError):
                pursuit.task.store.put(self._folder.log_cursor(self._index), to_json(cursor))
                self._saved = cursor


def _introduction(task: Task) -> str:
    state, opened = task.state, task.state.opened
    assert state.job is not None and opened is not None
    calls = state.calls
    which = (
        f"Calls {calls[0]} to {calls[-1]}" if len(calls) > 1 else f"Call {calls[0]}" if calls else "No calls"
    )
    version = f" of DAG version {state.job.version}" if state.job.version else ""
    cleared = " The task was cleared, so " if opened["clear"] else ""
    cleared += (
        "its calls are computed again."
        if opened["recompute"]
        else "its budgets are fresh."
        if cleared
        else ""
    )
    return (
        f"{which} of {task.plan.stage}, with code {state.job.fingerprint[:12]}{version}: "
        f"{count_text(len(state.unfinished), 'call')} unfinished.{cleared}"
    )
