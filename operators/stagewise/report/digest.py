"""What one task's journal says of time, machines and failures, in a size that does not grow with its calls."""

from __future__ import annotations

import heapq
from contextlib import suppress
from typing import Any

from stagewise.engine.tasks import steps
from stagewise.engine.tasks.state import Attempt
from stagewise.engine.tasks.task import Task
from stagewise.report import bars, durations, failures
from stagewise.report.bars import Bar
from stagewise_worker.common.errors import StoreError
from stagewise_worker.protocol.journal import Cause, Record
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store, to_json

Digest = dict[str, Any]

SLOWEST_KEPT = 5
_BARS_KEPT = 16


def digests_folder(folder: PlanFolder) -> str:
    return f"{folder.path}/digest/"


class TracedTask(Task):
    """It stores its digest as each try ends, so that readers need not go through its journal."""

    def __init__(self, store: Store, folder: PlanFolder, index: int, *, keep_values: bool = False) -> None:
        super().__init__(store, folder, index, keep_values=keep_values)
        self._reusable = self._reused = self.state.successes
        self._bars: list[Bar] = []
        self._stays: list[dict[str, Any]] = []
        self._losses: list[dict[str, Any]] = []
        self._call_began = self._saved = 0.0
        """When the call that now runs began, and when the attempt last stored something."""
        self._forget_calls()

    def append(self, record: Record) -> bool:
        appended = super().append(record)
        if appended and record["kind"] == "end":
            with suppress(StoreError):  # Readers fall back on the journal.
                self.store.put(f"{digests_folder(self.folder)}{self.index}", to_json(self.digest()))
        return appended

    def digest(self, *, final: bool = False) -> Digest:
        """With `final`, every call that has no outcome has failed."""
        state = self.state
        gave_up = state.ended is not None and state.ended["verdict"] == steps.FAILED
        failed = state.unfinished if final or gave_up else state.failed
        errors = ((index, failures.why_unfinished(state, index)) for index in failed)
        return {
            "task": self.index,
            "position": self.position,
            "epoch": state.epoch,
            "job": [state.opened["at"], state.opened["job"]] if state.opened else None,
            "done": state.successes - self._reused,
            "reused": self._reused,
            "recomputed": self._reusable - self._reused,
            "passed": len(state.outcomes) - state.successes,
            "failed": len(failed),
            "failures": failures.commonest(failures.group_of(self.index, *error) for error in errors),
            "running": self._running(),
            "retry_at": state.retry_at,
            "counts": dict(state.counts),
            "buckets": {number: list(bucket) for number, bucket in self._buckets.items()},
            "slowest": sorted(self._slowest, reverse=True),
            "cpu": self._cpu,
            "peak": self._peak,
            "bars": list(bars.thinned(self._bars, _BARS_KEPT)),
            "stays": [dict(stay) for stay in self._stays],
            "losses": [dict(loss) for loss in self._losses],
        }

    def _running(self) -> dict[str, Any] | None:
        attempt = self.state.open_attempt
        if not (attempt and attempt.start and (remaining := attempt.remaining)):
            return None
        return {"call": remaining[0], "machine": attempt.start["machine"], "since": self._call_began}

    def _forget_calls(self) -> None:
        self._buckets: durations.Buckets = {}
        self._slowest: list[tuple[float, int, str]] = []
        self._cpu, self._peak = 0.0, 0

    def _apply(self, record: Record) -> None:
        super()._apply(record)
        attempt, kind = self.state.attempt, record["kind"]
        if kind == "open" and record["recompute"]:
            self._reused = 0
            self._forget_calls()
        elif attempt and kind == "start":
            self._started(attempt, record)
        elif attempt and attempt.start and kind == "data":
            self._stored(attempt.start["machine"], record)
        elif attempt and attempt.start and kind == "close":
            self._closed(attempt, attempt.start["machine"], record)

    def _started(self, attempt: Attempt, record: Record) -> None:
        self._call_began = self._saved = record["at"]
        job = self.state.job
        assert job is not None
        self._stays.append(
            {
                "try": self.state.try_number,
                "attempt": attempt.number,
                "machine": record["machine"],
                "process": record["by"],
                "share": min(1, job.cpu / record["cpus"]) if record.get("cpus") and not job.gpus else None,
                "start": record["at"],
                "end": None,
            }
        )
        if self._losses and self._losses[-1]["restart"] is None:
            self._losses[-1]["restart"] = max(0, record["at"] - self._losses[-1]["at"])

    def _stored(self, machine: str, record: Record) -> None:
        for index, _, began, seconds, cpu, peak, *_ in record.get("outcomes", ()):
            self._ran(Bar(machine, bars.OK, began, began + seconds, index))
            durations.add(self._buckets, seconds)
            keep = heapq.heappush if len(self._slowest) < SLOWEST_KEPT else heapq.heappushpop
            keep(self._slowest, (seconds, index, machine))
            self._cpu, self._peak = self._cpu + cpu, max(self._peak, peak)
        for index, _, began, seconds, *_ in record.get("errors", ()):
            self._ran(Bar(machine, bars.FAILED, began, began + seconds, index))
        self._saved = record["at"] if "checkpoints" in record else max(self._saved, self._call_began)

    def _ran(self, bar: Bar) -> None:
        self._call_began = max(self._call_began, bar.end)
        self._bars.append(bar)
        if len(self._bars) > 16 * _BARS_KEPT:
            self._bars = bars.thinned(self._bars, 4 * _BARS_KEPT)

    def _closed(self, attempt: Attempt, machine: str, record: Record) -> None:
        at = self._stays[-1]["end"] = max(record["at"], self._call_began)
        remaining = attempt.remaining
        if record["cause"] == Cause.LOST and remaining:
            self._ran(Bar(machine, bars.LOST, self._call_began, at, remaining[0]))
            self._losses.append({"at": at, "work": max(0, at - self._saved), "restart": None})
        elif record["cause"] in (Cause.DIED, Cause.MEMORY):
            culprit = attempt.running or (remaining or attempt.want["calls"][-1:])[0]
            self._ran(Bar(machine, bars.FAILED, self._call_began, at, culprit))
        elif record["cause"] == Cause.STOPPED and remaining:
            self._ran(Bar(machine, bars.STOPPED, self._call_began, at, remaining[0]))


def read_digest(store: Store, folder: PlanFolder, index: int) -> Digest:
    """One task's digest as of now."""
    stored: Digest | None = store.find_intact_json(f"{digests_folder(folder)}{index}")
    if stored and store.stat(folder.record(index, stored["position"])) is None:
        return stored
    task = TracedTask(store, folder, index)
    task.catch_up()
    return task.digest()
