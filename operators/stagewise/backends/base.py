"""What all back ends have in common."""

from __future__ import annotations

import dataclasses
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from stagewise import checks
from stagewise.backends.capacity import Capacity, calls_that_fit, check_capacity
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError

if TYPE_CHECKING:
    from stagewise.engine.driver import Driver, Site
    from stagewise_worker.protocol.documents import Environment, Job
    from stagewise_worker.protocol.layout import PlanFolder
    from stagewise_worker.stores.base import Store

Duration = float | timedelta


def option(check: checks.Check, default: Any = None, *, example: str | None = None) -> Any:
    """A back end's argument. One with an `example` is required."""
    return field(default=default, metadata={"check": check, "example": example})


def movable(images: Iterable[str | None]) -> str:
    """For `Environment.unknown`."""
    tag = next((image for image in images if image and not re.search(r"@sha256:[0-9a-f]{64}$", image)), None)
    return (
        f"the tag of the image {tag} can be moved. Name it by its digest, as NAME@sha256:..., which "
        f"`docker buildx imagetools inspect {tag}` shows"
        if tag
        else ""
    )


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """Its arguments are checked and normalised as it is made; then they are plain JSON."""

    kind: ClassVar[str]
    """Its name in a connection's extra."""
    takes_secrets: ClassVar[bool] = False
    """Whether it has a private way to hand Airflow's secrets to a machine."""
    shares_machines: ClassVar[bool] = False
    """Whether an attempt takes only a part of a machine, as a pod does, and leaves nothing idling after it."""
    private_store: ClassVar[bool] = False
    """Whether its machines run as Airflow's own user, so that nobody else need read a store that is a folder."""

    store: str | None = option(checks.store_url)
    capacity: Capacity | None = option(check_capacity)
    cache_dir: str | None = option(checks.text)
    cache_size: int | str | None = option(checks.size)
    cache_wait: Duration = option(checks.pause, 60)
    labels: dict[str, str] | None = option(checks.labels)
    hourly_price: float | None = option(checks.amount)
    start_timeout: Duration = option(checks.duration, 1800)
    idle_timeout: Duration | None = option(checks.duration)
    max_lifetime: Duration = option(checks.duration, 86400)

    def __new__(cls, *positional: Any, **options: Any) -> Any:
        if positional:
            raise ConfigError(f"{cls.__name__}() takes its options by name, as in {cls.__name__}(store=...).")
        checks.check_names(cls.__name__, options, (known.name for known in dataclasses.fields(cls)))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        owner, fields = type(self).__name__, dataclasses.fields(self)
        missing = [
            f"{f.name}={f.metadata['example']}"
            for f in fields
            if f.metadata["example"] and not vars(self)[f.name]
        ]
        if missing:
            raise ConfigError(f"{owner} needs more arguments, such as {', '.join(missing)}.")
        given = {
            f.name: vars(self)[f.name]
            for f in fields
            if vars(self)[f.name] is not None or f.default is not None
        }
        nullable = {f.name for f in fields if "None" in str(f.type)}
        rules = {
            f.name: checks.optional(f.metadata["check"]) if f.name in nullable else f.metadata["check"]
            for f in fields
        }
        vars(self).update(checks.check_all(owner, given, rules))

    @property
    def start_seconds(self) -> float:
        return checks.duration("start_timeout", self.start_timeout)

    @property
    def cache_bytes(self) -> int | None:
        return checks.size("cache_size", self.cache_size) if self.cache_size else None

    @property
    def idle_seconds(self) -> float:
        return checks.duration("idle_timeout", self.idle_timeout or 300)

    @property
    def lifetime_seconds(self) -> float:
        return checks.duration("max_lifetime", self.max_lifetime)

    def to_json(self) -> dict[str, Any]:
        """As in a connection's extra."""
        return {"backend": self.kind, **dataclasses.asdict(self)}

    def check_capacity(self, cpus: float, gpus: int) -> None:
        if self.capacity and calls_that_fit(self.capacity, cpus, gpus) == 0:
            raise ConfigError(
                f"One call needs {cpus:g} CPUs and {gpus} GPUs, which is more than all of {self.capacity}. "
                "Ask for less, or enlarge the capacity."
            )

    def check(self, job: Job) -> None:
        """Refuse a stage that could never run here. It does no I/O."""
        self.check_capacity(job.cpu, job.gpus)
        if job.timeout and job.timeout > self.lifetime_seconds:
            raise ConfigError(
                f"timeout={job.timeout:g} is longer than the back end's max_lifetime={self.lifetime_seconds:g}. "
                "Raise max_lifetime, or shorten the call."
            )

    def preflight(self, job: Job, python: str | None) -> None:  # noqa: B027
        """In `plan`, look for what would stop every task. `python` is the version that the code needs, if any."""

    def shared_folders(self, job: Job) -> list[str] | None:
        """The folders that its machines may have in common with Airflow. None means all."""
        return []

    def exposed_variables(self) -> dict[str, str]:
        """The environment variables whose values are written in its own arguments."""
        return {}

    def room(self, job: Job) -> int | None:
        """How many of this stage's calls fit at once, if that is known."""
        return None

    def most_at_once(self, job: Job) -> int:
        shared = calls_that_fit(self.capacity, job.cpu, job.gpus) if self.capacity else None
        return min(limit for limit in (job.workers, self.room(job), shared) if limit)

    def driver_key(self, job: Job) -> str:
        """Jobs with equal keys share one driver."""
        per_job = ("capacity", "cache_wait", "hourly_price")
        return json.dumps({k: v for k, v in self.to_json().items() if k not in per_job}, sort_keys=True)

    def release(self, store: Store, installation: str, folder: PlanFolder, job: Job, *, needed: bool) -> None:  # noqa: B027
        """In `collect`, clear up after a stage. `needed` says that a later one will run on this back end."""

    def sweep(self, store: Store, installation: str, *, dry_run: bool) -> list[str]:
        """Remove this installation's machines or pods that no attempt needs, and describe each."""
        return []

    @abstractmethod
    def environment(self, job: Job, dag_folders: Sequence[str], command: Sequence[str] | None) -> Environment:
        """What the stage's code would run in now, apart from what travels with it."""

    @abstractmethod
    def store_address(self) -> StoreAddress: ...

    @abstractmethod
    def driver(self, site: Site, job: Job) -> Driver:
        """It is made in a thread of the triggerer, where connections can be looked up."""
