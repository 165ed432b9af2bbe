"""What `plan` stores for the trigger and the worker. A field added later needs a default."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, TypeVar, Union

from stagewise_worker.common.errors import ConfigError, Damaged, NotFound, StoreError
from stagewise_worker.protocol.layout import FORMAT, PlanFolder
from stagewise_worker.stores import is_folder
from stagewise_worker.stores.base import Store, to_json

Ref = Union[str, list[Any]]
"""A stored pickle: itself in base64, or `[key, offset, size, sha256]`."""

Outcome = Union[Ref, dict[str, Any]]
"""A value; or `{"parts": refs}` from a generator, `{"passed": ref}` for an upstream `Failure`,
or, in a manifest, `{"kind", "error", "traceback", "arguments"}` for a failed call."""

OFFERED = "?"
"""Before a shared argument's name: pass it only if the function, which Airflow never saw, asks for it."""

ASKED = "asked:"
"""Before the name of a count: the function did ask for that offered argument."""

INDEX = "index"
"""The subject of a call's evidence, in place of a URL, if the call has looked at its own index."""

_Self = TypeVar("_Self", bound="Document")


def removal_error(store: Store, folder: PlanFolder) -> NotFound:
    return NotFound(
        f"This stage's data was removed from {store.url} by `airflow stagewise clean` ({folder.path}). "
        "Clear its plan task, with its downstream, to compute it again."
    )


@contextmanager
def explaining_removal(store: Store, key: str) -> Iterator[None]:
    try:
        yield
    except NotFound:
        folder = PlanFolder.holding(key)
        if store.stat(folder.removed):
            raise removal_error(store, folder) from None
        raise


@dataclass(frozen=True)
class Document:
    def to_bytes(self) -> bytes:
        return to_json({"format": FORMAT, **vars(self)})

    @classmethod
    def load(cls: type[_Self], store: Store, key: str) -> _Self:
        with explaining_removal(store, key):
            data = store.get_json(key)
        try:
            if data["format"] > FORMAT:
                raise StoreError(
                    f"{store.url}/{key} has store format {data['format']}, and this stagewise reads up to "
                    f"{FORMAT}. Upgrade airflow-provider-stagewise here."
                )
            return cls(**{f.name: data[f.name] for f in dataclasses.fields(cls) if f.name in data})
        except (KeyError, TypeError) as error:
            raise Damaged(f"{store.url}/{key}", repr(error)) from None


@dataclass(frozen=True)
class Environment:
    """What a stage's code runs in, as its back end found it."""

    image: str | None = None
    python: str | None = None
    contents: str = ""
    """A hash of whatever else shapes it, such as the packages that are installed."""
    unknown: str = ""
    """If it could change with no sign of that here: the cause and the cure."""


@dataclass(frozen=True)
class Job(Document):
    """A stage's code and options. A cleared task gets a new one."""

    code: str
    fingerprint: str
    """Equal for equal code, whatever else in its file has changed."""
    worker: str
    backend: dict[str, Any]
    version: str = ""
    """Of the DAG bundle, for the log."""
    modules: list[str] = field(default_factory=list)
    """The top-level modules that travel as source. Results may need them to be read."""
    stable: bool = True
    """False if equal code may get another fingerprint."""
    reuse: str | None = None
    """The version that `reuse=` gave, "" for `True`, or None."""
    workers: int = 100
    elastic: bool = False
    """Then `workers` is the most, and `PlanFolder.target` has the number."""
    cpu: float = 1
    memory: list[int] = field(default_factory=list)
    gpus: int = 0
    gpu_type: str | None = None
    image: str | None = None
    env: dict[str, Any] = field(default_factory=dict)
    """Values are text, or the fields of a `Secret` or a `Sealed`."""
    secrets: list[dict[str, Any]] = field(default_factory=list)
    """The fields of every `Secret` in `env` or in an argument."""
    prefer: list[str] | dict[str, str] | None = None
    require: list[str] | dict[str, str] | None = None
    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 10
    retry_backoff: float = 0
    max_retry_delay: float | None = None
    preemptions: int = 20
    tolerate: float = 0
    give_up_after: int | None = 10
    environment: dict[str, Any] = field(default_factory=dict)
    """The fields of an `Environment`."""
    shared: dict[str, Ref] | None = None
    """For a cleared task: the arguments that every call gets, if they are no longer the plan's."""
    vault: str | None = None
    """The key of the encrypted texts that its `Sealed` values stand for."""
    shared_folders: list[str] | None = None
    """The folders that its machines may have in common with Airflow. None means all."""
    log_levels: dict[str, int] = field(default_factory=dict)
    """By logger, with "" for the root."""

    @property
    def runs_in(self) -> Environment:
        return Environment(**self.environment)

    def shares(self, path: str) -> bool:
        folders = self.shared_folders
        return folders is None or any(PurePosixPath(path).is_relative_to(folder) for folder in folders)

    def require_shared(self, url: str) -> None:
        if is_folder(url) and not self.shares(url):
            raise ConfigError(
                f"The stage's machines do not share the path {url} with Airflow. Use a gs:// URL or, on "
                "Kubernetes, a shared volume that pod_template and Airflow both mount at that path."
            )


