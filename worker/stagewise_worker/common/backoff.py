"""Waiting out faults that pass."""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from stagewise_worker.common.errors import StagewiseError

T = TypeVar("T")
Pause = Callable[[StagewiseError, float], None]

PATIENCE = 60.0
"""How many seconds one request waits out a passing fault."""
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 8.0

_log = logging.getLogger(__name__)


def _log_and_sleep(error: StagewiseError, seconds: float) -> None:
    _log.log(logging.WARNING if seconds >= 1 else logging.DEBUG, "%s Trying again in %.1f s.", error, seconds)
    time.sleep(seconds)


class Backoff:
    """Jittered, growing pauses between tries, until `patience` seconds after the first fault."""

    def __init__(self, patience: float, pause: Pause = _log_and_sleep) -> None:
        self._patience = patience
        self._pause = pause
        self.reset()

    def reset(self) -> None:
        """Note progress, after which the next fault gets the whole patience."""
        self._deadline = math.inf
        self._seconds = _FIRST_PAUSE

    def wait(self, error: StagewiseError) -> None:
        """Pause, or raise `error` if it is lasting or the time is up."""
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._patience)
        if not error.retryable or now >= self._deadline:
            raise error
        self._pause(error, min(random.uniform(self._seconds / 2, self._seconds), self._deadline - now))
        self._seconds = min(2 * self._seconds, _LONGEST_PAUSE)


def retrying(attempt: Callable[[], T], patience: float = PATIENCE, pause: Pause = _log_and_sleep) -> T:
    backoff = Backoff(patience, pause)
    while True:
        try:
            return attempt()
        except StagewiseError as error:
            backoff.wait(error)


def patiently(attempt: Callable[[], T], pause: Pause = _log_and_sleep) -> T:
    """Never give up: finished work is worth more than the wait, which a machine's `max_lifetime` ends."""
    return retrying(attempt, math.inf, pause)
