"""What stops every task fails the stage once, with its cause and its fix."""

import pytest

from stagewise import Secret
from stagewise_worker.common.errors import ConfigError
from tests.e2e.cluster.scenarios import side_by_side
from tests.support.cluster import BUCKET, IMAGE, command, given
from tests.support.simulators.metadata import MetadataServer


def fails_once(lab, rig, *words, **options):
    stage = rig.plan(lambda x: x, {"x": range(4)}, workers=1, retries=3, **options).start().wait(90)
    assert [len(task.verdicts) for task in stage.tasks] == [1] * 4
    for task in stage.tasks:
        assert task.verdicts[0].verdict == "failed"
        for word in words:
            assert word in task.verdicts[0].message
    assert sum("The attempt ended (fatal)" in line for line in stage.log) == 1
    lab.wait_for_no_pods(plan=stage.folder.id)


def a_misspelt_image(lab, new_rig):
    fails_once(
        lab, new_rig(lab.kubernetes(image=f"{IMAGE}x")), f"{IMAGE}x cannot be pulled", "Check its name"
    )


def an_image_without_python(lab, new_rig):
    fails_once(lab, new_rig(lab.kubernetes()), "needs Python 3.9", image=given("CLUSTER_BARE_IMAGE"))


def a_missing_secret(lab, new_rig):
    env = {"TOKEN": Secret("absent", key="token")}
    fails_once(lab, new_rig(lab.kubernetes()), 'secret "absent" not found', "Create what is missing", env=env)


def a_missing_volume(lab, new_rig):
    template = {
        "volumes": [{"name": "keys", "secret": {"secretName": "no-keys"}}],
        "container": {"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]},
    }
    fails_once(lab, new_rig(lab.kubernetes(template)), 'secret "no-keys" not found', "pod_template")


def a_request_that_no_node_can_fit(lab, new_rig):
    fails_once(lab, new_rig(lab.kubernetes()), "needs 500 CPU", "at most 8 CPU", "Lower cpu", cpu=500)


def a_required_node_that_does_not_exist(lab, new_rig):
    fails_once(lab, new_rig(lab.kubernetes()), "names no node", require=["nowhere"])


def with_bucket_rights(lab, principal, *permissions):
    metadata = lab.enter_context(MetadataServer(lab.cloud.tokens, principal=principal))
    lab.cloud.tokens.allow(principal, *permissions)
    env = {**lab.pod_env, "GCE_METADATA_HOST": command("CLUSTER_EXPOSE", metadata.port)}
    return lab.gke(template={"env": env})


def no_right_to_the_bucket(lab, new_rig):
    fails_once(
        lab, new_rig(with_bucket_rights(lab, "nobody@acme")), BUCKET, "403", "roles/storage.objectUser"
    )


def no_right_to_write_to_the_bucket(lab, new_rig):
    backend = with_bucket_rights(lab, "reader@acme", "storage.objects.get", "storage.objects.list")
    fails_once(lab, new_rig(backend), "storage.objects.create", "roles/storage.objectUser")


TestOnceAPodExists = side_by_side(
    a_request_that_no_node_can_fit,
    a_required_node_that_does_not_exist,
    a_misspelt_image,
    a_missing_volume,
    an_image_without_python,
    a_missing_secret,
    no_right_to_the_bucket,
    no_right_to_write_to_the_bucket,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"namespace": "absent"}, "namespace 'absent'.*Check that the namespace exists"),
        ({"kubernetes_conn_id": "powerless"}, "may not create pods.*watch events.*RBAC manifest"),
        ({"kubernetes_conn_id": "absent"}, "connection 'absent' does not exist"),
        ({"service_account": "absent"}, '"absent" not found.*service_account='),
        ({"image": None}, "has no image"),
        ({"template": {"nodeSelectr": {"a": "b"}}}, 'unknown field "spec.nodeSelectr".*pod_template'),
    ],
)
def test_plan_refuses_what_the_cluster_would(lab, new_rig, monkeypatch, options, message):
    monkeypatch.setenv("AIRFLOW_CONN_POWERLESS", lab.connection("worker"))
    with pytest.raises(ConfigError, match=message):
        new_rig(lab.kubernetes(**options)).plan(lambda: 1)


@pytest.mark.parametrize(
    ("options", "stage", "message"),
    [
        ({"cluster": "absent"}, {}, "no GKE cluster projects/acme/locations/europe-west1/clusters/absent"),
        ({"node_pool": "gpu"}, {}, "no node pool 'gpu'. It has: main"),
        ({"spot": True}, {}, "no Spot node pool"),
        ({"node_pool": "main"}, {"gpu": 1}, "main has no GPUs"),
        ({"endpoint": "dns"}, {}, "no dns endpoint"),
    ],
)
def test_plan_refuses_what_gke_lacks(lab, new_rig, options, stage, message):
    lab.cloud.gke.add_cluster(
        "plain",
        endpoint=lab.door.endpoint,
        ca_pem=lab.door.ca_pem,
        nodePools=[{"name": "main", "config": {}}],
    )
    with pytest.raises(ConfigError, match=message):
        new_rig(lab.gke(**{"cluster": "plain", **options})).plan(lambda: 1, **stage)
