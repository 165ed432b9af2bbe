"""Runs each call of one attempt once, and closes the attempt with the reason why it stopped."""

from __future__ import annotations

import shutil
import signal
import threading
import time
import traceback
from contextlib import suppress

from stagewise_worker.agent.call import EXIT_SECONDS, Call, CallFailed, Downloads
from stagewise_worker.agent.call_data import CallData
from stagewise_worker.agent.host import Host
from stagewise_worker.agent.recorder import Fenced, Recorder
from stagewise_worker.agent.runner_process import RunnerProcess
from stagewise_worker.common.backoff import patiently
from stagewise_worker.common.errors import StagewiseError
from stagewise_worker.common.text import shorten
from stagewise_worker.protocol.codec import read
from stagewise_worker.protocol.layout import AttemptRef
from stagewise_worker.protocol.outcomes import Arguments, CallError, ErrorKind
from stagewise_worker.protocol.records import Cause, Past, Want
from stagewise_worker.values.secret import Vault

_TRACEBACKS_LOGGED = 20
_NO_PAST = Past()


class _Leave(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        self.cause, self.detail = cause, detail


def run_attempt(
    host: Host, ref: AttemptRef, stop: threading.Event, devices: tuple[int, ...] | None = None
) -> None:
    """Returns once nothing of the attempt is running. `stop` says that its journal has been closed."""
    fault = ""
    try:
        with suppress(Fenced):
            want = patiently(lambda: read(Want, host.store, ref.folder.record(ref.task, ref.number)))
            _Attempt(host, ref, want, stop, devices).run()
    except Exception as error:
        traceback.print_exc()
        fault = _explain(error)
    host.heartbeat.finish(ref.id, host.mask(fault))


def _explain(error: Exception) -> str:
    if isinstance(error, StagewiseError):
        return str(error)
    if isinstance(error, OSError):
        return (
            f"The worker got an operating system error: {error}. Check the machine's disk space and limits."
        )
    return f"A fault in stagewise's worker:\n{traceback.format_exc()}"


class _Attempt:
    def __init__(
        self,
        host: Host,
        ref: AttemptRef,
        want: Want,
        stop: threading.Event,
        devices: tuple[int, ...] | None,
    ) -> None:
        self._host = host
        self._ref = ref
        self._want = want
        self._stop = stop
        self._devices = devices
        self._job = host.job(want.job)
        self._plan = host.plan(ref.folder)
        self._recorder = Recorder(host, ref)
        self._folder = host.folder / ref.id
        self._downloads = Downloads(host, self._folder)
        self._call_data = CallData(host, self._recorder, ref, self._job, self._tick)
        self._vault = Vault({}, [])
        self._runner: RunnerProcess | None = None
        self._ok = self._errors = self._failed = 0
        self._asked = time.monotonic()
        self._noticed = False

    def run(self) -> None:
        self._recorder.start()
        try:
            cause, detail = self._run_calls()
        finally:
            if self._runner:
                self._runner.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        if cause == Cause.LOST and self._host.settings.attempt:
            # Only the pod's status tells a full disk from a preemption, and exiting with 0 would erase it.
            self._recorder.flush()
            self._recorder.log.flush(last=True)
            raise SystemExit(128 + signal.SIGTERM)
        self._recorder.close(cause, detail)

    def _run_calls(self) -> tuple[Cause, str]:
        try:
            inputs = patiently(
                lambda: read(list[Arguments], self._host.store, self._ref.folder.inputs(self._ref.task))
            )
            if self._job.vault:
                self._vault = self._host.vault(self._ref.id, self._tick)
            shared = self._plan.shared if self._job.shared is None else self._job.shared
            for position, index in enumerate(self._want.calls):
                if reason := self._reason_to_leave(first=position == 0):
                    self._release_runner(keep=False)
                    return reason
                self._run_call(index, {**shared, **inputs[index % self._plan.batch_size]})
            self._release_runner(keep=bool(self._host.settings.fleet))
        except Fenced:
            raise
        except _Leave as leave:
            return leave.cause, leave.detail
        except Exception as error:
            return Cause.FATAL, _explain(error)
        return Cause.FINISHED, ""

    def _reason_to_leave(self, first: bool) -> tuple[Cause, str] | None:
        self._tick()
        if self._host.notice:
            return Cause.YIELDED if first else Cause.LOST, self._host.notice[1]
        if self._host.too_old_for(self._job.timeout):
            return Cause.YIELDED, "the machine is near its max_lifetime"
        if self._gives_up():
            return Cause.YIELDED, "too many calls have failed"
        if not first and time.monotonic() - self._asked >= self._host.store.pace:
            self._asked = time.monotonic()
            if patiently(lambda: self._host.store.stat(self._ref.yield_flag)):
                return Cause.YIELDED, "the stage must give up a worker"
        return None

    def _gives_up(self) -> bool:
        """A guess from the stage's counts when the attempt was wanted. The watcher has the last word."""
        stage = self._want.give_up
        if not self._failed or stage is None:
            return False
        return stage.failed + self._failed > max(stage.limit, stage.ok + self._ok)

    def _run_call(self, index: int, refs: Arguments) -> None:
        self._host.has_worked = True
        past = self._want.past.get(str(index), _NO_PAST)
        if self._want.careful:
            self._recorder.running(index)
        self._recorder.log.begin_call(index, f"[{index}] " if self._plan.batch_size > 1 else "")
        call = Call(
            self._host,
            self._recorder,
            self._downloads,
            self._call_data,
            self._live_runner(),
            self._ref,
            self._vault,
            index,
            past.checkpoint,
            self._job.timeout,
            self._want.memory,
        )
        try:
            try:
                outcome = call.run(past.attempts + 1, refs, self._plan.mapped, self._tick)
            finally:
                self._call_data.release()
                self._recorder.log.end_call()
        except CallFailed as failure:
            self._record_failure(call, failure, final=past.errors >= self._job.retries)
        else:
            self._ok += 1
            self._recorder.supersede(call.checkpoint)
            self._recorder.outcome(index, outcome, call.began, call.cpu, call.peak)

    def _record_failure(self, call: Call, failure: CallFailed, final: bool) -> None:
        if self._host.notice and failure.kind in (ErrorKind.EXIT, ErrorKind.CRASH):
            # Either the shutdown killed it, or it saw `preempting` and left.
            raise _Leave(Cause.LOST, self._host.notice[1])
        mask = self._host.mask
        error = CallError(
            failure.kind,
            shorten(mask(failure.error), 2000),
            shorten(mask(failure.traceback), 8000),
            mask(call.arguments or "arguments not yet loaded"),
        )
        self._errors += 1
        self._failed += final
        trace = error.traceback if self._errors <= _TRACEBACKS_LOGGED else ""
        self._recorder.log.say(
            f"{trace}[stagewise] Call {call.index} ({error.arguments}) failed: {error.error}"
        )
        self._recorder.error(call.index, error, call.began)

    def _tick(self) -> None:
        if self._stop.is_set():
            raise Fenced
        self._recorder.tick()
        if self._host.notice:
            if not self._noticed:
                # A pod that Airflow deleted gets the same signal as one whose node is going.
                self._noticed = True
                self._recorder.check_fence()
                self._recorder.flush()
            when, reason = self._host.notice
            if time.monotonic() - when > self._host.settings.notice_seconds:
                raise _Leave(Cause.LOST, reason)

    def _live_runner(self) -> RunnerProcess:
        if self._runner and not self._runner.alive:
            self._runner.close()
            self._runner = None
        if self._runner is None:
            idle = self._host.runners.take((self._want.job, self._devices))
            self._runner = idle or self._host.new_runner(self._job, self._vault, self._devices)
        return self._runner

    def _release_runner(self, *, keep: bool) -> None:
        """Its last writes come before the attempt's end, and so before the next stage."""
        runner, log = self._runner, self._recorder.log
        if not (runner and runner.alive):
            return
        if keep and runner.may_wait(log.write, self._tick):
            self._host.runners.give((self._want.job, self._devices), runner)
            self._runner = None
        elif not runner.end(EXIT_SECONDS, log.write, self._tick):
            log.say(f"[stagewise] The worker process was killed, as it had not ended in {EXIT_SECONDS} s.")
        log.end_call()
