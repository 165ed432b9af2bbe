"""The index of outcomes that later runs may reuse.

Calls with the same code, environment, `env` and shared arguments form a group. `collect` adds packs to the group's
folder, each holding newly computed outcomes by the keys of their calls' own arguments, with their evidence: the
versions of files outside the store that those calls read or published.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stagewise.engine.state import Evidence
from stagewise.engine.task import Task, load_job
from stagewise_worker.data.versions import version_now
from stagewise_worker.formats import ASKED, INDEX, Job, Outcome, Plan
from stagewise_worker.layout import PlanFolder, digest, reuse_folder
from stagewise_worker.stores.base import Store, to_json

_PACK_SIZE = 20_000
_READERS = 16


@dataclass
class Found:
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    homes: set[str] = field(default_factory=set)
    """The plans that they live in."""
    published: list[tuple[int, str, str]] = field(default_factory=list)
    """The call, URL and checksum of each file that they have published."""


def group_folder(installation: str, job: Job, shared_key: str) -> str:
    identity = [job.fingerprint, job.reuse, job.environment, sorted(job.env.items()), shared_key]
    return f"{reuse_folder(installation)}{digest(to_json(identity), 32)}/"


def plan_id_of(pack_key: str) -> str:
    return pack_key.rpartition("/")[2].partition("-")[0]


def look_up(store: Store, group: str, wanted: Mapping[str, int], offered: Mapping[str, str]) -> Found:
    """`wanted` are the calls by their keys. Each gets its newest outcome whose evidence still holds."""
    found = Found()
    versions: dict[str, str | None] = {}
    for entry in sorted(store.entries(group), key=lambda entry: entry.updated, reverse=True):
        if len(found.outcomes) == len(wanted):
            break
        pack = store.find_intact_json(entry.key)
        if pack is None or not pack["asked"].items() <= offered.items():
            continue
        keys = [key for key in pack["outcomes"] if key in wanted and wanted[key] not in found.outcomes]
        if not keys or any(store.stat(PlanFolder(path).removed) for path in pack["homes"]):
            continue
        evidence: dict[str, Evidence] = {key: pack["evidence"].get(key, {}) for key in keys}
        unseen = list({url for each in evidence.values() for url in each} - {INDEX, *versions})
        with ThreadPoolExecutor(_READERS) as pool:
            versions.update(
                zip(unseen, pool.map(lambda url: version_now(url, store.open_other), unseen), strict=True)
            )
        for key in keys:
            versions[INDEX], call = str(wanted[key]), wanted[key]
            if all(version and version == versions[url] for url, (version, _) in evidence[key].items()):
                found.outcomes[call] = pack["outcomes"][key]
                found.published += [
                    (call, url, checksum) for url, (_, checksum) in evidence[key].items() if checksum
                ]
        if any(wanted[key] in found.outcomes for key in keys):
            found.homes.update(pack["homes"])
    return found


class Publisher:
    def __init__(self, store: Store, folder: PlanFolder, plan: Plan) -> None:
        self._store = store
        self._folder = folder
        self._plan = plan
        self._packs: dict[tuple[str, tuple[str, ...]], dict[str, Outcome]] = defaultdict(dict)
        self._evidence: dict[str, Evidence] = {}

    def add(self, task: Task) -> None:
        """A cleared task's outcomes may come from several jobs, and each is filed under its own."""
        state = task.state
        if self._plan.shared_key is None or not state.computed_by:
            return
        keys = self._store.get_json(self._folder.keys(task.index))
        asked = tuple(sorted(name.removeprefix(ASKED) for name in state.counts if name.startswith(ASKED)))
        for index, job in state.computed_by.items():
            if key := keys[index - state.calls.start]:
                self._packs[job, asked][key] = state.outcomes[index]
                if index in state.evidence:
                    self._evidence[key] = state.evidence[index]
        if sum(map(len, self._packs.values())) >= _PACK_SIZE:
            self.flush()

    def flush(self) -> None:
        plan = self._plan
        for (job_key, asked), outcomes in self._packs.items():
            job = load_job(self._store, job_key)
            if job.reuse is not None and job.shared is None and plan.shared_key is not None:
                pack: dict[str, Any] = {
                    "homes": [self._folder.path, *plan.relies_on],
                    "asked": {name: plan.offered_keys[name] for name in asked},
                    "outcomes": outcomes,
                    "evidence": {key: self._evidence[key] for key in outcomes.keys() & self._evidence.keys()},
                }
                data, group = to_json(pack), group_folder(plan.installation, job, plan.shared_key)
                self._store.create(f"{group}{self._folder.id}-{digest(data, 16)}", data)
        self._packs.clear()
        self._evidence.clear()
