"""Stores a stage's code and options."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stagewise.backends.base import Backend
from stagewise.elastic import Elastic
from stagewise.options import most_workers
from stagewise.planning.code import pack
from stagewise.planning.effects import Effects
from stagewise.planning.modules import DagFolder
from stagewise.planning.pickling import Needs, Pickler
from stagewise.planning.reach import name_local_classes
from stagewise.planning.sealing import Sealer
from stagewise.planning.worker_bundle import worker_bundle
from stagewise.target import Target
from stagewise_worker.definitions import local_classes
from stagewise_worker.errors import ConfigError
from stagewise_worker.formats import Job, Ref
from stagewise_worker.layout import PlanFolder, digest, worker_key
from stagewise_worker.secret import Sealed, Secret
from stagewise_worker.stores.base import Store, to_json


@dataclass(frozen=True)
class Recipe:
    """A stage with its templates rendered and its back end found."""

    target: Target
    options: dict[str, Any]
    """As `options.checked` gives them."""
    backend: Backend
    folder: DagFolder
    version: str = ""
    sealer: Sealer = field(default_factory=Sealer)
    arguments: Any = None
    inputs: Any = None
    """The shared arguments, and what it is mapped over, as they are written in the DAG file."""
    peers: Callable[[], Iterable[Any]] = tuple
    """The functions and arguments of all the DAG's stages."""
    log_levels: dict[str, int] = field(default_factory=dict)

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.folder)

    @cached_property
    def draft(self) -> Job:
        """A job without its code, which is enough for the back end to check it."""
        options, backend = self.options, self.backend
        gpus, gpu_type = options.get("gpu") or (0, None)
        known = {f.name: options[f.name] for f in dataclasses.fields(Job) if options.get(f.name) is not None}
        known.update(
            workers=most_workers(options),
            elastic=isinstance(options.get("workers"), Elastic),
            give_up_after=options.get("give_up_after", 10),
        )
        job = Job("", "", "", backend.to_json(), gpus=gpus, gpu_type=gpu_type, **known)
        job = dataclasses.replace(job, shared_folders=backend.shared_folders(job), log_levels=self.log_levels)
        backend.check(job)
        return job

    def prepare(self) -> None:
        """Before anything of the stage is pickled."""
        self.folder.mark_by_value()
        local_classes.use(lambda: name_local_classes(self.peers()))
        self.sealer.refusal = None if self.backend.takes_secrets else type(self.backend).__name__
        for name, text in self.backend.exposed_variables().items():
            if self.sealer.secrets_in(text, (name,)):
                raise ConfigError(
                    f"The back end gives {name} a value that Airflow treats as secret, which the store and the "
                    f'machine\'s specification would show. Give it to the stage instead, as env={{"{name}": ...}}.'
                )
        self.sealer.refuse_in(to_json([self.draft.image, self.draft.prefer, self.draft.require]), "An option")


def store_job(
    store: Store,
    folder: PlanFolder,
    recipe: Recipe,
    needs: Needs,
    *,
    preflight: bool,
    shared: dict[str, Ref] | None = None,
) -> tuple[str, Job]:
    """Everything is named by its bytes, so tasks that are cleared together mostly share one job."""
    draft, sealer, worker = recipe.draft, recipe.sealer, worker_bundle()
    pickler = Pickler(recipe.folder, recipe.effects, sealer)
    code = pack(
        recipe.target, pickler, needs, reuse=draft.reuse is not None, remote=draft.shared_folders is not None
    )
    env = {**code.variables, **draft.env}
    environment = recipe.backend.environment(
        dataclasses.replace(draft, env=env), recipe.folder.roots, recipe.target.command
    )
    if draft.reuse is not None and environment.unknown:
        raise ConfigError(f"reuse could serve stale results: {environment.unknown}, or leave out reuse.")
    secrets = needs.secrets | {Secret(**value) for value in env.values() if isinstance(value, dict)}
    sealed = {
        name: sealer.seal(value, name) if isinstance(value, str) else value for name, value in env.items()
    }
    job = dataclasses.replace(
        draft,
        env={
            name: dict(vars(value)) if isinstance(value, Sealed) else value for name, value in sealed.items()
        },
        secrets=[dict(vars(secret)) for secret in sorted(secrets, key=repr)],
        vault=sealer.write(store, folder),
        code=folder.code(digest(code.archive, 32)),
        fingerprint=code.fingerprint,
        stable=code.stable,
        worker=worker_key(worker),
        modules=code.modules,
        version=recipe.version,
        environment=dataclasses.asdict(environment),
        shared=shared,
    )
    recipe.backend.check(job)
    if preflight:
        recipe.backend.preflight(job, code.python)
    key = folder.job(digest(job.to_bytes(), 32))
    if store.stat(key) is None:
        _store_worker(store, job.worker, worker)
        store.create(job.code, code.archive)
        store.create(key, job.to_bytes())
    return key, job


def _store_worker(store: Store, key: str, worker: bytes) -> None:
    """All stages share it, so a damaged one would outlast any clear."""
    if store.stat(key) is None:
        store.create(key, worker)
    elif store.get(key) != worker:
        store.put(key, worker)
