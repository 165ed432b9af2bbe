"""The real cluster that the tests and benchmarks are given, and a namespace and nodes of their own in it.

docs/kubernetes.md describes the `CLUSTER_*` variables. Nothing is taken from the usual kubeconfig.
"""

import base64
import copy
import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import urllib3
import yaml
from kubernetes import config

from devtools.waiting import wait_for
from stagewise import GKE, Kubernetes
from stagewise.backends.kubernetes.cluster.api import PODS, Access, Api
from stagewise.backends.kubernetes.cluster.facts import Cluster
from tests.support.paths import DOCS
from tests.support.simulators.cloud import Cloud
from tests.support.simulators.gke import ControlPlane

RBAC = DOCS / "rbac.yaml"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
IMAGE = f"stagewise-test/python:{PYTHON}"
GROUP = "stagewise.test/group"
"""Each pod selects a group of nodes, so that tests that break nodes can run side by side."""
BUCKET = "acme-stagewise"


def has_cluster():
    return bool(os.environ.get("CLUSTER_KUBECONFIG"))


def given(name):
    if not os.environ.get(name):
        raise RuntimeError(f"Set {name}. docs/kubernetes.md says how to run the cluster tests.")
    return os.environ[name]


def command(name, *args):
    words = [*shlex.split(given(name)), *map(str, args)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, f"{shlex.join(words)} failed:\n{done.stderr}"
    return done.stdout.strip()


class Lab(ExitStack):
    """Its back ends have only the rights in docs/rbac.yaml. `api` is the administrator's."""

    def __enter__(self):
        super().__enter__()
        self.namespace = f"t{uuid.uuid4().hex[:6]}"
        self._nodes = set()
        self.makes_nodes = bool(os.environ.get("CLUSTER_NODE"))
        self._client = config.new_client_from_config(given("CLUSTER_KUBECONFIG"))
        self.api = Api(lambda: Access(self._client.configuration, Cluster(self.namespace)))
        self.shared = Path(given("CLUSTER_SHARED"), self.namespace)
        self.shared.mkdir()
        self.callback(shutil.rmtree, self.shared, ignore_errors=True)
        for manifest in yaml.safe_load_all(RBAC.read_text().replace("stagewise", self.namespace)):
            self.create(manifest)
        command("CLUSTER_IMAGE", IMAGE, "--python", PYTHON)
        return self

    def create(self, manifest):
        """It is deleted at the end, by itself or with the namespace."""
        version, kind = manifest.get("apiVersion", "v1"), manifest["kind"].lower()
        namespace = manifest["metadata"].get("namespace")
        path = ("/api/v1" if version == "v1" else f"/apis/{version}") + (
            f"/namespaces/{namespace}" if namespace else ""
        )
        path += f"/{kind}es" if kind.endswith("s") else f"/{kind}s"
        made = self.api.call("POST", path, manifest)
        if not namespace:
            self.callback(self.api.find, "DELETE", f"{path}/{made['metadata']['name']}")
        return made

    def named(self, name):
        return {"name": name, "namespace": self.namespace}

    def add_secret(self, name, **values):
        self.create({"kind": "Secret", "metadata": self.named(name), "stringData": values})

    def add_priority_class(self, name, value):
        kind, full = (
            {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"},
            f"{self.namespace}-{name}",
        )
        self.create({**kind, "metadata": {"name": full}, "value": value})
        return full

    def add_node(self, name, *, group="main", labels=None, taint=None, gpus=0, cpus=8):
        full = f"{self.namespace}-{name}"
        pairs = {**self.group(group), **(labels or {})}.items()
        options = [word for key, value in pairs for word in ("--label", f"{key}={value}")]
        self.node(
            "add", full, *options, *(["--taint", taint] if taint else []), "--gpus", gpus, "--cpus", cpus
        )
        self._nodes.add(full)
        self.callback(self.remove_node, full)
        return full

    def node(self, *args):
        command("CLUSTER_NODE", *args)

    def reboot_node(self, name):
        self.node("kill", name)
        self.node("add", name)

    def remove_node(self, name):
        if name in self._nodes:
            self._nodes.remove(name)
            self.node("remove", name)

    def group(self, name):
        return {GROUP: f"{self.namespace}-{name}"} if self.makes_nodes else {}

    def pods(self, **labels):
        selector = ",".join(f"stagewise/{key}={value}" for key, value in labels.items())
        return self.api.list(PODS, labelSelector=selector)[0]

    def pod(self, **labels):
        """The one pod with these labels, once it exists."""
        (pod,) = wait_for(lambda: self.pods(**labels), f"a pod with {labels}", interval=0.3)
        return pod

    def wait_for_no_pods(self, **labels):
        wait_for(lambda: not self.pods(**labels), "the pods to go", interval=0.3, details=self.describe)

    def wait_until_gone(self, name):
        wait_for(lambda: not self.api.find("GET", f"{PODS}/{name}"), f"{name} to go", interval=0.3)

    def wait_for_success(self, **labels):
        wait_for(lambda: self.pod(**labels)["status"]["phase"] == "Succeeded", "the pod to end", interval=0.5)

    def describe(self):
        return "\n".join(f"{pod['metadata']['name']}: {pod['status']}" for pod in self.pods())

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": self.named(name)}
        self.api.call("POST", f"{PODS}/{name}/eviction", eviction)

    def token(self, account="airflow"):
        path = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{account}/token"
        return self.api.call("POST", path, {"spec": {"expirationSeconds": 7200}})["status"]["token"]

    def connection(self, account="airflow"):
        """A value for an `AIRFLOW_CONN_...` variable."""
        admin = self._client.configuration
        authority = base64.b64encode(Path(admin.ssl_ca_cert).read_bytes()).decode()
        kubeconfig = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [
                {"name": "lab", "cluster": {"server": admin.host, "certificate-authority-data": authority}}
            ],
            "users": [{"name": "lab", "user": {"token": self.token(account)}}],
        }
        extra = {"kube_config": json.dumps(kubeconfig), "namespace": self.namespace}
        return json.dumps({"conn_type": "kubernetes", "extra": extra})

    @cached_property
    def cloud(self):
        cloud = self.enter_context(Cloud())
        cloud.storage.create_bucket(BUCKET)
        return cloud

    @cached_property
    def pod_env(self):
        """Leads a pod to the simulators."""
        url, metadata = (
            command("CLUSTER_EXPOSE", server.port) for server in (self.cloud, self.cloud.metadata)
        )
        return {
            "STORAGE_EMULATOR_HOST": f"http://{url}",
            "STAGEWISE_GOOGLE_ENDPOINT": f"http://{url}",
            "GCE_METADATA_HOST": metadata,
        }

    def add_gke_cluster(self, name, **fields):
        """Show this cluster as one of GKE's, and give its front door."""
        admin = self._client.configuration
        upstream = urllib3.PoolManager(ca_certs=admin.ssl_ca_cert, maxsize=16, retries=False)
        door = ControlPlane(self.cloud.tokens, upstream, admin.host, self.token())
        self.callback(door.close)
        self.cloud.gke.add_cluster(name, endpoint=door.endpoint, ca_pem=door.ca_pem, **fields)
        return door

    def airflow_env(self):
        return {**self.cloud.airflow_env(), "AIRFLOW_CONN_LAB": self.connection()}

    def template(self, *, group="main", container=None, sidecars=(), env=None, **spec):
        """A pod template for a group of nodes, with the shared folder. Lists add to ours."""
        ours = {"name": "main", "imagePullPolicy": "IfNotPresent", **copy.deepcopy(container or {})}
        ours.setdefault("volumeMounts", []).append({"name": "shared", "mountPath": str(self.shared)})
        ours.setdefault("env", []).extend(
            {"name": name, "value": value} for name, value in (env or {}).items()
        )
        volumes = [*spec.pop("volumes", ()), {"name": "shared", "hostPath": {"path": str(self.shared)}}]
        return {
            "spec": {
                "containers": [ours, *sidecars],
                "nodeSelector": self.group(group),
                "volumes": volumes,
                **spec,
            }
        }

    def kubernetes(self, template=None, **options):
        """With a directory store. `template` holds arguments for `template()`."""
        defaults = {"store": self.shared / "store", "image": IMAGE, "service_account": "worker"}
        defaults |= {"kubernetes_conn_id": "lab", "pod_template": self.template(**(template or {}))}
        return Kubernetes(**{**defaults, **options})

    def gke(self, cluster="batch", template=None, **options):
        defaults = {
            "store": f"gs://{BUCKET}",
            "image": IMAGE,
            "service_account": "worker",
            "namespace": self.namespace,
        }
        defaults["pod_template"] = self.template(**{"env": self.pod_env, **(template or {})})
        return GKE(project="acme", location="europe-west1", cluster=cluster, **{**defaults, **options})
