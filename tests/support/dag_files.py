"""Fixtures for tests that write DAG files and run their stages on `Local`."""

import sys
import textwrap

import pytest

from stagewise import Local
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    (tmp_path / "dags").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "dags")
    before = set(sys.modules)
    rig = Rig(Local(cpus=4, store=tmp_path / "store", idle_timeout=3), tmp_path / "dags")
    yield rig
    rig.close()
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.fixture
def write(rig):
    def write(path, text):
        (file := rig.dag_folder / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    return write


@pytest.fixture
def dag_file(write):
    """Imports source as Airflow does a DAG file."""

    def load(text, prefix="0a1b"):
        name, file = f"unusual_prefix_{prefix}_pipeline", write("pipeline.py", text)
        for old in [key for key in sys.modules if key.endswith("_pipeline")]:
            del sys.modules[old]
        module = sys.modules[name] = type(sys)(name)
        module.__file__ = str(file)
        exec(compile(file.read_text(), str(file), "exec"), vars(module))
        return module

    return load
