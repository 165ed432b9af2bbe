"""Writes `format-<n>/`, a store that every later release must open: `python -m tests.contract.released.write`.

Once a format has been released, its folder must never be written again. The store is written to the simulated
bucket and then copied out, so that it holds no path of the machine that wrote it.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401 (It keeps Airflow out of the developer's home.)
from devtools.waiting import wait_for
from stagewise import Cached, Local
from stagewise.execution.collect import gather
from stagewise.planning.arguments.calls import Zipped
from stagewise.storage.arrivals import Claims, Watch
from stagewise.storage.results import make_handle, open_manifest
from stagewise.storage.run_stamp import RunStamp
from stagewise_worker.protocol.documents import Manifest
from stagewise_worker.stores.base import ROOT
from tests.e2e.airflow.steering import is_running
from tests.support.rig import Rig
from tests.support.simulators.cloud import Cloud

FOLDER = Path(__file__).with_name(f"format-{Manifest.FORMAT}")
# These hold the host's name, or a copy of the worker.
LEFT_OUT = tuple(f"{ROOT}/{name}/" for name in ("fleets", "live", "workers"))
JOBS = """\
import time

from stagewise import current


def values(size, tag):
    if size < 0:
        raise ValueError("negative")
    return tag, b"x" * size


values.__code__ = values.__code__.replace(co_filename="jobs.py")  # Keeps a path out of the traceback.


def parts(earlier):
    yield len(earlier)
    yield {1: {"a"}}


def kept(pair, data):
    (current().scratch / "note.txt").write_text(pair[1] + data.read_text())
    return current().keep(current().scratch / "note.txt")


def unfinished(x):
    if x and current().restore() is None:
        current().checkpoint(["half", x])
        print("saved")
        time.sleep(600)
    return x, current().restore()
"""


def run_stages(rig):
    """Gives what XCom holds of each finished stage."""
    handles = {}

    def run(name, *arguments, **options):
        stage = rig.run(f"jobs:{name}", *arguments, run={"stage": name}, **options)
        collection = gather(stage.store, stage.folder)
        collection.store_report()
        handles[name] = make_handle(stage.address, collection.publish())
        return open_manifest(stage.address, handles[name]["manifest"])

    values = run(
        "values", {"size": [1, 1000, 270_000, -1]}, {"tag": "t"}, batch_size=2, tolerate=1, reuse=True
    )
    run("parts", None, {"earlier": values})
    run(
        "kept",
        {"pair": Zipped([values[::3], ["a", "b"]])},
        {"data": Cached("gs://released/data")},
        batch_size=2,
    )
    stage = rig.plan("jobs:unfinished", {"x": [0, 1]}, run={"stage": "unfinished"}, batch_size=2)
    stage.start().wait_for_line("saved")
    return handles


def main():
    with Cloud() as cloud, tempfile.TemporaryDirectory() as dags:
        os.environ.update(cloud.airflow_env())
        cloud.storage.create_bucket("released")
        for name in ("data", "inbox/first"):
            cloud.storage.put("released", name, b"lpha")
        Path(dags, "jobs.py").write_text(JOBS)
        rig = Rig(Local(store="gs://released/store", cpus=2, idle_timeout=10), dags)
        rig.installation = "released"
        try:
            handles, store = run_stages(rig), rig.stages[0].store
            claims, watch = Claims(store, "released", "dag", "sensor"), Watch("gs://released/inbox", settle=0)
            claims.take(claims.holder("run"), lambda: watch.look(claims, store.open_other).ready, RunStamp())
            keys = [entry.key for entry in store.entries("") if not entry.key.startswith(LEFT_OUT)]
            files = {f"store/{key}": store.get(key) for key in keys}
        finally:
            rig.close()
            # A machine would wait for its bucket to come back.
            wait_for(
                lambda: not any(is_running(child.pid) for child in psutil.Process().children()),
                "the machine to end",
            )
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, data in {**files, "xcom.json": json.dumps(handles, indent=1).encode()}.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_bytes(data)


if __name__ == "__main__":
    main()
