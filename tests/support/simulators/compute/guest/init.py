"""A VM's first process: runs its scripts and adopts its orphans. The VM is on while this lives.

SIGTERM is the ACPI soft-off. SIGUSR1 cuts the power, and so does the end of standard input, which
means that the simulator has died.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import processes

power_cut = threading.Event()


def start_script(disk, name):
    script = disk / "run" / name
    return subprocess.Popen(["bash", script], stdin=subprocess.DEVNULL) if script.exists() else None


def cut_power(*_):
    power_cut.set()
    processes.kill_descendants(os.getpid())
    os._exit(0)


def cut_power_without_simulator():
    sys.stdin.buffer.read()
    cut_power()


def soft_off(disk):
    if script := start_script(disk, "shutdown-script"):
        script.wait()
    processes.send(processes.descendants(os.getpid()), signal.SIGTERM)


def report(status):
    # The console is gone if the simulator has died, and we must live to kill the rest.
    with contextlib.suppress(BrokenPipeError):
        if not power_cut.is_set():
            print(f"startup-script exit status {status}", flush=True)


def main(disk):
    processes.adopt_orphans()
    (disk / "run" / "init.pid").write_text(str(os.getpid()))
    signal.signal(signal.SIGUSR1, cut_power)
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=soft_off, args=[disk]).start())
    threading.Thread(target=cut_power_without_simulator, daemon=True).start()
    script = start_script(disk, "startup-script")
    (disk / "run" / "booted").touch()
    if script:
        report(processes.wait_reaping_orphans(script.pid))
    while True:
        try:
            os.wait()
        except ChildProcessError:
            signal.pause()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
