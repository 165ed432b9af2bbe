import os
import subprocess
import sys

import pytest

from stagewise import Cached, ComputeEngine, File, Kubernetes, current
from stagewise.exceptions import ConfigError
from stagewise.planning.code.pickler import Needs
from stagewise.planning.fingerprint import fingerprint
from stagewise.planning.job import store_job
from stagewise_worker.protocol.layout import PlanFolder

SOURCE = """
from dataclasses import dataclass

UNRELATED = 1
SCALE = 2

@dataclass
class Settings:
    offset: int = 10

def helper(x):
    return x * SCALE

def work(x, tag=None, ds=None):
    import sums
    return sums.add(helper(x), Settings().offset)
"""


def reused(rig, *args, **options):
    return rig.plan(*args, **{"reuse": True, **options}).plan.reused


@pytest.fixture
def computed(rig, write, dag_file):
    write("sums.py", "def add(a, b):\n    return a + b\n")
    work = dag_file(SOURCE).work
    assert list(rig.run(work, {"x": [1, 2]}, reuse=True, batch_size=2).collect()) == [12, 14]
    return work


def test_equal_calls_are_reused_and_a_wholly_reused_stage_starts_nothing(rig, computed):
    partly = rig.run(computed, {"x": [2, 3, 1]}, reuse=True, batch_size=3, run={"run_id": "later"})
    assert list(partly.collect()) == [14, 16, 12]
    assert "Running 1 call on local-0." in partly.log
    assert "3 succeeded (2 reused)" in partly.summary.headline()
    wholly = rig.run(computed, {"x": [3, 1]}, reuse=True, run={"dag_id": "other"})
    assert list(wholly.collect()) == [16, 12]
    assert all(task.state().attempt is None for task in wholly.tasks)


def test_any_change_that_matters_misses_and_no_other_does(rig, computed, write, dag_file):
    one = {"x": [1]}
    assert reused(rig, computed, one, cpu=2, retries=3, workers=7) == 1
    assert (
        reused(rig, dag_file("# moved\n\n" + SOURCE.replace("UNRELATED = 1", "OTHER = 5"), "ffff").work, one)
        == 1
    )
    for edit in [("SCALE = 2", "SCALE = 3"), ("x * SCALE", "x + SCALE"), ("= 10", "= 11")]:
        assert reused(rig, dag_file(SOURCE.replace(*edit)).work, one) == 0
    work = dag_file(SOURCE).work
    changes = [
        {"env": {"A": "1"}},
        {"reuse": "v2"},
        {"reuse": False},
        {"shared": {"tag": 1}},
        {"run": {"values": {"ds": "2026-01-01"}}},
        {"run": {"installation": "another"}},
    ]
    assert [reused(rig, work, one, **change) for change in changes] == [0] * len(changes)
    assert reused(rig, work, {"x": [1.0, True, "1"]}) == 0
    assert reused(rig, work, one) == 1
    write("sums.py", "def add(a, b):\n    return b + a\n")
    assert reused(rig, work, one) == 0


def test_failures_are_never_reused_and_a_cleared_green_task_recomputes(rig):
    def work(x):
        return 1 / x, os.urandom(8)

    first = rig.run(work, {"x": [0, 1]}, reuse=True)
    value = first.collect()[1]
    second = rig.run(work, {"x": [1, 0]}, reuse=True)
    assert (second.plan.reused, second.collect()[0]) == (1, value)
    second.tasks[0].clear()
    fresh = second.wait().collect()[0]
    assert fresh != value
    assert rig.run(work, {"x": [1]}, reuse=True).collect()[0] == fresh


def test_an_outcome_of_mended_code_is_filed_under_that_code(rig):
    broken, mended = (lambda x: 1 / x), (lambda x: -1)
    stage = rig.run(broken, {"x": [0, 1]}, reuse=True, batch_size=2)
    stage.tasks[0].clear(mended, reuse=True)
    assert list(stage.wait().collect()) == [-1, 1]
    assert (reused(rig, broken, {"x": [0]}), reused(rig, broken, {"x": [1]})) == (0, 1)
    assert (reused(rig, mended, {"x": [0]}), reused(rig, mended, {"x": [1]})) == (1, 0)


