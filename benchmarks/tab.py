"""The Stages tab for a stage of 100,000 calls: `python -m benchmarks.tab`, from the project's root.

A real Airflow plans the stage, serves the tab to Chromium, and collects. No call runs: the journals are written
from here, as 100 workers would write them at worst, with a record for every call.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from playwright.sync_api import Browser

from benchmarks.report import report
from devtools.airflow import LocalAirflow
from devtools.api import Run
from devtools.deploy import Deployer
from stagewise.engine.ledgers import progress, slots
from stagewise.engine.ledgers.admit import SlotsLedger
from stagewise.engine.ledgers.ledger import Ledger
from stagewise.engine.tasks import steps
from stagewise.report.digest import TracedTask
from stagewise.report.reader import StageReader, open_store
from stagewise.storage.address import StoreAddress
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.protocol.outcomes import CallError, ErrorKind
from stagewise_worker.protocol.records import Cause, Close, Data, Failed, Finished, Start
from tests.e2e.ui.chromium import chromium

WORKERS, BATCH = 100, 100
_SHOWS = "text => document.querySelector('iframe')?.contentDocument?.body?.innerText.includes(text)"
DAG = """
from airflow.sdk import dag
from stagewise import stage

@stage(pool="closed", batch_size={batch}, workers={workers}, tolerate=0.1)
def fit(x): ...

@dag
def wide():
    fit.expand(x=range({calls}))

wide()
"""


class Pretence:
    """Stands in for the watcher and the workers."""

    def __init__(self, address: StoreAddress, folder: PlanFolder, tasks: int) -> None:
        self.address, self.folder = address, folder
        self.tasks = [TracedTask(address.open(), folder, index) for index in range(tasks)]

    def begin(self, tasks: list[TracedTask]) -> None:
        for task in tasks:
            task.open_try(steps.Try(1, 25, 25, task.plan.job))
            self._decide(task)
            task.append(Start(f"node-{task.index % 40}"))

    def work(self, tasks: list[TracedTask], calls: int) -> None:
        began = dict.fromkeys(tasks, time.time())
        for _ in range(calls):
            for task in tasks:
                index, seconds = task.state.attempt.remaining[0], time.time() - began[task]
                error = CallError(ErrorKind.ERROR, f"E{index % 12}", "line\n" * 1500, "x")
                failed = Data(errors=[Failed(index, error, began[task], seconds)])
                done = Data([Finished(index, "gAVOLg==", began[task], seconds, seconds, 1 << 26)])
                task.append(done if index % 499 else failed)
                began[task] += seconds

    def end(self, tasks: list[TracedTask]) -> None:
        for task in tasks:
            task.append(Close(Cause.FINISHED))
            self._decide(task)

    def run(self, tasks: list[TracedTask]) -> None:
        for start in range(0, len(tasks), WORKERS):
            self.begin(wave := tasks[start : start + WORKERS])
            self.work(wave, BATCH)
            self.end(wave)

    def write_ledger(self) -> None:
        claims = [
            slots.Claim(task, not task.state.ended, WORKERS) for task in self.tasks if task.state.opened
        ]
        ledger = Ledger(self.tasks[0].store, self.folder.ledger, SlotsLedger)
        ledger.insist(lambda sheet: slots.reconcile(sheet, "benchmark", claims, (), time.time()))
        begun = {claim.task: "" for claim in claims}
        counts = Ledger(self.tasks[0].store, self.folder.progress, progress.Progress)
        counts.insist(lambda sheet: progress.enter(sheet, begun, None, time.time()))

    def reads(self, collected: bool) -> list[int]:
        """The objects read for a first report, and for a second."""
        reader, store, counts = StageReader(self.address, self.folder), open_store(self.address), []
        for _ in range(2):
            with patch.object(store, "read", wraps=store.read) as read:
                reader.refresh(0 if collected else None)
                reader.report()
            counts.append(read.call_count)
        return counts

    def _decide(self, task: TracedTask) -> None:
        task.append(steps.next_record(task.state, steps.Standing(), task.plan.calls, time.time()))


def open_tab(browser: Browser, airflow: LocalAirflow, run: Run, done: int) -> tuple[float, float, int]:
    """Seconds from the click until the count shows and until everything does, and a refresh's bytes unzipped."""
    page = browser.new_page(viewport={"width": 1500, "height": 1080})
    page.context.add_cookies([{"name": "_token", "value": airflow.api.token, "url": airflow.url}])
    page.set_default_timeout(120_000)
    page.goto(f"{airflow.url}/dags/{run.dag_id}/runs/{run.run_id}")
    link, tab = page.locator("a[href$='/plugin/stages']").first, page.frame_locator("iframe[title=Stages]")
    link.wait_for()
    time.sleep(5)  # Airflow's own page goes on loading, which is not the tab's time.
    started = time.perf_counter()
    link.dispatch_event("click")
    page.wait_for_function(_SHOWS, arg=f"{done:,} done", polling=20)
    usable = time.perf_counter() - started
    tab.locator("main .notice").wait_for(state="detached")
    whole = time.perf_counter() - started
    size = len(page.request.get(f"{airflow.url}/stagewise/wide/report?run_id={run.run_id}").body())
    page.close()
    return usable, whole, size


def measure(name: str, browser: Browser, airflow: LocalAirflow, run: Run, pretence: Pretence) -> list[bool]:
    done = sum(task.state.successes for task in pretence.tasks)
    usable, whole, size = open_tab(browser, airflow, run, done)
    first, later = pretence.reads(collected=name == "finished")
    calls = pretence.tasks[0].plan.calls
    return [
        report(f"{name}: usable in {usable:.2f} s, complete in {whole:.2f} s", "2 s", usable < 2),
        report(f"{name}: {size / 1000:.0f} KB a refresh", "under 1 MB", size < 1_000_000),
        report(
            f"{name}: {first:,} reads at first, then {later:,}", "far under one a call", first < calls / 10
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 calls")
    tasks = 20 if parser.parse_args().quick else 1000
    with (
        tempfile.TemporaryDirectory() as home,
        LocalAirflow(home, Path(home, "dags")) as airflow,
        chromium() as browser,
    ):
        airflow.api.set_pool("closed", 0)
        Deployer(airflow)("wide.py", text=DAG.format(batch=BATCH, workers=WORKERS, calls=tasks * BATCH))
        run = airflow.api.trigger("wide")
        run.wait_for_task("fit.plan", "success")
        found: dict[str, Any] = run.xcom("fit.plan", key="plan")
        pretence = Pretence(StoreAddress.from_json(found["store"]), PlanFolder(found["folder"]), tasks)
        last = pretence.tasks[-tasks // 10 :]
        pretence.run(pretence.tasks[: -len(last)])
        pretence.begin(last)
        pretence.work(last, BATCH // 2)
        pretence.write_ledger()
        met = measure("live", browser, airflow, run, pretence)
        pretence.work(last, BATCH // 2)
        pretence.end(last)
        run.mark_task("fit.run", "success")
        run.wait()
        met += measure("finished", browser, airflow, run, pretence)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
