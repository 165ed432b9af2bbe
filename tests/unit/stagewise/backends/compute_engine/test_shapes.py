import pytest

from stagewise.backends.compute_engine.client import connected
from stagewise.backends.compute_engine.vm import shapes
from stagewise.backends.compute_engine.vm.catalog import Catalog
from tests.support.google_project import Project
from tests.support.launches import launches

GIB = 1 << 30


@pytest.fixture(scope="module")
def catalog():
    with (
        Project(inert=True) as project,
        connected(backend := project.backend(zones="us-central1-a")) as client,
    ):
        return Catalog.load(client, backend)


@pytest.mark.parametrize(
    ("cpus", "gib", "gpus", "gpu_type", "calls", "chosen"),
    [
        (1, 0, 0, None, 1, ("e2-standard-2", 0, 2)),
        (1, 0, 0, None, 1000, ("e2-standard-8", 0, 8)),
        (1, 7, 0, None, 96, ("e2-highmem-8", 0, 8)),
        (2, 16, 0, None, 1, ("e2-highmem-4", 0, 1)),
        (48, 0, 0, None, 1, ("n2-standard-48", 0, 1)),
        (1, 0, 1, None, 4, ("g2-standard-4", 1, 1)),
        (1, 0, 2, "nvidia-l4", 1, ("g2-standard-24", 2, 1)),
        (1, 0, 3, "nvidia-tesla-t4", 1, ("n1-standard-2", 4, 1)),
        (1, 0, 1, "nvidia-tesla-a100", 1, ("a2-highgpu-1g", 1, 1)),
    ],
)
def test_the_cheapest_fitting_type_is_chosen(catalog, cpus, gib, gpus, gpu_type, calls, chosen):
    needs = {"cpus": cpus, "memory": gib * GIB, "gpus": gpus}
    (shape,) = catalog.options(needs, gpu_type, calls).values()
    assert (shape.machine_type, shape.gpus, shape.holds(needs)) == chosen


@pytest.mark.parametrize(("handed_over", "vms"), [(1000, 125), (260, 33)])
def test_tasks_that_arrive_one_by_one_share_few_orders_and_leave_no_vm_idle(handed_over, vms):
    wanted, created = launches(handed_over, tasks=1000, workers=1000), []
    for now in range(130):
        if demand := wanted[8 * len(created) : 1 + 10 * now]:
            created += [now] * shapes.vms_to_add(demand, 8, [now - at for at in created], 1000)
    assert len(created) == vms
    assert len(set(created)) <= 10


@pytest.mark.parametrize(
    ("options", "most"), [({"gpus": 1}, 1000), ({"number": 7}, 1000), ({"tasks": 1}, 1000), ({}, 408)]
)
def test_gpus_retries_and_the_last_tasks_do_not_wait_for_company(options, most):
    assert shapes.vms_to_add(launches(1, **{"tasks": 1000, **options}), 8, [0] * 50, most) == 1


def test_the_disk_grows_with_the_cached_data():
    sizes = [shapes.disk_gib(launches(1, datasets={"d": size})[0]) for size in (1000, 150 * 10**9)]
    assert sizes == [50, 250]
