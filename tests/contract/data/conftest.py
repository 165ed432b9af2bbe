import pytest

from stagewise import Local
from tests.support.rig import Rig
from tests.support.simulators.cloud import Cloud, set_env


@pytest.fixture
def local(tmp_path):
    def local(**options):
        usual = {
            "store": tmp_path / "store",
            "cache_dir": str(tmp_path / "cache"),
            "cpus": 2,
            "idle_timeout": 1,
        }
        return Local(**{**usual, **options})

    return local


@pytest.fixture
def rig(local, tmp_path):
    rig = Rig(local(), tmp_path)
    yield rig
    rig.close()


@pytest.fixture
def cloud(monkeypatch):
    with Cloud() as cloud:
        set_env(monkeypatch, cloud.airflow_env())
        cloud.storage.create_bucket("bucket")
        yield cloud


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    (folder / "sub").mkdir(parents=True)
    (folder / "a #%é.txt").write_text("alpha")
    (folder / "sub" / "b").write_text("beta")
    return folder
