import pytest

from tests.support.cluster import Lab
from tests.support.rig import Rig


@pytest.fixture(scope="session")
def lab():
    with Lab() as lab, pytest.MonkeyPatch.context() as patch:
        for name, value in lab.airflow_env().items():
            patch.setenv(name, value)
        lab.door = lab.add_gke_cluster("batch")
        yield lab


@pytest.fixture(scope="session")
def node(lab):
    if lab.makes_nodes:
        lab.add_node("main")


@pytest.fixture(scope="module")
def new_rig(tmp_path_factory):
    rigs = []

    def make(backend):
        rigs.append(Rig(backend, tmp_path_factory.getbasetemp()))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
