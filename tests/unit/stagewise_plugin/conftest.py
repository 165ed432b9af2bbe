import pytest

from stagewise import Local
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    backend = Local(
        machines=2,
        cpus=1,
        store=tmp_path / "store",
        cache_dir=str(tmp_path / "cache"),
        idle_timeout=1.5,
        hourly_price=3,
    )
    made = Rig(backend, tmp_path)
    yield made
    made.close()
