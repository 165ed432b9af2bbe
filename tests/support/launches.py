"""Launches as a watcher would pass them."""

import time

from stagewise.engine.driver import Launch
from stagewise_worker.protocol.documents import Job, Plan
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder


def launches(count, *, stage="a", tasks=None, memory=None, barren=0, number=1, datasets=(), **options):
    """The first `count` of a stage's tasks. `datasets` gives sizes by id, and `options` are the job's."""
    job = Job("code", "", "worker", **{"backend": {"cache_wait": 60}, **options})
    data = {"datasets": {"*": list(datasets)}, "dataset_bytes": dict(datasets)}
    plan = Plan("tests", "dag", "run", stage, 0, "job", tasks or count, 1, **data)
    folder = PlanFolder(f"v1/runs/tests/dag/run/{stage}/0-{stage}")
    return [
        Launch(AttemptRef(folder, task, number), plan, job, memory, time.time(), barren, False, False)
        for task in range(count)
    ]
