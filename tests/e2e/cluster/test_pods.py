"""What reaches a pod, and what only delays one."""

import datetime
import os
import time
from pathlib import Path

from devtools.waiting import wait_for
from stagewise import Secret, current
from stagewise.backends.kubernetes.cluster.api import SECRETS
from stagewise.backends.kubernetes.pod.node_selection import GPU, NODE_POOL
from tests.e2e.cluster.scenarios import side_by_side
from tests.support.cluster import IMAGE


def a_template_reaches_a_locked_down_pod_that_ends_without_airflow(lab, new_rig):
    lab.add_secret("keys", token="from a volume")
    lab.cloud.secrets.add("managed", "from Secret Manager")
    talk = [{"name": "talk", "mountPath": "/talk"}]
    template = {
        "env": {**lab.pod_env, "PLAIN": "from the template"},
        "securityContext": {"runAsUser": 1234, "runAsNonRoot": True},
        "container": {
            "securityContext": {"readOnlyRootFilesystem": True},
            "volumeMounts": [*talk, {"name": "keys", "mountPath": "/keys"}],
        },
        "sidecars": [
            {
                "name": "endless",
                "image": IMAGE,
                "command": ["sh", "-c", "trap exit TERM; echo hello >/talk/note; sleep 600 & wait"],
                "volumeMounts": talk,
            }
        ],
        "volumes": [{"name": "talk", "emptyDir": {}}, {"name": "keys", "secret": {"secretName": "keys"}}],
    }

    def look(token, managed, password):
        import multiprocessing
        import shutil
        import tempfile

        time.sleep(4)
        with multiprocessing.Pool(1) as pool, tempfile.TemporaryFile():
            pool.map(abs, [-1])
        if shutil.disk_usage("/dev/shm").total <= 64 << 20:
            raise OSError("/dev/shm is too small")
        # Backwards, since a result may not hold a secret.
        secrets = [text[::-1] for text in (token, managed, password, Path("/keys/token").read_text())]
        return os.getuid(), os.environ["PLAIN"], Path("/talk/note").read_text(), secrets

    rig = new_rig(lab.gke(template=template, labels={"team": "vision"}))
    shared = {"token": Secret("keys", key="token"), "managed": Secret("managed"), "password": "made-up-42"}
    stage = rig.plan(
        look, shared=shared, cpu=0.5, memory="300Mi", run={"run_id": "manual__12:00+00:00"}
    ).start()
    pod = lab.pod(installation=rig.installation, dag="dag", stage="stage0", task=0)
    wait_for(lambda: stage.tasks[0].state().attempt.start, "the worker to start", 120)
    stage.tasks[0].abandon()
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert pod["metadata"]["annotations"]["stagewise/run"] == "manual__12:00+00:00"
    assert pod["spec"]["serviceAccountName"] == "worker"
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "500m", "memory": "314572800"},
        "limits": {"memory": "314572800"},
    }
    assert "made-up-42" not in str(pod)
    lab.wait_for_success(plan=stage.folder.id)
    (vault,) = (volume["secret"] for volume in pod["spec"]["volumes"] if volume["name"] == "stagewise-vault")
    secret = f"{SECRETS}/{vault['secretName']}"
    assert lab.api.find("GET", secret)
    seen = stage.start().wait().collect()
    secrets = ["from a volume", "from Secret Manager", "made-up-42", "from a volume"]
    assert seen == (1234, "from the template", "hello\n", [text[::-1] for text in secrets])
    wait_for(lambda: not lab.api.find("GET", secret), "the Secret to go with its pod", interval=0.5)


def prefer_require_and_node_pool_choose_the_node(lab, new_rig):
    plain = lab.add_node("plain", group="choice", labels={"disk": "ssd"})
    pooled = lab.add_node("pooled", group="choice", labels={NODE_POOL: "big"}, taint="team=ml:NoSchedule")
    pools = [{"name": "big", "config": {"taints": [{"key": "team", "value": "ml", "effect": "NO_SCHEDULE"}]}}]
    lab.add_gke_cluster("pools", nodePools=pools)
    rig = new_rig(lab.kubernetes({"group": "choice", "tolerations": [{"key": "team", "operator": "Exists"}]}))
    choices = [
        ({"require": [pooled, "absent"]}, pooled),
        ({"require": {"disk": "ssd"}}, plain),
        ({"prefer": [pooled]}, pooled),
        ({"prefer": {"disk": "ssd"}}, plain),
        ({"on": lab.gke("pools", {"group": "choice"}, node_pool="big")}, pooled),
    ]
    stages = [rig.plan(lambda: current().machine, **options).start() for options, _ in choices]
    for stage, (_, node) in zip(stages, choices, strict=True):
        assert stage.wait().wait_for_line("Running") == [f"Running 1 call on {node}."]


