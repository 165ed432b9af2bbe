"""The ways of declaring a stage, and the ways in which code travels."""

import datetime
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import helpers.maths
import numpy
from airflow.sdk import DAG, TaskGroup, task

from stagewise import Results, stage


@dataclass(frozen=True)
class Point:
    x: int


def shifted(point):
    return Point(point.x + 1)


def scaler(factor):
    @stage(on="{{ params.connection }}", batch_size=2)
    def scale(point: Point, logical_date, ds):
        import importlib.util

        from helpers import double

        from stagewise import current

        assert not importlib.util.find_spec("airflow")
        assert not importlib.util.find_spec("numpy")
        assert (type(logical_date), ds) == (datetime.datetime, "2026-03-01")
        assert pickle.loads(pickle.dumps(point)) == point
        with multiprocessing.get_context("fork").Pool(1) as pool:
            (point,) = pool.map(shifted, [point])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            point = pool.submit(shifted, point).result()
        return Point(double(point.x) * factor + current().index)

    return scale


@task
def same_class(points):
    return list(points) == [Point(60), Point(81)]


with DAG("bare", params={"connection": "bare"}):
    same_class(scaler(10).expand(point=[Point(1), Point(2)]))


@stage(batch_size=10)
def echo(password, **arguments):
    assert password == "-".join(["open", "sesame"])
    return arguments


@stage
def pieces(count):
    yield from range(count)


@stage
def total(parts: Results):
    return sum(parts)


@task
def maybe(x):
    return x or None


@task
def gather(outputs):
    return json.dumps(outputs, default=list)


with DAG("forms", default_args={"pool": "narrow"}):
    parts = pieces(3)
    mapped = maybe.expand(x=[1, 0, 3])
    with TaskGroup("group"):
        templated = echo.partial(note="{{ run_id }}", password="{{ var.value.api_password }}")
        zipped = templated.expand(pair=parts.zip(mapped), text=["{{ ds }} a/b.json"])
    outputs = {
        "zipped": task(lambda results: [[*r["pair"], r["text"], r["note"]] for r in results], task_id="flat")(
            zipped
        ),
        "total": total(parts),
        "named": stage("helpers.maths:where", batch_size=2).expand_kwargs([{"x": 1}, {"x": 2}]),
        "beside": helpers.maths.where.override(call_name=lambda x: f"n{x}").expand(x=["é"]),
        "command": stage(["echo", "-n", "{n}"], task_id="command", batch_size=2).expand(n=numpy.arange(2)),
    }
    gather(outputs)
