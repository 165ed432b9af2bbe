"""Stretches of time on machines, merged until there are few enough to draw."""

from __future__ import annotations

from collections.abc import Iterable

from stagewise.report.schema import Bar


def thinned(bars: list[Bar], limit: int) -> list[Bar]:
    """Merge ever wider neighbourhoods, down to one bar for each machine and kind at the least."""
    if len(bars) <= limit:
        return bars
    origin = min(bar.start for bar in bars)
    span = max(bar.start for bar in bars) - origin
    cells = limit
    while len(bars) > limit and cells:
        bars = _merged(bars, origin, (span + 1e-3) / cells)
        cells //= 2
    return bars


def _merged(bars: list[Bar], origin: float, width: float) -> list[Bar]:
    cells: dict[object, Bar] = {}
    for bar in bars:
        known = cells.get(cell := (bar.machine, bar.kind, (bar.start - origin) // width)) or bar._replace(
            calls=0
        )
        start, end, first = min(known.start, bar.start), max(known.end, bar.end), min(known.first, bar.first)
        cells[cell] = Bar(bar.machine, bar.kind, start, end, first, known.calls + bar.calls)
    return list(cells.values())


def covered(intervals: Iterable[tuple[float, float]], bridge: float = 0) -> float:
    """The seconds that lie in some interval, or in a gap of at most `bridge` between two."""
    total, reached = 0.0, None
    for start, end in sorted(intervals):
        if reached is None or start > reached + bridge:
            reached = start
        total += max(0, end - reached)
        reached = max(reached, end)
    return total
