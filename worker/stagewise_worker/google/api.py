"""Requests to one of Google's APIs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

from stagewise_worker.common.backoff import PATIENCE, retrying
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.tokens import Login, MachineLogin
from stagewise_worker.google.transport import TIMEOUT, Reply, Transport


def endpoint(service: str) -> str:
    """The base URL of `storage`, `compute`, `secretmanager` and so on."""
    variable = "STORAGE_EMULATOR_HOST" if service == "storage" else "STAGEWISE_GOOGLE_ENDPOINT"
    return os.environ.get(variable) or f"https://{service}.googleapis.com"


class Api:
    """Safe across threads and forks. Failures raise `ApiError`. Query values of None are left out."""

    def __init__(self, service: str, login: Login | None = None, *, timeout: float = TIMEOUT) -> None:
        self._login = login or MachineLogin()
        self._transport = Transport(endpoint(service), ca_bundle=self._login.ca_bundle)
        self._timeout = timeout

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Any = None,
        *,
        patience: float = PATIENCE,
    ) -> Any:
        """JSON in and out. Passing faults are retried, so the request must be safe to repeat."""
        data = None if body is None else json.dumps(body).encode()
        headers = {} if body is None else {"Content-Type": "application/json"}
        return retrying(lambda: self.send(method, path, query, data, headers).json(), patience)

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """One try, or two if the token turns out to have expired."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        target = f"{path}?{urlencode(given, quote_via=quote)}" if given else path

        def send_with(login: dict[str, str]) -> Reply:
            signed = {**(headers or {}), **login, "User-Agent": "stagewise"}
            return self._transport.send(method, target, signed, body, self._timeout)

        login = self._login.headers()
        try:
            return send_with(login)
        except ApiError as error:
            if error.status != 401:
                raise
        return send_with(self._login.headers(refused=login))
