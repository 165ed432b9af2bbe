"""Work on VMs mostly waits for the store's pace, so `make test-vms` runs many of these tests at once."""

from contextlib import closing

import pytest

from tests.support.google_project import Project
from tests.support.rig import Rig


@pytest.fixture
def project():
    with Project() as project:
        yield project


@pytest.fixture
def rig(project, tmp_path):
    with closing(Rig(project.backend(), tmp_path)) as rig:
        yield rig
