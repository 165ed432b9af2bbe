"""A simulated Google Cloud project, set up as docs/compute-engine.md says."""

import os
import re
import sys
import uuid
from contextlib import ExitStack
from unittest import mock

from devtools.waiting import wait_for
from stagewise import ComputeEngine
from tests.support.paths import DOCS
from tests.support.simulators.cloud import AIRFLOW_ACCOUNT, Cloud
from tests.support.simulators.compute import Compute
from tests.support.simulators.metadata import WORKER_ACCOUNT

IMAGE = "europe-docker.pkg.dev/acme/ml/train:7"
ZONES = ["europe-west1-b", "europe-west1-c", "europe-west1-d"]
OBJECT_USER = [f"storage.objects.{verb}" for verb in ("create", "delete", "get", "list", "update")]
OWN_VM = {
    "machineType": "n2-standard-2",
    "disks": [
        {
            "boot": True,
            "initializeParams": {"sourceImage": "projects/cos-cloud/global/images/family/cos-stable"},
        }
    ],
    "networkInterfaces": [{"accessConfigs": [{"type": "ONE_TO_ONE_NAT"}]}],
    "serviceAccounts": [
        {"email": WORKER_ACCOUNT, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}
    ],
}


def documented_permissions():
    """Those of the custom role in the manual, so that every test shows them to be enough."""
    manual = (DOCS / "compute-engine.md").read_text()
    return re.findall(r"compute\.\w+\.\w+", re.search(r"(?s)roles create stagewiseAirflow.*?\n\n", manual)[0])


class Project:
    """Inside `with`, this process's Google clients lead to it."""

    def __init__(self, **options):
        self._options = options

    def __enter__(self):
        with ExitStack() as stack:
            self.cloud = cloud = stack.enter_context(Cloud())
            images = {IMAGE: sys.executable, "acme/other": sys.executable, "busybox": None}
            self.compute = stack.enter_context(Compute(cloud.tokens, images=images, **self._options))
            cloud.mount(self.compute)
            self.compute.env.update(STORAGE_EMULATOR_HOST=cloud.url, STAGEWISE_GOOGLE_ENDPOINT=cloud.url)
            # Stores are shared by address within a process.
            self.bucket = f"store-{uuid.uuid4().hex[:8]}"
            self.store = cloud.storage.create_bucket(self.bucket)
            cloud.tokens.allow(
                AIRFLOW_ACCOUNT, *documented_permissions(), "iam.serviceAccounts.actAs", *OBJECT_USER
            )
            cloud.tokens.allow(
                WORKER_ACCOUNT, "compute.instances.delete", "secretmanager.versions.access", *OBJECT_USER
            )
            stack.enter_context(mock.patch.dict(os.environ, cloud.airflow_env()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def backend(self, case="usual", **options):
        """`case` labels its VMs, and so gives it a fleet of its own."""
        usual = {
            "project": "acme",
            "zones": ZONES,
            "store": self.store,
            "image": IMAGE,
            "labels": {"case": case},
        }
        account = {} if "instances" in options else {"service_account": WORKER_ACCOUNT}
        return ComputeEngine(**{**usual, **account, **options})

    def made(self, case):
        return [vm for vm in self.compute.history if vm.labels.get("case") == case]

    def enders(self, case):
        """Who ended a case's VMs, once they and their disks are gone."""
        wait_for(
            lambda: all(vm.status == "DELETED" for vm in self.made(case)),
            f"the VMs of {case} to end",
            90,
            details=lambda: "\n".join(f"{vm} {vm.serial[-1500:]}" for vm in self.made(case)),
        )
        assert not {vm.name for vm in self.made(case)} & set(self.compute.disks())
        return {vm.ended_by for vm in self.made(case)}
