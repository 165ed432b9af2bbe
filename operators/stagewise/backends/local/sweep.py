"""Finds and kills the machines of `Local` on this host that have hung."""

from __future__ import annotations

import os
import shutil
import signal
import socket
from contextlib import suppress

from stagewise.backends.fleet.driver import last_heard, ledgers, why_abandoned
from stagewise.backends.local.machines import is_locked, private_folder
from stagewise_worker.stores.base import Store

_START_SECONDS = 300


def sweep(store: Store, installation: str, *, dry_run: bool) -> list[str]:
    machines = {
        id: m for _, ledger in ledgers(store, installation, "local") for id, m in ledger["machines"].items()
    }
    heard, swept = last_heard(store, installation), []
    for id, machine in machines.items():
        folder = private_folder() / id
        why = why_abandoned(machine, heard.get(id), _START_SECONDS)
        # While its lock is held, the process id is still its own.
        if why and machine["host"] == socket.gethostname() and is_locked(folder):
            swept.append(f"the machine {machine['name']} on {machine['host']}: {why}")
            if not dry_run:
                with suppress(FileNotFoundError, ProcessLookupError, ValueError):
                    os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
                shutil.rmtree(folder, ignore_errors=True)
    return swept
