"""Checks of the arguments that go into a pod, `pod_template` above all."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from stagewise import checks
from stagewise.backends.base import Json
from stagewise_worker.common.errors import ConfigError

PREFIX = "stagewise/"
LABEL_VALUE = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_NAME = "[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_PODS_OWN = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"}
_LISTS = ("containers", "initContainers", "volumes", "tolerations", "env", "volumeMounts")
_DICTS = ("labels", "annotations", "nodeSelector", "affinity", "securityContext", "resources")

object_name = checks.like(_NAME, "a Kubernetes name, of lower-case letters, digits and dashes")
labels = checks.labels_like(
    f"(?!{PREFIX})({_NAME}/)?{LABEL_VALUE}",
    f"({LABEL_VALUE})?",
    f"Kubernetes labels, of up to 63 letters, digits and -_. each, and not under {PREFIX}",
)


def pod_template(name: str, value: Any) -> Json | str:
    """A manifest as plain JSON, or the path of one, which is not read yet."""
    if isinstance(value, (str, os.PathLike)):
        return checks.text(name, value)
    if type(value).__name__ == "V1Pod":
        from kubernetes.client import ApiClient

        value = ApiClient().sanitize_for_serialization(value)  # type: ignore[no-untyped-call]
    return _manifest(name, value)


def load(template: Json | str | None) -> Json:
    if not isinstance(template, str):
        return template or {}
    import yaml  # type: ignore[import-untyped]

    try:
        with open(_located(template), encoding="utf-8") as file:
            return _manifest(f"pod_template {template}", yaml.safe_load(file))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise ConfigError(
            f"Cannot read pod_template: {error}. Give a YAML file by its absolute path, or from the DAG folder."
        ) from None


def first_container(template: Json) -> Json:
    container: Json = (template.get("spec", {}).get("containers") or [{}])[0]
    return container


def containers(template: Json) -> list[Json]:
    spec = template.get("spec", {})
    return [*spec.get("containers", ()), *spec.get("initContainers", ())]


def lasting_mounts(template: Json) -> list[str]:
    """Where our container has volumes that are not the pod's own."""
    volumes = template.get("spec", {}).get("volumes", ())
    own = {volume.get("name") for volume in volumes if volume.keys() & _PODS_OWN}
    mounts = first_container(template).get("volumeMounts", ())
    return [mount["mountPath"] for mount in mounts if "mountPath" in mount and mount.get("name") not in own]


def _located(path: str) -> str:
    if os.path.isabs(path := os.path.expanduser(path)):
        return path
    from airflow.sdk.configuration import conf

    return os.path.join(conf.get("core", "dags_folder") or "", path)


def _manifest(name: str, value: Any) -> Json:
    # The value is never quoted, since it may hold a password.
    shape = 'a Pod manifest, such as {"spec": {"containers": [{"name": "main"}]}}'
    if not isinstance(value, Mapping) or value.get("kind") not in (None, "Pod"):
        raise ConfigError(f"{name} is not valid: give {shape}, a V1Pod, or the path of a YAML file.")
    if unknown := sorted(map(str, value.keys() - {"apiVersion", "kind", "metadata", "spec", "status"})):
        raise ConfigError(f"{name} has {unknown[0]!r} at its top level. Give {shape}.")
    try:
        manifest: Json = json.loads(json.dumps(value), object_hook=_without_nulls)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must hold only dicts, lists, text and numbers: {error}.") from None
    if not all(isinstance(manifest.get(part, {}), dict) for part in ("metadata", "spec")):
        raise ConfigError(f"{name} needs dicts as its metadata and spec. Give {shape}.")
    _check_shapes(name, "metadata", manifest.get("metadata", {}))
    _check_shapes(name, "spec", manifest.get("spec", {}))
    _check_shapes(name, "spec.containers[0]", first_container(manifest))
    return manifest


def _check_shapes(name: str, place: str, fields: Json) -> None:
    """Of the fields that are read here. The cluster judges the rest."""
    for key, value in fields.items():
        if key in _LISTS and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise ConfigError(f"{name} needs a list of dicts as {place}.{key}.")
        if key in _DICTS and not isinstance(value, dict):
            raise ConfigError(f"{name} needs a dict as {place}.{key}.")
        if key == "terminationGracePeriodSeconds" and not isinstance(value, int):
            raise ConfigError(f"{name} needs a whole number as {place}.{key}.")


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
