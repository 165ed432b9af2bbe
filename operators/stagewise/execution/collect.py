"""Gathers a stage's outcomes into a manifest, and says how the stage went."""

from __future__ import annotations

import posixpath
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from stagewise.engine.ledgers import slots
from stagewise.engine.tasks import steps
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.execution.reusable import Publisher
from stagewise.report.build import Report, build_report, report_key
from stagewise.report.digest import Digest, TracedTask
from stagewise.report.failures import why_unfinished
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.common.text import count_text, size_text
from stagewise_worker.protocol.documents import Job, Manifest, Outcome, Plan
from stagewise_worker.protocol.journal import Cause
from stagewise_worker.protocol.layout import PlanFolder, fleet_key, live_folder
from stagewise_worker.stores import is_folder
from stagewise_worker.stores.base import Store, to_json
from stagewise_worker.values.results import page_key

PAGE_SIZE = 1000
_READERS = 16


@dataclass
class Summary:
    plan: Plan
    job: Job
    """The newest that any task ran with."""
    counts: Counter[str] = field(default_factory=Counter)
    modules: set[str] = field(default_factory=set)
    newest: float = 0
    report: Report = field(default_factory=dict)

    def headline(self) -> str:
        counts = self.counts
        notes = [f"{counts['ok']:,} succeeded", f"{counts['failed']:,} failed"]
        notes[0] += f" ({counts['reused']:,} reused)" * bool(counts["reused"])
        notes += [f"{counts['passed']:,} passed an upstream failure on"] * bool(counts["passed"])
        cache = (
            f" Cached data: {count_text(counts['cache_hits'], 'hit')}, {counts['cache_misses']:,} missed, "
            f"{size_text(counts['bytes_fetched'])} fetched."
        )
        return (
            f"{self.plan.stage}: {count_text(self.plan.calls, 'call')}, of which {', '.join(notes)}; "
            f"{count_text(counts['preemptions'], 'preemption')}.{cache if self.plan.datasets else ''}"
        )

    def failures(self, *, tracebacks: bool) -> list[str]:
        lines, groups = [], self.report["failures"]
        for group in groups:
            example = group["examples"][0]
            lines.append(f"{group['count']:,} x {group['error']}")
            lines.append(
                f"    such as {steps.call_label(example['call'], example)}, in task {example['task']}"
            )
            if tracebacks:
                lines += [f"    {line}" for line in group["traceback"].splitlines()]
        hidden = self.counts["failed"] - sum(group["count"] for group in groups)
        return lines + [f"{hidden:,} x other causes"] * bool(hidden)


def _settled_tasks(store: Store, folder: PlanFolder) -> Iterator[TracedTask]:
    """Each task in order, read to its end. An attempt that is still open is closed, which stops its work."""

    def settled(index: int) -> TracedTask:
        task = TracedTask(store, folder, index, keep_values=True)
        task.close_attempt(Cause.STOPPED, "its task was ended in Airflow, or its stage was planned again")
        return task

    indexes = iter(range(load_plan(store, folder.plan).tasks))
    with ThreadPoolExecutor(_READERS) as pool:
        while group := list(islice(indexes, _READERS)):
            yield from pool.map(settled, group)


class Collection:
    """Writes a manifest's pages as it reads. Until `publish`, nobody can find them."""

    def __init__(self, store: Store, folder: PlanFolder) -> None:
        plan: Plan = load_plan(store, folder.plan)
        self.summary = Summary(plan, load_job(store, plan.job))
        self._store = store
        self._key = f"{folder.manifests}{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._shape = "calls" if plan.mapped else "value"
        self._length = 0
        self._failed_pages: list[int] = []
        self._folder = folder
        self._digests: list[Digest] = []
        self._renewed: dict[str, list[int]] = defaultdict(list)
        self._published: dict[str, int] = {}
        self._output_folders: set[str] = set()
        self._reusable = Publisher(store, folder, plan)
        entries = (entry for task in _settled_tasks(store, folder) for entry in self._entries(task))
        while page := list(islice(entries, PAGE_SIZE)):
            number = self._length // PAGE_SIZE
            store.put(page_key(self._key, number), to_json(page))
            self._length += len(page)
            self._failed_pages += [number] * any(isinstance(entry, dict) for entry in page)
        self._reusable.flush()
        self._drop_drafts()
        self.summary.report = build_report(
            folder, plan, self.summary.job, self._digests, slots.EMPTY, time.time()
        )

    def store_report(self) -> Report | None:
        """Leave the report for the tab, and give the one that it replaces."""
        before: Report | None = self._store.find_intact_json(report_key(self._folder))
        self._store.put(report_key(self._folder), to_json(self.summary.report))
        return before

    def publish(self) -> str:
        for url, index in self._published.items():
            if self._store.open_other(posixpath.dirname(url)).stat(posixpath.basename(url)) is None:
                raise ConfigError(
                    f"Call {index} kept a file at {url}, and Airflow finds none there, so its machine does not "
                    "share that folder. Use a gs:// URL, or a volume that both mount at that path."
                )
        modules = sorted(self.summary.modules)
        renewed = [[job, calls] for job, calls in self._renewed.items()]
        manifest = Manifest(
            self._length, PAGE_SIZE, self._shape, self._failed_pages, modules, self.summary.counts, renewed
        )
        self._store.put(self._key, manifest.to_bytes())
        return self._key

    def _drop_drafts(self) -> None:
        self._store.drop_drafts(self._folder.path + "/")
        self._store.drop_drafts(self._folder.publication("").rpartition("/")[0] + "/")
        installation = self.summary.plan.installation
        for shared in (live_folder(installation), fleet_key(installation, "")):
            self._store.drop_drafts(shared)
        for folder in self._output_folders:
            self._store.open_other(folder).drop_drafts("", below=False)

    def _note_jobs_and_files(self, task: TracedTask) -> None:
        state = task.state
        for index in state.calls:
            key = state.computed_by.get(index) or (
                None if index in state.outcomes else state.opened and state.opened["job"]
            )
            job = load_job(self._store, key) if key else None
            if key and job and job.shared is not None:
                self._renewed[key].append(index)
            for url, (_, checksum) in state.evidence.get(index, {}).items():
                if checksum and is_folder(url):
                    self._output_folders.add(posixpath.dirname(url))
                    if job and job.shared_folders is not None and index in state.outcomes:
                        self._published[url] = index

    def _entries(self, task: TracedTask) -> Iterator[Outcome]:
        state, summary = task.state, self.summary
        summary.counts.update(state.counts, preemptions=len(state.losses))
        summary.counts["reused"] += state.successes - len(state.computed_by)
        self._reusable.add(task)
        self._note_jobs_and_files(task)
        self._digests.append(task.digest(final=True))
        summary.modules.update((state.job or summary.job).modules)
        if state.job and state.opened and state.opened["at"] > summary.newest:
            summary.job, summary.newest = state.job, state.opened["at"]
        for index in state.calls:
            outcome = state.outcomes.get(index)
            if outcome is None:
                outcome = why_unfinished(state, index)
                summary.counts["failed"] += 1
            else:
                summary.counts["passed" if isinstance(outcome, dict) and "passed" in outcome else "ok"] += 1
            if isinstance(outcome, dict) and "parts" in outcome:
                self._shape = "parts"
                yield from outcome["parts"]
            else:
                yield outcome
