"""Stores as Airflow reaches them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from stagewise_worker.common.backoff import PATIENCE
from stagewise_worker.stores import open_store
from stagewise_worker.stores.base import Store

if TYPE_CHECKING:
    from stagewise_worker.google.tokens import Login


class AddressJson(TypedDict):
    url: str
    gcp_conn_id: str | None
    impersonation_chain: list[str]


@dataclass(frozen=True)
class StoreAddress:
    """Where a store is, and which connection opens it. It holds no credential, so it may go in XCom."""

    url: str
    gcp_conn_id: str | None = None
    """None uses `google_cloud_default` if there is one, else Google's application default credentials."""
    impersonation_chain: tuple[str, ...] = ()

    def open(self) -> Store:
        """This may look up a connection, so call it from a task or through `sync_to_async`."""
        return open_store(self.url, self._google_login)

    def reopen(self) -> Store:
        """A store that is known to have been made, so that it is waited for if it is away."""
        return self.open().expect(PATIENCE)

    def to_json(self) -> AddressJson:
        chain = list(self.impersonation_chain)
        return {"url": self.url, "gcp_conn_id": self.gcp_conn_id, "impersonation_chain": chain}

    @classmethod
    def from_json(cls, data: AddressJson) -> StoreAddress:
        return cls(data["url"], data["gcp_conn_id"], tuple(data["impersonation_chain"]))

    def _google_login(self) -> Login:
        from stagewise.storage.credentials import ConnectionLogin  # Google's libraries are slow to import.

        return ConnectionLogin(self.gcp_conn_id, self.impersonation_chain)


def open_with_default_connection(url: str) -> Store:
    """The entry point by which a `File` that came from no store finds Airflow's credentials."""
    return StoreAddress(url).open()
