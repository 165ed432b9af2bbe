"""A store in Cloud Storage, through Google's client and Airflow's connections."""

from __future__ import annotations

import http.client
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import google.auth
import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import impersonated_credentials
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud.storage import Blob, Client

from stagewise_worker.common.backoff import PATIENCE
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.transfers import CHUNK, ChunkReply, Download
from stagewise_worker.google.transport import TIMEOUT
from stagewise_worker.stores.bucket import BucketStore, Upload

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_DEFAULT_CONNECTION = "google_cloud_default"
_CONNECTIONS = 32
_BYTES = "application/octet-stream"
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


class GoogleClientStore(BucketStore):
    """Only the constructor looks up the connection, so the methods may run on any thread."""

    def __init__(
        self,
        url: str,
        gcp_conn_id: str | None = None,
        impersonation_chain: Sequence[str] = (),
        *,
        patience: float = PATIENCE,
        timeout: float = TIMEOUT,
    ) -> None:
        super().__init__(url, patience)
        self.credentials = google_credentials(gcp_conn_id, impersonation_chain)
        self._session = AuthorizedSession(self.credentials)  # type: ignore[no-untyped-call]
        for scheme in ("https://", "http://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
        client = Client(project=None, credentials=self.credentials, _http=self._session)
        # It would fetch the bucket in the background, for tracing, with a right that we do not ask for.
        client._bucket_metadata_cache = None
        self._bucket = client.bucket(self.bucket)
        self._timeout = timeout
        self._once: dict[str, Any] = {"timeout": timeout, "retry": None}

    def _describe(self, name: str) -> dict[str, Any]:
        blob = self._bucket.blob(name)
        with as_api_error():
            blob.reload(**self._once)
        return _resource(blob)

    def _list(self, prefix: str, delimiter: str | None, fields: str, token: str | None) -> dict[str, Any]:
        with as_api_error():
            listing = self._bucket.list_blobs(
                prefix=prefix, delimiter=delimiter, fields=fields, page_token=token, **self._once
            )
            items = [_resource(blob) for blob in next(listing.pages)]
        return {"items": items, "prefixes": listing.prefixes, "nextPageToken": listing.next_page_token}

    def _download(self, name: str, start: int, stop: int | None, generation: str | None) -> Download:
        # The client cannot hand over a stream, so a big object comes in pieces.
        wanted = CHUNK if stop is None else min(CHUNK, stop - start)
        blob = self._bucket.blob(name, generation=generation and int(generation))
        # `end` is inclusive, and the extra byte shows whether the object goes on.
        data = self._fetch(blob, start=start, end=start + wanted)
        piece = data[:wanted]
        return Download(
            io.BytesIO(piece), len(piece), str(blob.generation), blob.md5_hash, len(data) <= wanted
        )

    def _download_whole(self, name: str) -> Download:
        blob = self._bucket.blob(name)
        data = self._fetch(blob)
        return Download(io.BytesIO(data), len(data), str(blob.generation), blob.md5_hash)

    def _fetch(self, blob: Blob, **span: int) -> bytes:
        with as_api_error():
            return bytes(blob.download_as_bytes(raw_download=True, checksum=None, **span, **self._once))

    def _upload_whole(self, upload: Upload, data: bytes) -> str:
        blob, options = self._prepare(upload)
        with as_api_error():
            blob.upload_from_string(data, **options)
        return str(blob.generation)

    def _start_upload(self, upload: Upload) -> str:
        blob, options = self._prepare(upload)
        with as_api_error():
            return str(blob.create_resumable_upload_session(size=upload.size, **options))

    def _prepare(self, upload: Upload) -> tuple[Blob, dict[str, Any]]:
        blob = self._bucket.blob(upload.name)
        blob.metadata, blob.md5_hash = upload.metadata, upload.md5
        match = None if upload.if_generation is None else int(upload.if_generation)
        return blob, {"content_type": _BYTES, "checksum": None, "if_generation_match": match, **self._once}

    def _send_chunk(self, url: str, content_range: str, chunk: bytes) -> ChunkReply:
        headers = {"Content-Range": content_range}
        with as_api_error():
            reply = self._session.put(
                url, data=chunk, headers=headers, timeout=self._timeout, allow_redirects=False
            )
        if reply.status_code >= 400:
            raise ApiError.from_reply(reply.status_code, reply.content)
        return ChunkReply(reply.status_code, reply.headers.get("Range"), reply.content)

    def _remove(self, name: str) -> None:
        with as_api_error():
            self._bucket.delete_blob(name, **self._once)


def _resource(blob: Blob) -> dict[str, Any]:
    return {
        "name": blob.name,
        "generation": str(blob.generation),
        "size": blob.size,
        "updated": blob.updated.isoformat(),
        "md5Hash": blob.md5_hash,
        "crc32c": blob.crc32c,
        "contentEncoding": blob.content_encoding,
        "metadata": blob.metadata or {},
    }


@contextmanager
def as_api_error() -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        raise ApiError.from_reply(error.response.status_code, error.response.content) from None
    except _NO_ANSWER as error:
        # The library's message can quote an upload's URL, which is a credential.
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
