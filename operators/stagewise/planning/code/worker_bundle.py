"""The archive that a machine fetches first: the worker, cloudpickle, and a stand-in for `stagewise`."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import cloudpickle

import stagewise_worker
from stagewise.planning.code.archive import archive

_SHIM = {
    "stagewise/__init__.py": b"from stagewise_worker.runner.shim import *\n"
    b"from stagewise_worker.runner.shim import __getattr__\n",
    "stagewise/sensors.py": b"from stagewise_worker.runner.shim import __getattr__\n",
    "stagewise/exceptions.py": b"from stagewise_worker.common.errors import *\n",
}


@cache
def worker_bundle() -> bytes:
    files = dict(_SHIM)
    for package in (stagewise_worker, cloudpickle):
        folder = Path(package.__path__[0])
        files.update(
            (str(path.relative_to(folder.parent)), path.read_bytes()) for path in folder.rglob("*.py")
        )
    return archive(files)
