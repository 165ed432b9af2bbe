"""The last release parses this too."""

from dataclasses import dataclass

import diary
from airflow.sdk import DAG, task

import stagewise
from stagewise import Capacity, Elastic, Local, current, new_files, stage

HERE = Local(cpus=4, capacity=Capacity("lab", cpus=2), idle_timeout=5)


@dataclass
class Score:
    value: int


@stage(on=HERE, batch_size=2, tolerate=1)
def first(x):
    return Score(60 // x)


@stage(on=HERE, batch_size=2, retries=1, retry_delay=0, workers=Elastic(lambda: 2, max_workers=2, every=5))
def second(score, params):
    call = current()
    diary.note(params, "began", call.index)
    if call.index in (3, 5) and call.restore() is None:
        call.checkpoint(score)
        diary.hold(params, "gate", call.index)
        if call.index == 3:
            raise RuntimeError("So that the new `run` starts a try from the old `plan`'s XCom.")
    return Score(call.restore(score).value + 1)


@stage(on=HERE, batch_size=8)
def third(score, scores):
    return Score(score.value * len(scores.failures) * 2)


@stage(on=HERE)
def read(file):
    return file.read_text()


@task
def report(scores, texts):
    return [*(score.value if isinstance(score, Score) else type(score).__name__ for score in scores), *texts]


@task
def release():
    return stagewise.__file__


with DAG("upgrade", params={"folder": ""}):
    scores = first.expand(x=[1, 0, 2, 3, 4, 5, 6, 10])
    arrived = new_files("{{ params.folder }}/inbox", wait=True, settle=0, poke_interval=0.5)
    last = third.partial(scores=scores).expand(score=second.expand(score=scores))
    report(last, read.expand(file=arrived))
    release.override(task_id="before")() >> scores
    arrived >> release.override(task_id="after")()
