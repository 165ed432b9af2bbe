"""How getting data onto a machine can end badly."""

from __future__ import annotations

from stagewise_worker.common.errors import ConfigError, NotFound, StagewiseError


class VersionGone(NotFound):
    """A file was replaced or deleted after it was pinned, and this machine has no copy."""


class NoRoom(ConfigError):
    """The data does not fit on this machine's disk, or under its cache's cap."""


class CacheBusy(StagewiseError):
    """The dataset will fit once copies in use are released. Release your own leases before trying again."""

    def __init__(self, message: str, holders: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.holders = holders
        """The versions in use."""


class Cancelled(StagewiseError):
    """Ends the threads of a transfer that has stopped. What was fetched so far is kept."""