def tolerated_calls(tolerate: float, calls: int) -> int:
    # The nudge keeps 0.29 * 100 from rounding down to 28.
    return int(tolerate if tolerate >= 1 else tolerate * calls + 1e-9)


@dataclass(frozen=True)
class Plan(Document):
    """A stage's calls, cut into tasks. Each task's own arguments are in `PlanFolder.inputs`."""

    installation: str
    dag_id: str
    run_id: str
    stage: str
    created: float
    job: str
    calls: int
    batch_size: int
    mapped: bool = True
    shared: dict[str, Ref] = field(default_factory=dict)
    """Arguments that every call gets."""
    given: list[int] = field(default_factory=list)
    """Tasks with calls whose outcomes are known beforehand, in `PlanFolder.given`."""
    relies_on: list[str] = field(default_factory=list)
    """The plans whose objects its arguments refer to, and so its outcomes may."""
    reuses: list[str] = field(default_factory=list)
    """The plans whose objects its reused outcomes refer to."""
    datasets: dict[str, list[str]] = field(default_factory=dict)
    """The ids of the `Cached` versions that a task reads, by its number, or by `*` for every task."""
    dataset_bytes: dict[str, int] = field(default_factory=dict)
    """Their sizes, by id."""
    notes: list[str] = field(default_factory=list)
    """What `plan` has to say of them in its log."""
    warnings: list[str] = field(default_factory=list)
    shared_key: str | None = None
    """With `reuse`, the key of `shared`. Each call's own key is in `PlanFolder.keys`."""
    offered_keys: dict[str, str] = field(default_factory=dict)
    reused: int = 0
    owner: str = ""
    backfill: bool = False
    written_inputs: list[str] = field(default_factory=list)
    """Hashes of the DAG file, and of the lists written in it that the stage is mapped over."""

    @property
    def tasks(self) -> int:
        return max(1, -(-self.calls // self.batch_size))

    @property
    def needs(self) -> set[str]:
        """All the plans that must be kept for this one to be read whole. What they need in turn need not be."""
        return {*self.relies_on, *self.reuses}

    def datasets_of(self, task: int) -> list[str]:
        return [*self.datasets.get("*", ()), *self.datasets.get(str(task), ())]

    def calls_of(self, task: int) -> range:
        return range(task * self.batch_size, min((task + 1) * self.batch_size, self.calls))


@dataclass(frozen=True)
class Manifest(Document):
    """A stage's outcomes at the time of one `collect`, in pages beside it. It never changes."""

    length: int
    page_size: int
    shape: str
    """`calls` (an entry per call), `parts` (an entry per yielded value) or `value` (a single call)."""
    failed: list[int]
    """The pages that hold a failure."""
    modules: list[str] = field(default_factory=list)
    statistics: dict[str, Any] = field(default_factory=dict)
    renewed: list[list[Any]] = field(default_factory=list)
    """`[job, calls]`, for the calls that a cleared task made with that job's `shared` arguments."""
