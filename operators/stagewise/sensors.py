"""`NewFilesSensor`: the files that have arrived and that no other run was given."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import (
    AirflowRuntimeError,
    AirflowSensorTimeout,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.triggers.base import BaseTrigger, TriggerEvent

from stagewise import checks, settings
from stagewise.operators.consumers import Consumers
from stagewise.operators.files import FileSource
from stagewise.storage.address import AddressJson, StoreAddress
from stagewise.storage.arrivals import Claims, Look, Watch, claims_folder
from stagewise.storage.run_stamp import RunStamp
from stagewise_worker.common.errors import ConfigError, StagewiseError, TemporaryError

if TYPE_CHECKING:
    from airflow.sdk import Context

    from stagewise_worker.stores.base import Entry, Store

__all__ = ["NewFilesSensor"]

_REVIEW_SECONDS = 15


class _Search:
    """One run's search for files, made from JSON so that the task and its trigger share it."""

    def __init__(
        self,
        store: AddressJson,
        sensor: list[str],
        run_id: str,
        watch: dict[str, Any],
        consumers: dict[str, list[str]] | None = None,
        stamp: dict[str, Any] | None = None,
    ) -> None:
        self.address = StoreAddress.from_json(store)
        self._store = self.address.reopen()
        self.claims = Claims(self._store, *sensor)
        self.holder = self.claims.holder(run_id)
        self._watch = Watch(**watch)
        self._consumers = Consumers(sensor[1], consumers) if consumers else None
        self._stamp = RunStamp(**stamp or {"clears": -1})
        self.last = Look([], 0, "")

    def review(self) -> list[str]:
        return list(self._consumers.review(self.claims, self.holder.run_id)) if self._consumers else []

    def look(self) -> Look:
        self.last = self._watch.look(self.claims, self._store.open_other)
        return self.last

    def take(self) -> list[Entry]:
        return self.claims.take(self.holder, lambda: self.look().ready, self._stamp)


