"""Reading from Secret Manager."""

from __future__ import annotations

import base64
import re

from stagewise_worker.common.errors import ConfigError, TemporaryError
from stagewise_worker.google.api import Api
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.metadata import Metadata

_NAME = re.compile(
    r"(?:projects/(?P<project>[^/]+)/secrets/)?(?P<secret>[\w-]{1,255})(?:/versions/(?P<version>[\w-]+))?",
    re.ASCII,
)
_PROJECT = re.compile(r"[a-z0-9][a-z0-9.:-]*")


def access_secret(name: str, project: str | None) -> str:
    """A secret's text. Raises `ConfigError` for a lasting fault, and `TemporaryError` if Google stays away."""
    path = _version_path(name, project)
    try:
        answer = Api("secretmanager").call("GET", f"/v1/{path}:access")
    except ApiError as error:
        if error.retryable:
            raise TemporaryError(f"Cannot read the secret {path}: {error}") from error
        raise ConfigError(f"Cannot read the secret {path}: {error} {_fix(error)}".rstrip()) from error
    try:
        return base64.b64decode(answer["payload"].get("data", "")).decode()
    except UnicodeDecodeError:
        raise ConfigError(f"The secret {path} is not UTF-8 text. Store it in base64.") from None


def _version_path(name: str, project: str | None) -> str:
    match = _NAME.fullmatch(name)
    if match is None:
        raise ConfigError(
            f"{name!r} is not the name of a secret. Give its id (letters, digits, - and _), "
            "or projects/PROJECT/secrets/ID, with /versions/VERSION if you want one."
        )
    project = match["project"] or project or Metadata().get("project/project-id")
    if not project or not _PROJECT.fullmatch(project):
        raise ConfigError(f"The secret {name!r} has no valid project. Write projects/PROJECT/secrets/ID.")
    return f"projects/{project}/secrets/{match['secret']}/versions/{match['version'] or 'latest'}"


def _fix(error: ApiError) -> str:
    return {
        400: "Enable that version, or name another.",
        403: "Grant the machine's service account roles/secretmanager.secretAccessor on it.",
        404: "Check the name and project, or make it with `gcloud secrets create`.",
    }.get(error.status or 0, "")
