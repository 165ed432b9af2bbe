"""The back end whose machines are processes on the triggerer's host."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING

from stagewise import checks
from stagewise.backends.base import Backend, option
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Environment
from stagewise_worker.protocol.layout import digest
from stagewise_worker.values.pickling import python_mismatch

if TYPE_CHECKING:
    from stagewise.engine.driver import Driver, Site
    from stagewise_worker.protocol.documents import Job
    from stagewise_worker.stores.base import Store


@dataclass(frozen=True, kw_only=True)
class Local(Backend):
    """Runs calls beside Airflow's triggerer, with the same worker and protocol as a cloud machine."""

    kind = "local"
    takes_secrets = private_store = True

    machines: int = option(checks.whole(1), 1)
    cpus: float | None = option(checks.cpus)
    gpus: int = option(checks.whole(0), 0)
    python: str | None = option(checks.text)

    @property
    def idle_seconds(self) -> float:
        return checks.duration("idle_timeout", self.idle_timeout or 30)

    @property
    def cpus_each(self) -> float:
        return self.cpus or os.cpu_count() or 1

    @property
    def interpreter(self) -> str:
        python = os.path.expanduser(self.python or sys.executable)
        return os.path.abspath(python) if os.sep in python else python

    @property
    def machine_names(self) -> list[str]:
        return [f"local-{number}" for number in range(self.machines)]

    def store_address(self) -> StoreAddress:
        url = self.store or os.path.join(os.environ.get("AIRFLOW_HOME", "~/airflow"), "stagewise")
        return StoreAddress(url if url.startswith("gs://") else os.path.abspath(os.path.expanduser(url)))

    def cache_folder(self, machine: str) -> str:
        home = self.cache_dir or os.path.join(os.environ.get("AIRFLOW_HOME", "~/airflow"), "stagewise-cache")
        return os.path.abspath(os.path.expanduser(os.path.join(home, machine)))

    def check(self, job: Job) -> None:
        super().check(job)
        if job.cpu > self.cpus_each:
            raise ConfigError(
                f"cpu={job.cpu:g} does not fit on Local's machines, which have {self.cpus_each:g}. "
                f"Lower it, or use Local(cpus={job.cpu:g})."
            )
        if job.gpus > self.gpus:
            raise ConfigError(
                f"The stage needs {job.gpus} GPU, and Local has {self.gpus}. Use Local(gpus={job.gpus})."
            )
        for name, choice in (("require", job.require), ("prefer", job.prefer)):
            if not self._matching(choice):
                names = " to ".join(dict.fromkeys([self.machine_names[0], self.machine_names[-1]]))
                raise ConfigError(
                    f"{name}={choice!r} matches none of Local's machines: {names}, with the labels "
                    f"{self.labels or {}}. Change it, or Local's machines= or labels=."
                )
        if any(secret["key"] for secret in job.secrets):
            raise ConfigError(
                "Secret(key=...) names a Kubernetes Secret. On Local, name an environment variable."
            )

    def preflight(self, job: Job, python: str | None) -> None:
        if python and (found := job.runs_in.python) and found != python:
            raise ConfigError(python_mismatch("The function", python, f"{found} ({self.python})"))

    def shared_folders(self, job: Job) -> None:
        return None

    def environment(self, job: Job, dag_folders: Sequence[str], command: Sequence[str] | None) -> Environment:
        python = self.interpreter
        env = {**self.inherited_variables(), **{k: v for k, v in job.env.items() if isinstance(v, str)}}
        script = resources.files(__package__).joinpath("installed.py").read_text()
        try:
            # Where nothing can shadow the standard library.
            with tempfile.TemporaryDirectory() as empty:
                asking = [python, "-c", script, *dag_folders]
                version, packages = subprocess.check_output(asking, env=env, cwd=empty, text=True).split()[
                    -2:
                ]
        except (OSError, ValueError, subprocess.CalledProcessError):
            # The triggerer may be on another host, so a Python that is not here may still be there.
            return Environment(
                unknown=f"plan cannot run {python} to see its packages. Install it for Airflow's tasks"
            )
        program = shutil.which(command[0], path=env.get("PATH")) if command else None
        built = program and (os.stat(program).st_size, os.stat(program).st_mtime_ns)
        return Environment(python=version, contents=digest(f"{python} {packages} {built}", 32))

    def inherited_variables(self) -> dict[str, str]:
        # Airflow's own import paths would leak into another Python.
        hidden = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV") if self.python else ()
        return {name: value for name, value in os.environ.items() if name not in hidden}

    def room(self, job: Job) -> int:
        each = int(self.cpus_each / job.cpu + 1e-6)
        return self._matching(job.require) * (min(each, self.gpus // job.gpus) if job.gpus else each)

    def _matching(self, choice: list[str] | dict[str, str] | None) -> int:
        """How many machines a `prefer` or `require` selects."""
        if isinstance(choice, dict):
            return self.machines * (choice.items() <= (self.labels or {}).items())
        return self.machines if choice is None else len({*choice} & {*self.machine_names})

    def sweep(self, store: Store, installation: str, *, dry_run: bool) -> list[str]:
        from stagewise.backends.local.sweep import sweep

        return sweep(store, installation, dry_run=dry_run)

    def driver_key(self, job: Job) -> str:
        return super().driver_key(job) + job.worker

    def driver(self, site: Site, job: Job) -> Driver:
        from stagewise.backends.fleet.driver import Fleet, fleet_ledger
        from stagewise.backends.local.machines import LocalMachines

        key = fleet_ledger(site.installation, self.kind, self.driver_key(job))
        return Fleet(site, key, LocalMachines(self, site, key, job.worker))
