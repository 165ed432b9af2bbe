"""Statuses and events as Kubernetes and GKE give them. tests/e2e/cluster brings most about on a real cluster."""

import pytest

from stagewise.backends.kubernetes.cluster.api import refusal
from stagewise.backends.kubernetes.status import exits, pending
from stagewise.backends.kubernetes.status.nodes import trim_node
from tests.unit.stagewise.backends.kubernetes.samples import pod


def ended(code, why="Error", *, disruption=None, deleted=False, said="", **status):
    made = pod()
    state = {"terminated": {"exitCode": code, "reason": why, "message": said}}
    made["status"] = {
        "phase": "Failed" if code else "Succeeded",
        "containerStatuses": [{"name": "stagewise", "state": state}],
        "conditions": [{"type": "DisruptionTarget", "status": "True", "reason": disruption}]
        if disruption
        else [],
        **status,
    }
    if deleted:
        made["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return made


def evicted(message, code=137):
    return ended(code, disruption="TerminationByKubelet", reason="Evicted", message=message)


@pytest.mark.parametrize(
    ("status", "cause", "words"),
    [
        (ended(143, disruption="EvictionByEvictionAPI"), "lost", "evicted"),
        (ended(0, "Completed", disruption="EvictionByEvictionAPI"), "lost", "evicted"),
        (ended(137, disruption="PreemptionByScheduler"), "lost", "higher priority"),
        (ended(137, disruption="DeletionByPodGC"), "lost", "node was removed"),
        (ended(137, disruption="SomethingNew"), "lost", "SomethingNew"),
        (ended(137, deleted=True), "lost", "deleted"),
        (ended(255, "Unknown"), "lost", "restarted"),
        (ended(137, "ContainerStatusUnknown"), "lost", "restarted"),
        (ended(137, disruption="TerminationByKubelet", reason="Terminated"), "lost", "shut down"),
        (ended(137, reason="NodeShutdown", containerStatuses=[]), "lost", "shut down"),
        (ended(137, reason="OutOfcpu", containerStatuses=[]), "lost", "OutOfcpu"),
        (ended(137, reason="DeadlineExceeded"), "lost", "max_lifetime"),
        (evicted("The node was low on resource: memory. Threshold quantity: 100Mi."), "lost", "low on"),
        (
            evicted("The node was low on resource: memory. Container stagewise was using 9Gi"),
            "memory",
            "memory=",
        ),
        (evicted("The node was low on resource: ephemeral-storage."), "died", "full disk"),
        (evicted('Usage of EmptyDir volume "work" exceeds the limit "10Mi". '), "died", "full disk"),
        (evicted("Container stagewise exceeded its local ephemeral storage limit", 143), "died", "full disk"),
        (ended(143), "lost", "told to shut down"),
        (ended(137, "OOMKilled"), "memory", "memory="),
        (ended(0, "OOMKilled"), "memory", "memory="),
        (ended(137), "died", "code 137"),
    ],
)
def test_each_ending_has_its_verdict(status, cause, words):
    for verdict in (exits.ending(status).now, exits.vanished(status)):
        assert (verdict.state, verdict.cause) == ("ended", cause)
        assert words in verdict.detail


def test_an_exit_code_alone_waits_for_the_pods_own_reason():
    found = exits.ending(ended(137, phase="Running"))
    assert (found.now.state, found.then.cause) == ("running", "died")


@pytest.mark.parametrize(("containers_ready", "suspected"), [("True", True), ("False", False)])
def test_a_silent_node_is_told_from_an_unready_sidecar(containers_ready, suspected):
    conditions = [
        {"type": "Ready", "status": "False"},
        {"type": "ContainersReady", "status": containers_ready},
    ]
    found = exits.unreported_ending({**pod(), "status": {"conditions": conditions}}, node_is_dead=False)
    assert (found is not None) == suspected


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (
            ended(1, said="stagewise: cannot fetch the worker from gs://a/b: HTTP Error 503: Unavailable"),
            "lost",
        ),
        (
            ended(1, said="stagewise: cannot fetch the worker from gs://a/b: HTTP Error 403: Forbidden"),
            "fatal",
        ),
        (ended(1, said="stagewise: the worker needs Python 3.9 or later, and this is 3.6.8"), "fatal"),
        (
            ended(1, said="stagewise: cannot fetch the worker from gs://a/b: [Errno 111] Connection refused"),
            "lost",
        ),
        (
            ended(1, said="stagewise: cannot fetch the worker from gs://a/b: Name or service not known"),
            "fatal",
        ),
        (
            ended(128, "StartError", said="failed to create containerd task: context deadline exceeded"),
            "lost",
        ),
        (ended(137, "OOMKilled"), "fatal"),
        (ended(137), "lost"),
    ],
)
def test_a_worker_that_never_began_fails_the_stage_unless_that_may_pass(status, cause):
    assert exits.false_start(status, "").cause == cause


