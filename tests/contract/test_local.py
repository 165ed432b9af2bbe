import os
import signal

import psutil
import pytest

from stagewise import Local, Secret
from tests.contract.suite import SECRET, BackendContract, Platform


class LocalPlatform(Platform):
    secret = Secret("CONTRACT_SECRET")

    def __init__(self, store):
        self.backend = Local(machines=2, cpus=2, store=store, idle_timeout=1.5)

    def take_machine(self, stage, name, *, notice):
        (machine,) = (p for p in self.leftovers(stage.rig) if f'"machine": "{name}"' in p.cmdline()[-1])
        os.kill(machine.pid, signal.SIGTERM if notice else signal.SIGKILL)

    def leftovers(self, rig):
        children = psutil.Process().children()
        return [child for child in children if rig.installation in "".join(_command(child)[-1:])]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


class TestLocal(BackendContract):
    @pytest.fixture
    def platform(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CONTRACT_SECRET", SECRET)
        return LocalPlatform(tmp_path / "store")
