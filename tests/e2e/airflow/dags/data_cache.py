"""Stages that read datasets in the simulated bucket."""

import hashlib
import json
import os
from pathlib import Path

from airflow.sdk import dag, task

from stagewise import Cached, current, stage

os.environ.update(json.loads(Path(__file__).with_name("data_endpoints.json").read_text()))


@stage(on="data_sticky", workers=4)
def read(data, x=None):
    return current().machine, hashlib.md5((data / "big").read_bytes()).hexdigest()


@stage(on="data_sticky", require=["local-3"])
def stay_cold():
    return current().machine


@task
def listed(first, second):
    return [[list(pair) for pair in results] for results in (first, second)]


@dag
def data_sticky():
    reading = read.partial(data=Cached("gs://bucket/sticky"))
    one = reading.override(task_id="one", batch_size=25).expand(x=range(100))
    two = reading.override(task_id="two", batch_size=50).expand(x=range(200))
    [one, stay_cold()] >> two
    listed(one, two)


@dag
def data_neighbour():
    read.override(batch_size=5).partial(data=Cached("gs://bucket/sticky/")).expand(x=range(10))


@task
def replace_data():
    (path := current().scratch / "big").write_text("replaced")
    current().keep(path, to="gs://bucket/faulty/")


@dag(params={"folder": "faulty"})
def data_faults():
    reading = read.override(on="data_faulty").partial(data=Cached("gs://bucket/{{ params.folder }}"))
    reading.override(task_id="before")() >> replace_data() >> reading.override(task_id="after")()


data_sticky()
data_neighbour()
data_faults()
