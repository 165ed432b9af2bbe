"""The back ends that run a pod per task."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from stagewise import checks
from stagewise.backends.base import Backend, movable, option
from stagewise.backends.google import GoogleBackend
from stagewise.backends.kubernetes.pod import node_selection, template
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Environment
from stagewise_worker.protocol.layout import digest

if TYPE_CHECKING:
    from stagewise.backends.kubernetes.cluster.api import Access
    from stagewise.backends.kubernetes.cluster.facts import Cluster
    from stagewise.backends.kubernetes.pod.node_selection import NodeSelection
    from stagewise.engine.driver import Driver, Launch, Site
    from stagewise_worker.protocol.documents import Job
    from stagewise_worker.protocol.layout import PlanFolder
    from stagewise_worker.stores.base import Store

_DEFAULT_CONNECTION = "kubernetes_default"


def _node_folder(name: str, value: Any) -> str:
    path = checks.text(name, value).rstrip("/")
    if not path.startswith("/") or path.count("/") < 2 or ".." in path.split("/"):
        checks.refuse(name, value, 'a folder of its own on the nodes, such as "/var/cache/stagewise"')
    return path


def _endpoint(name: str, value: Any) -> str:
    if value not in ("public", "private", "dns"):
        checks.refuse(name, value, '"public", "private" or "dns"')
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Kubernetes(Backend):
    """Runs each task in a pod of its own, on any cluster."""

    kind = "kubernetes"
    takes_secrets = shares_machines = True

    store: str = option(checks.store_url, example='"gs://acme-stagewise"')
    labels: dict[str, str] | None = option(template.labels)
    cache_dir: str | None = option(_node_folder)
    image: str | None = option(checks.text)
    kubernetes_conn_id: str = option(checks.text, _DEFAULT_CONNECTION)
    namespace: str | None = option(template.object_name)
    service_account: str | None = option(template.object_name)
    pod_template: Any | None = option(template.pod_template)
    python: str = option(checks.text, "python3")
    gpu_label: str = option(checks.text, "cloud.google.com/gke-accelerator")

    @property
    def secret_project(self) -> str | None:
        return None

    @property
    def cache_key(self) -> str:
        """Equal for back ends whose pods share their caches."""
        return f"{self.kubernetes_conn_id} {self.cache_dir}"

    def to_json(self) -> dict[str, Any]:
        # With the template itself, since a triggerer may not have the DAG folder.
        return {**super().to_json(), "pod_template": template.load(self.pod_template) or None}

    def store_address(self) -> StoreAddress:
        return StoreAddress(self.store)

    def image_for(self, job: Job) -> str | None:
        return (
            job.image or self.image or template.first_container(template.load(self.pod_template)).get("image")
        )

    def shared_folders(self, job: Job) -> list[str]:
        return template.lasting_mounts(template.load(self.pod_template))

    def exposed_variables(self) -> dict[str, str]:
        variables = (
            each for c in template.containers(template.load(self.pod_template)) for each in c.get("env", ())
        )
        return {str(each.get("name")): str(each["value"]) for each in variables if "value" in each}

    def environment(self, job: Job, dag_folders: Sequence[str], command: Sequence[str] | None) -> Environment:
        pod, image = template.load(self.pod_template), self.image_for(job)
        ours = template.first_container(pod)
        others = [container for container in template.containers(pod) if container is not ours]
        shaping = [ours.get(name) for name in ("env", "envFrom", "volumeMounts", "workingDir")]
        contents = digest(
            json.dumps([shaping, others, pod.get("spec", {}).get("volumes")], sort_keys=True), 32
        )
        return Environment(
            image, self.python, contents, movable([image, *(each.get("image") for each in others)])
        )

    def check(self, job: Job) -> None:
        super().check(job)
        mounts = self.shared_folders(job)
        if not self.store.startswith("gs://") and not any(
            map(PurePosixPath(self.store).is_relative_to, mounts)
        ):
            raise ConfigError(
                f"Pods cannot reach the store {self.store}. Mount a shared volume at that path in pod_template's "
                "first container, or use a gs:// store."
            )
        for name, choice in (("prefer", job.prefer), ("require", job.require)):
            if isinstance(choice, dict):
                template.labels(name, choice)

    def check_cluster(self, job: Job, cluster: Cluster) -> None:
        """Refuse a stage that this cluster's node pools could never run."""

    def preflight(self, job: Job, python: str | None) -> None:
        from stagewise.backends.kubernetes import platform

        platform.preflight(self, job)

    def release(self, store: Store, installation: str, folder: PlanFolder, job: Job, *, needed: bool) -> None:
        from stagewise.backends.kubernetes import platform
        from stagewise.backends.kubernetes.pod import manifest

        platform.remove_finished(self, store, {manifest.PLAN: folder.id}, dry_run=False)

    def sweep(self, store: Store, installation: str, *, dry_run: bool) -> list[str]:
        from stagewise.backends.kubernetes import platform
        from stagewise.backends.kubernetes.pod import manifest

        return platform.remove_finished(self, store, {manifest.INSTALLATION: installation}, dry_run=dry_run)

    def driver(self, site: Site, job: Job) -> Driver:
        from stagewise.backends.kubernetes.driver import PodDriver

        return PodDriver(self, site)

    def steering(self, launch: Launch, cluster: Cluster) -> NodeSelection:
        return node_selection.NodeSelection()

    def connect(self) -> Access:
        from stagewise.backends.kubernetes.cluster.connect import connect

        return connect(self.kubernetes_conn_id, self._given_namespace())

    def _given_namespace(self) -> str | None:
        return self.namespace or template.load(self.pod_template).get("metadata", {}).get("namespace")


