"""What both kinds of VM fleet share: every request is made in paced rounds, off the watcher's thread."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from stagewise.backends.compute_engine.client import Client
from stagewise.backends.compute_engine.faults import Fault, Setbacks, explain
from stagewise.backends.compute_engine.vm.script import Boot
from stagewise.backends.fleet.driver import EMPTY, Condition, Machine, Provider
from stagewise.backends.fleet.placement import fits, needs_of
from stagewise.engine.driver import Launch, Sighting, Site
from stagewise.engine.ledgers.ledger import Ledger, Sheet
from stagewise_worker.common.errors import ConfigError, StoreError, TemporaryError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.protocol.journal import Cause

_BOOTING_SECONDS, _STEADY_SECONDS, _LONGEST_SECONDS = 2.5, 5, 60
_log = logging.getLogger(__name__)


class VmProvider(Provider):
    def __init__(self, boot: Boot, site: Site, client: Client) -> None:
        self.boot, self.backend, self.site, self.client = boot, boot.backend, site, client
        self.ledger = Ledger(site.store, boot.ledger_key, EMPTY)
        self.setbacks = Setbacks()
        self._conditions: dict[str, Condition] = {}
        self._trouble: Fault | None = None
        self._round: Future[None] | None = None
        self._ended = -float("inf")
        self._failures = 0
        self._surveyed: set[tuple[str, bool]] | None = None

    @abstractmethod
    def survey(self, machines: dict[str, Machine]) -> dict[str, Condition]:
        """One round: bring the VMs closer to the ledger, and say which are not simply alive."""

    @abstractmethod
    def order(self, ledger: Sheet, demand: Sequence[Launch]) -> list[Fault]:
        """Add machines to the ledger, or say what stands in the way."""

    @property
    def trouble(self) -> str:
        return self._trouble.message if self._trouble else ""

    def observe(self, ledger: Sheet) -> dict[str, Condition]:
        return dict.fromkeys(ledger["machines"], Condition("alive")) | self._conditions

    def reserve(self, ledger: Sheet, demand: Sequence[Launch]) -> Sighting:
        before = len(ledger["machines"])
        try:
            faults = [self._trouble] if self._trouble else self.order(ledger, demand)
        except ConfigError as error:
            faults = [Fault(str(error), lasting=True)]
        if not faults or len(ledger["machines"]) > before:
            added = list(ledger["machines"].values())[before:]
            return Sighting(
                "starting", "Compute Engine to give a VM" + (added[0].get("note", "") if added else "")
            )
        if any(
            self.could_run(machine, demand[0]) for machine in ledger["machines"].values() if machine["up"]
        ):
            return Sighting("queued", f"room on a running VM, as no more can be had: {reasons(faults)}")
        if all(fault.lasting for fault in faults):
            return Sighting("ended", reasons(faults), Cause.FATAL)
        return Sighting("starting", f"Compute Engine to give a VM: {reasons(faults)}")

    def converge(self, ledger: Sheet) -> None:
        if self._round and not self._round.done():
            return
        machines = ledger["machines"]
        wishes = {(id, machine["dismissed"]) for id, machine in machines.items()}
        if self._failures:
            pause = min(2.0**self._failures, _LONGEST_SECONDS)
        elif self._surveyed is None or not wishes <= self._surveyed:
            pause = 1
        else:
            pause = (
                _STEADY_SECONDS if all(machine["up"] for machine in machines.values()) else _BOOTING_SECONDS
            )
        if time.monotonic() - self._ended >= pause:
            self._surveyed = wishes
            self._round = self.site.pool.submit(self._run_round, machines)

    def close(self) -> None:
        self.client.close()

    def is_overdue(self, machine: Machine) -> bool:
        """A little before its tasks would expire, so that they learn what its console says."""
        limit = self.backend.start_seconds
        return bool(time.time() - machine["created"] > limit - min(60, limit / 2))

    def could_run(self, machine: Machine, launch: Launch) -> bool:
        return (
            not machine["dismissed"]
            and self.suits(machine, launch)
            and fits(needs_of(launch), machine["room"])
        )

    def _run_round(self, machines: dict[str, Machine]) -> None:
        try:
            self._conditions, self._trouble = self.survey(machines), None
        except ApiError as error:
            self._trouble = Fault(explain(error, self.backend.project), lasting=not error.passing)
        except (ConfigError, StoreError, TemporaryError) as error:
            self._trouble = Fault(str(error), lasting=isinstance(error, ConfigError))
        except Exception as error:
            _log.exception("A fault in stagewise's Compute Engine back end.")
            self._trouble = Fault(repr(error))
        if self._trouble:
            _log.warning("%s", self._trouble.message)
            self._conditions = self._conditions | self._never_to_come(machines, self._trouble)
        self._failures = min(self._failures + 1, 10) if self._trouble else 0
        self._ended = time.monotonic()
        self.site.wake()

    def _never_to_come(self, machines: dict[str, Machine], trouble: Fault) -> dict[str, Condition]:
        """Once a right is withdrawn, nothing can be learned of new machines. Struck off, they end themselves."""
        awaited = [id for id, machine in machines.items() if trouble.lasting and not machine["up"]]
        return dict.fromkeys(awaited, Condition("gone", trouble.message))


def reasons(faults: Iterable[Fault]) -> str:
    return "; ".join(dict.fromkeys(fault.message for fault in faults))
