"""The time, as something that a test can supply. The module `time` is one."""

from typing import Protocol


class Clock(Protocol):
    def time(self) -> float: ...

    def monotonic(self) -> float: ...
