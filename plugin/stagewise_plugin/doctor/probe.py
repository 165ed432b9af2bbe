"""The doctor's call. It travels as source, so it must run on any Python that the worker does."""

from __future__ import annotations

import sys

GREETING = "The doctor's call is running."


def probe(ends_itself: bool) -> dict[str, object]:
    from stagewise import current

    print(GREETING)
    return {
        "machine": current().machine,
        "python": "{}.{}".format(*sys.version_info),
        "may_delete": _may_delete_itself() if ends_itself else None,
    }


def _may_delete_itself() -> bool | None:
    from stagewise_worker.google.api import Api
    from stagewise_worker.google.faults import ApiError
    from stagewise_worker.google.metadata import Metadata

    metadata, permission = Metadata(), "compute.instances.delete"
    project, zone, name = (
        str(metadata.get(key)) for key in ("project/project-id", "instance/zone", "instance/name")
    )
    path = (
        f"/compute/v1/projects/{project}/zones/{zone.rpartition('/')[2]}/instances/{name}/testIamPermissions"
    )
    try:
        answer = Api("compute").call("POST", path, body={"permissions": [permission]})
    except ApiError:
        return None
    return permission in answer.get("permissions", ())
