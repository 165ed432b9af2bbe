"""Removes old runs' data from a store.

A plan is marked `removed` first, and deleted only if, after that, no kept plan relies on it. A new plan is
written first, and used only if, after that, nothing that it relies on is marked. So neither can miss the other.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from stagewise.storage.reuse_index import plan_id_of
from stagewise_worker.common.errors import Damaged, NotFound
from stagewise_worker.common.text import count_text, size_text
from stagewise_worker.protocol.documents import Plan, load
from stagewise_worker.protocol.layout import PlanFolder, reuse_folder, runs_folder
from stagewise_worker.stores.base import Store

_DELETERS = 16


@dataclass
class _RunData:
    newest: float = 0
    size: int = 0
    plans: dict[str, Plan | None] = field(default_factory=dict)
    marked: set[str] = field(default_factory=set)

    def names(self) -> tuple[str, str] | None:
        return next(((plan.dag_id, plan.run_id) for plan in self.plans.values() if plan), None)


def clean(
    store: Store, installation: str, older_than: float, is_live: Callable[[str, str], bool], *, dry_run: bool
) -> list[str]:
    """Remove the runs that nothing has written to for `older_than` seconds, and say what became of each."""
    cutoff = time.time() - older_than
    runs = _survey(store, installation)
    old = {path: run for path, run in runs.items() if run.newest < cutoff}
    live = {path for path, run in old.items() if (names := run.names()) and is_live(*names)}
    doomed = _unneeded(runs, old.keys() - live)
    if doomed and not dry_run:
        for path in (plan for run in doomed for plan in runs[run].plans.keys() - runs[run].marked):
            store.create(PlanFolder(path).removed, b"")
        again = _survey(store, installation)
        untouched = {path for path, run in again.items() if run.newest < cutoff}
        doomed &= _unneeded(again, untouched - live)
        _remove(store, installation, {path: again[path] for path in doomed})
    lines = []
    for path, run in sorted(old.items()):
        name = "{} run {}".format(*names) if (names := run.names()) else path
        if path in doomed:
            lines.append(f"{'Would remove' if dry_run else 'Removed'} {name}: {size_text(run.size)}.")
        else:
            lines.append(
                f"Kept {name}: {'it is still running' if path in live else 'a kept run relies on it'}."
            )
    total = f"{count_text(len(doomed), 'run')}, {size_text(sum(old[path].size for path in doomed))}"
    return [*lines, f"{'Would remove' if dry_run else 'Removed'} {total}, from {store.url}."]


def _run_path(key: str) -> str:
    return "/".join(key.split("/")[:5]) + "/"


def _survey(store: Store, installation: str) -> dict[str, _RunData]:
    """Runs that hold more than marks."""
    runs: dict[str, _RunData] = defaultdict(_RunData)
    for entry in store.entries(runs_folder(installation)):
        run, folder = runs[_run_path(entry.key)], PlanFolder.holding(entry.key)
        if entry.key == folder.removed:
            run.marked.add(folder.path)
            continue
        run.newest, run.size = max(run.newest, entry.updated), run.size + entry.size
        if entry.key == folder.plan:
            run.plans[folder.path] = _plan(store, entry.key)
    return {path: run for path, run in runs.items() if run.newest}


def _plan(store: Store, key: str) -> Plan | None:
    try:
        return load(Plan, store, key)
    except (NotFound, Damaged):
        return None  # Another cleaner is at work, or nothing can read it any more.


def _unneeded(runs: dict[str, _RunData], candidates: set[str]) -> set[str]:
    kept = (
        plan for path, run in runs.items() if path not in candidates for plan in run.plans.values() if plan
    )
    return candidates - {_run_path(path) for plan in kept for path in plan.needs}


def _remove(store: Store, installation: str, runs: dict[str, _RunData]) -> None:
    ids = {PlanFolder(path).id for run in runs.values() for path in run.plans}
    _delete(
        store,
        (entry.key for entry in store.entries(reuse_folder(installation)) if plan_id_of(entry.key) in ids),
    )
    for path, run in runs.items():
        # A run that is cleared meanwhile writes newer objects, and keeps them.
        keys = (entry.key for entry in store.entries(path) if entry.updated <= run.newest)
        _delete(store, (key for key in keys if key != PlanFolder.holding(key).removed))
        store.prune(path)


def _delete(store: Store, keys: Iterable[str]) -> None:
    remaining = iter(keys)
    with ThreadPoolExecutor(_DELETERS) as pool:
        while group := list(islice(remaining, 1000)):
            list(pool.map(store.delete, group))
