"""`doctor` runs this on a VM, which must be able to delete itself when Airflow is away."""

from stagewise_worker.google.api import Api
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.metadata import Metadata

permission = "compute.instances.delete"
project, zone, name = (
    str(Metadata().get(key)) for key in ("project/project-id", "instance/zone", "instance/name")
)
path = f"/compute/v1/projects/{project}/zones/{zone.rpartition('/')[2]}/instances/{name}/testIamPermissions"
try:
    answer = Api("compute").call("POST", path, body={"permissions": [permission]})
    finding: object = permission in answer.get("permissions", ())
except ApiError:
    finding = None
