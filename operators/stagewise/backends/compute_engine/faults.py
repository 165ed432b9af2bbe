"""What Compute Engine's errors mean for a fleet, and how long to stay away after one."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise_worker.google.faults import ApiError

_STOCK_OUT = re.compile("RESOURCE_POOL_EXHAUSTED|INSUFFICIENT_?CAPACITY", re.IGNORECASE)
_PASSING = re.compile("RATE_EXCEEDED|INTERNAL_ERROR|MIN_COUNT|ALREADY_EXISTS|NOT_READY|UNAVAILABLE|CANCELED")
_QUOTA = re.compile(r"Quota '(\w+)' exceeded\.\s+Limit: (\d+(?:\.\d+)?)")
_FIRST_PAUSE, _LONGEST_PAUSE, _LASTING_PAUSE = 10, 300, 30
_STRIKES = 3


@dataclass(frozen=True)
class Fault:
    """Why VMs were not had."""

    message: str
    lasting: bool = False
    """Asking again cannot help."""
    suspect: bool = False
    """It may be chance, but is taken as lasting if it keeps happening."""


def is_repeatable(error: ApiError) -> bool:
    """Whether the same request should be sent again. Google's statuses alone would say yes too often."""
    return error.passing and error.reason not in ("quotaExceeded", "insufficientCapacity")


def explain(error: ApiError, project: str) -> str:
    """The error, and its fix."""
    if error.reason in ("accessNotConfigured", "SERVICE_DISABLED"):
        fix = f"Run `gcloud services enable compute.googleapis.com --project {project}`."
    elif "iam.serviceAccount" in str(error):
        fix = "Grant Airflow's account roles/iam.serviceAccountUser on the VMs' service account."
    elif error.status == 403 and not error.passing:
        fix = "Grant that permission to Airflow's account; roles/compute.instanceAdmin.v1 has it."
    elif error.status == 404 or "zone" in str(error).partition(":")[0]:
        fix = "Check the back end's arguments; `gcloud compute zones list` shows the zones."
    else:
        fix = "" if error.passing else "Check the back end's arguments and its connection."
    return f"Compute Engine answered: {error} {fix}".rstrip()


def request_fault(error: ApiError, project: str, zone: str, room: Mapping[str, float]) -> Fault:
    """Of a request that was refused at once."""
    return _shortage(error.reason, str(error), zone, room) or Fault(
        explain(error, project), not error.passing
    )


def operation_fault(errors: Sequence[Mapping[str, Any]], zone: str, room: Mapping[str, float]) -> Fault:
    """Of a finished operation. Its first error is often only a summary."""
    for error in errors:
        if shortage := _shortage(error["code"], error.get("message", ""), zone, room):
            return shortage
    for error in errors:
        if "SERVICE_ACCOUNT_ACCESS_DENIED" in error["code"]:
            return Fault(
                f"{error['message']} Grant Airflow's account roles/iam.serviceAccountUser on it.", True
            )
        if not _PASSING.search(error["code"]):
            fix = (
                "Use a larger subnetwork."
                if "IP_SPACE" in error["code"]
                else "Check the back end's arguments."
            )
            return Fault(f"Compute Engine answered: {error.get('message', '')} ({error['code']}) {fix}", True)
    return Fault(
        f"{zone} gave fewer VMs than were asked for" + "".join(f" ({e['code']})" for e in errors[-1:])
    )


def _shortage(code: str, message: str, zone: str, room: Mapping[str, float]) -> Fault | None:
    if _STOCK_OUT.search(code):
        return Fault(f"{zone} is out of stock")
    # Its code, UNSUPPORTED_OPERATION, is also that of faults which last.
    if "due to preemption" in message or code == "PREEMPTED":
        return Fault(f"VMs in {zone} were preempted as they started")
    if "QUOTA" not in code.upper():
        return None
    found = _QUOTA.search(message)
    if found:
        each = room["gpus"] if "GPU" in found[1] else room["cpus"] if "CPUS" in found[1] else 1
        if float(found[2]) < each:
            fix = "Ask for more under IAM & Admin > Quotas, or use another region or a smaller machine_type."
            return Fault(f"{message} That is too little for even one VM. {fix}", lasting=True)
    return Fault(message.rstrip("."))


class Setbacks:
    """The latest fault of each way to get machines, such as one machine type in one zone."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Fault, float, int, int]] = {}

    def add(self, way: Hashable, fault: Fault) -> None:
        _, _, count, strikes = self._latest.get(way, (None, 0, 0, 0))
        strikes += fault.suspect
        if fault.suspect and strikes >= _STRIKES:
            fault, pause = (
                Fault(f"{fault.message}\nThat has happened {strikes} times in a row.", True),
                3600.0,
            )
        elif fault.lasting:
            pause = _LASTING_PAUSE
        else:
            pause = min(_FIRST_PAUSE * 2 ** min(count, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        self._latest[way] = fault, time.monotonic() + pause, count + 1, strikes

    def clear(self, way: Hashable) -> None:
        self._latest.pop(way, None)

    def last(self, way: Hashable) -> list[Fault]:
        """The fault that this way last met, if any, even once it may be tried again."""
        return [self._latest[way][0]] if way in self._latest else []

    def barring(self, way: Hashable) -> Fault | None:
        latest = self._latest.get(way)
        return latest[0] if latest and time.monotonic() < latest[1] else None
