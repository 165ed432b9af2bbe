"""The cache's speed and memory: `python -m benchmarks.cache`, from the project's root.

Fetches come from the Cloud Storage simulator on loopback, each in a process of its own. Linux only.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.report import report
from stagewise_worker.data.cache.leases import Cache
from stagewise_worker.data.transfer import STREAMS
from stagewise_worker.data.versions import pin, version_id
from stagewise_worker.stores.directory import DirectoryStore
from stagewise_worker.stores.gcs import GcsStore

MB = 1_000_000


def peak_megabytes(process: int | str = "self") -> float:
    # getrusage would also count the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 / MB


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fetch(url: str, folder: Path, streams: int = STREAMS) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    open_store = GcsStore if url.startswith("gs://") else DirectoryStore
    listing = pin(url, open_store)
    started = time.perf_counter()
    with Cache(folder, keep_free=0, streams=streams).lease(version_id(listing), lambda: listing, open_store):
        return time.perf_counter() - started, peak_megabytes()


def hit(version: str, folder: Path) -> float:
    started = time.perf_counter()
    with Cache(folder).lease(version, lambda: sys.exit("That was a miss."), DirectoryStore):
        return time.perf_counter() - started


def from_a_bucket(folder: Path, megabytes: int) -> list[bool]:
    # Imported here so that the measured processes do not load it.
    from tests.support.simulators.cloud import Cloud

    with Cloud() as cloud:
        os.environ.update(cloud.worker_env())
        bucket, block = cloud.storage.create_bucket("bucket"), os.urandom(MB)
        cloud.storage.put("bucket", "big", (block for _ in range(megabytes)))
        seconds, peak = in_new_process(fetch, f"{bucket}/big", folder / "big")
        cloud.storage.put("bucket", "slow", (block for _ in range(64)))
        cloud.bytes_per_second = 8 * MB
        one, _ = in_new_process(fetch, f"{bucket}/slow", folder / "one", 1)
        many, _ = in_new_process(fetch, f"{bucket}/slow", folder / "many")
    throttled = f"64 MB at 8 MB/s a connection: {one:.1f} s in one stream, {many:.1f} s in {STREAMS}"
    return [
        report(f"One file of {megabytes:,} MB: {seconds:.1f} s, peak {peak:.0f} MB", "200 MB", peak < 200),
        report(f"{throttled}, {one / many:.1f} times as fast", "4 times", one / many >= 4),
    ]


def many_files(folder: Path, count: int) -> list[bool]:
    for number in range(count):
        path = folder / "data" / f"part-{number // 1000}" / f"image-{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"%d" % number)
    seconds, peak = in_new_process(fetch, str(folder / "data"), folder / "files")
    version = version_id(pin(str(folder / "data"), DirectoryStore))
    hits = sorted(in_new_process(hit, version, folder / "files") for _ in range(5))
    spread = f"median {hits[2]:.2f} s, from {hits[0]:.2f} to {hits[-1]:.2f}"
    return [
        report(f"{count:,} files from a folder: {seconds:.1f} s, peak {peak:.0f} MB", "200 MB", peak < 200),
        report(f"Five hits on {count:,} files: {spread}", "1 s", hits[2] < 1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=8000, help="the size of the big file")
    parser.add_argument("--files", type=int, default=100_000, help="the number of small files")
    parser.add_argument("--quick", action="store_true", help="300 MB and 2,000 files")
    options = parser.parse_args()
    if options.quick:
        options.megabytes, options.files = 300, 2000
    with tempfile.TemporaryDirectory() as folder:
        met = from_a_bucket(Path(folder), options.megabytes) + many_files(Path(folder), options.files)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
