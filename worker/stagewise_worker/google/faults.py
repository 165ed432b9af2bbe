"""Failed requests to Google, and waiting out those that pass."""

from __future__ import annotations

import json
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from stagewise_worker.common.errors import StagewiseError
from stagewise_worker.stores.base import PATIENCE

T = TypeVar("T")

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_REASONS = {"rateLimitExceeded", "userRateLimitExceeded", "quotaExceeded"}
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 8.0

log = logging.getLogger(__name__)


class ApiError(StagewiseError):
    """A request that failed. `status` is None if no usable answer came, so it may have been applied."""

    def __init__(self, message: str, status: int | None = None, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def passing(self) -> bool:
        return self.status is None or self.status in _PASSING_STATUSES or self.reason in _PASSING_REASONS

    @classmethod
    def from_reply(cls, status: int, body: bytes) -> ApiError:
        try:
            error = json.loads(body)["error"]
            message = error["message"]
            reason = (error.get("errors") or [{}])[0].get("reason") or error.get("status", "")
        except (ValueError, LookupError, TypeError):
            # Downloads and load balancers answer in text or HTML.
            message, reason = " ".join(body[:500].decode(errors="replace").split()), ""
        return cls(f"{message.rstrip('.')} (HTTP {status}).", status, reason)


class Backoff:
    """Jittered, growing pauses between the tries of one request."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        """Note progress, after which the next fault gets the whole patience."""
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def wait(self, error: ApiError) -> None:
        """Pause, or raise `error` if it is lasting or the time is up."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._patience
        if not error.passing or now >= self._deadline:
            raise error
        pause = min(random.uniform(self._pause / 2, self._pause), self._deadline - now)
        level = logging.WARNING if pause >= 1 else logging.DEBUG
        log.log(level, "Trying Google Cloud again in %.1f s: %s", pause, error)
        time.sleep(pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def retrying(attempt: Callable[[], T], patience: float = PATIENCE) -> T:
    backoff = Backoff(patience)
    while True:
        try:
            return attempt()
        except ApiError as error:
            backoff.wait(error)
