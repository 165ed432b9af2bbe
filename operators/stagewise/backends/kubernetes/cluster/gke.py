"""Reaches a GKE cluster with a Google connection's credentials."""

from __future__ import annotations

import os
from typing import Any

from airflow.providers.google.cloud.hooks.kubernetes_engine import GKEClusterConnection
from google.api_core import exceptions
from google.auth.exceptions import RefreshError
from google.cloud.container_v1 import ClusterManagerClient

from stagewise.backends.kubernetes.cluster.api import Access
from stagewise.backends.kubernetes.cluster.facts import Cluster, NodePool
from stagewise.backends.kubernetes.config import GKE
from stagewise.storage.credentials import google_credentials
from stagewise_worker.common.errors import ConfigError

_BUILT_IN_GPUS = ("a2-", "a3-", "a4", "g2-", "g4-")


def connect(backend: GKE) -> Access:
    credentials = google_credentials(backend.gcp_conn_id, backend.impersonation_chain or ())
    found = _describe(backend, credentials)
    host = _host(found, backend.endpoint)
    connection = GKEClusterConnection(
        f"https://{host}",
        found.master_auth.cluster_ca_certificate,
        credentials,
        # A cluster without IP access gives this as its only endpoint. The cluster's CA does not sign for it.
        use_dns_endpoint=host == found.control_plane_endpoints_config.dns_endpoint_config.endpoint,
    )
    cluster = Cluster(
        backend.given_namespace or "default",
        {pool.name: _node_pool(pool) for pool in found.node_pools},
        makes_pools=found.autopilot.enabled or found.autoscaling.enable_node_autoprovisioning,
        autopilot=found.autopilot.enabled,
    )
    return Access(connection.get_conn().configuration, cluster)


def _describe(backend: GKE, credentials: Any) -> Any:
    name = f"projects/{backend.project}/locations/{backend.location}/clusters/{backend.cluster}"
    options = {"api_endpoint": os.environ.get("STAGEWISE_GOOGLE_ENDPOINT")}
    try:
        with ClusterManagerClient(
            credentials=credentials, transport="rest", client_options=options
        ) as clusters:
            return clusters.get_cluster(name=name, timeout=20, retry=None)
    except (exceptions.NotFound, exceptions.BadRequest) as error:
        raise ConfigError(
            f"There is no GKE cluster {name}. Check project=, location= and cluster= against "
            "`gcloud container clusters list`."
        ) from error
    except exceptions.Forbidden as error:
        raise ConfigError(
            f"Cannot look up {name}: {error.message} Grant Airflow's account roles/container.clusterViewer."
        ) from error
    except RefreshError as error:
        if error.retryable:
            raise
        raise ConfigError(
            f"Google refused the connection {backend.gcp_conn_id!r}: {error}. Renew its key."
        ) from error


def _host(found: Any, endpoint: str) -> str:
    endpoints = found.control_plane_endpoints_config
    host: str = {
        "public": found.endpoint,
        "private": endpoints.ip_endpoints_config.private_endpoint,
        "dns": endpoints.dns_endpoint_config.endpoint,
    }[endpoint]
    if not host:
        raise ConfigError(
            f'The cluster has no {endpoint} endpoint. Set endpoint= to "public", "private" or "dns".'
        )
    return host


def _node_pool(pool: Any) -> NodePool:
    return NodePool(
        spot=pool.config.spot,
        gpus=bool(pool.config.accelerators) or pool.config.machine_type.startswith(_BUILT_IN_GPUS),
        autoscales=pool.autoscaling.enabled,
        taints=tuple(taint.key for taint in pool.config.taints),
    )
