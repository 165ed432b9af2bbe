"""The options that Google's back ends share."""

from __future__ import annotations

from urllib.parse import quote, urlencode

import attrs

from stagewise import checks
from stagewise.backends.base import Backend
from stagewise.backends.options import option
from stagewise.storage.address import StoreAddress


@attrs.frozen(kw_only=True, slots=False)
class GoogleBackend(Backend):
    project: str = option(checks.text, example='"acme"')
    gcp_conn_id: str = option(checks.text, "google_cloud_default", label="Google connection")
    impersonation_chain: str | list[str] | None = option(checks.texts)
    spot: bool = option(checks.flag, False, label="Spot", hint="Use Spot machines.")
    on_demand_after: int | None = option(checks.whole(1), 3)

    def store_address(self) -> StoreAddress:
        assert self.store is not None
        return StoreAddress(self.store, self.gcp_conn_id, tuple(self.impersonation_chain or ()))

    def console_url(self, *path: str) -> str:
        page = "/".join(quote(part, safe="") for part in path)
        return f"https://console.cloud.google.com/{page}?{urlencode({'project': self.project})}"

    def wants_spot(self, barren_losses: int) -> bool:
        """Whether a task that has lost so many machines in a row, with nothing stored, stays on Spot."""
        return self.spot and (self.on_demand_after is None or barren_losses < self.on_demand_after)
