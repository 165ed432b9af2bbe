"""What one call leaves behind never shows in another's answer, and what it has begun is finished."""

import asyncio
import atexit
import enum
import os
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from devtools.waiting import wait_for
from stagewise import current, stage
from stagewise.exceptions import ConfigError


def batch(rig, function, xs=(1, 2), **options):
    return list(rig.run(function, {"x": list(xs)}, batch_size=len(xs), **options).collect())


def test_each_call_has_its_own_working_folder_and_scratch(rig):
    def read(path):
        return Path(path).read_text()

    def work(x):
        found = os.listdir()
        for path in (Path("model"), current().scratch / "model"):
            path.write_text(x)
        return found, current().once(read, "model"), current().once(read, current().scratch / "model")

    assert batch(rig, work, "ab") == [([], "a", "a"), ([], "b", "b")]


def test_once_loads_once_for_equal_globals_and_keeps_the_variables_that_it_set(rig, dag_file):
    source = """
        import os
        from stagewise import current
        CONFIG = {}
        def load():
            os.environ["LOADED"] = "yes"
            return dict(CONFIG), os.urandom(8)
        def work(x):
            CONFIG["x"] = x
            return *current().once(load), os.environ["LOADED"]
    """
    first, second, third = batch(rig, dag_file(source).work, [1, 1, 2])
    assert first == second
    assert (third[0], third[2]) == ({"x": 2}, "yes")


def test_a_loader_whose_work_later_calls_would_miss_is_refused(rig):
    table = {}

    def work(x):
        return current().once((lambda: table.update(a=1)) if x == 1 else (lambda: (n for n in range(3))))

    filled, generated = batch(rig, work)
    assert "changes a variable from outside it" in filled.error
    assert "the first call would use up" in generated.error


def test_async_calls_share_what_once_holds_and_its_loop(rig):
    async def connect():
        return asyncio.get_running_loop(), asyncio.ensure_future(asyncio.sleep(600)), os.urandom(8)

    async def work(x):
        loop, reader, name = await current().once(connect)
        yield loop is asyncio.get_running_loop() and not reader.done()
        yield name

    first, second = batch(rig, work)
    assert first == second == [True, first[1]]
    assert next(iter(rig.run(work, shared={"x": 1}).collect())) is True


@pytest.mark.parametrize("how", ["thread", "exit handler", "open file"])
def test_last_writes_are_done_before_the_task_is(rig, tmp_path, how):
    folder = str(tmp_path)

    def work(x):
        path = Path(folder, "log" if how == "open file" else str(x))
        if how == "thread":
            threading.Timer(0.5, path.write_text, ["written"]).start()
        elif how == "exit handler":
            atexit.register(path.write_text, "written")
        else:
            current().once(open, path, "w").write("written"[:4] if x == 1 else "ten")

    assert batch(rig, work) == [None, None]
    assert {(tmp_path / name).read_text() for name in (["log"] if how == "open file" else "12")} == {
        "written"
    }


def test_a_child_that_hides_dies_even_with_its_machine(rig, tmp_path):
    note = str(tmp_path / "pid")

    def work():
        if current().attempt == 1:
            subprocess.run(["setsid", "env", "-i", "sh", "-c", f"sleep 600 & echo $! > {note}"], check=True)
            current().preempt()

    assert rig.run(work).collect() is None
    wait_for(lambda: not psutil.pid_exists(int(Path(note).read_text())), "the child to be killed", 10)


def test_a_checkpoint_finds_the_classes_that_its_call_defines_and_only_the_last_is_kept(rig):
    def work():
        Phase = enum.Enum("Phase", "TRAIN")
        if current().attempt == 1:
            for _ in range(5):
                current().checkpoint((Phase.TRAIN, os.urandom(5000)))
            raise ValueError
        return current().restore()[0] is Phase.TRAIN

    staged = rig.run(work, retries=1)
    assert staged.collect() is True
    assert list(staged.store.entries(staged.folder.blob(""))) == []