def test_data_versions_and_upstream_values_are_part_of_the_key(rig, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "abc":
        (data / name).write_text(name * 1000)

    def pipeline(run_id):
        options = {"reuse": True, "batch_size": 2, "run": {"run_id": run_id}}
        files = {"source": [File(data / "a"), File(data / "b")]}
        read = rig.run(
            lambda source, common: source.read_text(), files, {"common": [Cached(data / "c")]}, **options
        )
        upper = rig.run(lambda text: text.upper(), {"text": read.collect()}, **options)
        merged = rig.run(
            lambda parts: "".join(p[0] for p in parts), shared={"parts": upper.collect()}, **options
        )
        return merged.collect(), [stage.plan.reused for stage in (read, upper, merged)]

    assert pipeline("first") == ("AB", [0, 0, 0])
    assert pipeline("same") == ("AB", [2, 2, 1])
    (data / "b").write_text("z" * 1000)
    assert pipeline("one file") == ("AZ", [1, 1, 0])
    (data / "c").write_text("changed")
    assert pipeline("dataset") == ("AZ", [0, 2, 1])


def test_a_named_function_depends_only_on_the_run_values_that_it_asks_for(rig, write):
    write("jobs.py", "def dated(x, ds):\n    return f'{x} {ds}'\n")

    def run(ds, run_id):
        return rig.run("jobs:dated", {"x": [1]}, reuse=True, run={"values": {"ds": ds, "run_id": run_id}})

    assert list(run("monday", "a").collect()) == ["1 monday"]
    assert run("monday", "b").plan.reused == 1
    assert list(run("tuesday", "c").collect()) == ["1 tuesday"]


def test_what_has_no_stable_key_is_not_reused(rig):
    class Ticket:
        def __getstate__(self):
            return {"number": os.urandom(8)}

    rig.run(lambda x: 1, {"x": [Ticket()]}, reuse=True).collect()
    again = rig.plan(lambda x: 1, {"x": [Ticket()]}, reuse=True).plan
    assert again.reused == 0
    assert "Item 0 of 'x' has no stable hash" in again.warnings[0]


def test_the_image_is_in_the_key_wherever_it_is_named_and_a_tag_is_refused(rig):
    def environment(**options):
        on = Kubernetes(store="gs://bucket", **options)
        return on.platform.environment(rig.recipe(abs_of, on=on).draft, [], None)

    def template(*images):
        return {"spec": {"containers": [{"name": f"c{n}", "image": image} for n, image in enumerate(images)]}}

    a, b = (f"acme/train@sha256:{digit * 64}" for digit in "01")
    found = [environment(pod_template=template(*images)) for images in ([a], [b], [a, a], [a, b])]
    assert len(set(found)) == 4
    assert not any(each.unknown for each in found)
    assert environment(image=b, pod_template=template(a)) == found[1]
    for on in (
        Kubernetes(store="gs://bucket", pod_template=template("acme/train:7")),
        ComputeEngine(project="p", zones="europe-west1-b", store="gs://bucket", image="acme/train:7"),
    ):
        store, recipe = rig.backend.store_address().open(), rig.recipe(abs_of, on=on, reuse=True)
        with pytest.raises(ConfigError, match=r"acme/train:7 can be moved. Name it by its digest"):
            store_job(store, PlanFolder("plan"), recipe, Needs(), preflight=False)


def abs_of(x):
    return abs(x)


def test_a_package_a_path_and_an_index_are_seen(rig, tmp_path):
    (site := tmp_path / "site").mkdir()
    text, options = tmp_path / "text", {"reuse": True, "env": {"PYTHONPATH": str(site)}, "batch_size": 9}

    def work(path):
        import installed_thing

        return installed_thing.VERSION + path.read_text()

    def run():
        paths = rig.run(lambda: [text], **options).collect()
        stage = rig.run(work, {"path": rig.run(lambda path: path, {"path": paths}).collect()}, **options)
        return stage.collect()[0], stage.plan.reused

    (site / "installed_thing.py").write_text("VERSION = '1'")
    text.write_text("a")
    assert [run(), run()] == [("1a", 0), ("1a", 1)]
    text.write_text("b")
    assert run() == ("1b", 0)
    (site / "installed_thing.py").write_text("VERSION = '22'")
    assert run() == ("22b", 0)
    for xs in ("ab", "ba"):
        assert list(rig.run(lambda x: current().index, {"x": list(xs)}, **options).collect()) == [0, 1]


def test_a_published_file_that_has_gone_is_made_again(rig, tmp_path):
    folder = f"{tmp_path}/out/"

    def work(x):
        (path := current().scratch / x).write_text(x)
        return current().keep(path, to=folder)

    def reused_in(run_id):
        stage = rig.run(work, {"x": ["a", "b"]}, reuse=True, batch_size=2, run={"run_id": run_id})
        stage.collect()
        return stage.plan.reused

    assert [reused_in("1"), reused_in("2")] == [0, 2]
    (tmp_path / "out/a").unlink()
    assert (reused_in("3"), (tmp_path / "out/a").read_text()) == (1, "a")


def test_keys_are_the_same_in_every_process():
    script = """
import dataclasses, datetime, enum, numpy, runpy, sys
fingerprint = runpy.run_path(sys.argv[1])["fingerprint"]  # Without importing Airflow.
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Box:
    tags: set
def member(x):
    return x in {"p", "q", "r"} and Colour.RED
words = {"a", "b", "c", "d"}
print(fingerprint([Box(words), dict.fromkeys(sorted(words)), member, numpy.arange(3), datetime.date(2026, 1, 1)]))
"""
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", script, fingerprint.__code__.co_filename],
            env={**os.environ, "PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second
    assert len(first) == 65


def test_different_values_have_different_keys():
    import numpy

    cycle = []
    cycle.append(cycle)
    values = [
        0,
        0.0,
        -0.0,
        False,
        "",
        b"",
        (),
        [],
        {},
        set(),
        None,
        [[]],
        ["a", "b"],
        ["ab"],
        {1: 2},
        {2: 1},
        {1: 1, 2: 2},
        {2: 2, 1: 1},
        cycle,
    ]
    values += [numpy.zeros(4), numpy.zeros((2, 2)), numpy.zeros(4, "int64"), 10**5000, lambda: 1, lambda: 2]
    assert len(set(map(fingerprint, values))) == len(values)


@pytest.mark.parametrize(
    ("source", "edit"),
    [
        ("STEPS = {'a': 1, 'b': 2}\nwork = lambda: list(STEPS)", ("'a': 1, 'b': 2", "'b': 2, 'a': 1")),
        (
            "import functools\n@functools.cache\ndef f(n):\n    return n and n + f(n - 1)\nwork = lambda: f(4)",
            ("+", "*"),
        ),
    ],
)
def test_subtle_edits_change_the_key(rig, dag_file, source, edit):
    for text in (source, source.replace(*edit)):
        work = dag_file(text).work
        assert rig.run(work, reuse=True).collect() == work()
    assert reused(rig, dag_file(source).work) == 1


def test_an_edit_to_a_helper_that_imports_airflow_changes_the_key(rig, write, dag_file):
    fingerprints = set()
    for factor in (2, 100):
        write("scaling.py", f"import airflow\ndef scale(x):\n    return x * {factor}")
        fingerprints.add(
            rig.plan(dag_file("import scaling\nwork = lambda: scaling.scale(1)").work).job.fingerprint
        )
    assert len(fingerprints) == 2


def test_replicates_stay_apart(rig):
    def work(n):
        return current().index

    for _ in range(2):
        stage = rig.run(work, {"n": [7, 7, 7]}, reuse=True, batch_size=3)
        assert list(stage.collect()) == [0, 1, 2]
    assert stage.plan.reused == 3
