"""What `airflow stagewise doctor` does: run one call as a stage would, with no scheduler, and judge each step."""

from __future__ import annotations

import asyncio
import shutil
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import attrs

from stagewise.backends.base import Backend
from stagewise.definition import options
from stagewise.definition.target import Target
from stagewise.engine.tasks.steps import Try
from stagewise.engine.tasks.task import Task
from stagewise.execution.collect import gather
from stagewise.execution.follower import Follower
from stagewise.planning.arguments.calls import Single
from stagewise.planning.code.dag_folder import DagFolder
from stagewise.planning.plan import write_plan
from stagewise.planning.recipe import Recipe
from stagewise.planning.run import Run
from stagewise.storage.results import open_manifest
from stagewise_plugin.doctor import probe
from stagewise_worker.common.errors import ConfigError, StagewiseError
from stagewise_worker.protocol.codec import find
from stagewise_worker.protocol.documents import Job, Plan
from stagewise_worker.protocol.layout import PlanFolder, live_folder
from stagewise_worker.protocol.news import News
from stagewise_worker.protocol.records import End, Verdict
from stagewise_worker.stores.base import Store

_TRIES = 5
_CLEAN_UP_SECONDS = 300
_ABOUT_THE_IMAGE = ("pull", "executable file", "needs python")


class Checkup:
    """Each step gives what it found, or raises."""

    _backend: Backend
    _script: str
    _store: Store
    _verdict: End
    _answer: probe.Answer

    def __init__(
        self, installation: str, given: dict[str, object], timeout: float, say: Callable[[str], None]
    ) -> None:
        self._run = Run(installation, "stagewise-doctor", uuid.uuid4().hex[:12], "probe", {})
        self._given, self._timeout, self._say = given, timeout, say
        self._planned: tuple[PlanFolder, Plan, Job] | None = None
        self._log: list[str] = []
        self._answer = {}

    def run(self, find_backend: Callable[[], Backend]) -> bool:
        """Whether all is well."""
        needed = {
            "connection": lambda: self._connection(find_backend()),
            "credentials": self._credentials,
            "store": self._use_store,
            "settings": self._plan,
            "launch": self._launch,
            "image": self._image,
        }
        try:
            well = all(self._step(name, step) for name, step in needed.items())
            if well:
                well = self._step("Python version", self._python) & self._step("logs", self._logs)
        finally:
            cleaned = self._planned is None or self._step("clean-up", self._clean_up)
        return well and cleaned

    def _step(self, name: str, step: Callable[[], str]) -> bool:
        try:
            mark, text = "ok", step()
        except Exception as error:
            mark, text = "FAILED", str(error) if isinstance(error, StagewiseError) else repr(error)
        self._say(f"{mark:<7}{name:<16}{textwrap.indent(text, ' ' * 23).lstrip()}")
        return mark == "ok"

    def _connection(self, backend: Backend) -> str:
        # A label of its own gives it a fleet of its own, so that a machine really boots, and none in use is ended.
        self._backend = attrs.evolve(
            backend,
            labels={**(backend.labels or {}), "doctor": self._run.run_id},
            start_timeout=self._timeout,
            idle_timeout=backend.platform.doctor_idle_timeout,
        )
        self._script = backend.platform.doctor_script()
        return f"It describes a {type(backend).__name__} back end."

    def _credentials(self) -> str:
        address = self._backend.store_address()
        self._store = address.open()
        credentials = getattr(getattr(self._store, "login", None), "credentials", None)
        if credentials is None:
            return "The store needs none."
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

        try:
            credentials.refresh(Request())
        except GoogleAuthError as error:
            raise ConfigError(
                f"Google gave no token: {error}. Check the connection {address.gcp_conn_id}."
            ) from None
        return f"Google knows Airflow as {getattr(credentials, 'service_account_email', 'a user')}."

    def _use_store(self) -> str:
        key = f"{self._run.plans_folder}trial"
        self._store.establish(private=self._backend.private_store)
        self._store.put(key, b"trial")
        self._store.get(key)
        self._empty_run()
        return f"Airflow can write, read, list and delete in {self._store.url}."

    def _plan(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(probe.__file__, Path(folder, "doctors_call.py"))
            given = options.checked("doctor", {**self._given, "cpu": 0.25, "timeout": 30})
            recipe = Recipe(Target.of("doctors_call:probe"), given, self._backend, DagFolder([folder]))
            self._planned = write_plan(self._store, self._run, recipe, {"script": self._script}, Single())
        return "The back end accepts the call."

    def _launch(self) -> str:
        assert self._planned
        began, (folder, plan, _) = time.monotonic(), self._planned
        for number in range(1, _TRIES + 1):
            follower = Follower(
                self._backend.store_address(), folder, 0, Try(number, _TRIES, _TRIES, plan.job)
            )
            self._verdict = asyncio.run(follower.follow(self._hear))
            if self._verdict.verdict != Verdict.RETRY:
                break
        if self._verdict.verdict == Verdict.SUCCESS:
            return f"The call ran after {time.monotonic() - began:.0f} s."
        if any(words in self._verdict.message.lower() for words in _ABOUT_THE_IMAGE):
            return "The platform gave a machine."
        raise ConfigError(self._verdict.message)

    def _hear(self, line: str) -> None:
        self._log.append(line)
        if line.startswith("Waiting for"):
            self._say(f"{'':<23}{line}")

    def _image(self) -> str:
        assert self._planned
        if self._verdict.verdict != Verdict.SUCCESS:
            raise ConfigError(self._verdict.message)
        manifest = gather(self._store, self._planned[0]).publish()
        self._answer = open_manifest(self._backend.store_address(), manifest)
        image = self._planned[2].runs_in.image or "the machine's own Python"
        return f"The worker ran with {image}, on {self._answer['machine']}."

    def _python(self) -> str:
        ours, theirs = "{}.{}".format(*sys.version_info), self._answer["python"]
        if ours != theirs:
            raise ConfigError(
                f"Airflow has Python {ours}, and the machine has {theirs}. Use Python {ours} there, or only stages "
                'that are commands or "module:function" names.'
            )
        return f"Both sides have Python {ours}."

    def _logs(self) -> str:
        if probe.GREETING not in self._log:
            raise ConfigError(
                "What the call printed did not arrive. See that nothing removes new objects in the store."
            )
        return "What the call printed came back."

    def _clean_up(self) -> str:
        assert self._planned
        folder, _, job = self._planned
        gather(self._store, folder)  # Closes an attempt that Ctrl-C has left open.
        platform = self._backend.platform
        platform.release(self._store, self._run.installation, folder, job, needed=False)
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while (left := self._remaining(folder, job)) and time.monotonic() < deadline:
            time.sleep(2 * self._store.pace)
        self._empty_run()
        if left:
            raise ConfigError(
                f"{', '.join(left)} did not end. Run `airflow stagewise sweep`, and check again."
            )
        remark = platform.judge_finding(self._answer["finding"]) if self._answer and self._script else ""
        return f"Nothing is left running. {remark}".rstrip()

    def _remaining(self, folder: PlanFolder, job: Job) -> list[str]:
        if (known := self._backend.platform.remaining(self._store, self._run.installation, job)) is not None:
            return known
        task = Task(self._store, folder, 0)
        task.catch_up()
        start = task.state.attempt.start if task.state.attempt else None
        news = start and find(News, self._store, f"{live_folder(self._run.installation)}{start.by}.news")
        return [f"The worker on {news.machine}"] if news and not news.left else []

    def _empty_run(self) -> None:
        for entry in list(self._store.entries(self._run.plans_folder)):
            self._store.delete(entry.key)
