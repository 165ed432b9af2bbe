"""What is known of a cluster before any pod runs."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class NodePool:
    spot: bool = False
    gpus: bool = False
    autoscales: bool = False
    taints: tuple[str, ...] = ()
    """Their keys."""


@dataclass(frozen=True)
class Cluster:
    """Only GKE says more than the namespace."""

    namespace: str
    pools: dict[str, NodePool] = field(default_factory=dict)
    makes_pools: bool = False
    autopilot: bool = False

    @property
    def autoscales(self) -> bool:
        return self.makes_pools or any(pool.autoscales for pool in self.pools.values())

    def may_have(self, *, spot: bool | None, gpus: bool) -> bool:
        """False only if such a node is known never to come. A `spot` of None takes either kind."""
        pools = self.pools.values()
        return self.makes_pools or not pools or any(spot in (None, p.spot) and p.gpus >= gpus for p in pools)
