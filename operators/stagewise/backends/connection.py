"""What Airflow's connection form leaves in an extra."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from stagewise.backends.registry import BACKENDS


def filled_in(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The form has the fields of every back end, and saves those left blank too."""
    backend = BACKENDS.get(str(extra.get("backend")))
    own = {known.name for known in dataclasses.fields(backend)} if backend else set()

    def is_blank(name: str, value: Any) -> bool:
        if value is None:
            return name != "on_demand_after"  # There it means never, and the form does not have it.
        return name not in own if value is False else value in ("", [], {})

    return {name: value for name, value in extra.items() if not is_blank(name, value)}
