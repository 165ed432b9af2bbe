"""The last release, installed from git history into a Python of its own."""

import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.support.paths import ROOT

COMMIT = "9d62087"


@dataclass
class Release:
    source: Path
    python: Path


def install_last_release(folder):
    source, prefix = folder / "source", folder / "venv"
    source.mkdir()
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"The upgrade tests need the commit {COMMIT}. In a shallow clone, run `git fetch --unshallow`.\n"
            + archive.stderr.decode()
        )
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=source, check=True)

    # PYTHONPATH would not do: an editable install still supplies any module that the release lacks.
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "stagewise" not in path.name:
            (packages / path.name).symlink_to(path)
    python = prefix / "bin/python"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *offline, "--python", python, source], check=True
    )
    return Release(source, python)
