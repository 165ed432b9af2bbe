"""Growing pauses for code that must not sleep, and asks on each pass whether it may try again."""

from __future__ import annotations

import time

import tenacity


class Cooldown:
    def __init__(self, first: float, longest: float) -> None:
        # Half is random, so that watchers fall out of step.
        half = {"multiplier": first / 2, "max": longest / 2}
        self._wait = tenacity.wait_exponential(**half) + tenacity.wait_random_exponential(**half)
        self.reset()

    def reset(self) -> None:
        self._tries = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        self._until = -float("inf")

    def begin(self, seconds: float | None = None) -> float:
        """Start the next pause, or one of so many `seconds`, and give its length."""
        seconds = seconds or self._wait(self._tries)
        self._tries.prepare_for_next_attempt()
        self._until = time.monotonic() + seconds
        return seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until