def test_seeds_at_the_top_of_the_dag_file_repeat_and_one_from_the_clock_does_not(rig, dag_file):
    source = """
        import random, time, numpy
        random.seed(3)
        numpy.random.seed(3)
        BY_CLOCK, SHARED = random.Random(int(time.time())), numpy.random.default_rng()
        def work(x, given):
            return random.random(), numpy.random.rand(), BY_CLOCK.random(), given.random()
    """
    module = dag_file(source)
    first, second = batch(rig, module.work, shared={"given": module.SHARED})
    assert first[:2] == second[:2] == module.work(0, module.SHARED)[:2]
    assert first[2] != second[2]
    assert first[3] != second[3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import numpy\nnumpy.set_printoptions(precision=8)\nwork = lambda: numpy.ones(1)",
            "Line 2 .* Move that",
        ),
        ("import numpy\ndef up():\n  if 1: numpy.seterr()\nup()\nwork = lambda: numpy.ones(1)", "Line 3 "),
        (
            "import warnings\nwarnings.filterwarnings('error', 'mine')\nwork = lambda: 1",
            "Line 2 .* Move that",
        ),
        ("work = lambda: globals().get('A')", r"calls globals\(\)"),
        ("def work(params={'a': 1}): pass", "has a default for 'params'"),
        ("def work(ti=None): pass", "gives a task but not a stage"),
    ],
)
def test_what_would_mean_something_else_on_a_machine_is_refused(rig, dag_file, source, message):
    with pytest.raises(ConfigError, match=message):
        rig.plan(dag_file(source).work)


def test_what_did_not_travel_is_named_with_the_cure(rig, write):
    write(
        "reader.py",
        "import pathlib\ndef read(x):\n    return pathlib.Path(__file__).with_name(x).read_text()",
    )
    write("secret.key", "")
    assert (
        "secret.key did not travel from the DAG folder" in batch(rig, "reader:read", ["secret.key"])[0].error
    )


def test_each_call_of_the_plain_function_has_a_fresh_current():
    @stage
    def count():
        current().checkpoint(current().restore(0) + 1)
        return current().restore(), current().scratch

    @stage
    async def later():
        current().checkpoint(current().restore(0) + 1)
        yield current().restore()

    async def gathered():
        return [value for _ in range(2) async for value in later.function()]

    (first, here), (second, there) = count.function(), count.function()
    assert (first, second, asyncio.run(gathered())) == (1, 1, [1, 1])
    assert here != there


def test_once_shares_each_calls_globals_and_may_not_fill_a_class(rig, dag_file):
    source = """
        import random
        from stagewise import current
        K, RANDOM = 0, random.Random()
        class Model:
            weights = None
        def load():
            return (lambda: K), RANDOM.random()
        def fill():
            Model.weights = 5
        def work(x):
            global K
            get, drawn = current().once(fill if x == 3 else load)
            K = x
            return get(), drawn
    """
    first, second, refused = batch(rig, dag_file(source).work, [1, 2, 3])
    assert (first[0], second[0], first[1]) == (1, 2, second[1])
    assert "changes a variable from outside it" in refused.error


def test_each_way_of_setting_up_a_neighbour_or_a_variable_reaches_the_call(rig, write, dag_file):
    helper = """
        import functools
        ITEMS, MISSING = [], object()
        def get(items=ITEMS):
            return list(items), MISSING, get.factor
        get.factor = 1
        @functools.singledispatch
        def show(value):
            return "anything"
    """
    source = """
        import os, setup_helper
        from setup_helper import MISSING
        setup_helper.ITEMS.append("a")
        setup_helper.get.factor = 10
        setup_helper.show.register(int, lambda value: "a number")
        os.environ["APART_UNNAMED"] = "set"
        if "APART_MODE" not in os.environ:
            os.environ["APART_MODE"] = "prod"
        DATABASE = {"password": "Literal-pw-4411"}
        def work(x):
            items, missing, factor = setup_helper.get()
            print(DATABASE)
            return items, missing is MISSING, factor, setup_helper.show(x), os.getenv("APART_MODE")
    """
    write("setup_helper.py", helper)
    staged = rig.plan(dag_file(source).work, {"x": [1, 2]}, batch_size=2)
    assert [os.environ.pop(name) for name in ("APART_UNNAMED", "APART_MODE")] == ["set", "prod"]
    assert list(staged.start().wait().collect()) == [(["a"], True, 10, "a number", "prod")] * 2
    assert staged.job.env["APART_UNNAMED"] == "set"
    assert "[0] {'password': '***'}" in staged.log
