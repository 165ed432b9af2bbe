"""Secret Manager's call that reads a version of a secret."""

import base64

import google_crc32c

from tests.support.simulators.server import ApiError


class SecretManager:
    def __init__(self, tokens):
        self.tokens = tokens
        self._versions = {}

    def add(self, name, value, *, project="acme", enabled=True):
        """Add a version, numbered from 1, whose value is text or bytes."""
        data = value.encode() if isinstance(value, str) else value
        self._versions.setdefault((project, name), []).append((data, enabled))

    def routes(self):
        return [("GET", "/v1/projects/([^/]+)/secrets/([^/]+)/versions/([^/:]+):access", self._access)]

    def _access(self, request, project, name, version):
        secret = f"projects/{project}/secrets/{name}"
        self.tokens.check(request, "secretmanager.versions.access", secret)
        versions = self._versions.get((project, name))
        if not versions:
            raise ApiError(404, "notFound", f"Secret [{secret}] not found or has no versions.")
        number = len(versions) if version == "latest" else int(version) if version.isdigit() else 0
        path = f"{secret}/versions/{number}"
        if not 1 <= number <= len(versions):
            raise ApiError(404, "notFound", f"Secret Version [{path}] not found.")
        data, enabled = versions[number - 1]
        if not enabled:
            raise ApiError(400, "failedPrecondition", f"Secret Version [{path}] is in DISABLED state.")
        payload = {"data": base64.b64encode(data).decode(), "dataCrc32c": str(google_crc32c.value(data))}
        return {"name": path, "payload": payload}
