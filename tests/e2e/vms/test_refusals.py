"""Bad input: one prompt error with the cause and the fix, and no loop of broken VMs."""

import pytest

from stagewise.exceptions import ConfigError
from tests.support.google_project import OWN_VM
from tests.support.simulators.cloud import AIRFLOW_ACCOUNT

CALLS = ["true", "{x}"], {"x": range(3)}
BLIND, MUTE, STRANGER = (f"{name}@acme.iam.gserviceaccount.com" for name in ("blind", "mute", "stranger"))


@pytest.fixture
def project(project):
    project.compute.add_instance("busy-box", "europe-west1-c", OWN_VM, running=True)
    return project


@pytest.mark.parametrize(
    ("backend", "stage", "said"),
    [
        ({"zones": ["europe-west1-z"]}, {}, "europe-west1-z.*gcloud compute zones list"),
        ({"project": "acne"}, {}, "projects/acne' was not found"),
        ({"machine_type": "n2-huge-8"}, {}, "no machine type 'n2-huge-8'.*Leave machine_type out"),
        (
            {"machine_type": "e2-standard-4"},
            {"gpu": "nvidia-l4"},
            "1 nvidia-l4, which e2-standard-4 .* cannot give",
        ),
        ({"machine_type": "n1-standard-16", "zones": "us-central1-a"}, {"gpu": "nvidia-l4"}, "cannot give"),
        ({}, {"gpu": "nvidia-h100-80gb"}, "only nvidia-l4, nvidia-tesla-t4"),
        ({}, {"memory": ["4Gi", "9Ti"]}, "No usual machine type"),
        ({"instance_template": "absent"}, {}, "instanceTemplates/absent' was not found"),
        ({"instances": ["absent"]}, {}, "no VM 'absent'"),
        ({"instances": ["busy-box"]}, {"cpu": 4}, "busy-box is n2-standard-2"),
        ({"instances": ["busy-box"]}, {"require": {"team": "x"}}, "matches require"),
    ],
)
def test_plan_refuses_what_could_never_run(rig, project, backend, stage, said):
    with pytest.raises(ConfigError, match=said):
        rig.plan(*CALLS, on=project.backend(**backend), **stage)


def test_a_disabled_api_is_named_with_the_command_that_enables_it(rig, project, monkeypatch):
    monkeypatch.setattr(project.compute, "enabled", False)
    with pytest.raises(ConfigError, match=r"gcloud services enable compute\.googleapis\.com --project acme"):
        rig.plan(*CALLS)


FAILURES = {
    "image": (
        {"image": "europe-docker.pkg.dev/acme/ml/typo"},
        {},
        ["manifest unknown", "Check the image's name"],
    ),
    "python": ({"image": "busybox"}, {}, ["executable file not found", "give python="]),
    "reading": ({"service_account": BLIND}, {}, ["cannot fetch the worker", "roles/storage.objectUser"]),
    "writing": ({"service_account": MUTE}, {}, ["cannot write to the store", "roles/storage.objectUser"]),
    "quota": ({}, {"gpu": 1, "workers": 1}, ["Quota 'NVIDIA_L4_GPUS' exceeded", "IAM & Admin > Quotas"]),
    "quota-at-once": ({}, {"gpu": "nvidia-tesla-t4"}, ["Quota 'NVIDIA_T4_GPUS' exceeded", "too little"]),
    "subnetwork": ({"subnetwork": "absent"}, {}, ["subnetworks/absent", "cannot be found"]),
    "permission": ({"gcp_conn_id": "stranger"}, {}, ["'compute.instances.create'", "Grant that permission"]),
    "stock": (
        {"zones": "us-central1-a", "start_timeout": 12},
        {},
        ["start_timeout", "us-central1-a is out of stock"],
    ),
    "busy": ({"instances": ["busy-box"]}, {}, ["busy-box is RUNNING", "somebody else's work"]),
}


@pytest.fixture
def obstacles(project, monkeypatch):
    tokens = project.cloud.tokens
    tokens.allow(BLIND)
    tokens.allow(MUTE, "storage.objects.get", "storage.objects.list")
    tokens.deny(STRANGER, "compute.instances.create")
    project.compute.set_quota("NVIDIA_L4_GPUS", 0)
    project.compute.set_quota("NVIDIA_T4_GPUS", 0, at_once=True)
    project.compute.set_capacity("us-central1-a", 0)
    monkeypatch.setenv("AIRFLOW_CONN_STRANGER", project.cloud.connection(STRANGER))


@pytest.mark.parametrize("name", FAILURES)
def test_a_stage_that_cannot_start_fails_once_with_the_cause_and_the_fix(rig, project, obstacles, name):
    backend, options, said = FAILURES[name]
    stage = rig.run(*CALLS, on=project.backend(name, **backend), batch_size=3, **options)
    (verdict,) = stage.tasks[0].verdicts
    assert verdict.verdict == "failed"
    assert [words for words in said if words not in verdict.message] == [], verdict.message
    assert len(project.made(name)) == ("serial console" in verdict.message)
    assert project.enders(name) <= {AIRFLOW_ACCOUNT}
    busy = project.compute.vm("busy-box")
    assert (busy.status, busy.boots, busy.metadata) == ("RUNNING", 1, {})
