"""A VM's startup script, and what its console says of a failed boot."""

from __future__ import annotations

import re
import shlex
import time
from dataclasses import dataclass
from importlib import resources

from stagewise.backends.compute_engine.config import ComputeEngine
from stagewise.backends.launch import worker_command
from stagewise_worker.protocol.settings import Settings

_FAILED = "stagewise: boot failed"
_LINES_SHOWN = 15
_LEAST_IDLE_SECONDS = 10
"""Work reaches a new VM a few seconds after it is heard. One that left sooner would be replaced for ever."""
_BORROWED_BOOT_SECONDS = 3600
"""A VM that is first started later than this after our claim has been started by its owner."""
_NO_ROUTE = (
    "The VM cannot reach the network. Give it an external IP, or turn on Private Google Access for its "
    "subnetwork, and Cloud NAT too if the image is not in Artifact Registry."
)
_FIXES = {
    r"(?i)timed out|timeout|connection refused|unreachable|name resolution": _NO_ROUTE,
    "cannot pull the image": "Check the image's name and tag, and that the VM's service account may read it "
    "(roles/artifactregistry.reader).",
    "executable file not found|No such file or directory|command not found": "A program is missing. "
    "If it is Python, give python= its path in the image, or on the VM if there is no image.",
    "needs Python 3.9": "Use an image with a newer Python, or give python= the path of one.",
    "cannot fetch the worker|cannot write to the store": "Grant the VM's service account "
    "roles/storage.objectUser on the store's bucket, with the cloud-platform scope.",
}


@dataclass(frozen=True)
class Boot:
    """What all of a fleet's VMs are told."""

    backend: ComputeEngine
    installation: str
    ledger_key: str
    worker_key: str

    def script(self, image: str | None, gpus: int, *, notice: float = 20, borrowed: str = "") -> str:
        """`borrowed` is the id under which one of the user's own VMs serves for this boot."""
        backend = self.backend
        values = {
            "project": backend.project,
            "image": image or "",
            "gpus": gpus,
            "cache": backend.cache_dir or "/var/lib/stagewise/cache",
            "borrowed": borrowed,
            "expires": round(time.time()) + _BORROWED_BOOT_SECONDS if borrowed else 0,
            "grace": round(min(120, max(15, backend.idle_seconds))),
            "lifetime": round(backend.lifetime_seconds) + 60,
        }
        line = "".join(f"{name}={shlex.quote(str(value))} " for name, value in values.items())
        line += f"worker=({shlex.join(self._command(notice))})"
        blank = resources.files(__package__).joinpath("startup.sh").read_text()
        return re.sub("(?m)^project=''.*", lambda _: line, blank)

    def _command(self, notice: float) -> list[str]:
        backend = self.backend
        settings = Settings(
            store=backend.store,
            installation=self.installation,
            process="$STAGEWISE_PROCESS",
            machine="$STAGEWISE_MACHINE",
            fleet=self.ledger_key,
            idle_timeout=max(backend.idle_seconds, _LEAST_IDLE_SECONDS),
            max_lifetime=backend.lifetime_seconds,
            notice_seconds=notice,
            platform=backend.kind,
            cache_dir="$STAGEWISE_CACHE",
            cache_size=backend.cache_bytes,
            cache_keep_free=0.05,
            secret_project=backend.project,
        )
        return worker_command(backend.python or "python3", f"{backend.store}/{self.worker_key}", settings)


def boot_failure(name: str, console: str, overdue: bool, borrowed: str = "") -> str | None:
    """The error to show, if the VM's worker will not start."""
    # The console of a VM that has run before may hold earlier boots.
    _, began, this_boot = console.rpartition(f"stagewise: booting {borrowed}")
    before, failed, _ = this_boot.partition(_FAILED)
    if not (overdue or (failed and (began or not borrowed))):
        return None
    lines = [line.rstrip()[:300] for line in before.splitlines() if line.strip()][-_LINES_SHOWN:]
    fix = next((fix for pattern, fix in _FIXES.items() if re.search(pattern, "\n".join(lines))), "")
    if not failed:
        return _report(
            f"{name} had no worker within start_timeout. {fix or 'Raise that for a large image.'}", lines
        )
    return _report(f"{name} could not start its worker. {fix}".rstrip(), lines)


def _report(cause: str, lines: list[str]) -> str:
    return "\n  ".join([f"The VM {cause}\nIts serial console ends:", *(lines or ["(nothing)"])])
