"""Sensors and listings of files in a local folder."""

import json
import os
from pathlib import Path

import pendulum
from airflow.sdk import dag, task

from stagewise import files, new_files, stage
from stagewise.sensors import NewFilesSensor

os.environ.update(json.loads(Path(__file__).with_name("data_endpoints.json").read_text()))
INBOX = "{{ params.inbox }}"


@stage(batch_size=1000)
def note(path, params):
    with open(f"{params['inbox']}.processed", "a") as log:
        log.write(path.read_text() + "\n")


@dag(params={"inbox": ""})
def data_arrivals():
    note.expand(path=new_files(INBOX, "*.txt", wait=True, settle=0.5, poke_interval=0.5))


@task
def read_all(found, params=None):
    if params["fail"]:
        raise RuntimeError("As asked.")
    return {file.name: file.download(f"{params['inbox']}.got").read_text() for file in found}


@dag(schedule="0 0 1 1 *", start_date=pendulum.datetime(2020, 1, 1), end_date=pendulum.datetime(2020, 1, 2))
def data_backfill():
    new_files(__file__, settle=0)


@dag(params={"inbox": "", "fail": False})
def data_claims():
    read_all(NewFilesSensor(task_id="sensor", url=INBOX, settle=1).output)


@dag(schedule="@continuous", start_date=pendulum.datetime(2020, 1, 1), max_active_runs=1)
def data_continuous():
    new_files(f"{os.environ['AIRFLOW_HOME']}/data_continuous", wait=True, settle=0.5, poke_interval=1)


@task
def name_of(file):
    return file.name


@dag(params={"inbox": ""})
def data_listing():
    name_of.expand(file=files(INBOX, "input-*.jpg"))
    files(INBOX, "*.png")
    new_files(INBOX, "*.png", wait=True, timeout=1, soft_fail=True, task_id="in_vain")
    new_files("gs://no-such-bucket/in", wait=True, soft_fail=True, task_id="nowhere")


data_arrivals()
data_backfill()
data_claims()
data_continuous()
data_listing()
