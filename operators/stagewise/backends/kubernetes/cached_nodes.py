"""Remembers which nodes hold which datasets, for longer than the pods that said so."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from stagewise.backends.base import Json
from stagewise.backends.kubernetes.status import nodes
from stagewise.engine.driver import Site
from stagewise.engine.ledgers.ledger import Ledger
from stagewise_worker.protocol.codec import Document
from stagewise_worker.protocol.layout import digest, slug
from stagewise_worker.stores.base import ROOT

_REREAD_SECONDS = 2
_LISTEN_SECONDS = 120
_KEEP_SECONDS = 7 * 86400
_MOST_NODES = 100


@dataclass(frozen=True)
class _Cache:
    disk: str | None
    datasets: list[str]
    at: float


@dataclass
class _Caches(Document):
    nodes: dict[str, _Cache] = field(default_factory=dict)


class CachedNodes:
    def __init__(self, site: Site, cache: str) -> None:
        """`cache` is equal for back ends that share the same folders on the same nodes."""
        self._heartbeats = site.heartbeats
        key = f"{ROOT}/warm/{slug(site.installation)}/{digest(cache, 16)}"
        self._ledger = Ledger(site.store, key, _Caches)
        self._saved: dict[str, _Cache] = {}
        self._read = -float("inf")
        self._pods: dict[str, float] = {}
        self._heard: dict[str, list[str]] = {}
        self._unsaved: dict[str, _Cache] = {}

    def listen_to(self, pod: Json) -> None:
        self._pods[pod["metadata"]["uid"]] = time.monotonic()

    def learn(self, known: dict[str, nodes.Node]) -> None:
        """Take in what those pods have said. `known` are the cluster's nodes."""
        hour = time.time() // 3600 * 3600  # Coarse, so that the same news again costs no write.
        for uid, seen in list(self._pods.items()):
            news = self._heartbeats.news(uid)
            if news and news.datasets is not None and sorted(news.datasets) != self._heard.get(uid):
                self._heard[uid] = sorted(news.datasets)
                disk = known[news.machine].disk if news.machine in known else None
                self._unsaved[news.machine] = _Cache(disk, self._heard[uid], hour)
            if time.monotonic() - seen > _LISTEN_SECONDS:
                del self._pods[uid]
                self._heard.pop(uid, None)
        if self._unsaved and (caches := self._ledger.update(self._save)) is not None:
            self._saved, self._unsaved = caches.nodes, {}

    def nodes_for(self, spec: Json, datasets: list[str], known: dict[str, nodes.Node] | None) -> list[str]:
        """The nodes that hold the datasets and could run the pod. `known` is None if Airflow may not list nodes."""
        if time.monotonic() - self._read > _REREAD_SECONDS:
            self._saved, self._read = self._ledger.read().nodes, time.monotonic()
        entries = sorted((self._saved | self._unsaved).items(), key=lambda item: -item[1].at)
        return [
            name
            for name, entry in entries
            if {*datasets} <= {*entry.datasets} and (known is None or _usable(known.get(name), entry, spec))
        ][:_MOST_NODES]

    def _save(self, caches: _Caches) -> None:
        caches.nodes.update(self._unsaved)
        for name, entry in list(caches.nodes.items()):
            if not entry.datasets or time.time() - entry.at > _KEEP_SECONDS:
                del caches.nodes[name]


def _usable(node: nodes.Node | None, entry: _Cache, spec: Json) -> bool:
    if node is None or not node.ready or node.cordoned or entry.disk not in (None, node.disk):
        return False
    return nodes.suits(spec, node) and nodes.fits(spec, node)
