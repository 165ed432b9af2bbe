"""What `ComputeEngine` does in plan, in the triggerer and in collect. Importing it loads Google's client."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from stagewise.backends.compute_engine import borrowed
from stagewise.backends.compute_engine.client import STOPPED, Client
from stagewise.backends.compute_engine.created import CreatedVms, run_of
from stagewise.backends.compute_engine.faults import explain
from stagewise.backends.compute_engine.vm.catalog import Catalog
from stagewise.backends.compute_engine.vm.request import fleet_labels
from stagewise.backends.compute_engine.vm.script import Boot
from stagewise.backends.fleet.driver import EMPTY, Fleet, Machine, busy_machines, fleet_ledger
from stagewise.engine.ledgers.ledger import Ledger, Sheet
from stagewise_worker.common.backoff import retrying
from stagewise_worker.common.errors import ConfigError, TemporaryError
from stagewise_worker.google.faults import ApiError

if TYPE_CHECKING:
    from stagewise.backends.compute_engine.config import ComputeEngine
    from stagewise.engine.driver import Site
    from stagewise_worker.protocol.documents import Job
    from stagewise_worker.protocol.layout import PlanFolder
    from stagewise_worker.stores.base import Store


@contextmanager
def connected(backend: ComputeEngine) -> Iterator[Client]:
    """A client whose errors name their fix, and are final unless trying again could help."""
    try:
        with closing(Client(backend)) as client:
            yield client
    except ApiError as error:
        raise (TemporaryError if error.passing else ConfigError)(explain(error, backend.project)) from error


def preflight(backend: ComputeEngine, job: Job) -> None:
    needs = {"cpus": job.cpu, "gpus": job.gpus, "memory": max(job.memory, default=0)}
    with connected(backend) as client:
        if backend.instances:
            borrowed.serving(retrying(lambda: borrowed.find_instances(client, backend)), job, needs)
        else:
            retrying(lambda: Catalog.load(client, backend)).options(needs, job.gpu_type, job.workers)


def ledger_key(backend: ComputeEngine, installation: str, job: Job) -> str:
    return fleet_ledger(installation, backend.kind, backend.driver_key(job))


def fleet(backend: ComputeEngine, site: Site, job: Job) -> Fleet:
    boot = Boot(backend, site.installation, ledger_key(backend, site.installation, job), job.worker)
    provider = borrowed.BorrowedVms if backend.instances else CreatedVms
    return Fleet(site, boot.ledger_key, provider(boot, site, Client(backend)))


def release(backend: ComputeEngine, store: Store, installation: str, folder: PlanFolder, job: Job) -> None:
    """End the VMs that this run was the last to use, unless another stage is using or awaiting them."""

    def dismiss(ledger: Sheet) -> None:
        busy = busy_machines(ledger, apart_from=folder.path)
        for id, machine in ledger["machines"].items():
            kept = machine["up"] and run_of(machine["plan"]) == run_of(folder.path)
            if (kept or machine["plan"] == folder.path) and id not in busy:
                machine.update(dismissed=True, released=folder.id)

    machines = Ledger(store, ledger_key(backend, installation, job), EMPTY).insist(dismiss)["machines"]
    released = {id: machine for id, machine in machines.items() if machine.get("released") == folder.id}
    if released:
        with connected(backend) as client, ThreadPoolExecutor(8) as pool:
            end = _hand_back if backend.instances else _delete
            list(pool.map(lambda id: retrying(lambda: end(client, id, released[id])), released))


def remaining(backend: ComputeEngine, store: Store, installation: str, job: Job) -> list[str]:
    """The names of a fleet's VMs that still exist; or of the user's own, that still run for it."""
    boot = Boot(backend, installation, ledger_key(backend, installation, job), job.worker)
    with connected(backend) as client:
        if not backend.instances:
            return [vm.name for zone in backend.zones for vm in client.vms(zone, fleet_labels(boot))]
        machines = Ledger(store, boot.ledger_key, EMPTY).read()["machines"]
        vms = {id: client.find(machine["zone"], machine["name"]) for id, machine in machines.items()}
        running = {id: vm for id, vm in vms.items() if vm and vm["status"] not in STOPPED}
        return [
            vm["name"] for id, vm in running.items() if borrowed.is_our_boot(client, vm, id, machines[id])
        ]


def _delete(client: Client, id: str, machine: Machine) -> None:
    client.delete_if_ready(machine["zone"], machine["name"])


def _hand_back(client: Client, id: str, machine: Machine) -> None:
    vm = client.find(machine["zone"], machine["name"])
    # A watcher may be just starting it. It keeps our script then, which powers it off.
    if vm and (machine["up"] or vm["status"] not in STOPPED):
        borrowed.hand_back(client, vm, id, machine)
