import pytest

from stagewise import Secret
from tests.contract.suite import SECRET, BackendContract, Platform


class VmPlatform(Platform):
    secret = Secret("contract")

    def __init__(self, project):
        self.backend = project.backend(spot=True)
        self._project = project

    def take_machine(self, stage, name, *, notice):
        self._project.compute.preempt(name, warn=notice, notice=30)

    def leftovers(self, rig):
        return [vm for vm in self._project.compute.history if vm.status != "DELETED"]


class TestComputeEngine(BackendContract):
    @pytest.fixture
    def platform(self, project):
        project.cloud.secrets.add("contract", SECRET)
        return VmPlatform(project)
