"""The back end that keeps a fleet of Compute Engine VMs."""

from __future__ import annotations

import re
from typing import Any

import attrs

from stagewise import checks
from stagewise.backends.google import GoogleBackend
from stagewise.backends.options import option
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Job

_NAME = "[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_IN_PROJECT = r"(https://(www|compute)\.googleapis\.com/compute/v1/)?(projects/[^/\s]+/)?"
_LIFETIMES = 30, 120 * 86400
_DISKS = 10 * 10**9, 65536 << 30
_MOST_LABELS = 60
_FOR_NEW_VMS = (
    "machine_type",
    "disk",
    "subnetwork",
    "external_ip",
    "service_account",
    "instance_template",
    "spot",
)


def _like(pattern: str, wanted: str) -> checks.Check:
    def check(name: str, value: Any) -> str:
        return (
            value
            if isinstance(value, str) and re.fullmatch(pattern, value)
            else checks.refuse(name, value, wanted)
        )

    return check


def _each(check: checks.Check) -> checks.Check:
    return lambda name, value: list(dict.fromkeys(check(name, item) for item in checks.texts(name, value)))


def _labels(name: str, value: Any) -> dict[str, str]:
    labels = checks.labels(name, value)
    for key, text in labels.items():
        if not re.fullmatch(r"(?!stagewise-)[a-z][a-z0-9_-]{0,62}", key) or not re.fullmatch(
            "[a-z0-9_-]{0,63}", text
        ):
            checks.refuse(
                name,
                {key: text},
                "up to 63 lower-case letters, digits, - and _, with a key that starts with a letter "
                "and not with stagewise-",
            )
    return (
        labels if len(labels) <= _MOST_LABELS else checks.refuse(name, len(labels), f"{_MOST_LABELS} at most")
    )


_image = _like(r"[a-zA-Z0-9][\w./:@-]*", 'an image such as "europe-docker.pkg.dev/acme/ml/train:7"')


@attrs.frozen(kw_only=True, slots=False)
class ComputeEngine(GoogleBackend):
    """Runs calls on VMs that it creates and deletes, or on the stopped `instances`, which it starts and stops."""

    kind = "compute_engine"
    platform_class = "stagewise.backends.compute_engine.platform:ComputeEnginePlatform"

    store: str = option(checks.store_url, example='"gs://acme-stagewise"')
    zones: str | list[str] = option(
        _each(_like(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", 'zones such as "europe-west1-b"')),
        example='["europe-west1-b"]',
        hint="One a line.",
    )
    image: str | None = option(_image, label="Image", hint="The container image that calls run in.")
    python: str | None = option(checks.text)
    machine_type: str | None = option(
        _like(_NAME, 'a name such as "n2-standard-8"'),
        label="Machine type",
        hint="Default: chosen to fit the calls.",
    )
    disk: int | str | None = option(checks.size)
    subnetwork: str | None = option(
        _like(
            rf"({_IN_PROJECT}regions/[^/]+/subnetworks/)?{_NAME}",
            "a name, or projects/P/regions/R/subnetworks/NAME",
        )
    )
    external_ip: bool | None = option(checks.flag)
    service_account: str | None = option(
        _like(
            r"[^@\s]+@\S+\.gserviceaccount\.com", 'an address such as "worker@acme.iam.gserviceaccount.com"'
        ),
        label="Service account",
        hint="Of the pods, or of the VMs.",
    )
    instance_template: str | None = option(
        _like(
            rf"({_IN_PROJECT}(global|regions/[^/]+)/instanceTemplates/)?{_NAME}",
            "a name, or projects/P/regions/R/instanceTemplates/NAME",
        )
    )
    instances: str | list[str] | None = option(_each(_like(_NAME, 'names of VMs, such as ["gpu-box"]')))
    labels: dict[str, str] | None = option(_labels)
    cache_dir: str | None = option(_like("/[^:\0]+", "an absolute path on the VM, without a colon"))

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.store.startswith("gs://"):
            raise ConfigError(
                f'ComputeEngine: VMs cannot reach {self.store}. Give a store such as "gs://acme-stagewise".'
            )
        if not _LIFETIMES[0] <= self.lifetime_seconds <= _LIFETIMES[1]:
            raise ConfigError(
                "ComputeEngine: give a max_lifetime from 30 seconds to 120 days, as Google requires."
            )
        if self.disk and not _DISKS[0] <= int(self.disk) <= _DISKS[1]:
            raise ConfigError('ComputeEngine: give a disk from "10G" to "64Ti", as Google requires.')
        defaults = attrs.fields_dict(ComputeEngine)
        unused = [name for name in _FOR_NEW_VMS if getattr(self, name) != defaults[name].default]
        if self.instances and unused:
            raise ConfigError(
                f"ComputeEngine: instances= uses VMs as they are, so leave out {', '.join(unused)}."
            )

    def image_for(self, job: Job) -> str | None:
        return job.image or self.image

    def shared_folders(self, job: Job) -> list[str]:
        # Your own VM may mount anything, and a container on it sees none of that.
        return ["/"] if self.instances and not self.image_for(job) else []

    def check(self, job: Job) -> None:
        super().check(job)
        if job.image:
            _image("image", job.image)
        if not (self.image_for(job) or (self.instances and self.python)):
            own = ", or python= for the VMs' own Python" if self.instances else ""
            raise ConfigError(f"The stage has no image. Give image= to it or to ComputeEngine{own}.")
        if any(secret["key"] for secret in job.secrets):
            raise ConfigError(
                "Secret(key=...) names a Kubernetes Secret. On VMs, name one in Secret Manager."
            )
        for name, choice in (("prefer", job.prefer), ("require", job.require)):
            if choice and not self.instances:
                raise ConfigError(
                    f"{name}= chooses among known machines, and these VMs are made as needed, all alike. "
                    "Leave it out, or use ComputeEngine(instances=[...])."
                )
            if isinstance(choice, list) and (
                unknown := [n for n in choice if n not in (self.instances or ())]
            ):
                raise ConfigError(
                    f"{name}= names {', '.join(unknown)}, which is not in instances={self.instances}."
                )

    def driver_key(self, job: Job) -> str:
        return super().driver_key(job) + job.worker
