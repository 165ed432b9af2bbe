"""What the worker does only on a Compute Engine VM."""

from __future__ import annotations

import os
import sys
import threading
import time
from dataclasses import replace

from stagewise_worker.agent.host import Host
from stagewise_worker.common.errors import StoreError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.metadata import Metadata

_DRIVER = "/usr/local/nvidia"


def prepare(host: Host) -> None:
    # Google's time limit counts the driver's installation and the image's download too.
    spent = max(0.0, time.time() - float(os.environ["STAGEWISE_BOOTED"]))
    host.settings = replace(host.settings, max_lifetime=host.settings.max_lifetime - spent)
    if os.path.isdir(_DRIVER):
        for variable, folder in (("LD_LIBRARY_PATH", "lib64"), ("PATH", "bin")):
            os.environ[variable] = ":".join(filter(None, [os.environ.get(variable), f"{_DRIVER}/{folder}"]))
    _prove_store(host)
    threading.Thread(target=_await_preemption, args=(host,), daemon=True).start()


def _prove_store(host: Host) -> None:
    """A worker that cannot write can tell nobody so, except by failing its boot."""
    key = f"{host.settings.fleet}.{host.settings.process}".replace("/fleets/", "/probes/", 1)
    try:
        host.store.put(key, b"")
        host.store.delete(key)
    except StoreError as error:
        sys.exit(f"stagewise: cannot write to the store: {error}")


def _await_preemption(host: Host) -> None:
    while True:
        try:
            Metadata().wait_for("instance/preempted", "TRUE")
        except ApiError as error:
            print(f"stagewise: cannot watch for preemption: {error}", file=sys.stderr)
            time.sleep(30)
        else:
            return host.give_notice("Google preempted it")
