"""Adds tasks' digests and the slots ledger up to a stage's report."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from stagewise.engine.ledgers import slots
from stagewise.engine.ledgers.ledger import Sheet
from stagewise.report import bars, durations, failures
from stagewise.report.bars import Bar
from stagewise.report.digest import SLOWEST_KEPT, Digest
from stagewise_worker.common.text import shorten
from stagewise_worker.protocol.documents import Job, Plan, tolerated_calls
from stagewise_worker.protocol.layout import PlanFolder

Report = dict[str, Any]

BARS_SHOWN, MACHINES_SHOWN = 1200, 100
_REASONS_SHOWN = 5
_PODS = ("kubernetes", "gke")
_LONG_CALL = 30
_PAUSE = 60


def report_key(folder: PlanFolder) -> str:
    """Where `collect` leaves the report."""
    return f"{folder.path}/report"


def build_report(
    folder: PlanFolder, plan: Plan, job: Job, digests: Sequence[Digest], ledger: Sheet, now: float
) -> Report:
    counts: Counter[str] = Counter()
    for digest in digests:
        counts.update(digest["counts"])
    running = [{**digest["running"], "task": digest["task"]} for digest in digests if digest["running"]]
    stays = [{**stay, "end": stay["end"] or now} for digest in digests for stay in digest["stays"]]
    standing = ledger["plans"].get(folder.id, {})
    report = {
        "at": now,
        "backend": job.backend["backend"],
        "tasks": plan.tasks,
        "started": plan.created,
        "ended": max((stay["end"] for stay in stays), default=plan.created),
        "calls": _calls(plan, digests, len(running), standing.get("tasks", {})),
        "tolerated": tolerated_calls(job.tolerate, plan.calls),
        "workers": {
            "now": len(running),
            "target": standing.get("workers", job.workers),
            "elastic": job.elastic,
        },
        "halted": standing.get("halted"),
        "waiting": _waiting(folder, digests, ledger, now),
        "preemptions": _preemptions(digests),
        "cache": {name: counts[name] for name in ("cache_hits", "cache_misses", "bytes_fetched")},
        "durations": _durations(plan, digests, running, now),
        "failures": failures.commonest(group for digest in digests for group in digest["failures"]),
        "cost": _cost(job, stays),
        "timeline": _timeline(digests, running, now),
    }
    report["resources"] = _resources(job, digests, report["durations"])
    report["seconds_left"] = _seconds_left(report, running, stays, now)
    return report


def _calls(
    plan: Plan, digests: Sequence[Digest], running: int, tallies: dict[str, list[int]]
) -> dict[str, int]:
    calls = {name: sum(digest[name] for digest in digests) for name in ("done", "passed", "failed")}
    calls["reused"] = plan.reused - sum(digest["recomputed"] for digest in digests)
    # The ledger stands in for tasks that have not been read yet. Its successes include reused calls.
    read = {str(digest["task"]) for digest in digests}
    unread = [tally for task, tally in tallies.items() if task not in read]
    unread_reused = calls["reused"] - sum(digest["reused"] for digest in digests)
    calls["done"] += max(0, sum(tally[0] for tally in unread) - unread_reused)
    calls["failed"] += sum(tally[1] for tally in unread)
    waiting = max(0, plan.calls - sum(calls.values()) - running)
    return {"total": plan.calls, **calls, "running": running, "waiting": waiting}


def _waiting(
    folder: PlanFolder, digests: Sequence[Digest], ledger: Sheet, now: float
) -> list[dict[str, Any]]:
    own = [slot for slot in ledger["slots"].values() if slot["plan"] == folder.id]
    reasons: Counter[str] = Counter()
    no_slot = slots.why_waiting(ledger, folder.id) if own else ""
    for slot in own:
        if not slot["granted"]:
            reasons[no_slot] += 1
        elif not slot.get("started"):
            reasons[slot.get("waiting") or "the worker to start"] += 1
    reasons["retry_delay to pass"] = sum(digest["retry_at"] > now for digest in digests)
    commonest = (+reasons).most_common(_REASONS_SHOWN)
    return [{"reason": shorten(reason.rstrip("."), 1000), "tasks": tasks} for reason, tasks in commonest]


def _preemptions(digests: Sequence[Digest]) -> dict[str, float]:
    losses = [loss for digest in digests for loss in digest["losses"]]
    return {
        "count": len(losses),
        "work_seconds": sum(loss["work"] for loss in losses),
        "restart_seconds": sum(loss["restart"] or 0 for loss in losses),
    }


def _durations(
    plan: Plan, digests: Sequence[Digest], running: list[dict[str, Any]], now: float
) -> dict[str, Any] | None:
    buckets: durations.Buckets = {}
    for digest in digests:
        for count, seconds in digest["buckets"].values():
            durations.add(buckets, seconds, count)
    if not (described := durations.describe(buckets)):
        return None
    finished = [(*slow, False) for digest in digests for slow in digest["slowest"]]
    # Short calls are stored in groups, so one that seems to have run for a few seconds may be many.
    overdue = [
        (now - call["since"], call["call"], call["machine"], True)
        for call in running
        if now - call["since"] > max(described["straggler_over"], 10)
    ]
    described["slowest"] = [
        {
            "seconds": seconds,
            "call": call,
            "task": call // plan.batch_size,
            "machine": machine,
            "running": runs,
        }
        for seconds, call, machine, runs in heapq.nlargest(SLOWEST_KEPT, finished + overdue)
    ]
    return described


def _resources(job: Job, digests: Sequence[Digest], times: dict[str, Any] | None) -> dict[str, Any]:
    seconds = times["mean"] * times["calls"] if times else 0
    return {
        "cpu_requested": job.cpu,
        "cpu_used": sum(digest["cpu"] for digest in digests) / seconds if seconds else None,
        "memory_requested": job.memory,
        "memory_peak": max((digest["peak"] for digest in digests), default=0) or None,
    }


def _cost(job: Job, stays: list[dict[str, Any]]) -> dict[str, Any]:
    """A machine counts while it works for the stage, and while it idles between two of the stage's tasks."""
    pods, seconds = job.backend["backend"] in _PODS, 0.0
    whole: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for stay in stays:
        if pods and stay["share"]:
            seconds += (stay["end"] - stay["start"]) * stay["share"]
        else:
            whole[stay["machine" if pods else "process"]].append((stay["start"], stay["end"]))
    idle = 0 if pods else job.backend.get("idle_timeout") or 300
    hours = (seconds + sum(bars.covered(intervals, idle) for intervals in whole.values())) / 3600
    price = job.backend.get("hourly_price")
    return {
        "machine_hours": hours,
        "pods": pods,
        "hourly_price": price,
        "estimate": None if price is None else hours * price,
    }