class NewFilesSensor(FileSource, BaseSensorOperator):
    """Its `output` is the `File`s that it has given to no other run. It waits deferred, in no worker slot."""

    custom_operator_name = "new_files"
    template_fields: Sequence[str] = ("url", "pattern", "since")

    def __init__(
        self,
        *,
        url: Any,
        pattern: str = "*",
        wait: bool = False,
        settle: float | timedelta = 10,
        since: datetime | str | None = None,
        limit: int | None = None,
        retries: int = 2,
        retry_delay: float | timedelta = 1,
        **kwargs: Any,
    ) -> None:
        # Airflow now and then drops a try whose trigger fires quickly. The next gets the same files.
        super().__init__(url=url, pattern=pattern, retries=retries, retry_delay=retry_delay, **kwargs)
        self.wait = checks.flag("wait", wait)
        self.settle = checks.pause("settle", settle)
        self.limit = checks.optional(checks.whole(1))("limit", limit)
        self.since = since
        if not (hasattr(since, "iter_references") or "{" in str(since)):
            _posix_time(since)

    def execute(self, context: Context) -> Any:
        with self.failing_for_good():
            arguments = self._arguments(context)
            search = _Search(**arguments)
            for line in search.review():
                self.log.warning("%s", line)
            began = search.claims.beginning(search.holder)
            if began and RunStamp.of(context).is_predecessors(began):
                search.claims.end(search.holder)
                search = _Search(**arguments)
            elif began and (files := search.take()):
                self.log.info("This run took its files earlier, and gets the same again.")
                return self._conclude(context, search, files)
            if context["dag_run"].run_type == "backfill":
                raise AirflowSkipException("A backfill takes no new files.")
            look = search.look()
            self.log.info("%s", look.summary)
            if self.wait or not look.settling:
                files = search.take() if look.ready else []
                if files or not self.wait:
                    return self._conclude(context, search, files)
        self.log.info("Waiting for files to %s.", "arrive" if self.wait else "settle")
        # The trigger keeps the time. Airflow's timeout leaves it running for a while, and what it claimed
        # then would stay with a run that `soft_fail` has skipped.
        trigger = NewFilesTrigger(arguments, self.poke_interval, self.wait, time.time() + self.timeout)
        raise TaskDeferred(trigger=trigger, method_name="resume")

    def resume(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" in event:
            # Not one of Airflow's own exceptions, which `soft_fail` turns into a skip.
            self.log.error("%s", event["error"])
            raise StagewiseError(event["error"])
        search = _Search(**event["search"])
        files = search.claims.held_by(search.holder)
        if self.wait and not files:
            raise AirflowSensorTimeout(f"No new file arrived in {self.timeout:g} s.")
        return self._conclude(context, search, files)

    def _conclude(self, context: Context, search: _Search, files: list[Entry]) -> Any:
        if not files:
            raise AirflowSkipException("There are no new files.")
        return self.hand_on(context, search.address, search.claims.list_key(search.holder), files)

    def _arguments(self, context: Context) -> dict[str, Any]:
        watch = {"url": str(self.url), "pattern": self.pattern, "settle": self.settle, "limit": self.limit}
        return {
            "store": self.open_store(context)[0].to_json(),
            "sensor": [settings.installation(), self.dag_id, self.task_id],
            "run_id": context["dag_run"].run_id,
            "watch": {**watch, "since": _posix_time(self.since)},
            "consumers": Consumers.of(self).tasks,
            "stamp": asdict(RunStamp.of(context)),
        }

    def is_own_list(self, key: str, run_id: str) -> bool:
        return (
            key.rpartition("/")[0]
            == f"{claims_folder(settings.installation(), self.dag_id, self.task_id)}runs"
        )

    def read_list(self, store: Store, key: str, context: Mapping[str, Any]) -> list[Entry]:
        claims = self._claims(store)
        if key != claims.list_key(claims.holder(context["dag_run"].run_id)):
            raise ConfigError(
                f"The files in the XCom of {self.task_id} belong to another run, or this run has released them. "
                "Clear that task, with its downstream."
            )
        task = context["task"]
        if task.task_id in Consumers.of(self).tasks:
            task.on_success_callback = [*task.on_success_callback, lambda done: self._settle(done, "")]
        return super().read_list(store, key, context)

    def note_success(self, context: Context) -> None:
        """From the `collect` of a stage downstream."""
        if (task_id := context["ti"].task_id) in Consumers.of(self).tasks:
            self._settle(context, task_id)

    def _settle(self, context: Context, assuming: str) -> None:
        run_id = context["dag_run"].run_id
        if Consumers.of(self).have_processed(run_id, assuming):
            claims = self._claims(self.find_backend(context).store_address().reopen())
            claims.settle(claims.holder(run_id))

    def _claims(self, store: Store) -> Claims:
        return Claims(store, settings.installation(), self.dag_id, self.task_id)


class NewFilesTrigger(BaseTrigger):
    def __init__(self, search: dict[str, Any], interval: float, wait: bool, deadline: float) -> None:
        """Without `wait`, it lets the files that are there settle, and takes those that did, if any."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._arguments: dict[str, Any] = {
            "search": search,
            "interval": interval,
            "wait": wait,
            "deadline": deadline,
        }

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "stagewise.sensors.NewFilesTrigger", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            await self._take(await asyncio.to_thread(_Search, **self._arguments["search"]))
        except Exception as error:
            yield TriggerEvent({"error": str(error) if isinstance(error, StagewiseError) else repr(error)})
        else:
            yield TriggerEvent({"search": self._arguments["search"]})

    async def _take(self, search: _Search) -> None:
        interval, wait, said = self._arguments["interval"], self._arguments["wait"], ""
        settle = self._arguments["search"]["watch"]["settle"]
        reviewed = time.monotonic()
        if not wait:
            await asyncio.to_thread(search.look)
            await asyncio.sleep(settle if search.last.settling else 0)
        while True:
            left = self._arguments["deadline"] - time.time()
            try:
                if time.monotonic() - reviewed >= _REVIEW_SECONDS:
                    reviewed = time.monotonic()
                    with suppress(AirflowRuntimeError):  # The API server is away.
                        await asyncio.to_thread(search.review)
                if await asyncio.to_thread(search.take) or not wait or left <= 0:
                    return
                news = search.last.summary
            except TemporaryError as error:
                if left <= 0:
                    raise
                news = f"{error} Trying again."
            if news != said:
                self.log.info("%s", said := news)
            await asyncio.sleep(max(0.2, min(interval, left, settle if search.last.settling else interval)))


def _posix_time(since: Any) -> float | None:
    """A time with no zone is in UTC."""
    if since in (None, "", "None"):
        return None
    try:
        moment = since if isinstance(since, datetime) else pendulum.parse(str(since))
    except ValueError:
        moment = None
    if not isinstance(moment, datetime):
        checks.refuse("since", since, 'a datetime, or text such as "2026-01-31" or "2026-01-31T12:00+01:00"')
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
