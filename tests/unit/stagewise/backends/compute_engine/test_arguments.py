import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from stagewise import ComputeEngine
from stagewise.backends.compute_engine.vm.script import Boot, boot_failure
from stagewise.backends.registry import backend_from_json
from stagewise.exceptions import ConfigError
from tests.support.launches import launches
from tests.support.paths import DOCS

USUAL = {"project": "acme", "zones": "europe-west1-b", "store": "gs://acme", "image": "acme/train:7"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"zones": None, "store": None}, r"needs more arguments, such as store=.*zones="),
        ({"zones": ["europe-west1"]}, "give zones such as"),
        ({"store": "/tmp/store"}, "VMs cannot reach /tmp/store"),
        ({"image": "--privileged"}, "give an image such as"),
        ({"labels": {"Team": "x"}}, "lower-case"),
        ({"labels": {"stagewise-fleet": "x"}}, "not with stagewise-"),
        ({"max_lifetime": 5}, "30 seconds to 120 days"),
        ({"disk": "1Gi"}, "give a disk from"),
        ({"service_account": "worker"}, "give an address"),
        ({"instances": ["box"], "spot": True, "external_ip": False}, "leave out external_ip, spot"),
    ],
)
def test_bad_arguments_are_refused_as_the_dag_is_parsed(options, said):
    with pytest.raises(ConfigError, match=said):
        ComputeEngine(**USUAL | options)


@pytest.mark.parametrize(
    ("options", "stage", "said"),
    [
        ({"image": None}, {}, "has no image"),
        ({}, {"prefer": ["box"]}, "made as needed"),
        ({"instances": "box"}, {"require": ["bax"]}, "names bax"),
        ({}, {"secrets": [{"name": "db", "key": "password"}]}, "Secret Manager"),
    ],
)
def test_a_stage_that_the_back_end_cannot_serve_is_refused(options, stage, said):
    with pytest.raises(ConfigError, match=said):
        ComputeEngine(**USUAL | options).check(launches(1, **stage)[0].job)


def test_a_back_end_survives_its_connections_json():
    backend = ComputeEngine(**USUAL, disk="200Gi", external_ip=False, on_demand_after=None)
    assert backend_from_json(backend.to_json()) == backend


def test_the_script_passes_shellcheck_and_keeps_users_text_as_text():
    odd = "/opt/it's $(here) `\\1`"
    backend = ComputeEngine(**USUAL, python=odd, cache_dir=odd)
    script = Boot(backend, "tests", "ledger", "worker.zip").script(backend.image, 1)
    shellcheck = [Path(sys.executable).with_name("shellcheck"), "--exclude=SC2016", "-"]
    checked = subprocess.run(shellcheck, input=script, text=True, capture_output=True)
    assert (checked.returncode, checked.stdout) == (0, "")
    head = script.partition("\nroot=")[0] + '\nprintf "%s|%s" "$cache" "${worker[0]}"'
    assert subprocess.check_output(["bash", "-c", head], text=True) == f"{odd}|{odd}"


def test_an_earlier_boots_failure_is_not_this_ones():
    earlier = "stagewise: booting box-1\nno such image\nstagewise: boot failed with status 1\n"
    assert "no such image" in boot_failure("box", earlier, False, "box-1")
    assert boot_failure("box", earlier, False, "box-2") is None
    assert boot_failure("box", earlier + "stagewise: booting box-2\n", False, "box-2") is None
    assert "start_timeout" in boot_failure("box", "", True)


def test_the_manuals_samples_run():
    manual = (DOCS / "compute-engine.md").read_text()
    names = {}
    for sample in re.findall(r"(?s)```python\n(.*?)```", manual):
        exec(sample, names)
    assert names["box"].instances == ["gpu-box"]
    extra = shlex.split(re.search(r"(?s)--conn-extra ('.*?')", manual)[1])[0]
    assert backend_from_json(json.loads(extra)).spot
    for sample in re.findall(r"(?s)```sh\n(.*?)```", manual):
        subprocess.run(["bash", "-n"], input=sample, text=True, check=True)
