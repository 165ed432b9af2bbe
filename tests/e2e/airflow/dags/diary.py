"""Lets a test watch and steer calls, through files in the folder that the run's `folder` param names."""

import os
import time
from pathlib import Path


def note(params, name, text=""):
    with Path(params["folder"], name).open("a") as file:
        file.write(f"{text}\n")


def notes(folder, name):
    path = Path(folder, name)
    return path.read_text().splitlines() if path.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def hold(params, gate, label):
    """Note this process under `held`, and wait until the test opens the gate."""
    note(params, "held", f"{label} {os.getpid()}")
    wait_until(Path(params["folder"], gate).exists)
