"""Which machine type a stage gets, and how many VMs of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stagewise.backends.base import Json
from stagewise.backends.fleet.placement import fits
from stagewise.engine.driver import Launch
from stagewise_worker.common.text import size_text
from stagewise_worker.protocol.fleet import Room

CHOOSABLE = r"(e2|n1|n2)-(standard|highmem)-[0-9]*[02468]|g2-standard-[0-9]+|a[23]-(high|ultra)gpu-[0-9]g"
SPOT_ONLY = ("a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g")
DEFAULT_GPU = "nvidia-l4"
# The GPUs that attach to N1 machines: for each count, the most CPUs.
_ATTACHABLE = {
    "nvidia-tesla-t4": {1: 48, 2: 48, 4: 96},
    "nvidia-tesla-p4": {1: 24, 2: 48, 4: 96},
    "nvidia-tesla-v100": {1: 12, 2: 24, 4: 48, 8: 96},
}
# Rough prices, where an E2 CPU costs 1. They only rank the types.
_PER_VM, _PER_GIB, _PER_GPU, _BEYOND_E2 = 0.6, 0.13, 25, 1.45
_USUAL_CPUS = 8
_PAUSE_PER_VM, _LONGEST_PAUSE = 3, 20


@dataclass(frozen=True)
class Shape:
    machine_type: str
    cpus: int
    memory: int
    gpu_type: str | None = None
    gpus: int = 0
    attached: bool = False
    """Its GPUs are asked for apart, rather than being part of the type."""

    @classmethod
    def of(cls, resource: Json, attached: Sequence[Json] = ()) -> Shape:
        """From the API's machine type, and the `guestAccelerators` of a VM or a template."""
        shape = cls(resource["name"], resource["guestCpus"], resource["memoryMb"] << 20)
        for gpu in resource.get("accelerators", ()):
            return replace(shape, gpu_type=gpu["guestAcceleratorType"], gpus=gpu["guestAcceleratorCount"])
        for gpu in attached:
            return shape.with_gpus(gpu["acceleratorType"].rpartition("/")[2], gpu["acceleratorCount"])
        return shape

    def with_gpus(self, gpu_type: str, count: int) -> Shape:
        return replace(self, gpu_type=gpu_type, gpus=count, attached=True)

    @property
    def room(self) -> Room:
        """The system and the worker keep some memory."""
        return {"cpus": self.cpus, "gpus": self.gpus, "memory": int(0.96 * self.memory) - (400 << 20)}

    def holds(self, needs: Room) -> int:
        return int(min(limit / needs[name] + 1e-6 for name, limit in self.room.items() if needs[name]))

    def serves(self, needs: Room, gpu_type: str | None) -> bool:
        return fits(needs, self.room) and gpu_type in (None, self.gpu_type)

    @property
    def price(self) -> float:
        base = self.cpus + _PER_GIB * (self.memory >> 30)
        return (
            _PER_VM + _PER_GPU * self.gpus + base * (1 if self.machine_type.startswith("e2") else _BEYOND_E2)
        )

    def __str__(self) -> str:
        return f"{self.machine_type} ({room_text(self.room, self.gpu_type)})"


def room_text(room: Room, gpu_type: str | None) -> str:
    parts = [f"{room['cpus']:g} CPU"] + [f"{size_text(room['memory'])} of memory"] * bool(room["memory"])
    return ", ".join([*parts, f"{room['gpus']:g} {gpu_type or 'GPU'}" if room["gpus"] else "no GPU"])


def with_attachments(shapes: Iterable[Shape], gpu_types: Iterable[str]) -> list[Shape]:
    """The shapes, and each N1 among them with each set of a zone's GPUs that it can take."""
    plain, offered = list(shapes), set(gpu_types)
    return plain + [
        shape.with_gpus(gpu_type, count)
        for gpu_type, counts in _ATTACHABLE.items()
        for count, most_cpus in counts.items()
        for shape in plain
        if gpu_type in offered
        and shape.machine_type.startswith("n1-")
        and not shape.gpus
        and shape.cpus <= most_cpus
    ]


def choose(shapes: Sequence[Shape], needs: Room, gpu_type: str | None, calls: int) -> Shape | None:
    """The cheapest way to hold so many calls at once, in VMs small enough that losing one costs little."""
    serving = [shape for shape in shapes if shape.serves(needs, gpu_type)]
    if not serving:
        return None
    largest = max(_USUAL_CPUS, 2 * min(shape.cpus for shape in serving))
    modest = (shape for shape in serving if shape.cpus <= largest)
    return min(modest, key=lambda shape: math.ceil(calls / shape.holds(needs)) * shape.price)


def vms_to_add(demand: Sequence[Launch], each: int, ages: Sequence[float], most: int) -> int:
    """For launches of a stage that has VMs of these `ages`, and runs `most` calls at once. A VM holds `each`.

    Airflow hands a stage's tasks over one by one, and may stop at any of them. So nothing is ordered ahead,
    and while more may come, they are gathered for a moment to share a request.
    """
    needed, newest = math.ceil(len(demand) / each), max(demand, key=lambda launch: launch.attempt.task)
    complete = newest.attempt.task == newest.plan.tasks - 1 or (len(ages) + needed) * each >= most
    if complete or not ages or newest.job.gpus or newest.job.elastic or newest.attempt.number > 1:
        return needed
    return needed if min(ages) >= min(_PAUSE_PER_VM * len(ages), _LONGEST_PAUSE) else 0


def disk_gib(launch: Launch) -> int:
    """Room for the system, a large image, scratch files and the launch's cached data."""
    data = sum(launch.plan.dataset_bytes.get(dataset, 0) for dataset in launch.datasets)
    return (100 if launch.job.gpus else 50) + 50 * round(1.25 * data / (50 << 30) + 0.4)
