import time
from datetime import datetime
from pathlib import Path

import diary
from airflow.sdk import DAG, Asset, task

from stagewise import Capacity, Elastic, File, Local, stage

PARAMS = {"folder": ""}


def from_file(params):
    return int(diary.notes(params["folder"], "target")[-1])


@stage(on=Local(cpus=12), workers=Elastic(from_file, max_workers=8, every=2), batch_size=100)
def elastic(x, params):
    diary.note(params, "began", f"{x} {time.time()}")
    if not Path(params["folder"], "hurry").exists():
        time.sleep(1)
    diary.note(params, "ended", f"{x} {time.time()}")


with DAG("elastic", params=PARAMS):
    elastic.expand(x=range(800))

with DAG("never_a_target", params=PARAMS):
    elastic.expand(x=range(2))


@stage(on=Local(cpus=24, capacity=Capacity("lab", cpus=8)))
def shared(x, owner, params):
    diary.note(params, "began", f"{owner} {x} {time.time()}")
    folder = Path(params["folder"])
    diary.wait_until(lambda: (folder / f"{owner}-{x}").exists() or (folder / owner).exists())
    diary.note(params, "ended", f"{owner} {x} {time.time()}")


with DAG("owner_a", params=PARAMS, default_args={"owner": "a"}):
    shared.override(batch_size=20).partial(owner="a").expand(x=range(200))

with DAG("owner_b", params=PARAMS, default_args={"owner": "b"}):
    shared.override(batch_size=5).partial(owner="b").expand(x=range(20))


HOME = Path(__file__).parents[1] / "daily"
DAILY = Asset("stagewise-daily")


@stage(on=Local(cpus=4, capacity=Capacity("one", cpus=1)), reuse=True)
def daily(source, ds, data_interval_start):
    diary.note({"folder": HOME}, "began", ds)
    diary.wait_until((HOME / "gate").exists)
    return f"{ds} {data_interval_start:%d} {source.read_text()}"


def scheduled_runs_come_late(context):
    diary.wait_until(lambda: context["dag_run"].run_type != "scheduled" or (HOME / "late").exists())


with DAG("daily", schedule="@daily", start_date=datetime(2026, 1, 1), is_paused_upon_creation=True):
    daily.override(pre_execute=scheduled_runs_come_late)(source=File(f"{HOME}/{{{{ ds }}}}"))


@stage
def undated(ds, logical_date, run_id):
    return [ds, logical_date, run_id]


with DAG("publishes"):
    undated.override(outlets=[DAILY])()

with DAG("on_asset", schedule=DAILY, max_active_runs=1, is_paused_upon_creation=True):
    task(lambda value: value, task_id="value")(undated())
