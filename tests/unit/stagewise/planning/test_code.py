import io
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from stagewise import Local
from stagewise.exceptions import ConfigError
from stagewise.planning.code import dag_folder
from stagewise.planning.code.archive import pack
from stagewise.planning.code.pickler import Needs, Pickler


def shipped(rig, target):
    recipe = rig.recipe(target)
    code = pack(recipe.target, Pickler(recipe.folder, recipe.effects, recipe.sealer), Needs())
    names = zipfile.ZipFile(io.BytesIO(code.archive)).namelist()
    return sorted(name.removeprefix("modules/") for name in names if name.startswith("modules/"))


def test_only_what_is_needed_travels(rig, write):
    write("pkg/__init__.py", "from . import a")
    write(
        "pkg/a.py",
        "import json, numpy, importlib\ndef f():\n    import inner\n    importlib.import_module('late')",
    )
    for path in (
        "inner.py",
        "late.py",
        "unused.py",
        "pkg/data.csv",
        "pkg/.git/HEAD",
        "pkg/env/pyvenv.cfg",
        "json.py",
    ):
        write(path, "")
    assert shipped(rig, "pkg.a:f") == ["inner.py", "late.py", "pkg/__init__.py", "pkg/a.py", "pkg/data.csv"]


def test_too_much_code_is_refused_with_its_largest_files(rig, write, monkeypatch):
    monkeypatch.setattr(dag_folder, "MAX_CODE_BYTES", 1000)
    write("pkg/__init__.py", "")
    write("pkg/weights.bin", "x" * 2000)
    with pytest.raises(ConfigError, match=r"The largest files: pkg/weights\.bin"):
        shipped(rig, "pkg:f")


def test_modules_travel_from_a_zipped_bundle(rig, tmp_path):
    rig.dag_folder = tmp_path / "bundle.zip"
    with zipfile.ZipFile(rig.dag_folder, "w") as bundle:
        bundle.writestr("zipped/__init__.py", "from other import N\ndef f():\n    return N")
        bundle.writestr("other.py", "N = 7")
    assert rig.run("zipped:f").collect() == 7


def test_an_edit_reaches_the_next_stage_on_a_warm_machine(rig, write):
    for answer in (1, 2):
        write("util.py", f"def f():\n    return {answer}")
        assert rig.run("util:f").collect() == answer


def test_dags_that_share_a_machine_keep_their_own_modules_of_one_name(rig, write):
    stages, root = [], rig.dag_folder
    for team in "ab":
        rig.dag_folder = root / team
        write("util.py", f"def f():\n    return {team!r}")
        stages.append(rig.plan("util:f", run={"dag_id": team}))
    assert [stage.wait().collect() for stage in [stage.start() for stage in stages]] == ["a", "b"]


def test_a_module_that_imports_airflow_gives_its_definitions_by_value(rig, write):
    write(
        "tasks.py",
        "from airflow.sdk import task\ndef inner():\n    import sys\n    return 'airflow' in sys.modules",
    )
    import tasks

    inner = tasks.inner
    assert rig.run(lambda: inner()).collect() is False


def test_a_class_from_the_dag_file_stays_itself_even_if_the_bundle_moves(rig, dag_file):
    source = (
        "import dataclasses\n@dataclasses.dataclass\nclass Score:\n    value: int\nwork = lambda x: Score(x)"
    )
    scores = rig.run(dag_file(source).work, {"x": [1]}).collect()
    passed_on = rig.run(lambda score: (score, score.value), {"score": scores}).collect()
    moved = dag_file(source, prefix="ffff")
    assert passed_on[0] == (moved.Score(1), 1)
    del sys.modules[moved.__name__]
    assert scores[0].value == 1


def test_a_captured_connection_is_named(rig):
    def helper():
        return link

    message = r"helper\(\) uses 'link', a socket .* Create it inside the function"
    with socket.socket() as link, pytest.raises(ConfigError, match=message):
        rig.plan(lambda: helper())


def test_a_misspelt_argument_of_a_named_function_fails_once(rig, write):
    write("jobs.py", "def fit(config):\n    pass")
    stage = rig.run("jobs:fit", {"confg": [1, 2]}, batch_size=2, retries=3)
    (verdict,) = stage.tasks[0].verdicts
    assert "fit() has no argument 'confg'. Did you mean 'config'?" in verdict.message


def test_a_python_that_is_not_there_fails_the_stage(rig):
    stage = rig.run(lambda: 1, on=Local(store=rig.backend.store, python="/no/such/python"))
    assert "/no/such/python: No such file or directory. Give python=" in stage.tasks[0].verdicts[0].message


def test_another_python_version_is_refused_but_runs_a_named_function(rig, write, other_python):
    elsewhere = Local(store=rig.backend.store, python=other_python, idle_timeout=1)
    with pytest.raises(ConfigError, match=r"pickled by Python 3\.\d+ and cannot run on Python 3\.\d+"):
        rig.plan(lambda: 1, on=elsewhere)
    write(
        "jobs.py",
        "import sys\nfrom stagewise import current\ndef f(x):\n    return x, current().index, sys.version_info[:2]",
    )
    x, index, version = rig.run("jobs:f", {"x": [{1, 2}]}, on=elsewhere).collect()[0]
    assert (x, index) == ({1, 2}, 0)
    assert version != sys.version_info[:2]
    stage = rig.plan(lambda: 1)
    stage.tasks[0].start()
    stage.wait().tasks[0].clear(lambda: 2, on=elsewhere)
    assert "cannot run on Python" in stage.wait().tasks[0].verdicts[-1].message


@pytest.fixture
def other_python():
    """The oldest that the worker supports: CI names it, and elsewhere pyenv or the PATH may have it."""
    if named := os.environ.get("OLDEST_PYTHON"):
        assert subprocess.check_output([named, "--version"], text=True).startswith("Python 3.9.")
        return named
    versions = [f"3.{minor}" for minor in range(9, 16) if minor != sys.version_info.minor]
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [str(path) for v in versions for path in pyenv.glob(f"versions/{v}.*/bin/python")]
    found += filter(None, (shutil.which(f"python{v}") for v in versions))
    if not found:
        pytest.skip("This needs a second version of Python.")
    return found[0]