def autoscaler_says(lab, stage, reason, message):
    """Post the event that the cluster autoscaler would."""
    pod = lab.pod(plan=stage.folder.id)["metadata"]
    about = {"kind": "Pod", "namespace": lab.namespace, "name": pod["name"], "uid": pod["uid"]}
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    event = {"involvedObject": about, "reason": reason, "message": message, "lastTimestamp": now}
    lab.create({"kind": "Event", "metadata": lab.named(f"{pod['name']}.{reason.lower()}"), **event})


def a_pod_waits_for_a_scale_up_and_says_so_until_start_timeout(lab, new_rig):
    rig = new_rig(lab.kubernetes({"group": "none"}, start_timeout=15))
    stage = rig.plan(lambda: 1, gpu="nvidia-l4:2").start()
    spec = lab.pod(plan=stage.folder.id)["spec"]
    assert spec["containers"][0]["resources"]["limits"] == {GPU: "2"}
    autoscaler_says(lab, stage, "TriggeredScaleUp", "pod triggered scale-up: [{gpus 0->1 (max: 4)}]")
    stage.wait_for_line("Waiting for the cluster to scale up (pod triggered scale-up: [{gpus 0->1")
    assert stage.wait().tasks[0].outcomes == [("failed", "expired")]
    lab.wait_for_no_pods(plan=stage.folder.id)


def a_pod_that_the_autoscaler_can_never_place_fails(lab, new_rig):
    stage = new_rig(lab.kubernetes({"group": "none"})).plan(lambda: 1, memory="9Ti").start()
    autoscaler_says(lab, stage, "NotTriggerScaleUp", "pod didn't trigger scale-up: 2 Insufficient memory")
    assert stage.wait().tasks[0].outcomes == [("failed", "fatal")]
    assert "9 TiB of memory" in stage.tasks[0].verdicts[0].message


def a_full_quota_only_delays(lab, new_rig):
    name = lab.add_priority_class("rationed", 0)
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}
    spec = {"hard": {"pods": "1"}, "scopeSelector": scope}
    lab.create({"kind": "ResourceQuota", "metadata": lab.named("one"), "spec": spec})
    stage = new_rig(lab.kubernetes({"priorityClassName": name})).run(
        lambda x: time.sleep(3) or x, {"x": range(2)}
    )
    assert list(stage.collect()) == [0, 1]
    assert [task.outcomes for task in stage.tasks] == [[("success", "")]] * 2
    assert any("Waiting for room in the namespace's quota (exceeded quota: one" in line for line in stage.log)


def refused_and_unanswered_requests_only_delay(lab, new_rig):
    door = lab.add_gke_cluster("flaky")
    stage = new_rig(lab.gke("flaky")).plan(lambda: current().attempt)
    conflict = 'Operation cannot be fulfilled on resourcequotas "gke-resource-quotas"'
    for fault in ((429, "TooManyRequests"), (409, "Conflict", conflict), (503,), (None,)):
        door.fail("POST", "/pods", *fault)
    door.fail("GET", "/pods.*watch", 410, "Expired")
    door.fail("DELETE", "/pods", 500)
    assert stage.start().wait().tasks[0].outcomes == [("success", "")]
    assert stage.tasks[0].state().try_attempts == [1]
    assert door.faults_left == 0
    lab.wait_for_no_pods(plan=stage.folder.id)


def the_watch_survives_a_restart_and_expired_tokens(lab, new_rig):
    door = lab.add_gke_cluster("restarting")

    def work():
        if current().attempt == 1:
            print("waiting")
            time.sleep(600)

    stage = new_rig(lab.gke("restarting")).plan(work).start()
    stage.wait_for_line("waiting")
    name = lab.pod(plan=stage.folder.id)["metadata"]["name"]
    door.down = True
    door.hang_up()
    lab.api.delete_pod(name, 1)
    lab.wait_until_gone(name)
    lab.cloud.tokens.expire_all()
    door.down = False
    assert stage.wait(60).tasks[0].outcomes == [("retry", "lost"), ("success", "")]
    assert "its pod was deleted" in stage.tasks[0].verdicts[0].message
    assert door.count(status=401) > 0


TestPods = side_by_side(
    a_pod_that_the_autoscaler_can_never_place_fails,
    a_pod_waits_for_a_scale_up_and_says_so_until_start_timeout,
    a_template_reaches_a_locked_down_pod_that_ends_without_airflow,
    prefer_require_and_node_pool_choose_the_node,
    a_full_quota_only_delays,
    refused_and_unanswered_requests_only_delay,
    the_watch_survives_a_restart_and_expired_tokens,
)
