"""The startup script's decisions. Shell functions stand in for every program that would touch a host."""

import shutil
import subprocess

import pytest

from stagewise import ComputeEngine
from stagewise.backends.compute_engine.vm.script import Boot

USUAL = {"project": "acme", "zones": "europe-west1-b", "store": "gs://acme"}
HOST = """
note() { echo "$*" >>"$STAGEWISE_ROOT/calls"; }
first() { [[ ! -e $STAGEWISE_ROOT/$1 ]] && : >"$STAGEWISE_ROOT/$1"; }
sleep() { :; }
poweroff() { note poweroff; }
docker() { note "docker $1"; }
curl() { if [[ $* == *DELETE* ]]; then note delete; echo 200; else echo "echo the owner booted"; fi; }
"""


@pytest.fixture
def boot(tmp_path):
    for program in ("bash", "cat", "chmod", "date", "mkdir", "sed"):
        (tmp_path / program).symlink_to(shutil.which(program))
    (tmp_path / "calls").touch()

    def run(faults, borrowed=""):
        script = Boot(ComputeEngine(**USUAL), "tests", "f", "w.zip").script("acme/a", 0, borrowed=borrowed)
        env = {"PATH": str(tmp_path), "STAGEWISE_ROOT": str(tmp_path)}
        command = ["bash", "-c", f"{HOST}{faults}\n{script}"]
        said = subprocess.run(command, env=env, text=True, capture_output=True, timeout=30).stdout
        return said, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("error", "calls"),
    [
        ("Head https://r/v2/a/manifests/7: TLS handshake timeout", ["docker pull", "docker run", "delete"]),
        ("manifest for a:7 not found: manifest unknown", ["delete"]),
    ],
)
def test_a_pull_is_repeated_only_after_a_passing_fault(boot, error, calls):
    assert (
        boot(f'docker() {{ if first pull; then echo {error}; return 1; fi; note "docker $1"; }}')[1] == calls
    )


def test_a_vm_that_is_told_it_does_not_exist_asks_again(boot):
    _, calls = boot(
        "curl() { [[ $* == *DELETE* ]] || return 0; note delete; first no && echo 404 || echo 200; }"
    )
    assert calls.count("delete") == 2


def test_a_claim_that_we_never_booted_leaves_the_owners_next_boot_alone(boot):
    a_day_later = "date() { echo $(($(command date +%s) + 86400)); }"
    assert boot(a_day_later, borrowed="box-1") == ("the owner booted\n", [])


def test_a_new_vm_waits_for_its_first_work_however_short_idle_timeout_is():
    script = Boot(ComputeEngine(**USUAL, idle_timeout=0.5), "tests", "f", "w.zip").script("acme/a", 0)
    assert '"idle_timeout":10,' in script.replace(": ", ":")
