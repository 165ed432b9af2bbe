"""Zone operations, kept as the JSON that the service sends."""

import itertools
from http import HTTPStatus

from .catalog import API
from .errors import OPERATION_ERRORS, not_found
from .timeline import timestamp


class Operations:
    def __init__(self, root, timeline):
        self._root, self._timeline = root, timeline
        self._ids = itertools.count(7_000_000_000_000_000_001)
        self.by_path = {}

    def begin(self, zone, kind, vm=None, *, prefix="operation", **fields):
        number, now = next(self._ids), self._timeline.now()
        name = f"{prefix}-{int(now * 1000)}-{number:x}"
        path = f"{self._root}/zones/{zone}/operations/{name}"
        operation = {"kind": "compute#operation", "id": str(number), "name": name, "selfLink": API + path}
        operation |= {"zone": f"{API}{self._root}/zones/{zone}", "operationType": kind, "status": "RUNNING"}
        operation |= {"progress": 0, "insertTime": timestamp(now), "startTime": timestamp(now)}
        operation |= (
            {"targetLink": API + vm.path, "targetId": str(vm.id)} if vm else {"targetLink": API + self._root}
        )
        self.by_path[path] = operation | fields
        return self.by_path[path]

    def finish(self, operation, *errors):
        operation |= {"status": "DONE", "progress": 100, "endTime": timestamp(self._timeline.now())}
        if errors:
            status = HTTPStatus(OPERATION_ERRORS[errors[-1]["code"]][0])
            operation |= {"httpErrorStatusCode": status.value, "httpErrorMessage": status.phrase.upper()}
            operation["error"] = {"errors": list(errors)}

    def system_event(self, vm, event):
        self.finish(
            self.begin(vm.zone, f"compute.instances.{event}", vm, prefix="systemevent", user="system")
        )

    def get(self, path):
        if path not in self.by_path:
            raise not_found(path)
        return self.by_path[path]

    def in_zone(self, zone):
        return [operation for operation in self.by_path.values() if operation["zone"].endswith(f"/{zone}")]
