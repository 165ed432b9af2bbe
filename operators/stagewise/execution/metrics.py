"""A stage's counts and durations, for Airflow's StatsD or OpenTelemetry."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from airflow.sdk.observability import stats

if TYPE_CHECKING:
    from stagewise.report.schema import Report


def send_metrics(dag_id: str, stage: str, report: Report, before: Report | None) -> None:
    """`before` is the report of an earlier `collect` of the same plan, whose counts were sent then."""
    tags, sent = {"dag_id": dag_id, "stage": stage}, _counts(before) if before else {}
    for name, count in _counts(report).items():
        if count > sent.get(name, 0):
            stats.incr(f"stagewise.{name}", count - sent.get(name, 0), tags=tags)
    for name, seconds in _durations(report).items():
        stats.timing(f"stagewise.{name}", timedelta(seconds=seconds), tags=tags)


def _counts(report: Report) -> dict[str, int]:
    return {
        **{f"calls.{name}": report["calls"][name] for name in ("done", "reused", "failed")},
        **report["cache"],
        "preemptions": report["preemptions"]["count"],
        "lost_seconds": round(report["preemptions"]["work_seconds"]),
        "machine_seconds": round(report["cost"]["machine_hours"] * 3600),
    }


def _durations(report: Report) -> dict[str, float]:
    found = {"stage.duration": max(0, report["ended"] - report["started"])}
    if times := report["durations"]:
        found |= {"call.median": times["median"], "call.longest": times["slowest"][0]["seconds"]}
    return found
