"""What servers need from this machine: ports, and their turn on it."""

import fcntl
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import IO

LOOPBACK = "127.0.0.1"
_held_by_this_process = Lock()


@contextmanager
def refusing_port() -> Iterator[int]:
    """A loopback port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        yield reserved.getsockname()[1]


def free_port() -> int:
    with refusing_port() as port:
        return port


def require_free(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError as error:
            raise RuntimeError(f"Cannot listen on port {port} ({error.strerror}). Choose another.") from None


@contextmanager
def airflow_turn() -> Iterator[IO[bytes]]:
    """Wait until no other Airflow of ours runs on this machine, and keep it so."""
    if not _held_by_this_process.acquire(blocking=False):
        raise RuntimeError("This process already runs an Airflow. Stop it before starting another.")
    try:
        path = Path(tempfile.gettempdir(), "stagewise-airflow.lock")
        if not path.exists():
            path.touch()
        with path.open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"Waiting for another local Airflow to stop ({path})...", file=sys.stderr, flush=True)
                with _alarm_paused():
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
    finally:
        _held_by_this_process.release()


@contextmanager
def _alarm_paused() -> Iterator[None]:
    """Stop the clock of pytest-timeout, which is this alarm."""
    remaining = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *remaining)
