"""A stand-in for docker: a container is a process tree with a clean environment.

Usage: docker.py DISK COMMAND ARGUMENTS...
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import processes
import psutil
from docker_flags import DockerError, parse
from host_tools import docker_config, machine_facts, on_disk

DAEMON = "Error response from daemon"
REFERENCE = re.compile(
    r"(?P<repository>(?:[a-zA-Z0-9.-]+(?::\d+)?/)?[a-z0-9]+(?:(?:[./_]|__|-+)[a-z0-9]+)*)"
    r"(?P<version>(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?)"
)


def pull_image(disk, image):
    """Return the PATH inside `image`."""
    reference = REFERENCE.fullmatch(image)
    if not reference:
        raise DockerError("invalid reference format", 1)
    registry = image.partition("/")[0]
    in_google_registry = registry.endswith(("gcr.io", "pkg.dev"))
    if in_google_registry and not has_credentials(disk, registry):
        raise DockerError(f"{DAEMON}: denied: Unauthenticated request to {registry}", 1)
    paths = {name.removesuffix(":latest"): path for name, path in machine_facts(disk)["images"].items()}
    if path := paths.get(image.removesuffix(":latest")):
        return path
    if in_google_registry:
        raise DockerError(f"{DAEMON}: manifest for {image} not found: manifest unknown", 1)
    raise DockerError(
        f"{DAEMON}: pull access denied for {reference['repository']}, repository does not exist or may "
        "require 'docker login': denied: requested access to the resource is denied",
        1,
    )


def has_credentials(disk, registry):
    config = docker_config(disk) / "config.json"
    return config.exists() and registry in json.loads(config.read_text())["credHelpers"]


def pull(disk, flags, images):
    if len(images) != 1:
        raise DockerError('"docker pull" requires exactly 1 argument.', 1)
    pull_image(disk, images[0])
    print(images[0] if flags["--quiet"] else f"Status: Downloaded newer image for {images[0]}")


def volume_rewriter(disk, volumes):
    """Return a function that turns container paths in a text into their folders on the VM's disk."""
    folders = {}
    for volume in volumes:
        source, target = volume.split(":")[:2]
        folder = on_disk(
            disk, source if source.startswith("/") else f"/var/lib/docker/volumes/{source}/_data"
        )
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
        folders[target.rstrip("/")] = str(folder)
    targets = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w./-])(?:{targets})(?![\w.-])")
    return lambda text: pattern.sub(lambda match: folders[match[0]], text)


def check_devices(disk, devices):
    for source in (device.split(":")[0] for device in devices):
        if not on_disk(disk, source).exists():
            raise DockerError(
                f"docker: {DAEMON}: error gathering device information while adding custom device "
                f'"{source}": no such file or directory.',
                125,
            )


def given_environment(settings):
    pairs = (setting.partition("=") for setting in settings)
    return {
        name: value if equals else os.environ[name]
        for name, equals, value in pairs
        if equals or name in os.environ
    }


def find_program(command, path):
    # An image's system folders are its PATH here, never the host's.
    name = re.sub(r"^(/usr(/local)?)?/s?bin/", "", command)
    if program := shutil.which(name, path=path):
        return program
    raise DockerError(
        f"docker: {DAEMON}: failed to create task for container: OCI runtime create failed: unable to start "
        f'container process: exec: "{command}": executable file not found in $PATH: unknown.',
        127,
    )


def container_folder(disk, name):
    return disk / "var/lib/docker/containers" / name


def create_container(disk, name):
    folder = container_folder(disk, name)
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        message = (
            f'docker: {DAEMON}: Conflict. The container name "/{name}" is already in use by a container.'
        )
        raise DockerError(message, 125) from None
    return folder


def run(disk, flags, arguments):
    image, *command = arguments
    try:
        path = pull_image(disk, image)
    except DockerError as error:
        raise DockerError(f"Unable to find image '{image}' locally\ndocker: {error}.", 125) from None
    command = [*filter(None, flags["--entrypoint"][-1:]), *command]
    if not command:
        raise DockerError(f"docker: {DAEMON}: no command specified.", 125)
    check_devices(disk, flags["--device"])
    rewrite = volume_rewriter(disk, flags["--volume"])
    folder = create_container(disk, flags["--name"][-1] if flags["--name"] else uuid.uuid4().hex)
    # HOME and TMPDIR keep what a container writes on the VM's disk.
    environment = machine_facts(disk)["environment"] | {"PATH": path, "HOME": folder, "TMPDIR": disk / "tmp"}
    environment |= {name: rewrite(value) for name, value in given_environment(flags["--env"]).items()}
    try:
        program = find_program(rewrite(command[0]), environment["PATH"])
        return supervise(folder, [program, *map(rewrite, command[1:])], environment)
    finally:
        if flags["--rm"]:
            shutil.rmtree(folder, ignore_errors=True)


def supervise(folder, command, environment):
    processes.adopt_orphans()
    main = subprocess.Popen(
        command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True
    )
    main_process = [psutil.Process(main.pid)]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: processes.send(main_process, received))
    state = [(process.pid, process.create_time()) for process in (*main_process, psutil.Process())]
    (folder / ".starting").write_text(json.dumps(state))
    (folder / ".starting").rename(folder / ".processes")
    status = processes.wait_reaping_orphans(main.pid)
    processes.kill_descendants(os.getpid())
    return status


def running_processes(disk, name):
    """Return the container's main process and its supervisor, or nothing if it has ended."""
    folder = container_folder(disk, name)
    if "/" in name or not folder.is_dir():
        raise DockerError(f"{DAEMON}: No such container: {name}", 1)
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        recorded = [
            (psutil.Process(pid), born) for pid, born in json.loads((folder / ".processes").read_text())
        ]
        # After a reboot the numbers may belong to strangers.
        if all(process.create_time() == born and processes.is_alive(process) for process, born in recorded):
            return [process for process, _ in recorded]
    return []


def end(running, number, patience):
    processes.send(running[:1], number)
    deadline = time.monotonic() + patience
    while any(map(processes.is_alive, running)) and time.monotonic() < deadline:
        time.sleep(0.02)


def stop(disk, flags, names):
    for name in names:
        running = running_processes(disk, name)
        end(running, signal.SIGTERM, int(flags["--time"][-1]) if flags["--time"] else 10)
        end(running, signal.SIGKILL, 10)
        print(name)


def rm(disk, flags, names):
    for name in names:
        if flags["--force"] and not container_folder(disk, name).exists():
            continue
        running = running_processes(disk, name)
        if running and not flags["--force"]:
            raise DockerError(f'{DAEMON}: cannot remove container "/{name}": container is running', 1)
        end(running, signal.SIGKILL, 10)
        shutil.rmtree(container_folder(disk, name), ignore_errors=True)
        print(name)


def main(disk, command="", *arguments):
    try:
        flags, rest = parse(command, arguments)
        return {"pull": pull, "run": run, "stop": stop, "rm": rm}[command](Path(disk), flags, rest)
    except DockerError as error:
        print(error, file=sys.stderr)
        return error.status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
