import pytest

from tests.support.google_project import Project
from tests.support.simulators.compute import Timings


@pytest.fixture
def project():
    """Its VMs run nothing."""
    with Project(inert=True, timings=Timings(create=0, between_vms=0, start=0, stop=0, update=0)) as project:
        project.cloud.storage.rewrite_interval = 0
        yield project
