"""Reaches a cluster through the cncf-kubernetes provider's hook and connections."""

from __future__ import annotations

import yaml  # type: ignore[import-untyped]
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.sdk.exceptions import AirflowException, AirflowNotFoundException
from kubernetes import client, config

from stagewise.airflow_compat import confirm_missing
from stagewise.backends.kubernetes.cluster.api import Access
from stagewise.backends.kubernetes.cluster.facts import Cluster
from stagewise_worker.common.errors import ConfigError


def connect(conn_id: str, namespace: str | None) -> Access:
    # Without a configuration of its own, the hook shares one with every other cluster in the process.
    configuration = client.Configuration()
    hook = KubernetesHook(conn_id=conn_id, client_configuration=configuration)
    try:
        # For want of its default connection, the hook would reach whatever cluster is at hand.
        if conn_id == hook.default_conn_name and not hook.get_connection(conn_id).conn_type:
            confirm_missing("connection", conn_id)
        loaded = hook.api_client.configuration
        if hook.is_in_cluster:  # The hook leaves a given configuration empty for `in_cluster`.
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
            loaded = configuration
    except AirflowNotFoundException as error:
        confirm_missing("connection", conn_id)
        raise ConfigError(
            f"The Airflow connection {conn_id!r} does not exist. "
            "Add it, with the type kubernetes, or give another as kubernetes_conn_id."
        ) from error
    except config.ConfigException as error:
        raise ConfigError(
            f"The Airflow connection {conn_id!r} leads to no cluster: {error} "
            "Give it a kube_config, a kube_config_path or in_cluster."
        ) from error
    except (yaml.YAMLError, TypeError, AttributeError) as error:
        # The error is not quoted, since it may hold a part of the file.
        raise ConfigError(
            f"The Airflow connection {conn_id!r} does not hold a valid kubeconfig ({type(error).__name__}). "
            "Give a file's text as kube_config, or its path as kube_config_path."
        ) from None
    except AirflowException as error:
        if "mutually exclusive" not in str(error):
            raise
        raise ConfigError(
            f"The Airflow connection {conn_id!r} has more than one of in_cluster, kube_config and "
            "kube_config_path. Keep one."
        ) from error
    return Access(loaded, Cluster(namespace or hook.get_namespace() or "default"))
