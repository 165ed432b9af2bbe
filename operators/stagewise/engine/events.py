"""What a tracker tells its trigger. `execution.narrator` puts it into words."""

from __future__ import annotations

from dataclasses import dataclass

from stagewise_worker.protocol.records import Close, End, Want


@dataclass(frozen=True)
class Waiting:
    reason: str
    until: float | None = None


@dataclass(frozen=True)
class Started:
    want: Want
    machine: str


@dataclass(frozen=True)
class Output:
    """That attempt's log has more to read."""

    attempt: int


Event = Waiting | Started | Output | Close | End
