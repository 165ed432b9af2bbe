"""A copy of some Kubernetes objects, kept current by one watch."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from stagewise.backends.base import Json
from stagewise.backends.cooldown import Cooldown
from stagewise.backends.kubernetes.cluster.api import Api, ClusterError

T = TypeVar("T")
_KEEP_GONE_SECONDS = 600
_log = logging.getLogger(__name__)


class Watch(Generic[T]):
    """`trim` cuts an object down to what is needed, or gives None to leave it out."""

    def __init__(
        self,
        api: Api,
        path: str,
        trim: Callable[[Json], T | None],
        listed: Callable[[], None],
        **query: str,
    ) -> None:
        self._api, self._path, self._trim, self._listed, self._query = api, path, trim, listed, query
        self._lock = threading.Lock()
        self._items: dict[str, T] = {}
        self._gone: dict[str, tuple[T, float]] = {}
        self._closed = threading.Event()
        self.current = False
        self.error: ClusterError | None = None
        """Why it is not `current`, once that is known."""
        threading.Thread(target=self._keep_up, name="stagewise-watch", daemon=True).start()

    def items(self) -> dict[str, T]:
        with self._lock:
            return dict(self._items)

    def last_seen(self, name: str) -> T | None:
        """An object that was deleted lately, as it was at the end."""
        with self._lock:
            return self._gone[name][0] if name in self._gone else None

    def close(self) -> None:
        self._closed.set()

    def _keep_up(self) -> None:
        # A refusal that stands fails stages, so a new one is checked soon, however long an outage has lasted.
        outage, refusal = Cooldown(0.5, 5), Cooldown(0.5, 30)
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                self._follow(self._list())
            except ClusterError as error:
                self.current, self.error = False, error
            except Exception as error:  # The copy must never pass for current once its thread has stopped.
                _log.exception("A fault in stagewise's watch of %s.", self._path)
                self.current, self.error = False, ClusterError(repr(error), retryable=True)
            refused = self.error is not None and not self.error.retryable
            if worked := time.monotonic() - began >= 10:
                outage.reset()
            if worked or not refused:
                refusal.reset()
            self._closed.wait((refusal if refused else outage).begin())

    def _list(self) -> str:
        found, version = self._api.list(self._path, **self._query)
        items = {item["metadata"]["name"]: kept for item in found if (kept := self._trim(item))}
        with self._lock:
            self._gone |= {
                name: (item, time.monotonic()) for name, item in self._items.items() if name not in items
            }
            self._items = items
        self.current, self.error = True, None
        self._listed()
        return version

    def _follow(self, version: str) -> None:
        while not self._closed.is_set():
            for change, item in self._api.watch(self._path, version, **self._query):
                version = item["metadata"]["resourceVersion"]
                if change != "BOOKMARK" and (kept := self._trim(item)):
                    self._apply(item["metadata"]["name"], kept, deleted=change == "DELETED")
            with self._lock:
                oldest = time.monotonic() - _KEEP_GONE_SECONDS
                self._gone = {name: entry for name, entry in self._gone.items() if entry[1] > oldest}
            self._closed.wait(0.2)  # A proxy may end every watch at once.

    def _apply(self, name: str, item: T, deleted: bool) -> None:
        with self._lock:
            if deleted:
                self._items.pop(name, None)
                self._gone[name] = item, time.monotonic()
            else:
                self._items[name] = item
