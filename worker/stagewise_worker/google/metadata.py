"""The metadata server of a Compute Engine VM or a GKE pod."""

from __future__ import annotations

import os

from stagewise_worker.common.backoff import PATIENCE, retrying
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.transport import TIMEOUT, Transport


class Metadata:
    """Keys are paths below `/computeMetadata/v1/`, such as `instance/name`."""

    def __init__(self) -> None:
        host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
        self._transport = Transport(host, direct=True)

    def get(self, key: str, patience: float = PATIENCE) -> str | None:
        """The value, or None if there is none. Retries, since GKE's refuses a pod in its first seconds."""
        return retrying(lambda: self.get_once(key), patience)

    def get_once(self, key: str) -> str | None:
        try:
            return self._fetch(key, TIMEOUT)[0]
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def wait_for(self, key: str, wanted: str) -> None:
        """Block until a key has a value. Raises `ApiError` if the key is absent or the server stays away."""
        value, etag = retrying(lambda: self._fetch(key, TIMEOUT))
        while value != wanted:
            # The tag makes the server report a change that came between two requests.
            watch = f"{key}?wait_for_change=true&timeout_sec=60&last_etag={etag}"
            value, etag = retrying(lambda: self._fetch(watch, 60 + TIMEOUT))  # noqa: B023

    def _fetch(self, key: str, timeout: float) -> tuple[str, str]:
        headers = {"Metadata-Flavor": "Google"}
        reply = self._transport.send("GET", f"/computeMetadata/v1/{key}", headers, None, timeout)
        return reply.read().decode(), reply.headers.get("ETag", "")
