"""Stand-ins for the few programs of Container-Optimized OS that would touch a real host.

Usage: host_tools.py DISK PROGRAM ARGUMENTS...
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path


def machine_facts(disk):
    return json.loads((disk / "run" / "machine.json").read_text())


def on_disk(disk, path):
    """Where a path of the VM lies on the host, whether or not it already has the disk's prefix."""
    normal = Path(os.path.normpath(Path(path).absolute()))
    return normal if normal.is_relative_to(disk) else disk / normal.relative_to(normal.anchor)


def docker_config(disk):
    return on_disk(disk, os.environ.get("DOCKER_CONFIG") or f"{os.environ.get('HOME', '')}/.docker")


def docker_credential_gcr(disk, arguments):
    parser = argparse.ArgumentParser("docker-credential-gcr", allow_abbrev=False)
    parser.add_argument("command", choices=["configure-docker"])
    parser.add_argument("--registries", default="gcr.io,us.gcr.io,eu.gcr.io,asia.gcr.io")
    registries = parser.parse_args(arguments).registries.split(",")
    folder = docker_config(disk)
    if folder.relative_to(disk).parts[:1] not in [("home",), ("var",), ("tmp",), ("etc",), ("run",)]:
        sys.exit(
            f"ERROR: Unable to save docker config: mkdir /{folder.relative_to(disk)}: read-only file system"
        )
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "config.json"
    known = json.loads(config.read_text())["credHelpers"] if config.exists() else {}
    config.write_text(json.dumps({"credHelpers": known | dict.fromkeys(registries, "gcr")}))


def cos_extensions(disk, arguments):
    if arguments[:2] != ["install", "gpu"] or arguments[2:3] not in ([], ["--"]):
        sys.exit("Usage: cos-extensions install gpu [-- OPTIONS]")
    gpus = machine_facts(disk)["gpus"]
    if not gpus:
        sys.exit("No GPU card configured, aborting driver installation")
    for folder in ("bin", "lib64"):
        (disk / "var/lib/nvidia" / folder).mkdir(parents=True, exist_ok=True)
    for device in ["nvidiactl", "nvidia-uvm", *(f"nvidia{index}" for index in range(gpus))]:
        (disk / "dev" / device).touch()
    print("Finished installing the drivers.")


def mount(disk, arguments):
    """Only the two steps that make the driver's folder executable."""
    match arguments:
        case ["--bind", source, target] if source == target:
            pass
        case ["-o", "remount,exec", target]:
            pass
        case _:
            sys.exit(f"mount: not simulated: {' '.join(arguments)}")
    if not on_disk(disk, target).is_dir():
        print(f"mount: {target}: mount point does not exist.", file=sys.stderr)
        sys.exit(32)


def poweroff(disk, arguments):
    if unknown := set(arguments) - {"-f", "--force", "-h", "-P", "--poweroff", "now", "+0"}:
        sys.exit(f"poweroff: not simulated: {' '.join(unknown)}")
    os.kill(int((disk / "run" / "init.pid").read_text()), signal.SIGUSR1)
    signal.pause()


def shutdown(disk, arguments):
    if not {"now", "+0"} & set(arguments):
        sys.exit("shutdown: only 'now' is simulated")
    poweroff(disk, arguments)


PROGRAMS = {
    "docker-credential-gcr": docker_credential_gcr,
    "cos-extensions": cos_extensions,
    "mount": mount,
    "poweroff": poweroff,
    "shutdown": shutdown,
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[2]](Path(sys.argv[1]), sys.argv[3:])
