"""The arguments that Google's back ends share."""

from __future__ import annotations

from dataclasses import dataclass

from stagewise import checks
from stagewise.backends.base import Backend, option
from stagewise.storage.address import StoreAddress


@dataclass(frozen=True, kw_only=True)
class GoogleBackend(Backend):
    project: str = option(checks.text, example='"acme"')
    gcp_conn_id: str = option(checks.text, "google_cloud_default")
    impersonation_chain: str | list[str] | None = option(checks.texts)
    spot: bool = option(checks.flag, False)
    on_demand_after: int | None = option(checks.whole(1), 3)

    def store_address(self) -> StoreAddress:
        assert self.store is not None
        return StoreAddress(self.store, self.gcp_conn_id, tuple(self.impersonation_chain or ()))

    def wants_spot(self, barren_losses: int) -> bool:
        """Whether a task that has lost so many machines in a row, with nothing stored, stays on Spot."""
        return self.spot and (self.on_demand_after is None or barren_losses < self.on_demand_after)
