"""The back end whose machines are processes on the triggerer's host."""

from __future__ import annotations

import os
import sys

import attrs

from stagewise import checks
from stagewise.backends.base import Backend
from stagewise.backends.options import option
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Job


@attrs.frozen(kw_only=True, slots=False)
class Local(Backend):
    """Runs calls beside Airflow's triggerer, with the same worker and protocol as a cloud machine."""

    kind = "local"
    platform_class = "stagewise.backends.local.platform:LocalPlatform"
    takes_secrets = private_store = True

    machines: int = option(checks.whole(1), 1, label="Machines")
    cpus: float | None = option(checks.cpus, label="CPUs a machine", hint="Default: the host's.")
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

    def shared_folders(self, job: Job) -> None:
        return None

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

    def driver_key(self, job: Job) -> str:
        return super().driver_key(job) + job.worker
