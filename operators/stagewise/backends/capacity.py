"""A limit that stages share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stagewise import checks
from stagewise_worker.common.errors import ConfigError


@dataclass(frozen=True)
class Capacity:
    """CPUs and GPUs shared fairly by every stage that names them on one store. One left out has no limit."""

    name: str
    _: KW_ONLY
    cpus: float | None = None
    gpus: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "name": checks.text,
            "cpus": checks.optional(checks.cpus),
            "gpus": checks.optional(checks.whole(0)),
        }
        vars(self).update(checks.check_all("Capacity", vars(self), rules))
        if self.cpus is None and self.gpus is None:
            raise ConfigError(f"Capacity({self.name!r}) limits nothing. Give it cpus=, gpus= or both.")


def check_capacity(name: str, value: Any) -> Capacity:
    """A connection gives one as a dict."""
    if isinstance(value, Mapping) and "name" in value:
        checks.check_names("Capacity", value, ("name", "cpus", "gpus"))
        return Capacity(**value)
    return value if isinstance(value, Capacity) else checks.refuse(name, value, 'Capacity("lab", cpus=64)')


def calls_that_fit(capacity: Capacity, cpus: float, gpus: int) -> int | None:
    """None if the capacity does not limit such calls."""
    pairs = (capacity.cpus, cpus), (capacity.gpus, gpus)
    return min(
        (int(limit / need + 1e-6) for limit, need in pairs if limit is not None and need), default=None
    )
