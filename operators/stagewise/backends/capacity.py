"""A limit that stages share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from stagewise import checks
from stagewise.backends.options import Options, option
from stagewise_worker.common.errors import ConfigError


@attrs.frozen(slots=False)
class Capacity(Options):
    """CPUs and GPUs shared fairly by every stage that names them on one store. One left out has no limit."""

    name: str = option(checks.text, kw_only=False)
    cpus: float | None = option(checks.cpus)
    gpus: int | None = option(checks.whole(0))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.cpus is None and self.gpus is None:
            raise ConfigError(f"Capacity({self.name!r}) limits nothing. Give it cpus=, gpus= or both.")

    def calls_that_fit(self, cpus: float, gpus: int) -> int | None:
        """None if it does not limit such calls."""
        pairs = (self.cpus, cpus), (self.gpus, gpus)
        return min((int(has / need + 1e-6) for has, need in pairs if has is not None and need), default=None)


def check_capacity(name: str, value: Any) -> Capacity:
    """A connection gives one as a dict."""
    if isinstance(value, Mapping) and "name" in value:
        return Capacity(**value)
    return value if isinstance(value, Capacity) else checks.refuse(name, value, 'Capacity("lab", cpus=64)')
