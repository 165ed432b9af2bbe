"""Each function runs as a mapped task, as a stage with a task per call, and as one batch, all on the same inputs.

The answers must be equal. Those of a function named `unseeded_...` must instead differ from call to call.
"""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import decimal
import enum
import functools
import importlib
import logging
import multiprocessing
import os
import random
import sys
import threading
from pathlib import Path
from random import gauss

import numpy as np
import parity_helper
import tenacity
from airflow.sdk import DAG, task
from parity_helper import SHARED

from stagewise import Local, stage

CORPUS = {}


def case(function):
    CORPUS[function.__name__] = function
    return function


UNSEEDED, SEEDED = np.random.default_rng(), np.random.default_rng(7)
PLAIN, PLAIN_SEEDED = random.Random(), random.Random(7)
LEGACY, SEQUENCE = np.random.RandomState(), np.random.SeedSequence()
normal = np.random.normal


@case
def unseeded_method_of_the_hidden_generator(x):
    return gauss(0, 1)


@case
def unseeded_method_of_numpys_hidden_generator(x):
    return float(normal())


@case
def unseeded_generator(x):
    return float(UNSEEDED.random())


@case
def unseeded_instance(x):
    return PLAIN.random()


@case
def unseeded_random_state(x):
    return float(LEGACY.rand())


@case
def unseeded_children_of_a_sequence(x):
    return float(np.random.default_rng(SEQUENCE.spawn(1)[0]).random())


@case
def unseeded_draw_after_an_earlier_calls_seed(x):
    drawn = random.random()
    random.seed(1)
    return drawn


@case
def seeded_generator(x):
    return float(SEEDED.random())


@case
def seeded_instance(x):
    return PLAIN_SEEDED.random()


@case
def seeded_in_the_call(x):
    random.seed(x)
    return gauss(0, 1)


CONFIG, COUNT, GUARD = {"depth": 3}, 0, threading.Lock()
VARIABLE = contextvars.ContextVar("variable", default="unset")


class Tally:
    seen = []  # noqa: RUF012


@case
def mutated_global(x):
    CONFIG[f"key {x}"] = x
    return CONFIG


@case
def rebound_global(x):
    global COUNT
    COUNT += 1
    return COUNT


@case
def mutated_class_attribute(x):
    Tally.seen.append(x)
    return Tally.seen


@case
def added_class_attribute(x):
    before = getattr(Tally, "last", "none")
    Tally.last = x
    return before


@case
def default_argument(x, seen=[]):  # noqa: B006
    seen.append(x)
    return seen


def counter():
    total = 0

    def add(amount):
        nonlocal total
        total += amount
        return total

    return add


accumulate = counter()


@case
def closure(x):
    return accumulate(x)


@case
def global_lock(x):
    return GUARD.acquire(blocking=False)


@case
def context_variable(x):
    before = VARIABLE.get()
    VARIABLE.set("set")
    return before


@case
def decimal_precision(x):
    before = len(str(decimal.Decimal(1) / 3))
    decimal.getcontext().prec = 3
    return before


@case
def environment_variable(x):
    before = os.environ.get("PARITY_LEFT", "none")
    os.environ["PARITY_LEFT"] = str(x)
    return before


os.environ["PARITY_MODE"] = "from the DAG file"


@case
def variable_from_the_dag_file(x):
    return os.environ.get("PARITY_MODE", "none")


@case
def variable_from_an_import(x):
    import parity_late  # noqa: F401

    return os.environ.get("PARITY_IMPORTED", "none")


@case
def changed_folder_and_umask(x):
    before = [os.getcwd() == "/", os.umask(0o077) == 0o077]
    os.chdir("/")
    return before


@case
def replaced_output(x):
    replaced = getattr(sys.stdout, "name", "") == os.devnull
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    return replaced


parity_helper.FACTOR = 10
parity_helper.OPTIONS["mode"] = "tuned"
parity_helper.Model.size = "large"


@parity_helper.handler
def triple(x):
    return 3 * x


@case
def neighbours_attribute(x):
    return x * parity_helper.FACTOR


@case
def neighbours_dict_and_class(x):
    return [parity_helper.OPTIONS["mode"], parity_helper.Model.size]


@case
def neighbours_registry(x):
    return {name: handle(x) for name, handle in parity_helper.HANDLERS.items()}


@case
def name_taken_from_a_neighbour(x):
    SHARED.append(x)
    return parity_helper.shared_items()


@case
def file_beside_a_neighbour(x):
    return parity_helper.rates()


@case
def file_beside_the_dag_file(x):
    return Path(__file__).with_name("parity_rates.txt").read_text()


@case
def computed_import(x, kind="late"):
    return importlib.import_module(f"parity_{kind}").NAME


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@contextlib.contextmanager
def five():
    yield 5


@functools.singledispatch
def describe(value):
    return "anything"


@describe.register
def _(value: int):
    return "a number"


@tenacity.retry(stop=tenacity.stop_after_attempt(3))
def flaky(tries):
    tries.append(1)
    assert len(tries) == 3
    return len(tries)


class Lazy:
    @functools.cached_property
    def value(self):
        return 7

    @functools.singledispatchmethod
    def kind(self, value):
        return "anything"

    @kind.register
    def _(self, value: str):
        return "text"


@case
def cached_helper(x):
    return [fibonacci(10), fibonacci.cache_info().misses]


@case
def context_manager(x):
    with five() as number:
        return number + x


@case
def dispatched_helper(x):
    return [describe(x), describe("x")]


@case
def retried_helper(x):
    return flaky([])


@case
def decorated_methods(x):
    return [Lazy().value, Lazy().kind("x"), Lazy().kind(x)]


class Shape:
    pass


class Circle(Shape):
    pass


@case
def subclasses(x):
    return [cls.__name__ for cls in Shape.__subclasses__()]


def with_local_classes():
    class Colour(enum.Enum):
        RED = 1

    Point = collections.namedtuple("Point", "x y")

    @dataclasses.dataclass
    class Box:
        size: int

    made = Colour.RED, Point(1, 2), Box(1)

    @case
    def local_classes(x):
        return [made[0] is Colour(1), isinstance(made[1], Point), made[2] == Box(x)]


with_local_classes()


@case
def log_level(x):
    log = logging.getLogger("parity")
    return [log.isEnabledFor(logging.INFO), log.isEnabledFor(logging.DEBUG)]


@case
async def coroutine(x):
    return sum(await asyncio.gather(*(asyncio.sleep(0, each) for each in range(x + 1))))


@case
def event_loop_of_its_own(x):
    return asyncio.run(asyncio.sleep(0, x))


def square(x):
    return x * x


@case
def process_pool(x):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        squares = pool.map(square, [x, 3])
        # A child inherits the stock task's handler of SIGTERM, so `terminate` now and then waits for ever.
        pool.close()
        pool.join()
    return squares


@case
def run_value_in_kwargs(x, **context):
    return context.get("run_id")


@case
def run_value_by_default(x, run_id=None):
    return run_id


with DAG("parity", max_active_tasks=8):
    for name, function in CORPUS.items():
        task(function, task_id=f"{name}-task").expand(x=[1, 2])
        for shape, size in (("calls", 1), ("batch", 2)):
            stage(function, task_id=f"{name}-{shape}", on=Local(cpus=6), workers=1, batch_size=size).expand(
                x=[1, 2]
            )