@dataclass(frozen=True, kw_only=True)
class GKE(GoogleBackend, Kubernetes):
    """Runs each task in a pod of its own, on a GKE cluster that it finds with a Google connection."""

    kind = "gke"

    # Declared again, since `GoogleBackend`'s plainer ones would win.
    store: str = option(checks.store_url, example='"gs://acme-stagewise"')
    labels: dict[str, str] | None = option(template.labels)
    cache_dir: str | None = option(_node_folder)
    location: str = option(checks.text, example='"europe-west1"')
    cluster: str = option(template.object_name, example='"batch"')
    node_pool: str | None = option(template.object_name)
    endpoint: str = option(_endpoint, "public")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kubernetes_conn_id != _DEFAULT_CONNECTION:
            raise ConfigError(
                "GKE finds its cluster with gcp_conn_id. For kubernetes_conn_id, use Kubernetes(...)."
            )

    @property
    def secret_project(self) -> str:
        return self.project

    @property
    def cache_key(self) -> str:
        return f"{self.project}/{self.location}/{self.cluster} {self.cache_dir}"

    def check_cluster(self, job: Job, cluster: Cluster) -> None:
        pool = cluster.pools.get(self.node_pool or "")
        if self.node_pool and pool is None:
            raise ConfigError(
                f"The cluster {self.cluster} has no node pool {self.node_pool!r}. "
                f"It has: {', '.join(cluster.pools) or 'none'}."
            )
        if pool and ((self.spot and not pool.spot) or (job.gpus and not pool.gpus)):
            lacking = "GPUs" if job.gpus and not pool.gpus else "Spot nodes"
            raise ConfigError(
                f"The node pool {self.node_pool} has no {lacking}. Choose another, or leave it out."
            )
        if not cluster.may_have(spot=self.spot or None, gpus=bool(job.gpus)):
            kind = "Spot " * self.spot + "GPU " * bool(job.gpus)
            raise ConfigError(
                f"The cluster {self.cluster} has no {kind}node pool. Add one with `gcloud container node-pools "
                "create`, or change spot= or gpu=."
            )

    def steering(self, launch: Launch, cluster: Cluster) -> NodeSelection:
        leaving = self.spot and not self.wants_spot(launch.barren_losses)
        return node_selection.on_gke(
            cluster, self.node_pool, bool(launch.job.gpus), spot=self.spot, leaving_spot=leaving
        )

    def connect(self) -> Access:
        from stagewise.backends.kubernetes.cluster.gke import connect

        return connect(self, self._given_namespace())
