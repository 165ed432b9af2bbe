"""A whole back end, as another package would write one: each attempt is a child process."""

import subprocess
import sys
import uuid

import attrs

from stagewise import checks
from stagewise.backends.base import Backend, Platform
from stagewise.backends.launch import worker_command
from stagewise.backends.options import option
from stagewise.engine.driver import Driver, Sighting
from stagewise_worker.protocol.documents import Environment
from stagewise_worker.protocol.settings import Settings


@attrs.frozen(kw_only=True, slots=False)
class Children(Backend):
    kind = "children"
    platform_class = f"{__name__}:ChildrenPlatform"

    niceness: int = option(checks.whole(0), 5, label="Niceness")


class ChildrenPlatform(Platform[Children]):
    def environment(self, job, dag_folders, command):
        return Environment(unknown="it does not look at what is installed")

    def driver(self, site, job):
        return ChildrenDriver(self.backend, site)

    def doctor_script(self):
        return "import os; finding = os.nice(0)"

    def judge_finding(self, finding):
        return f"The call's niceness was {finding}."


class ChildrenDriver(Driver):
    def __init__(self, backend, site):
        self._backend, self._site, self._children = backend, site, {}

    def sync(self, launches):
        return {launch.id: self._follow(launch) for launch in launches}

    def _follow(self, launch):
        child = self._children.get(launch.id)
        if launch.stopping:
            # One that an earlier triggerer started ends by itself, once it finds its journal closed.
            if child:
                child.terminate()
            return Sighting("running" if child and child.poll() is None else "ended")
        if not (child or launch.started):
            url = self._site.store.url
            settings = Settings(url, self._site.installation, uuid.uuid4().hex, "child", str(launch.attempt))
            command = worker_command(sys.executable, f"{url}/{launch.job.worker}", settings)
            child = self._children[launch.id] = subprocess.Popen(
                ["nice", f"-{self._backend.niceness}", *command]
            )
        # A duplicate exits with 0 and leaves the attempt to the first, whose heartbeats say how it is.
        return Sighting("ended", "its process died") if child and child.poll() else Sighting("running")
