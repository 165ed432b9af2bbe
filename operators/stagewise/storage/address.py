"""Stores as Airflow reaches them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

from stagewise_worker.common.backoff import PATIENCE
from stagewise_worker.data.references import File
from stagewise_worker.stores.base import Store
from stagewise_worker.stores.directory import DirectoryStore


@dataclass(frozen=True)
class StoreAddress:
    """Where a store is, and which connection opens it. It holds no credential, so it may go in XCom."""

    url: str
    gcp_conn_id: str | None = None
    """None uses `google_cloud_default` if there is one, else Google's application default credentials."""
    impersonation_chain: tuple[str, ...] = ()

    def open(self) -> Store:
        """This may look up a connection, so call it from a task or through `sync_to_async`."""
        store: Store
        if "://" in self.url:
            from stagewise.storage.credentials import GoogleClientStore

            store = GoogleClientStore(self.url, self.gcp_conn_id, self.impersonation_chain)
        else:
            store = DirectoryStore(self.url)
        store.open_other = cache(self.open_other)  # type: ignore[method-assign]
        return store

    def reopen(self) -> Store:
        """A store that is known to have been made, so that it is waited for if it is away."""
        return self.open().expect(PATIENCE)

    def open_other(self, url: str) -> Store:
        """A user's bucket or folder, through the same connection."""
        return replace(self, url=url).open()

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "impersonation_chain": list(self.impersonation_chain)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> StoreAddress:
        return cls(data["url"], data["gcp_conn_id"], tuple(data["impersonation_chain"]))


File.default_access = StoreAddress("").open_other
