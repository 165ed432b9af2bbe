"""Finds and ends the VMs that every other defence has missed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial

from stagewise.backends.compute_engine import borrowed
from stagewise.backends.compute_engine.client import STOPPED, STOPPING, Client, connected, is_busy
from stagewise.backends.compute_engine.config import ComputeEngine
from stagewise.backends.compute_engine.setbacks import explain
from stagewise.backends.compute_engine.vm import request
from stagewise.backends.fleet.driver import all_machines, last_heard, why_abandoned
from stagewise_worker.common.backoff import retrying
from stagewise_worker.common.errors import ConfigError, TemporaryError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.protocol.fleet import Machine
from stagewise_worker.stores.base import Store

_Find = tuple[str, Callable[[], None]]
"""What it is, and how to remove it."""


def sweep(backend: ComputeEngine, store: Store, installation: str, *, dry_run: bool) -> list[str]:
    with connected(backend) as client:
        search = _Search(backend, store, installation, client)
        found = retrying(lambda: list(search.borrowed() if backend.instances else search.created()))
        swept, refusals, later = [], [], []
        for description, remove in found:
            try:
                if not dry_run:
                    retrying(remove)
                swept.append(description)
            except ApiError as error:
                if error.passing:
                    raise
                # One VM that is busy, or has deletion protection, must not shield the rest.
                if is_busy(error):
                    later.append(f"Could not yet remove {description}. It is busy, so sweep again later.")
                else:
                    refusals.append(f"Could not remove {description}. {explain(error, backend.project)}")
    if search.unreachable:
        later.append(f"{', '.join(sorted(search.unreachable))} did not answer, so sweep again later.")
    if refusals or later:
        done = (f"{'Found' if dry_run else 'Removed'} {description}." for description in swept)
        raise (ConfigError if refusals else TemporaryError)("\n".join([*refusals, *later, *done]))
    return swept


class _Search:
    """VMs are looked at before the ledgers, since a machine is in its ledger before it exists."""

    def __init__(self, backend: ComputeEngine, store: Store, installation: str, client: Client) -> None:
        self._backend, self._store, self._installation, self._client = backend, store, installation, client
        self.unreachable: set[str] = set()

    def created(self) -> Iterator[_Find]:
        vms, self.unreachable = self._client.vms_anywhere(
            request.owner_labels(self._backend, self._installation)
        )
        machines, heard = self._machines(), last_heard(self._store, self._installation)
        for vm in vms:
            if vm.name.startswith(request.NAME_PREFIX) and vm.status not in STOPPING:
                why = why_abandoned(machines.get(vm.name), heard.get(vm.name), self._patience)
                if why := "it is stopped" if vm.status in STOPPED else why:
                    yield (
                        f"the VM {vm.name} in {vm.zone}: {why}",
                        partial(self._client.delete, vm.zone, vm.name),
                    )

    def borrowed(self) -> Iterator[_Find]:
        client = self._client
        vms = [borrowed.find_vm(client, self._backend, name) for name in self._backend.instances or ()]
        machines, heard = self._machines(), last_heard(self._store, self._installation)
        for vm in filter(None, vms):
            claimant, claimed = borrowed.claim_of(vm)
            running = vm["status"] not in (*STOPPED, *STOPPING)
            boots = (
                id
                for id, m in machines.items()
                if m["name"] == vm["name"] and borrowed.is_our_boot(client, vm, id, m)
            )
            if running and (id := next(boots, None)):
                if why := why_abandoned(machines[id], heard.get(id), self._patience):
                    yield (
                        f"our boot of {vm['name']}: {why}",
                        partial(borrowed.hand_back, client, vm, id, machines[id]),
                    )
            elif claimant in machines and time.time() - claimed > borrowed.CLAIM_SECONDS:
                yield (
                    f"our startup script in the metadata of {vm['name']}",
                    partial(borrowed.restore, client, vm),
                )

    @property
    def _patience(self) -> float:
        return self._backend.start_seconds

    def _machines(self) -> dict[str, Machine]:
        return all_machines(self._store, self._installation, self._backend.kind)
