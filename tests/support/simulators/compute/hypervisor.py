"""Boots a VM as real processes with a disk folder, a serial console and a metadata server."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support.simulators.metadata import MetadataServer

from .guest import host_tools, processes

GUEST = Path(__file__).parent / "guest"
GUEST_PYTHON = [sys.executable, "-E", "-s"]
# All that a script or a container finds of the host's programs. There is no Python among them.
TOOLS = (
    "awk base64 basename bash cat chmod cp curl cut date dd df dirname du echo env expr false find grep "
    "gzip head id ln ls mkdir mkfifo mktemp mv nohup nproc od printenv printf readlink rm rmdir sed seq "
    "setsid sh sha256sum sleep sort stat sync tail tar tee test timeout touch tr true uname uniq wc xargs"
)
KEPT_FOLDERS = ["home", "root", "usr/bin", "var/lib", "var/log"]
VOLATILE_FOLDERS = ["dev", "etc", "mnt/disks", "run", "tmp"]
COMPUTE_SCOPES = {"https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/compute"}


def write_program(path, *command):
    # Not a link: a virtual environment's Python must be started by its own path.
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


class Guest:
    """The processes of one boot."""

    def __init__(self, vm, environment, on_power_off):
        self.frozen = False
        self._booted = vm.disk / "run" / "booted"
        port = vm.disk / "dev" / "ttyS0"
        os.mkfifo(port)
        (vm.disk / "dev" / "console").symlink_to(port)
        reader = os.open(port, os.O_RDONLY | os.O_NONBLOCK)
        with port.open("wb") as writer:
            self._init = subprocess.Popen(
                [*GUEST_PYTHON, GUEST / "init.py", vm.disk],
                env=environment,
                cwd=vm.disk,
                stdin=subprocess.PIPE,
                stdout=writer,
                stderr=writer,
                start_new_session=True,
            )
        os.set_blocking(reader, True)
        self._copier = threading.Thread(
            target=self._copy, args=(reader, vm.console, on_power_off), daemon=True
        )
        self._copier.start()

    def _copy(self, reader, console, on_power_off):
        while data := os.read(reader, 65536):
            console.write(data)
        os.close(reader)
        threading.Thread(target=on_power_off, daemon=True).start()

    def processes(self):
        return processes.descendants(self._init.pid)

    def freeze(self):
        # A script that has yet to start would escape.
        while not self._booted.exists() and self._init.poll() is None:
            time.sleep(0.005)
        processes.freeze_descendants(self._init.pid)
        self.frozen = True

    def thaw(self):
        processes.send(self.processes(), signal.SIGCONT)
        self.frozen = False

    def soft_off(self):
        if not self.frozen:
            self._init.terminate()

    def kill(self):
        self._init.send_signal(signal.SIGUSR1)
        self._init.stdin.close()
        self._init.wait()
        self._copier.join(5)


class ScopedTokens:
    """Notes the tokens of a VM whose scopes do not cover Compute Engine."""

    def __init__(self, tokens, out_of_scope):
        self._tokens, self._out_of_scope = tokens, out_of_scope

    def issue(self, principal):
        token, lifetime = self._tokens.issue(principal)
        self._out_of_scope.add(token)
        return token, lifetime


class Hypervisor:
    def __init__(self, tokens, project, images, environment):
        self._tokens, self._project = tokens, project
        self._images, self._environment = images, environment
        self.out_of_scope_tokens = set()
        # A short path, because programs put Unix sockets under TMPDIR.
        self._folder = Path(tempfile.mkdtemp(prefix="gce-")).resolve()
        self._tools = self._folder / "bin"
        self._tools.mkdir()
        for name in TOOLS.split():
            if program := shutil.which(name):
                (self._tools / name).symlink_to(program)
        self._image_paths = {None: str(self._tools)}
        # Bound and never listening, so it refuses every connection.
        self._dead_end = socket.socket()
        self._dead_end.bind(("127.0.0.1", 0))

    def close(self):
        self._dead_end.close()
        # Caches on the disks are read-only.
        for folder, names, _ in os.walk(self._folder):
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(self._folder)

    def boot(self, vm, on_power_off):
        self._prepare_disk(vm)
        vm.metadata_server = self._metadata_server(vm)
        endpoints = self._endpoints(vm) | vm.metadata_server.env
        images = {name: self._path_in_image(python) for name, python in self._images.items()}
        facts = {"gpus": vm.gpus, "images": images, "environment": endpoints}
        (vm.disk / "run" / "machine.json").write_text(json.dumps(facts))
        self._copy_script(vm, "startup-script")
        own = {"STAGEWISE_ROOT": vm.disk, "HOME": vm.disk / "root", "TMPDIR": vm.disk / "tmp"}
        vm.guest = Guest(vm, endpoints | own | {"PATH": f"{vm.disk}/usr/bin:{self._tools}"}, on_power_off)

    def soft_off(self, vm):
        self._copy_script(vm, "shutdown-script")
        vm.guest.soft_off()

    def cut_power(self, vm):
        vm.guest.kill()
        vm.metadata_server.close()
        vm.guest = vm.metadata_server = None

    def _copy_script(self, vm, key):
        if key in vm.metadata:
            (vm.disk / "run" / key).write_text(vm.metadata[key], encoding="utf-8")

    def _prepare_disk(self, vm):
        vm.disk = vm.disk or Path(tempfile.mkdtemp(dir=self._folder, prefix=""))
        for folder in VOLATILE_FOLDERS:
            shutil.rmtree(vm.disk / folder, ignore_errors=True)
        for folder in KEPT_FOLDERS + VOLATILE_FOLDERS:
            (vm.disk / folder).mkdir(parents=True, exist_ok=True)
        write_program(vm.disk / "usr/bin/docker", *GUEST_PYTHON, GUEST / "docker.py", vm.disk)
        for name in host_tools.PROGRAMS:
            write_program(vm.disk / "usr/bin" / name, *GUEST_PYTHON, GUEST / "host_tools.py", vm.disk, name)

    def _metadata_server(self, vm):
        account = vm.blueprint.account
        in_scope = COMPUTE_SCOPES & set(account.get("scopes", []))
        return MetadataServer(
            self._tokens if in_scope else ScopedTokens(self._tokens, self.out_of_scope_tokens),
            name=vm.name,
            principal=account.get("email"),
            project=self._project,
            zone=vm.zone,
            instance_id=vm.id,
            attributes=vm.metadata,
        )

    def _endpoints(self, vm):
        """The test's environment. Its URLs lead nowhere on a VM that has no route to Google."""
        nowhere = "http://{}:{}".format(*self._dead_end.getsockname())
        return {"NO_GCE_CHECK": "true"} | {
            name: nowhere if value.startswith("http://") and not vm.blueprint.reaches_google else value
            for name, value in self._environment.items()
        }

    def _path_in_image(self, python):
        if python not in self._image_paths:
            folder = Path(tempfile.mkdtemp(dir=self._folder, prefix="image-"))
            for name in ("python", "python3"):
                write_program(folder / name, python)
            self._image_paths[python] = f"{folder}:{self._tools}"
        return self._image_paths[python]
