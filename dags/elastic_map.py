"""Process many input files on shared machines, with as many workers as the hour allows; then go round again.

Each file describes a damped spring. The first round tries a coarse range of dampings on every file, and its
results decide the range of the second. It runs as it is on a laptop. At full size, set the `connection` param,
and point `inputs` at your own `Input-1` ... `Input-1000`. For `reuse`, that connection names its image by digest.
"""

import json
import os
import statistics
from pathlib import Path
from zoneinfo import ZoneInfo

import pendulum
from airflow.sdk import Param, dag, task

from stagewise import Elastic, files, stage


def allowance(now, params, waiting, running):
    """Few workers on weekdays and many at weekends, but never more than there is work for."""
    weekend = now.astimezone(ZoneInfo(params["time_zone"])).weekday() >= 5
    return min(params["weekend_workers" if weekend else "weekday_workers"], max(1, waiting + running))


def unrest(stiffness: float, damping: float, steps: int) -> float:
    """How far a released spring strays from rest, summed over twenty seconds."""
    position, speed, total, step = 1.0, 0.0, 0.0, 20 / steps
    for _ in range(steps):
        speed -= (stiffness * position + damping * speed) * step
        position += speed * step
        total += abs(position) * step
    return total


@stage(on="{{ params.connection }}", workers=Elastic(allowance, max_workers=150, every=60), reuse=True)
def calmest(source: Path, dampings: list[float], steps: str) -> float:
    stiffness = json.loads(source.read_text())["stiffness"]
    return min(dampings, key=lambda damping: unrest(stiffness, damping, int(steps)))


@task
def inputs(params=None) -> str:
    """The folder of input files. Without one of your own, this makes a few."""
    if params["inputs"]:
        return params["inputs"]
    folder = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "examples", "elastic_map").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, params["sample_files"] + 1):
        if not (path := folder / f"Input-{number}").exists():
            path.write_text(json.dumps({"stiffness": 1 + number / 4}))
    return str(folder)


@task
def narrower(best) -> list[float]:
    middle = statistics.median(best)
    return [round(middle + tenths / 10, 1) for tenths in range(-5, 6)]


@task
def report(best) -> list[float]:
    for arguments, damping in best.items():
        print(f"{arguments['source'].name}: damping {damping}")
    return list(best)


@dag(
    schedule=None,
    start_date=pendulum.datetime(2026, 1, 1, tz="UTC"),
    params={
        "connection": Param("stagewise_default", type="string", description="Where the stages run."),
        "inputs": Param(None, type=["null", "string"], description="A folder or gs:// URL of Input-* files."),
        "sample_files": Param(4, type="integer", minimum=1),
        "steps": Param(5000, type="integer", minimum=1000, description="The work in each simulation."),
        "time_zone": "Europe/Berlin",
        "weekday_workers": Param(2, type="integer", minimum=0),
        "weekend_workers": Param(120, type="integer", minimum=0),
    },
)
def elastic_map():
    sources = files(inputs(), pattern="Input-*")
    search = calmest.partial(steps="{{ params.steps }}")
    coarse = search.override(task_id="coarse").partial(dampings=[0.5, 1, 2, 4, 8]).expand(source=sources)
    report(search.override(task_id="fine").partial(dampings=narrower(coarse)).expand(source=sources))


elastic_map()
