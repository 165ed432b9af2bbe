"""The back ends that run a pod per task."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

import attrs

from stagewise import checks
from stagewise.backends.base import Backend, Json
from stagewise.backends.google import GoogleBackend
from stagewise.backends.kubernetes import template
from stagewise.backends.options import option
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Job
from stagewise_worker.stores import is_folder

_DEFAULT_CONNECTION = "kubernetes_default"


def _node_folder(name: str, value: Any) -> str:
    path = checks.text(name, value).rstrip("/")
    if not path.startswith("/") or path.count("/") < 2 or ".." in path.split("/"):
        checks.refuse(name, value, 'a folder of its own on the nodes, such as "/var/cache/stagewise"')
    return path


@attrs.frozen(kw_only=True, slots=False)
class Kubernetes(Backend):
    """Runs each task in a pod of its own, on any cluster."""

    kind = "kubernetes"
    platform_class = "stagewise.backends.kubernetes.platform:KubernetesPlatform"
    takes_secrets = shares_machines = True

    store: str = option(checks.store_url, example='"gs://acme-stagewise"')
    labels: dict[str, str] | None = option(template.labels)
    cache_dir: str | None = option(_node_folder)
    image: str | None = option(checks.text, label="Image")
    kubernetes_conn_id: str = option(checks.text, _DEFAULT_CONNECTION, label="Kubernetes connection")
    namespace: str | None = option(template.object_name, label="Namespace")
    service_account: str | None = option(template.object_name, label="Service account")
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

    @property
    def pod(self) -> Json:
        return template.load(self.pod_template)

    def to_json(self) -> Json:
        # With the template itself, since a triggerer may not have the DAG folder.
        return {**super().to_json(), "pod_template": self.pod or None}

    def store_address(self) -> StoreAddress:
        return StoreAddress(self.store)

    def image_for(self, job: Job) -> str | None:
        return job.image or self.image or template.first_container(self.pod).get("image")

    def shared_folders(self, job: Job) -> list[str]:
        return template.lasting_mounts(self.pod)

    def exposed_variables(self) -> dict[str, str]:
        variables = (each for container in template.containers(self.pod) for each in container.get("env", ()))
        return {str(each.get("name")): str(each["value"]) for each in variables if "value" in each}

    def check(self, job: Job) -> None:
        super().check(job)
        mounts = self.shared_folders(job)
        if is_folder(self.store) and not any(map(PurePosixPath(self.store).is_relative_to, mounts)):
            raise ConfigError(
                f"Pods cannot reach the store {self.store}. Mount a shared volume at that path in pod_template's "
                "first container, or use a gs:// store."
            )
        for name, choice in (("prefer", job.prefer), ("require", job.require)):
            if isinstance(choice, dict):
                template.labels(name, choice)

    @property
    def given_namespace(self) -> str | None:
        return self.namespace or self.pod.get("metadata", {}).get("namespace")


@attrs.frozen(kw_only=True, slots=False)
class GKE(GoogleBackend, Kubernetes):
    """Runs each task in a pod of its own, on a GKE cluster that it finds with a Google connection."""

    kind = "gke"
    platform_class = "stagewise.backends.kubernetes.platform:GkePlatform"

    location: str = option(checks.text, example='"europe-west1"', hint="The cluster's region or zone.")
    cluster: str = option(template.object_name, example='"batch"')
    node_pool: str | None = option(template.object_name, label="Node pool", hint="Default: any.")
    endpoint: str = option(checks.like("public|private|dns", '"public", "private" or "dns"'), "public")
    kubernetes_conn_id: str = option(checks.text, _DEFAULT_CONNECTION)  # Without its field in the form.

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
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
