"""A fleet's ledger, which watchers write and machines only read."""

from dataclasses import dataclass, field
from typing import Any, Optional

from stagewise_worker.protocol.codec import Document
from stagewise_worker.protocol.records import Cause

Room = dict[str, float]
"""`cpus` and `gpus`, and `memory` where a machine's is known."""

Machine = dict[str, Any]
"""Its `name`, `labels`, `room`, `created`, `up` once it has been heard, `dismissed`, and `plan`, the folder of the
stage that it last served."""


@dataclass(frozen=True)
class Ended:
    cause: Cause
    detail: str
    at: float


@dataclass
class Placement:
    attempt: str
    machine: Optional[str]
    needs: Room
    stop: bool = False
    ended: Optional[Ended] = None
    """Set once the machine is done with the attempt."""


@dataclass
class FleetLedger(Document):
    machines: dict[str, Machine] = field(default_factory=dict)
    placements: dict[str, Placement] = field(default_factory=dict)
    """By attempt id."""
