"""What is particular to GKE, without a cluster."""

from contextlib import closing

import pytest
from attrs import evolve

from devtools.waiting import wait_for
from stagewise import GKE
from stagewise.backends.kubernetes import driver
from stagewise.backends.kubernetes.pod.node_selection import SPOT
from stagewise.backends.kubernetes.status import pending
from stagewise.engine.driver import Site
from stagewise.engine.heartbeats import Heartbeats
from stagewise_worker.stores import open_store
from tests.support.launches import launches
from tests.support.simulators.cloud import Cloud, set_env
from tests.unit.stagewise.backends.kubernetes.samples import ARGUMENTS
from tests.unit.stagewise.backends.kubernetes.stand_in import StandInApi


@pytest.mark.parametrize(("reason", "start_timeout"), [("NotTriggerScaleUp", 1800), ("FailedScaleUp", 0.3)])
def test_a_task_that_gets_no_on_demand_node_goes_back_to_spot(monkeypatch, tmp_path, reason, start_timeout):
    api, store = StandInApi(reason), open_store(str(tmp_path))
    api.install(monkeypatch)
    monkeypatch.setattr(pending, "_AUTOSCALER_SECONDS", 0.1)
    backend, (launch,) = GKE(**ARGUMENTS, spot=True, start_timeout=start_timeout), launches(1, barren=3)
    site = Site(store, "tests", Heartbeats(store, "tests", None), None, lambda: None)

    def is_replaced():
        assert pods.sync([launch])[launch.id].state != "ended"
        return len(api.created) == 2

    with closing(driver.PodDriver(backend, site, api)) as pods:
        wait_for(is_replaced, "a second pod", 10)
    assert [pod["spec"].get("nodeSelector") for pod in api.created] == [None, {SPOT: "true"}]


def test_the_clusters_own_ca_is_not_used_for_a_dns_endpoint(monkeypatch):
    name = "gke-1.europe-west1.gke.goog"
    backend = GKE(**ARGUMENTS)
    with Cloud() as cloud:
        set_env(monkeypatch, cloud.airflow_env())
        cloud.gke.add_cluster("batch", location="eu", endpoint="192.0.2.1", ca_pem="ca", dns_endpoint=name)
        cloud.gke.add_cluster("closed", location="eu", endpoint=None, ca_pem="ca", dns_endpoint=name)
        backends = backend, evolve(backend, endpoint="dns"), evolve(backend, cluster="closed")
        found = [each.platform.connect().configuration for each in backends]
    assert [(each.host, bool(each.ssl_ca_cert)) for each in found] == [
        ("https://192.0.2.1", True),
        (f"https://{name}", False),
        (f"https://{name}", False),
    ]
