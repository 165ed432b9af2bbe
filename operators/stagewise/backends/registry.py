"""Finds back ends by kind, through the entry points of the group `stagewise.backends`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

import attrs

from stagewise.backends.base import Backend, Json
from stagewise.backends.options import takes_none
from stagewise_worker.common.errors import ConfigError

DEFAULT_KIND = "local"


@cache
def entry_points() -> dict[str, metadata.EntryPoint]:
    """By kind, the default first. Finding them reads a file of every installed package, so it is done once."""
    found = metadata.entry_points(group="stagewise.backends")
    return {
        each.name: each for each in sorted(found, key=lambda each: (each.name != DEFAULT_KIND, each.name))
    }


def backend_class(kind: object) -> type[Backend]:
    if not entry_points():
        raise ConfigError("stagewise's entry points are out of date. Install it again, with `make install`.")
    if not isinstance(kind, str) or kind not in entry_points():
        raise ConfigError(f'"backend" must be one of {", ".join(entry_points())}, not {kind!r}.')
    try:
        found: type[Backend] = entry_points()[kind].load()
    except Exception as error:
        raise ConfigError(
            f"The back end {kind} cannot be loaded: {error!r}. Install its package again."
        ) from error
    return found


def backend_from_json(data: Mapping[str, Any]) -> Backend:
    options = dict(data)
    return backend_class(options.pop("backend", None))(**options)


def filled_in(extra: Mapping[str, Any]) -> Json:
    """The connection form has the fields of every back end, and saves those left blank too."""
    own = attrs.fields_dict(backend_class(extra.get("backend")))

    def is_blank(name: str, value: Any) -> bool:
        if value is None:
            return not (name in own and takes_none(own[name]))
        return name not in own if value is False else value in ("", [], {})

    return {name: value for name, value in extra.items() if not is_blank(name, value)}
