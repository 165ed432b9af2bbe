import diary
from airflow.sdk import DAG, task

from stagewise import Failure, Local, stage

PARAMS = {"folder": ""}
ROOMY = Local(cpus=12)
DIVISOR = 0


@task
def as_list(results):
    return ["failure" if isinstance(r, Failure) else r for r in results]


@stage(on=ROOMY, batch_size=2)
def buggy(x, params):
    diary.note(params, "began", x)
    return x if x == 0 else x / DIVISOR


with DAG("fix_and_clear", params=PARAMS):
    as_list(buggy.expand(x=[0, 1]))


@stage(on=ROOMY, max_active_tis_per_dag=1)
def versioned(x, params):
    diary.hold(params, "gate", x)
    return DIVISOR


with DAG("one_at_a_time", params=PARAMS):
    as_list(versioned.expand(x=[0, 1]))


@task
def inputs(params=None):
    return diary.notes(params["folder"], "inputs")


@stage(on=ROOMY)
def counted(x, params):
    diary.note(params, x)
    return f"{x}{len(diary.notes(params['folder'], x))}"


with DAG("rerun", params=PARAMS):
    as_list(counted.expand(x=inputs()))


@stage(on=ROOMY, tolerate=1, batch_size=2, workers=3)
def gated(x, params):
    diary.note(params, "began", x)
    if x % 2:
        print(f"holding {x}")
        diary.hold(params, "gate", x)
    return x


with DAG("gated", params={**PARAMS, "calls": 4}):
    as_list(gated.expand(x=task(lambda params=None: list(range(params["calls"])), task_id="numbers")()))
