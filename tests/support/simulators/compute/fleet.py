"""The life of VMs: from provisioning to running, stopping and deletion. Callers hold the timeline's lock."""

import threading

from .catalog import API
from .errors import not_found, not_ready, operation_error
from .rules import run_seconds, seconds_of
from .timeline import timestamp

STARTING = ("PROVISIONING", "STAGING")


class Fleet:
    def __init__(self, timeline, timings, operations, supply, hypervisor, on_boot):
        self._timeline, self._timings = timeline, timings
        self._operations, self._supply = operations, supply
        self._hypervisor, self._on_boot = hypervisor, on_boot
        self.vms = {}
        self.disks = {}
        self.history = []

    def get(self, path):
        """Find a VM by a path that ends in its name or its id."""
        folder, _, name = path.rpartition("/")
        by_id = (vm for vm in self.vms.values() if str(vm.id) == name and vm.path.startswith(f"{folder}/"))
        if vm := next(by_id, None) if name.isdigit() else self.vms.get(path):
            return vm
        raise not_found(path)

    def create(self, vm):
        """Begin to provision `vm`, or return the operation's error."""
        for path in [vm.path, *vm.disks]:
            if path in self.vms or path in self.disks:
                return operation_error("RESOURCE_ALREADY_EXISTS", path)
        if error := self._supply.take(vm):
            return error
        self.add(vm)
        self._timeline.after(self._timings.create / 2, self._stage, vm)
        self._timeline.after(self._timings.create, self.boot, vm)
        return None

    def add(self, vm):
        self.vms[vm.path] = vm
        self.history.append(vm)
        for path, disk in vm.disks.items():
            if disk["type"] != "SCRATCH":
                self.disks[path] = _disk_resource(path, disk, vm)

    def _stage(self, vm):
        if vm.status == "PROVISIONING":
            vm.status = "STAGING"

    def boot(self, vm):
        if vm.status not in STARTING:
            return
        vm.status, vm.started_at, vm.off = "RUNNING", self._timeline.now(), threading.Event()
        vm.boots += 1
        scheduling = vm.properties["scheduling"]
        if (limit := run_seconds(scheduling, vm.started_at)) is not None:
            limit *= self._timings.scale if "maxRunDuration" in scheduling else 1
            vm.deadline = vm.started_at + limit
            self._later_in_this_boot(vm, limit, self._reach_time_limit)
        if self._hypervisor:
            boot = vm.boots
            self._hypervisor.boot(
                vm, lambda: self._timeline.after(0, self._if_running, vm, boot, self.power_off)
            )
        if self._on_boot:
            threading.Thread(target=self._timeline.guarded, args=(self._on_boot, vm), daemon=True).start()

    def start(self, vm, operation):
        if vm.status == "TERMINATED":
            if error := self._supply.take(vm):
                self._timeline.after(self._timings.start, self._operations.finish, operation, error)
                return
            vm.status = "STAGING"
            self._timeline.after(self._timings.start, self.boot, vm)
        self._timeline.after(self._timings.start, self._operations.finish, operation)

    def check_settled(self, vm):
        if vm.status == "STOPPING":
            raise not_ready(vm.path)

    def end(self, vm, by, *, delete, then=None):
        """Press the power button, and finish once the guest has had its time. Then call `then()`."""
        vm.deleting |= delete
        vm.waiting_for_stop += [then] if then else []
        if vm.status == "STOPPING":
            return
        if vm.status != "TERMINATED" or delete:
            vm.status, vm.ended_by = "STOPPING", by
        if vm.guest:
            self._hypervisor.soft_off(vm)
        self._timeline.after(self._timings.stop if vm.status == "STOPPING" else 0, self._finish_stopping, vm)

    def preempt(self, vm, warn, notice):
        assert vm.spot and vm.status == "RUNNING", f"Only a running Spot VM can be preempted, not {vm}"
        self._operations.system_event(vm, "preempted")
        if not warn:
            self.cut_power(vm)
            self._terminate(vm, "preempted")
            return
        if vm.metadata_server:
            vm.metadata_server.preempt()
        if notice is None:
            asked = vm.properties["scheduling"].get("preemptionNoticeDuration", {})
            notice = seconds_of(asked) * self._timings.scale
        self._later_in_this_boot(vm, notice, lambda vm: self._terminate(vm, "preempted"))

    def fail_host(self, vm):
        assert vm.status == "RUNNING", vm
        self._operations.system_event(vm, "hostError")
        self.cut_power(vm)
        if vm.properties["scheduling"]["automaticRestart"]:
            vm.status = "STAGING"
            self._timeline.after(self._timings.start, self.boot, vm)
        elif vm.spot:
            self._terminate(vm, "hostError")
        else:
            self.end(vm, "hostError", delete=False)

    def maintain_host(self, vm, seconds):
        scheduling = vm.properties["scheduling"]
        assert vm.status == "RUNNING" and scheduling["onHostMaintenance"] == "TERMINATE" and not vm.spot, vm
        self._operations.system_event(vm, "terminateOnHostMaintenance")
        self.end(vm, "terminateOnHostMaintenance", delete=False)
        if scheduling["automaticRestart"]:
            self._timeline.after(self._timings.stop + seconds, self._restart, vm, vm.boots)

    def _restart(self, vm, boot):
        if vm.status == "TERMINATED" and vm.boots == boot:
            self._operations.system_event(vm, "automaticRestart")
            self._supply.grant(vm)
            vm.status = "STAGING"
            self._timeline.after(self._timings.start, self.boot, vm)

    def power_off(self, vm):
        """The guest has powered itself off, which only stops the VM, whatever its termination action."""
        self._operations.system_event(vm, "guestTerminate")
        self.cut_power(vm)
        self.end(vm, "guestTerminate", delete=False)

    def cut_power(self, vm):
        if vm.guest:
            self._hypervisor.cut_power(vm)
        vm.off.set()

    def _later_in_this_boot(self, vm, seconds, action):
        self._timeline.after(seconds, self._if_running, vm, vm.boots, action)

    def _if_running(self, vm, boot, action):
        if vm.status == "RUNNING" and vm.boots == boot:
            action(vm)

    def _reach_time_limit(self, vm):
        event = "deferredDelete" if _deletes_itself(vm) else "deferredStop"
        self._operations.system_event(vm, event)
        self._terminate(vm, event)

    def _terminate(self, vm, event):
        self.end(vm, event, delete=_deletes_itself(vm))

    def _finish_stopping(self, vm):
        if vm.status == "STOPPING":
            self.cut_power(vm)
            self._supply.release(vm)
            vm.stopped_at, vm.deadline = self._timeline.now(), None
            if vm.deleting:
                self._remove(vm)
            vm.status = "DELETED" if vm.deleting else "TERMINATED"
        while vm.waiting_for_stop:
            vm.waiting_for_stop.pop(0)()

    def _remove(self, vm):
        del self.vms[vm.path]
        vm.deleted_at = self._timeline.now()
        for path, disk in vm.disks.items():
            if disk["autoDelete"]:
                self.disks.pop(path, None)
            elif path in self.disks:
                del self.disks[path]["users"]


def _deletes_itself(vm):
    return vm.properties["scheduling"].get("instanceTerminationAction") == "DELETE"


def _disk_resource(path, disk, vm):
    return {
        "kind": "compute#disk",
        "name": path.rpartition("/")[2],
        "selfLink": API + path,
        "creationTimestamp": timestamp(vm.created_at),
        "status": "READY",
        "sizeGb": disk["diskSizeGb"],
        "labels": disk["initializeParams"].get("labels", {}),
        "users": [API + vm.path],
    }
