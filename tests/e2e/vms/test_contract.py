import inspect
from functools import partial

import pytest

from stagewise import Secret
from tests.contract.suite import SECRET, BackendContract, Platform
from tests.e2e.vms.together import together
from tests.support.google_project import Project


class VmPlatform(Platform):
    secret = Secret("contract")

    def __init__(self, project, case):
        self.backend = project.backend(case, spot=True)
        self._project, self._case = project, case

    def take_machine(self, stage, name, *, notice):
        self._project.compute.preempt(name, warn=notice, notice=30)

    def leftovers(self, rig):
        return [vm for vm in self._project.made(self._case) if vm.status != "DELETED"]


def check(test, arguments, project, rig):
    platform = VmPlatform(project, rig.installation)
    rig.backend = platform.backend
    fixtures = {"platform": platform} if "platform" in inspect.signature(test).parameters else {}
    test(rig=rig, **fixtures, **arguments)


def clauses():
    for name, test in inspect.getmembers(BackendContract(), inspect.ismethod):
        marks = [mark.args for mark in getattr(test, "pytestmark", ())]
        for arguments in [{key: value} for key, values in marks for value in values] or [{}]:
            if name.startswith("test_"):
                yield f"{name}{arguments or ''}", partial(check, test, arguments)


CLAUSES = dict(clauses())


@pytest.fixture(scope="module")
def checked(request):
    with Project() as project:
        project.cloud.secrets.add("contract", SECRET)
        with together(request, project, CLAUSES, 5) as futures:
            yield futures


@pytest.mark.parametrize("name", CLAUSES)
def test_contract(checked, name):
    checked[name].result()
