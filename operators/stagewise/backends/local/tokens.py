"""Google access tokens for `Local`'s machines, which have no metadata server to ask."""

from __future__ import annotations

import json
import os
import tempfile
import time
from contextlib import suppress
from datetime import timezone
from pathlib import Path
from typing import TypedDict

from stagewise_worker.common.errors import StagewiseError
from stagewise_worker.google.tokens import request_file

_RETRY_SECONDS = 1
_FAILURE_SECONDS = 15


class _Token(TypedDict, total=False):
    access_token: str
    expires_at: float
    error: str


def write_privately(path: Path, data: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(data)
    os.replace(draft, path)


class TokenFiles:
    """A machine gets a token only once it asks, so that a stage with no `gs://` URL needs no credentials."""

    def __init__(self) -> None:
        self._content: _Token = {}
        self._fetched = self._renew_at = 0.0
        self._written: dict[Path, _Token] = {}

    def keep_fresh(self, paths: list[Path]) -> None:
        self._written = {path: self._written[path] for path in paths if path in self._written}
        for path in paths:
            asked = os.path.exists(request_file(str(path)))
            if asked or path.exists():
                self.write(path, renew=asked)

    def write(self, path: Path, *, renew: bool = False) -> None:
        refused = renew and "access_token" in self._content and self._written.get(path) is self._content
        if time.time() >= (self._fetched + _RETRY_SECONDS if refused else self._renew_at):
            self._fetch()
        if self._content and self._written.get(path) is not self._content:
            with suppress(FileNotFoundError):  # The machine has gone.
                write_privately(path, json.dumps(self._content).encode())
                self._written[path] = self._content
                os.unlink(request_file(str(path)))

    def _fetch(self) -> None:
        from stagewise.storage.credentials import fresh_credentials

        now = self._fetched = time.time()
        self._renew_at = now + _FAILURE_SECONDS
        try:
            credentials = fresh_credentials(None)
        except StagewiseError as error:
            if not error.retryable and self._content.get("expires_at", 0) <= now:
                self._content = {"error": str(error)}
            return
        expiry = credentials.expiry
        expires_at = expiry.replace(tzinfo=timezone.utc).timestamp() if expiry else now + 600
        self._content = {"access_token": str(credentials.token), "expires_at": expires_at}
        # Early, so that the machines can outlast a long absence of the triggerer.
        self._renew_at = now + (expires_at - now) / 4
