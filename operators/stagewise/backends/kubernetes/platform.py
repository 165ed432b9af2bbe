"""What is asked of a cluster outside a trigger: checks before a stage, and clearing up after it."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from stagewise.backends.kubernetes.cluster.api import PODS, RBAC_FIX, Api, Fault
from stagewise.backends.kubernetes.cluster.facts import Json
from stagewise.backends.kubernetes.pod import manifest
from stagewise.backends.kubernetes.status.exits import fading
from stagewise.engine.driver import Launch
from stagewise.engine.tasks.task import Task
from stagewise_worker.common.errors import ConfigError, Damaged, NotFound, StagewiseError
from stagewise_worker.protocol.documents import Job, Plan
from stagewise_worker.protocol.layout import AttemptRef, PlanFolder
from stagewise_worker.stores.base import Store

if TYPE_CHECKING:
    from stagewise.backends.kubernetes.config import Kubernetes

RIGHTS = {"pods": ("create", "delete", "get", "list", "watch"), "events": ("list", "watch")}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_log = logging.getLogger(__name__)


def preflight(backend: Kubernetes, job: Job) -> None:
    """Have the cluster judge a pod like the stage's, without creating it."""
    api = Api(backend.connect)
    plan = Plan("preflight", "preflight", "preflight", "preflight", 0, "", 1, 1)
    attempt = AttemptRef(PlanFolder(f"preflight-{uuid.uuid4().hex[:16]}"), 0, 1)
    launch = Launch(
        attempt, plan, job, job.memory[0] if job.memory else None, 0, 0, started=False, stopping=False
    )
    try:
        backend.check_cluster(job, api.cluster)
        _check_rights(api, {**RIGHTS, "secrets": ("create",)} if job.vault else RIGHTS)
        pod = manifest.build_pod(backend, api.cluster, launch)
        api.call("POST", PODS, pod, dryRun="All", fieldValidation="Strict")
    except Fault as fault:
        if not fault.passing:
            raise ConfigError(str(fault)) from None
        _log.warning("The cluster cannot take a pod just now, so the stage's tasks will wait: %s", fault)


def _check_rights(api: Api, rights: Mapping[str, tuple[str, ...]]) -> None:
    namespace = api.cluster.namespace

    def allowed(verb: str, resource: str) -> bool:
        spec = {"resourceAttributes": {"namespace": namespace, "verb": verb, "resource": resource}}
        return bool(api.call("POST", _REVIEWS, {"spec": spec})["status"]["allowed"])

    lacking = [
        f"{verb} {kind}" for kind, verbs in rights.items() for verb in verbs if not allowed(verb, kind)
    ]
    if lacking:
        raise ConfigError(f"In the namespace {namespace!r}, Airflow may not {', '.join(lacking)}. {RBAC_FIX}")


def remove_finished(
    backend: Kubernetes, store: Store, selector: dict[str, str], *, dry_run: bool
) -> list[str]:
    """Delete the pods with these labels whose attempts are over, and name them."""
    api = Api(backend.connect)
    labels = ",".join(f"{key}={manifest.label_value(value)}" for key, value in selector.items())

    def remove(pod: Json) -> str | None:
        reason, name = _why_unwanted(pod, backend, store), pod["metadata"]["name"]
        if reason and not dry_run:
            # Its calls no longer count, and without a kubelet only a grace of 0 removes it.
            api.delete_pod(name, 0 if fading(pod, node_is_dead=False) else None)
        return reason and f"pod {api.cluster.namespace}/{name} ({reason})"

    try:
        with ThreadPoolExecutor(8) as pool:
            return list(filter(None, pool.map(remove, api.list(PODS, labelSelector=labels)[0])))
    except Fault as fault:
        raise StagewiseError(f"Pods could not be cleared up: {fault}") from None


def _why_unwanted(pod: Json, backend: Kubernetes, store: Store) -> str | None:
    notes = pod["metadata"].get("annotations", {})
    if notes.get(manifest.STORE) != backend.store or manifest.ATTEMPT not in notes:
        return None  # Only its own store can say.
    attempt = AttemptRef.parse(notes[manifest.ATTEMPT])
    if store.stat(attempt.folder.plan) is None:
        return "its plan is gone"
    try:
        task = Task(store, attempt.folder, attempt.task)
        task.catch_up()
    except (NotFound, Damaged):
        return "its plan is gone"
    current = task.state.open_attempt
    return None if current and current.number == attempt.number else "its attempt is over"
