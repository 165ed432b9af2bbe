"""What a fleet's ledger holds about each VM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from stagewise_worker.protocol.fleet import Machine


class VmFacts(Machine, total=False):
    zone: str
    image: str | None
    gpu_type: str | None
    released: str  # The id of the plan whose `collect` dismissed it.
    # Of a borrowed VM: its `lastStartTimestamp` in the boot that is ours.
    started: str
    # Of a created VM:
    order: str
    machine_type: str
    attached: bool
    spot: bool
    disk: int


def as_vms(machines: Mapping[str, Machine]) -> dict[str, VmFacts]:
    return cast("dict[str, VmFacts]", machines)
