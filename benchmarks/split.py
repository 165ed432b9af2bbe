"""The memory of splitting: `python -m benchmarks.split`, from the project's root.

A pickle is loaded in one process. Then a stage on `Local` splits it, and another reads its pieces, two at a
time. The full size needs 10 GB of memory and 25 GB of disk. Linux only.
"""

from __future__ import annotations

import argparse
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cache import MB, in_new_process, peak_megabytes
from benchmarks.report import report

SPLIT = "stagewise_worker.data.splitting:split_file"


def table(size: int) -> Any:
    import numpy

    return numpy.random.default_rng(0).random((size // 160, 20))


def frame(size: int) -> Any:
    import pandas

    return pandas.DataFrame(table(size), copy=False)


MAKERS: dict[str, Callable[[int], Any]] = {
    "list": lambda size: [f"{number:97}" for number in range(size // 100)],
    "dict": lambda size: {f"{number:94}": number for number in range(size // 100)},
    "array": table,
    "frame": frame,
}


def make(kind: str, size: int, path: Path) -> int:
    """Gives the number of items."""
    with path.open("wb") as file:
        if kind in MAKERS:
            pickle.dump(whole := MAKERS[kind](size), file, 5)
            return len(whole)
        for number in range(size // 1000):
            pickle.dump({"number": number, "body": os.urandom(960)}, file)
    return size // 1000


def load(path: Path) -> float:
    with path.open("rb") as file:
        pickle.load(file)
    return peak_megabytes()


def through_stages(path: Path, parts: int) -> tuple[float, float, int]:
    """Seconds, the peak megabytes of all the machine's processes together, and the items that calls saw."""
    from stagewise import File, Local
    from tests.support.rig import Rig

    with tempfile.TemporaryDirectory(dir=path.parent) as store, ThreadPoolExecutor(1) as pool:
        rig, done = Rig(Local(store=store, cpus=2, idle_timeout=1), store), threading.Event()
        peak, started = pool.submit(peak_of_children, done), time.perf_counter()
        try:
            split = rig.plan(SPLIT, shared={"path": File(path), "parts": parts}).start().wait(3600)
            counts = rig.plan(lambda piece: len(piece), {"piece": split.collect()}).start().wait(3600)
        finally:
            done.set()
            rig.close()
        seconds = time.perf_counter() - started
        psutil.wait_procs(psutil.Process().children(), 30)  # The machine writes to the store as it leaves.
        return seconds, peak.result(), sum(counts.collect())


def peak_of_children(done: threading.Event) -> float:
    """Each process counts with its own high-water mark, so a spike between samples is not missed."""
    peak = 0.0
    while not done.wait(0.05):
        with suppress(OSError, IndexError, psutil.Error):
            peak = max(peak, sum(peak_megabytes(child.pid) for child in psutil.Process().children(True)))
    return peak


def measure(kind: str, megabytes: int, parts: int, path: Path) -> bool:
    items = in_new_process(make, kind, megabytes * MB, path)
    loaded = in_new_process(load, path) if kind in MAKERS else None
    seconds, peak, seen = in_new_process(through_stages, path, parts)
    if seen != items:
        sys.exit(f"The calls saw {seen:,} of {items:,} items.")
    figures = f"{kind}, {path.stat().st_size / MB:,.0f} MB in {parts}: {seconds:.1f} s, peak {peak:,.0f} MB"
    if loaded:
        return report(f"{figures}, {peak / loaded:.2f} times loading", "1.3", peak / loaded <= 1.3)
    return report(figures, "500 MB", peak < 500)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kinds", nargs="+", choices=[*MAKERS, "consecutive"], default=["frame", "consecutive"]
    )
    parser.add_argument("--megabytes", type=int, help="of each pickle; else 8,000, and 1,500 if consecutive")
    parser.add_argument("--parts", type=int, default=32)
    parser.add_argument("--quick", action="store_true", help="300 MB each")
    options = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AIRFLOW_HOME"] = folder
        for kind in options.kinds:
            megabytes = 300 if options.quick else options.megabytes or (8000 if kind in MAKERS else 1500)
            met.append(measure(kind, megabytes, options.parts, Path(folder, "input")))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
