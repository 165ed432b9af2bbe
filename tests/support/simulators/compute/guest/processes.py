"""Keeps hold of every descendant of a process, whatever group or session it moves to."""

import contextlib
import ctypes
import os
import signal
import sys
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    """Make orphaned descendants our children, so that a daemon stays in our tree. Only Linux can."""
    if sys.platform == "linux" and ctypes.CDLL(None, use_errno=True).prctl(
        PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0
    ):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def wait_reaping_orphans(pid):
    """Wait for child `pid`, and return its exit status as a shell reports it."""
    while True:
        ended, status = os.wait()
        if ended == pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def descendants(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def freeze_descendants(pid):
    frozen = set()
    while new := [process for process in descendants(pid) if process not in frozen]:
        send(new, signal.SIGSTOP)
        frozen.update(new)
    return frozen


def kill_descendants(pid):
    # Frozen first, so that none lives to see another die and react, as none could in a power cut.
    while alive := [process for process in freeze_descendants(pid) if is_alive(process)]:
        send(alive, signal.SIGKILL)
        time.sleep(0.005)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
