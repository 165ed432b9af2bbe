"""Loads pickles that name our modules as an earlier release had them."""

from __future__ import annotations

import io
import pickle
from typing import Any

_MOVED = {
    "stagewise_worker.code": "stagewise_worker.values.definitions",
    "stagewise_worker.context": "stagewise_worker.runner.context",
    "stagewise_worker.errors": "stagewise_worker.common.errors",
    "stagewise_worker.results": "stagewise_worker.values.results",
    "stagewise_worker.secret": "stagewise_worker.values.secret",
    "stagewise_worker.shim": "stagewise_worker.runner.shim",
    "stagewise_worker.values": "stagewise_worker.values.pickling",
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load() if b"stagewise" in data else pickle.loads(data)