def _timeline(digests: Sequence[Digest], running: list[dict[str, Any]], now: float) -> dict[str, Any]:
    """The last machines to appear share one lane. In `bars`, a machine is its place in `machines`."""
    drawn = [Bar(*bar) for digest in digests for bar in digest["bars"]]
    drawn += [Bar(call["machine"], bars.RUNNING, call["since"], now, call["call"]) for call in running]
    drawn.sort(key=lambda bar: bar.start)
    names = list(dict.fromkeys(bar.machine for bar in drawn))
    if len(names) > MACHINES_SHOWN:
        kept, others = set(names[: MACHINES_SHOWN - 1]), f"{len(names) - MACHINES_SHOWN + 1:,} other machines"
        drawn = [bar if bar.machine in kept else bar._replace(machine=others) for bar in drawn]
        names[MACHINES_SHOWN - 1 :] = [others]
    lanes = {name: lane for lane, name in enumerate(names)}
    return {
        "machines": names,
        "bars": [
            [lanes[bar.machine], bar.kind, round(bar.start, 2), round(bar.end, 2), bar.first, bar.calls]
            for bar in bars.thinned(drawn, BARS_SHOWN)
        ],
    }


def _seconds_left(
    report: Report, running: list[dict[str, Any]], stays: list[dict[str, Any]], now: float
) -> float | None:
    calls, times = report["calls"], report["durations"]
    if (
        not (times and calls["waiting"] + calls["running"] and report["workers"]["target"])
        or report["halted"]
    ):
        return None
    mean: float = times["mean"]
    spent = [min(now - call["since"], mean) for call in running]
    if mean >= _LONG_CALL and running:
        pace = float(len(running))
    else:
        # Between short calls much of the time goes to starting tasks, so take the pace that was seen.
        active = bars.covered(((stay["start"], stay["end"]) for stay in stays), _PAUSE)
        pace = (mean * times["calls"] + sum(spent)) / active if active else 0
    if not pace:
        return None
    work: float = mean * (calls["waiting"] + calls["running"]) - sum(spent)
    return max(work / pace, mean - (0 if calls["waiting"] else min(spent)))
