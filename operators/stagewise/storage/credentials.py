"""Google credentials, from Airflow's connections."""

from __future__ import annotations

import http.client
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import certifi
import google.auth
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import impersonated_credentials
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from stagewise_worker.common.errors import ConfigError
from stagewise_worker.google.api import endpoint
from stagewise_worker.google.faults import ApiError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_DEFAULT_CONNECTION = "google_cloud_default"
_NO_ANSWER = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, TransportError)


def google_credentials(gcp_conn_id: str | None, impersonation_chain: Sequence[str] = ()) -> Credentials:
    """A connection's credentials. None means Airflow's default connection, or else the application's."""
    try:
        gcp_conn_id = gcp_conn_id or _default_connection()
        if gcp_conn_id is None:
            return _default_credentials(impersonation_chain)
        return _connection_credentials(gcp_conn_id, impersonation_chain)
    except DefaultCredentialsError as error:
        raise ConfigError(
            f"Found no Google credentials: {error} "
            "Run `gcloud auth application-default login`, or put a key in the Airflow connection."
        ) from error


def fresh_credentials(gcp_conn_id: str | None) -> Credentials:
    """With an access token that was issued just now."""
    credentials = google_credentials(gcp_conn_id)
    with as_api_error():
        credentials.refresh(Request())  # type: ignore[no-untyped-call]
    return credentials


def _default_connection() -> str | None:
    """Only a task or a trigger can ask Airflow. A notebook may still have the variable."""
    runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    if f"AIRFLOW_CONN_{_DEFAULT_CONNECTION.upper()}" in os.environ:
        return _DEFAULT_CONNECTION
    if getattr(runner, "SUPERVISOR_COMMS", None) is None:
        return None
    from airflow.sdk import Connection
    from airflow.sdk.exceptions import AirflowNotFoundException

    from stagewise.airflow_compat import confirm_missing

    try:
        Connection.get(_DEFAULT_CONNECTION)
    except AirflowNotFoundException:
        confirm_missing("connection", _DEFAULT_CONNECTION)
        return None
    return _DEFAULT_CONNECTION


def _connection_credentials(gcp_conn_id: str, impersonation_chain: Sequence[str]) -> Credentials:
    from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    from stagewise.airflow_compat import confirm_missing

    try:
        hook = GoogleBaseHook(gcp_conn_id=gcp_conn_id, impersonation_chain=list(impersonation_chain) or None)
    except AirflowNotFoundException as error:
        confirm_missing("connection", gcp_conn_id)
        raise ConfigError(
            f"The Airflow connection {gcp_conn_id!r} does not exist. "
            "Add it, with the type google_cloud_platform, or give another as gcp_conn_id."
        ) from error
    return hook.get_credentials()


def _default_credentials(impersonation_chain: Sequence[str]) -> Credentials:
    credentials, _ = google.auth.default(scopes=_SCOPES)
    if not impersonation_chain:
        return credentials
    *delegates, target = impersonation_chain
    return impersonated_credentials.Credentials(credentials, target, _SCOPES, delegates)  # type: ignore[no-untyped-call]


class ConnectionLogin:
    """Only the constructor looks up the connection, so `headers` may run on any thread."""

    def __init__(self, gcp_conn_id: str | None = None, impersonation_chain: Sequence[str] = ()) -> None:
        self.credentials = google_credentials(gcp_conn_id, impersonation_chain)
        # What `requests` trusts, and so Airflow's other tasks.
        self.ca_bundle: str | None = (
            os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE") or certifi.where()
        )
        self._request = Request()

    def headers(self, refused: dict[str, str] | None = None) -> dict[str, str]:
        headers: dict[str, str] = {}
        with as_api_error():
            if refused and refused.get("authorization") == f"Bearer {self.credentials.token}":
                self.credentials.refresh(self._request)  # type: ignore[no-untyped-call]
            self.credentials.before_request(self._request, "GET", endpoint("storage"), headers)  # type: ignore[no-untyped-call]
        return headers


@contextmanager
def as_api_error() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        raise ApiError.from_reply(error.response.status_code, error.response.content) from None
    except _NO_ANSWER as error:
        raise ApiError(f"No answer from Google Cloud ({type(error).__name__}).") from None
    except GoogleAuthError as error:
        if _is_passing(error):
            raise ApiError(f"Google gave no access token: {error}.") from error
        message = f"Google refused the credentials: {error}. Check the Airflow connection or your login."
        raise ApiError(message, 401) from error


def _is_passing(error: GoogleAuthError) -> bool:
    """`retryable` is not set for faults of the metadata server or of impersonation."""
    overloaded = re.search(r'"code": *(429|5\d\d)', str(error))
    return bool(error.retryable or overloaded or isinstance(error.__cause__, TransportError))
