"""Requests to Kubernetes, as plain JSON: the client's models cost many times more CPU to build than to fetch."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import urllib3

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
CONNECTIONS = 16
"""Enough for a driver's watches and its requests."""
_TIMEOUT = 20
_WATCH_SECONDS = 45
_RECONNECT_SECONDS = 1


class Fault(Exception):
    """A request failed. Unless it is `passing`, somebody must mend something, and the text says what."""

    def __init__(self, text: str, *, passing: bool, status: int = 0, reason: str = "") -> None:
        super().__init__(text)
        self.passing, self.status, self.reason = passing, status, reason

    @property
    def is_full_quota(self) -> bool:
        return self.passing and self.status == 403


def refusal(status: int, body: Json) -> Fault:
    """`body` is a Kubernetes `Status`."""
    message, reason = shorten(str(body.get("message", "")), 1500).rstrip(". \n"), body.get("reason", "")
    quota = status == 403 and ("exceeded quota" in message or "status unknown for quota" in message)
    if quota or status in (408, 409, 410, 429) or status >= 500:
        return Fault(f"{status}: {message}", passing=True, status=status, reason=reason)
    text = f"Kubernetes refused a request with {status}: {message}. {_fix(status, message)}"
    return Fault(text, passing=False, status=status, reason=reason)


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
    client: Any
    """A hook's `ApiClient`, which knows the address, the certificates and how to renew a token."""
    cluster: Cluster


class Api:
    """It connects on first use, and again when its credentials are refused. Any thread may use it."""

    def __init__(self, connect: Callable[[], Access]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._access: Access | None = None
        self._connected = 0.0

    @property
    def cluster(self) -> Cluster:
        return (self._access or self._renew(None)).cluster

    def call(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        with self._open(method, path, body, query) as response:
            answer: Json = json.loads(response.data)
        return answer

    def find(self, method: str, path: str, body: Json | None = None) -> Json | None:
        """As `call`, with None for an object that does not exist."""
        try:
            return self.call(method, path, body)
        except Fault as fault:
            if fault.status == 404:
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
        with _as_fault():
            access = self._access or self._renew(None)
            response = _send(access, method, path, body, query, timeout)
            if response.status == 401:
                response.drain_conn()
                response = _send(self._renew(access), method, path, body, query, timeout)
            try:
                if response.status >= 300:
                    raise refusal(response.status, _status(response.data))
                yield response
            except BaseException:
                response.close()
                raise
            finally:
                response.release_conn()

    def _renew(self, refused: Access | None) -> Access:
        with self._lock, _as_fault():
            stale = self._access is refused and time.monotonic() - self._connected >= _RECONNECT_SECONDS
            if self._access is None or stale:
                self._access, self._connected = self._connect(), time.monotonic()
            return self._access


def _send(access: Access, method: str, path: str, body: Json | None, query: Json, timeout: float) -> Any:
    configuration = access.client.configuration
    # A token from a file may end in a line break, and the error for such a header would quote it.
    headers = {
        auth["key"]: " ".join(auth["value"].split())
        for auth in configuration.auth_settings().values()
        if auth["value"]
    }
    return access.client.rest_client.pool_manager.request(
        method,
        f"{configuration.host.rstrip('/')}{path.format(namespace=access.cluster.namespace)}?{urlencode(query)}",
        body=None if body is None else json.dumps(body).encode(),
        headers={**headers, "Content-Type": "application/json", "User-Agent": "stagewise"},
        timeout=urllib3.Timeout(connect=10, read=timeout),
        retries=False,
        preload_content=False,
    )


def _status(data: bytes) -> Json:
    """A proxy's error page is not JSON."""
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        return {"message": data.decode(errors="replace")}


@contextmanager
def _as_fault() -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except ConfigError as error:
        raise Fault(str(error), passing=False) from error
    except Exception as error:  # Sockets, cut-off JSON, and whatever a credential plugin raises.
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            text = f"The cluster's certificate is not trusted: {error}. Correct the connection's kubeconfig."
            raise Fault(text, passing=False) from error
        raise Fault(f"{type(error).__name__}: {error}", passing=True) from error
