"""Back ends by name, as a connection or a stored job gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagewise.backends.base import Backend
from stagewise.backends.compute_engine.config import ComputeEngine
from stagewise.backends.kubernetes.config import GKE, Kubernetes
from stagewise.backends.local.config import Local
from stagewise_worker.common.errors import ConfigError

BACKENDS: dict[str, type[Backend]] = {
    backend.kind: backend for backend in (Local, Kubernetes, GKE, ComputeEngine)
}


def backend_from_json(data: Mapping[str, Any]) -> Backend:
    options = dict(data)
    kind = options.pop("backend", None)
    if not isinstance(kind, str) or kind not in BACKENDS:
        raise ConfigError(f'"backend" must be one of {", ".join(BACKENDS)}, not {kind!r}.')
    return BACKENDS[kind](**options)
