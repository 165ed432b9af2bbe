"""The API's methods, each answering a call that has already been authorised and checked."""

import base64
from dataclasses import dataclass
from functools import partial

from tests.support.simulators.server import ApiError

from .bulk import permissions_for
from .catalog import API, GPUS_BY_ZONE
from .discovery import description_of
from .errors import forbidden, invalid, not_found, not_ready
from .listing import page_of
from .rules import check_labels, checked_metadata
from .vm import new_fingerprint


@dataclass
class Call:
    method: str
    path: str
    """The resource or collection that is called, such as `projects/P/zones/Z/instances/NAME`."""
    parameters: dict
    body: dict
    principal: str


def check_fingerprint(given, current):
    if base64.b64decode(given or "", altchars="-_") != base64.b64decode(current, altchars="-_"):
        message = "Supplied fingerprint does not match the current fingerprint."
        raise ApiError(412, "conditionNotMet", message)


class Methods:
    def __init__(self, compute):
        self._compute = compute
        self._catalog, self._fleet, self._operations = compute.catalog, compute.fleet, compute.operations
        catalogued = (
            "zones machineTypes acceleratorTypes images subnetworks instanceTemplates regionInstanceTemplates"
        )
        self.handlers = {f"{collection}.get": self._get_catalogued for collection in catalogued.split()} | {
            "images.getFromFamily": self._get_catalogued,
            "machineTypes.list": partial(self._list_catalogued, "MachineType"),
            "acceleratorTypes.list": partial(self._list_catalogued, "AcceleratorType"),
            "regions.get": self._get_region,
            "disks.get": self._get_disk,
            "disks.list": self._list_disks,
            "zoneOperations.get": lambda call: self._operations.get(call.path),
            "zoneOperations.list": self._list_operations,
            "zoneOperations.wait": self._wait,
            "instances.bulkInsert": self._bulk_insert,
            "instances.get": lambda call: self._fleet.get(call.path).resource(),
            "instances.list": self._list_instances,
            "instances.aggregatedList": self._aggregated_list,
            "instances.delete": self._delete,
            "instances.start": self._start,
            "instances.stop": self._stop,
            "instances.setMetadata": self._set_metadata,
            "instances.setLabels": self._set_labels,
            "instances.getSerialPortOutput": self._serial_port,
            "instances.testIamPermissions": self._test_permissions,
        }

    def _listed(self, schema, call, resources):
        page, onward = page_of(resources, schema, call.parameters, self._compute.page_size)
        kind = description_of(call.method)["response"]["$ref"]
        return {"kind": f"compute#{kind[0].lower()}{kind[1:]}"} | ({"items": page} if page else {}) | onward

    def _get_catalogued(self, call):
        return self._catalog.get(call.path)

    def _list_catalogued(self, schema, call):
        return self._listed(schema, call, self._catalog.under(call.path))

    def _get_region(self, call):
        return self._catalog.get(call.path) | {
            "quotas": self._compute.supply.quotas(call.parameters["region"])
        }

    def _get_disk(self, call):
        if call.path not in self._fleet.disks:
            raise not_found(call.path)
        return self._fleet.disks[call.path]

    def _list_disks(self, call):
        disks = [disk for path, disk in self._fleet.disks.items() if path.startswith(call.path)]
        return self._listed("Disk", call, disks)

    def _list_operations(self, call):
        return self._listed("Operation", call, self._operations.in_zone(call.parameters["zone"]))

    def _wait(self, call):
        operation = self._operations.get(call.path)
        self._compute.timeline.wait_for(lambda: operation["status"] == "DONE", self._compute.timings.wait)
        return operation

    def _bulk_insert(self, call):
        blueprint = self._compute.inserts.blueprint(call.parameters["zone"], call.body)
        for permission in permissions_for(call.body, blueprint):
            if not self._compute.tokens.holds(call.principal, permission):
                raise forbidden(permission, self._catalog.root)
        return self._compute.inserts.begin(call.body, blueprint)

    def _list_instances(self, call):
        vms = [vm.resource() for vm in self._fleet.vms.values() if vm.zone == call.parameters["zone"]]
        return self._listed("Instance", call, vms)

    def _aggregated_list(self, call):
        unreachable = self._compute.unreachable_zones
        vms = [vm.resource() for vm in self._fleet.vms.values() if vm.zone not in unreachable]
        page, onward = page_of(vms, "Instance", call.parameters, self._compute.page_size, aggregated=True)
        items = {}
        for zone in (zone for zone in GPUS_BY_ZONE if zone not in unreachable):
            found = [vm for vm in page if vm["zone"].endswith(f"/{zone}")]
            warning = {
                "code": "NO_RESULTS_ON_PAGE",
                "message": f"There are no results for scope 'zones/{zone}'.",
            }
            items[f"zones/{zone}"] = {"instances": found} if found else {"warning": warning}
        missing = {"unreachables": [f"zones/{zone}" for zone in sorted(unreachable)]} if unreachable else {}
        return {"kind": "compute#instanceAggregatedList", "items": items} | missing | onward

    def _begin(self, call, vm):
        return self._operations.begin(vm.zone, call.method.partition(".")[2], vm)

    def _end(self, call, vm, delete):
        operation = self._begin(call, vm)
        self._fleet.end(vm, call.principal, delete=delete, then=partial(self._operations.finish, operation))
        return operation

    def _delete(self, call):
        return self._end(call, self._fleet.get(call.path), delete=True)

    def _stop(self, call):
        vm = self._fleet.get(call.path)
        if "discardLocalSsd" not in call.parameters and any(
            d["type"] == "SCRATCH" for d in vm.disks.values()
        ):
            raise invalid("VM has a Local SSD attached but an undefined value for `discard-local-ssd`.")
        return self._end(call, vm, delete=False)

    def _start(self, call):
        vm = self._fleet.get(call.path)
        self._fleet.check_settled(vm)
        operation = self._begin(call, vm)
        self._fleet.start(vm, operation)
        return operation

    def _update(self, call, vm, values, replacement):
        """The new values show only when the operation is done."""

        def apply():
            values.update(replacement)
            for key in values.keys() - replacement.keys():
                del values[key]
            self._operations.finish(operation)

        operation = self._begin(call, vm)
        self._compute.timeline.after(self._compute.timings.update, apply)
        return operation

    def _set_metadata(self, call):
        vm, items = self._fleet.get(call.path), checked_metadata(call.body, "resource.items")
        check_fingerprint(call.body.get("fingerprint"), vm.metadata_fingerprint)
        vm.metadata_fingerprint = new_fingerprint()
        return self._update(call, vm, vm.metadata, items)

    def _set_labels(self, call):
        vm, labels = self._fleet.get(call.path), call.body.get("labels") or {}
        check_labels(labels, "resource.labels")
        check_fingerprint(call.body.get("labelFingerprint"), vm.label_fingerprint)
        vm.label_fingerprint = new_fingerprint()
        return self._update(call, vm, vm.labels, labels)

    def _test_permissions(self, call):
        self._fleet.get(call.path)
        held = [name for name in call.body["permissions"] if self._compute.tokens.holds(call.principal, name)]
        return {"permissions": held} if held else {}

    def _serial_port(self, call):
        vm = self._fleet.get(call.path)
        if vm.status not in ("RUNNING", "STOPPING"):
            raise not_ready(vm.path)
        output = {"contents": "", "start": "0", "next": "0"}
        if call.parameters.get("port", 1) == 1:
            output = vm.console.read(call.parameters.get("start", 0))
        return {"kind": "compute#serialPortOutput", "selfLink": f"{API}{vm.path}/serialPort"} | output
