"""Which nodes a pod may use, and which it would rather."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from stagewise.backends.kubernetes.cluster.facts import Cluster, Json
from stagewise_worker.protocol.documents import Job

GPU = "nvidia.com/gpu"
SPOT = "cloud.google.com/gke-spot"
NODE_POOL = "cloud.google.com/gke-nodepool"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class NodeSelection:
    """A back end's own wishes."""

    labels: dict[str, str] = field(default_factory=dict)
    without: tuple[str, ...] = ()
    """Labels that the node must not have."""
    tolerates: tuple[str, ...] = ()


def on_gke(
    cluster: Cluster, node_pool: str | None, gpus: bool, *, spot: bool, leaving_spot: bool
) -> NodeSelection:
    pool = cluster.pools.get(node_pool or "")
    labels, taints = {NODE_POOL: node_pool} if node_pool else {}, pool.taints if pool else ()
    if leaving_spot and cluster.may_have(spot=False, gpus=gpus):
        return NodeSelection({} if pool and pool.spot else labels, (SPOT,), taints)
    if spot:
        return NodeSelection({**labels, SPOT: "true"}, (), (*taints, SPOT))
    return NodeSelection(labels, (), taints)


def steer(spec: Json, job: Job, steering: NodeSelection, gpu_label: str) -> None:
    """Narrow a pod's spec, keeping whatever its template asks for."""
    selector = {**spec.get("nodeSelector", {}), **steering.labels}
    if job.gpu_type:
        selector[gpu_label] = job.gpu_type
    if isinstance(job.require, dict):
        selector |= job.require
    elif job.require:
        require(spec, named(job.require))
    if selector:
        spec["nodeSelector"] = selector
    if steering.without:
        require(
            spec,
            [{"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in steering.without]}],
        )
    if job.prefer:
        prefer(spec, [_labelled(job.prefer)] if isinstance(job.prefer, dict) else named(job.prefer), 100)
    for key in dict.fromkeys((*steering.tolerates, *([GPU] if job.gpus else []))):
        spec.setdefault("tolerations", []).append({"key": key, "operator": "Exists"})


def named(nodes: Sequence[str]) -> list[Json]:
    """A term for each node, since a field selector takes only one value."""
    return [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]} for name in nodes]


def require(spec: Json, terms: list[Json]) -> None:
    """Also demand one of `terms`. Kubernetes takes any one term, so each old one is joined with each new one."""
    required = _affinity(spec).setdefault(REQUIRED, {})
    required["nodeSelectorTerms"] = [
        {part: old.get(part, []) + new.get(part, []) for part in {**old, **new}}
        for old in required.get("nodeSelectorTerms") or [{}]
        for new in terms
    ]


def prefer(spec: Json, terms: list[Json], weight: int) -> None:
    _affinity(spec).setdefault(PREFERRED, []).extend({"weight": weight, "preference": term} for term in terms)


def _labelled(labels: dict[str, str]) -> Json:
    return {
        "matchExpressions": [
            {"key": key, "operator": "In", "values": [value]} for key, value in labels.items()
        ]
    }


def _affinity(spec: Json) -> Json:
    affinity: Json = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    return affinity
