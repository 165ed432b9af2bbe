"""`Cached` data on real nodes: one fetch for each node, and pods that go where it is."""

import hashlib
import os
import random
import time

from stagewise import Cached, current
from tests.e2e.cluster.scenarios import side_by_side

DATA = "acme-data"
NOT_ROOT = {"securityContext": {"runAsUser": 1234}}


def publish(lab, name, seed=0):
    """A dataset of one object. Gives it with its digest."""
    lab.cloud.storage.create_bucket(DATA)
    data = random.Random(seed).randbytes(300_000)
    lab.cloud.storage.put(DATA, f"{name}/part", data)
    return Cached(f"gs://{DATA}/{name}/"), hashlib.sha256(data).hexdigest()


def downloads(lab, name):
    return lab.cloud.storage.reads[DATA, f"{name}/part"]


def damage_next_download(lab, name):
    """The simulator's own counter would hit whichever object is read next."""
    serve, pending = lab.cloud.storage._serve, [f"{name}/part"]

    def damaging(resource, blocks):
        if resource["name"] in pending:
            pending.clear()
            blocks = (block[::-1] for block in blocks)
        return serve(resource, blocks)

    lab.cloud.storage._serve = damaging


def reads(seconds=0):
    def read(x, data):
        time.sleep(seconds)
        return current().machine, hashlib.sha256((data / "part").read_bytes()).hexdigest(), os.getuid()

    return read


def later_stages_and_dags_go_to_the_warm_node_and_fetch_nothing(lab, new_rig):
    first = lab.add_node("warm", group="sticky")
    data, digest = publish(lab, "sticky")
    rig = new_rig(lab.gke(template={"group": "sticky", **NOT_ROOT}))
    one = rig.run(reads(), {"x": range(100)}, {"data": data}, batch_size=50).collect()
    lab.add_node("cold", group="sticky")
    two = rig.run(reads(), {"x": range(200)}, {"data": data}, batch_size=50).collect()
    # Another back end has another driver, which knows only what the store remembers.
    other = lab.gke(template={"group": "sticky", **NOT_ROOT}, labels={"user": "other"})
    three = rig.run(reads(), {"x": range(2)}, {"data": data}, on=other, run={"dag_id": "other"}).collect()
    assert {*one, *two, *three} == {(first, digest, 1234)}
    assert downloads(lab, "sticky") == 1
    # One user must not read what another could have changed, so root fetches a copy of its own.
    as_root = rig.run(reads(), {"x": [0]}, {"data": data}, on=lab.gke(template={"group": "sticky"})).collect()
    assert [entry[1:] for entry in as_root] == [(digest, 0)]
    assert downloads(lab, "sticky") == 2


def a_full_warm_node_is_awaited_for_cache_wait_and_a_replaced_one_not_at_all(lab, new_rig):
    warm = lab.add_node("busy", group="full", cpus=1)
    data, digest = publish(lab, "full")
    rig = new_rig(lab.gke(template={"group": "full"}, cache_wait=6))
    rig.run(reads(), {"x": [0]}, {"data": data})
    blocker = rig.plan(lambda: time.sleep(600)).start()
    blocker.wait_for_line("Running")
    spare = lab.add_node("spare", group="full", cpus=1)
    stage = rig.run(reads(), {"x": [0]}, {"data": data})
    assert list(stage.collect()) == [(spare, digest, 0)]
    assert "Waiting for room on a node that holds its data." in stage.log
    assert stage.tasks[0].state().try_attempts == [1]
    blocker.tasks[0].kill()
    lab.wait_for_no_pods(plan=blocker.folder.id)

    for node in (warm, spare):
        lab.remove_node(node)
    stage = rig.plan(reads(), {"x": [0]}, {"data": data})
    lab.add_node("busy", group="full")
    assert "affinity" not in lab.pod(plan=stage.start().folder.id)["spec"]
    assert list(stage.wait().collect()) == [(warm, digest, 0)]
    assert downloads(lab, "full") == 3


def a_killed_fetch_a_damaged_one_and_a_replaced_dataset_never_give_wrong_data(lab, new_rig):
    data, digest = publish(lab, "faulty")
    rig = new_rig(lab.gke(template=NOT_ROOT))
    stage = rig.plan(reads(), {"x": [0]}, {"data": data})

    def kill():
        name = lab.pod(plan=stage.folder.id)["metadata"]["name"]
        lab.api.delete_pod(name, 1)
        lab.wait_until_gone(name)

    fault = lab.cloud.truncate("GET", "/o/faulty/part.*alt=media", 100_000, then=kill)
    assert [entry[1] for entry in stage.start().wait().collect()] == [digest]
    assert fault.hits == 1
    assert stage.tasks[0].outcomes == [("retry", "lost"), ("success", "")]

    _, replaced = publish(lab, "faulty", seed=1)
    same_run = rig.run(reads(), {"x": [0]}, {"data": data})
    assert [entry[1] for entry in same_run.collect()] == [digest]
    before = downloads(lab, "faulty")
    damage_next_download(lab, "faulty")
    next_run = rig.run(reads(), {"x": [0]}, {"data": data}, run={"run_id": "next"})
    assert [entry[1] for entry in next_run.collect()] == [replaced]
    assert downloads(lab, "faulty") == before + 2


TestCache = side_by_side(
    later_stages_and_dags_go_to_the_warm_node_and_fetch_nothing,
    a_full_warm_node_is_awaited_for_cache_wait_and_a_replaced_one_not_at_all,
    a_killed_fetch_a_damaged_one_and_a_replaced_dataset_never_give_wrong_data,
)
