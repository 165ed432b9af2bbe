"""The machine's access token, from the metadata server or from a file that Airflow keeps fresh."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.metadata import Metadata

TOKEN_FILE_VARIABLE = "STAGEWISE_TOKEN_FILE"
"""Names a JSON file with `access_token` and `expires_at`, in seconds since 1970, or with `error`."""

_MARGIN = 120.0


def request_file(token_file: str) -> str:
    """Creating this file asks Airflow for a new token."""
    return token_file + ".wanted"


class Login(Protocol):
    """Whom requests are made as."""

    ca_bundle: str | None
    """The certificates to trust in place of the system's."""

    def headers(self, refused: dict[str, str] | None = None) -> dict[str, str]:
        """What authorises a request, with another token than that in `refused`. Raises `ApiError`."""


class MachineLogin:
    """It has no lock, which a fork could inherit held. At worst, two threads both fetch a token."""

    ca_bundle: str | None = None

    def __init__(self) -> None:
        self._file = os.environ.get(TOKEN_FILE_VARIABLE)
        self._metadata = Metadata()
        self._cached: tuple[dict[str, str], float] = ({}, 0.0)

    def headers(self, refused: dict[str, str] | None = None) -> dict[str, str]:
        headers, renew_at = self._cached
        if time.time() >= renew_at or headers == refused:
            headers = self._fetch()
        if headers == refused:
            if self._file:
                _ask_for_token(self._file)
            source = self._file or "the metadata server"
            raise ApiError(f"The access token was refused, and {source} has no newer one yet.")
        return headers

    def _fetch(self) -> dict[str, str]:
        token, lifetime = _read_file(self._file) if self._file else self._ask_metadata()
        headers = {"Authorization": f"Bearer {token}"}
        # A token can arrive nearly spent, and must not then be fetched again for every request.
        self._cached = (headers, time.time() + max(lifetime - _MARGIN, lifetime / 2))
        return headers

    def _ask_metadata(self) -> tuple[str, float]:
        try:
            text = self._metadata.get_once("instance/service-accounts/default/token")
        except ApiError as error:
            message = f"The metadata server gave no access token. {error}"
            raise ApiError(message, error.status if error.retryable else 401) from error
        if text is None:
            raise ApiError(
                "This machine has no Google service account. "
                "Give the VM one, or set up Workload Identity for the pod.",
                status=401,
            )
        answer = json.loads(text)
        return answer["access_token"], float(answer["expires_in"])


def _ask_for_token(path: str) -> None:
    with suppress(OSError):
        Path(request_file(path)).touch()


def _read_file(path: str) -> tuple[str, float]:
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        if "error" in content:
            raise ApiError(f"Airflow has no Google access token for this machine. {content['error']}", 401)
        return content["access_token"], float(content["expires_at"]) - time.time()
    except (OSError, ValueError, LookupError, TypeError) as error:
        _ask_for_token(path)
        # Passing, since its writer may be about to supply it. The cause could quote the token.
        raise ApiError(f"Cannot read an access token from {path} ({type(error).__name__}).") from None
