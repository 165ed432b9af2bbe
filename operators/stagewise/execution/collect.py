"""Gathers a stage's outcomes into a manifest, and says how the stage went."""

from __future__ import annotations

import posixpath
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from stagewise.engine.tasks import steps
from stagewise.engine.tasks.task import load_job, load_plan
from stagewise.execution.reusable import Publisher
from stagewise.report.build import Sources, build_report
from stagewise.report.digest import TracedTask
from stagewise.report.failures import why_unfinished
from stagewise.report.schema import Digest, Report
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.common.text import count_text, size_text
from stagewise_worker.protocol.codec import find_intact
from stagewise_worker.protocol.documents import Job, Manifest, Plan, Renewed, Shape
from stagewise_worker.protocol.layout import PlanFolder, fleet_key, live_folder
from stagewise_worker.protocol.outcomes import CallError, Parts, Passed, Result
from stagewise_worker.protocol.records import Cause
from stagewise_worker.stores import is_folder
from stagewise_worker.stores.base import Store, to_json
from stagewise_worker.values.results import page_key

PAGE_SIZE = 1000
_READERS = 16


@dataclass(frozen=True)
class Collection:
    """A stage's outcomes, in stored pages. Until `publish`, nobody can find them."""

    store: Store
    folder: PlanFolder
    key: str
    manifest: Manifest
    plan: Plan
    job: Job
    """The newest that any task ran with."""
    counts: Counter[str]
    report: Report
    published: dict[str, int]
    """By path, the calls that kept a file in a folder which Airflow should see too."""

    def store_report(self) -> Report | None:
        """Leave the report for the tab, and give the one that it replaces."""
        before = find_intact(Report, self.store, self.folder.report)
        self.store.put(self.folder.report, to_json(self.report))
        return before

    def publish(self) -> str:
        for url, index in self.published.items():
            if self.store.open_other(posixpath.dirname(url)).stat(posixpath.basename(url)) is None:
                raise ConfigError(
                    f"Call {index} kept a file at {url}, and Airflow finds none there, so its machine does not "
                    "share that folder. Use a gs:// URL, or a volume that both mount at that path."
                )
        self.store.put(self.key, self.manifest.to_bytes())
        return self.key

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
                f"    such as {steps.call_label(example['call'], example['arguments'])}, in task {example['task']}"
            )
            if tracebacks:
                lines += [f"    {line}" for line in group["traceback"].splitlines()]
        hidden = self.counts["failed"] - sum(group["count"] for group in groups)
        return lines + [f"{hidden:,} x other causes"] * bool(hidden)


def gather(store: Store, folder: PlanFolder) -> Collection:
    """Stop what still runs, write the pages of a manifest, and offer the outcomes to `reuse`."""
    plan, key = load_plan(store, folder.plan), f"{folder.manifests}{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    seen = _Seen(store, plan, load_job(store, plan.job), Publisher(store, folder, plan))
    results = (result for task in _settled_tasks(store, folder) for result in seen.take(task))
    length, failed_pages = 0, []
    while page := list(islice(results, PAGE_SIZE)):
        store.put(page_key(key, length // PAGE_SIZE), to_json(page))
        failed_pages += [length // PAGE_SIZE] * any(isinstance(each, (Passed, CallError)) for each in page)
        length += len(page)
    seen.reusable.flush()
    _drop_drafts(store, folder, plan.installation, seen.output_folders)
    renewed = [Renewed(job, calls) for job, calls in seen.renewed.items()]
    manifest = Manifest(length, PAGE_SIZE, seen.shape, failed_pages, sorted(seen.modules), renewed)
    report = build_report(Sources(folder, plan, seen.job), seen.digests, time.time())
    return Collection(store, folder, key, manifest, plan, seen.job, seen.counts, report, seen.published)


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


def _drop_drafts(store: Store, folder: PlanFolder, installation: str, output_folders: set[str]) -> None:
    publications = folder.publication("").rpartition("/")[0] + "/"
    for prefix in (folder.path + "/", publications, live_folder(installation), fleet_key(installation, "")):
        store.drop_drafts(prefix)
    for url in output_folders:
        store.open_other(url).drop_drafts("", below=False)


class _Seen:
    """What the tasks that have been read add up to."""

    def __init__(self, store: Store, plan: Plan, job: Job, reusable: Publisher) -> None:
        self.job, self.reusable = job, reusable
        self.shape = Shape.CALLS if plan.mapped else Shape.VALUE
        self.counts: Counter[str] = Counter()
        self.modules: set[str] = set()
        self.digests: list[Digest] = []
        self.renewed: dict[str, list[int]] = defaultdict(list)
        self.published: dict[str, int] = {}
        self.output_folders: set[str] = set()
        self._store, self._newest = store, 0.0

    def take(self, task: TracedTask) -> Iterator[Result]:
        state = task.state
        self.counts.update(state.counts, preemptions=len(state.losses))
        self.counts["reused"] += state.successes - len(state.computed_by)
        self.reusable.add(task)
        self.digests.append(task.digest(final=True))
        self.modules.update((state.job or self.job).modules)
        if state.job and state.opened and state.opened.at > self._newest:
            self.job, self._newest = state.job, state.opened.at
        for index in state.calls:
            self._note_job_and_files(task, index)
            outcome = state.outcomes.get(index)
            kind = "failed" if outcome is None else "passed" if isinstance(outcome, Passed) else "ok"
            self.counts[kind] += 1
            if isinstance(outcome, Parts):
                self.shape = Shape.PARTS
                yield from outcome.parts
            else:
                yield why_unfinished(state, index) if outcome is None else outcome

    def _note_job_and_files(self, task: TracedTask, index: int) -> None:
        state = task.state
        latest = state.opened.job if state.opened and index not in state.outcomes else None
        if not (key := state.computed_by.get(index, latest)):
            return
        job = load_job(self._store, key)
        if job.shared is not None:
            self.renewed[key].append(index)
        for url, evidence in state.evidence.get(index, {}).items():
            if evidence.checksum and is_folder(url):
                self.output_folders.add(posixpath.dirname(url))
                if job.shared_folders is not None and index in state.outcomes:
                    self.published[url] = index
