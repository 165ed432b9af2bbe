"""Requests to Kubernetes, as plain JSON, through its dynamic client.

`CoreV1Api` takes 0.4 s to import, and its models refuse pods that the cluster takes, such as one with `cpu: 1`.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.dynamic import DynamicClient

from stagewise.backends.base import Json
from stagewise.backends.kubernetes.cluster.facts import Cluster
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.common.text import shorten

PODS = "/api/v1/namespaces/{namespace}/pods"
SECRETS = "/api/v1/namespaces/{namespace}/secrets"
EVENTS = "/api/v1/namespaces/{namespace}/events"
NODES = "/api/v1/nodes"
RBAC_FIX = (
    "Check that the namespace exists, and apply the RBAC manifest in stagewise's docs/kubernetes.md to it."
)
_CONNECTIONS = 16
"""Enough for a driver's watches and its requests."""
_TIMEOUT = 20
_WATCH_SECONDS = 45
_RECONNECT_SECONDS = 1


class ClusterError(Exception):
    """A request failed. Unless it is `retryable`, somebody must mend something, and the text says what."""

    def __init__(self, text: str, *, retryable: bool, status: int = 0, reason: str = "") -> None:
        super().__init__(text)
        self.retryable, self.status, self.reason = retryable, status, reason

    @property
    def is_full_quota(self) -> bool:
        return self.retryable and self.status == 403


def refusal(status: int, body: Json) -> ClusterError:
    """`body` is a Kubernetes `Status`."""
    message, reason = shorten(str(body.get("message", "")), 1500).rstrip(". \n"), body.get("reason", "")
    quota = status == 403 and ("exceeded quota" in message or "status unknown for quota" in message)
    if quota or status in (408, 409, 410, 429) or status >= 500:
        return ClusterError(f"{status}: {message}", retryable=True, status=status, reason=reason)
    text = f"Kubernetes refused a request with {status}: {message}. {_fix(status, message)}"
    return ClusterError(text, retryable=False, status=status, reason=reason)


def _fix(status: int, message: str) -> str:
    if status == 401:
        return "Renew the credentials in the Airflow connection."
    if status == 404:
        return "Create it, or correct namespace=."
    if " cannot " in message and " resource " in message:
        return RBAC_FIX
    if "serviceaccount" in message and "not found" in message:
        return "Create it, or correct service_account=."
    return "Change pod_template, or the stage's options, to suit."


@dataclass(frozen=True)
class Access:
    configuration: Configuration
    """It knows the address, the certificates and how to renew a token."""
    cluster: Cluster


class _Client(ApiClient):
    def __init__(self, access: Access) -> None:
        # The callers decide what to try again, and when.
        access.configuration.retries, access.configuration.connection_pool_maxsize = False, _CONNECTIONS
        super().__init__(access.configuration)
        self.user_agent, self.cluster = "stagewise", access.cluster
        # Without discovery, which costs requests: the paths are known.
        self._dynamic = DynamicClient(self, discoverer=lambda *_: None)  # type: ignore[no-untyped-call]

    def update_params_for_auth(self, headers: dict[str, str], *others: Any, **options: Any) -> None:
        super().update_params_for_auth(headers, *others, **options)
        # A token from a file may end in a line break, and the error for such a header would quote it.
        if token := headers.pop("authorization", None):
            headers["authorization"] = " ".join(token.split())

    def send(self, method: str, path: str, body: Json | None, query: Json, timeout: float) -> Any:
        path, limits = path.format(namespace=self.cluster.namespace), (10, timeout)
        return self._dynamic.request(
            method, path, body, query_params=[*query.items()], serialize=False, _request_timeout=limits
        )


class Api:
    """It connects on first use, and again when its credentials are refused. Any thread may use it."""

    def __init__(self, connect: Callable[[], Access]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._client: _Client | None = None
        self._connected = 0.0

    @property
    def cluster(self) -> Cluster:
        return (self._client or self._renew(None)).cluster

    def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        with self._open(method, path, body, query) as response:
            answer: Json = json.loads(response.data)
        return answer

    def find(self, method: str, path: str, body: Json | None = None) -> Json | None:
        """As `call`, with None for an object that does not exist."""
        try:
            return self.call(method, path, body)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def text(self, path: str, **query: Any) -> str:
        with self._open("GET", path, None, query) as response:
            return str(response.data.decode(errors="replace"))

    def list(self, path: str, **query: Any) -> tuple[list[Json], str]:
        """Every object, and the version to watch from."""
        page = self.call("GET", path, limit=500, **query)
        items = page["items"]
        while token := page["metadata"].get("continue"):
            page = self.call("GET", path, None, limit=500, **query, **{"continue": token})
            items += page["items"]
        return items, page["metadata"]["resourceVersion"]

    def watch(self, path: str, version: str, **query: Any) -> Iterator[tuple[str, Json]]:
        """Changes, until the server ends the watch. One that outlives that time has gone silent, and fails."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        with self._open(
            "GET", path, None, query | {"resourceVersion": version}, _WATCH_SECONDS + 10
        ) as response:
            for line in response:
                change = json.loads(line)
                if change["type"] == "ERROR":
                    raise refusal(change["object"].get("code", 500), change["object"])
                yield change["type"], change["object"]

    def delete_pod(self, name: str, grace: int | None = None, **preconditions: str) -> Json | None:
        options = {"gracePeriodSeconds": grace, "preconditions": preconditions}
        return self.find("DELETE", f"{PODS}/{name}", options)

    @contextmanager
    def _open(
        self, method: str, path: str, body: Json | None, query: Json, timeout: float = _TIMEOUT
    ) -> Iterator[Any]:
        with _as_cluster_error():
            client = self._client or self._renew(None)
            try:
                response = client.send(method, path, body, query, timeout)
            except ApiException as error:
                if error.status != 401:
                    raise
                response = self._renew(client).send(method, path, body, query, timeout)
            try:
                yield response
            finally:
                response.close()  # One that was read to its end has given its connection back by now.
                response.release_conn()

    def _renew(self, refused: _Client | None) -> _Client:
        with self._lock, _as_cluster_error():
            stale = self._client is refused and time.monotonic() - self._connected >= _RECONNECT_SECONDS
            if self._client is None or stale:
                self._client, self._connected = _Client(self._connect()), time.monotonic()
            return self._client


def _status(data: str) -> Json:
    """A proxy's error page is not JSON."""
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {"message": data}


@contextmanager
def _as_cluster_error() -> Iterator[None]:
    try:
        yield
    except ClusterError:
        raise
    except ConfigError as error:
        raise ClusterError(str(error), retryable=False) from error
    except Exception as error:  # Sockets, cut-off JSON, and whatever a credential plugin raises.
        if isinstance(error, ApiException) and error.status:
            raise refusal(error.status, _status(error.body or "")) from None
        said = " ".join(str(error.reason if isinstance(error, ApiException) else error).split())
        if "CERTIFICATE_VERIFY_FAILED" in said:
            text = f"The cluster's certificate is not trusted: {said}. Correct the connection's kubeconfig."
            raise ClusterError(text, retryable=False) from error
        raise ClusterError(f"{type(error).__name__}: {said}", retryable=True) from error