@pytest.mark.parametrize(
    ("said", "pulls", "state"),
    [
        ("EOF", 2, "starting"),
        ("EOF", 3, "ended"),
        ("pull QPS exceeded", 9, "starting"),
        ("unexpected status from HEAD request to https://r/v2/a: 429 Too Many Requests", 9, "starting"),
        ("unexpected status from HEAD request to https://r/v2/a: 503 Service Unavailable", 9, "starting"),
    ],
)
def test_three_failed_pulls_are_fatal_unless_they_were_throttled(said, pulls, state):
    waiting = {"name": "stagewise", "image": "a:1", "state": {"waiting": {"reason": "ImagePullBackOff"}}}
    events = [pending.Event("Failed", f'Failed to pull image "a:1": {said}', pulls)]
    found = pending.starting({**pod(), "status": {"containerStatuses": [waiting]}}, events).now
    assert found.state == state
    assert said in found.detail


@pytest.mark.parametrize(
    ("message", "fails"),
    [
        ('MountVolume.SetUp failed for volume "keys" : secret "keys" not found', True),
        ("driver name filestore.csi.storage.gke.io not found in the list of registered CSI drivers", False),
    ],
)
def test_a_missing_volume_is_told_from_a_new_nodes_missing_driver(message, fails):
    placed = {"spec": {"nodeName": "n"}, "status": {}}
    found = pending.starting(placed, [pending.Event("FailedMount", message)])
    assert (found.then is not None) == fails


@pytest.mark.parametrize(
    ("reason", "patience"), [("CreateContainerConfigError", 2), ("CreateContainerError", 45)]
)
def test_the_runtime_gets_time_to_find_what_it_lost(reason, patience):
    waiting = {"name": "stagewise", "state": {"waiting": {"reason": reason, "message": "a not found"}}}
    assert pending.starting({"status": {"containerStatuses": [waiting]}}, []).patience == patience


@pytest.mark.parametrize(
    ("events", "init", "replaced"),
    [
        ([], {"terminated": {}}, True),
        ([pending.Event("Pulling", "Pulling image")], {"terminated": {}}, False),
        ([], {"running": {}}, False),
    ],
)
def test_a_pod_that_its_node_does_nothing_for_is_replaced(events, init, replaced):
    placed = {"spec": {"nodeName": "n"}, "status": {"initContainerStatuses": [{"state": init}]}}
    then = pending.starting(placed, events).then
    assert (then and then.cause) == ("lost" if replaced else None)


def node(cpus, taints=()):
    status = {"allocatable": {"cpu": cpus}}
    return trim_node(
        {"metadata": {"name": "n", "uid": "u"}, "spec": {"taints": list(taints)}, "status": status}
    )


SMALL, BIG = node("3920m"), node("8")
NO_POOL = ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 Insufficient cpu")


@pytest.mark.parametrize(
    ("nodes", "autoscales", "events", "state", "fails"),
    [
        ([SMALL], False, [], "starting", True),
        ([SMALL], True, [], "starting", False),
        ([SMALL], True, [NO_POOL], "starting", True),
        ([], True, [NO_POOL], "starting", True),
        ([], False, [], "starting", False),
        ([node("1", [{"key": "other", "effect": "NoSchedule"}])], False, [], "starting", False),
        ([SMALL, BIG], True, [NO_POOL], "queued", False),
        (None, True, [NO_POOL], "queued", False),
        ([SMALL], False, [("TriggeredScaleUp", "pod triggered scale-up"), NO_POOL], "starting", False),
        ([SMALL], True, [("NotTriggerScaleUp", "1 max node group size reached")], "starting", False),
        ([SMALL], True, [("FailedScaleUp", "GCE out of resources")], "starting", False),
    ],
)
def test_only_a_pod_that_no_node_can_ever_take_is_failed(nodes, autoscales, events, state, fails):
    conditions = [{"type": "PodScheduled", "message": "0/1 nodes are available: 1 Insufficient cpu."}]
    found = pending.unscheduled(
        {**pod(cpu=4), "status": {"conditions": conditions}},
        [pending.Event(reason, message) for reason, message in events],
        pending.Supply(nodes, autoscales, busy=True),
        [],
    )
    assert (found.now.state, found.then is not None) == (state, fails)


@pytest.mark.parametrize(
    ("status", "message", "retryable"),
    [
        (403, 'pods "a" is forbidden: exceeded quota: q', True),
        (403, 'pods "a" is forbidden: failed quota: q: must specify limits.cpu', False),
        (403, 'User "a" cannot create resource "pods"', False),
        (409, 'Operation cannot be fulfilled on resourcequotas "gke-resource-quotas"', True),
        (422, "is invalid", False),
        (429, "", True),
        (502, "", True),
    ],
)
def test_refusals_that_pass_are_told_from_those_that_last(status, message, retryable):
    assert refusal(status, {"message": message}).retryable == retryable
