"""`Local`'s GPUs, its choice of machines, and its access to Google."""

import os
import time

import pytest

from stagewise import File, current
from stagewise.exceptions import ConfigError


def test_each_call_sees_only_its_own_gpus_among_those_of_the_host(rig, local, monkeypatch, tmp_path):
    def devices(x):
        (tmp_path / f"running-{x}").touch()
        while len(list(tmp_path.glob("running-*"))) < 4:
            time.sleep(0.02)
        return current().machine, os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-a,2,3,0")
    on = local(machines=2, gpus=2)
    seen = rig.run(devices, {"x": range(4)}, on=on, gpu=1, timeout=60).collect()
    assert set(seen) == {("local-0", "7"), ("local-0", "GPU-a"), ("local-1", "2"), ("local-1", "3")}
    assert rig.run(devices, {"x": [0]}, on=on).collect()[0][1] == ""
    too_many = rig.run(devices, {"x": [0]}, on=local(gpus=6), gpu=1)
    assert "allows 5" in too_many.tasks[0].verdicts[-1].message


@pytest.mark.parametrize("option", ["require", "prefer"])
@pytest.mark.parametrize("choice", [["local-2"], {"disk": "big"}])
def test_a_choice_that_no_machine_matches_is_refused(rig, local, option, choice):
    with pytest.raises(ConfigError, match="matches none of Local's machines: local-0 to local-1"):
        rig.plan(print, on=local(machines=2, labels={"disk": "small"}), **{option: choice})


def test_a_machine_gets_a_new_token_when_its_own_is_refused(rig, cloud, local, tmp_path):
    def read(path):
        return path.read_text(), os.stat(os.environ["STAGEWISE_TOKEN_FILE"]).st_mode & 0o777

    cloud.storage.put("bucket", "a", b"alpha")
    first, second = (rig.plan(read, shared={"path": File("gs://bucket/a")}) for _ in range(2))
    assert first.start().wait().collect() == ("alpha", 0o600)
    cloud.tokens.expire_all()
    assert second.start().wait().collect() == ("alpha", 0o600)
    assert not [path for path in (tmp_path / "store").rglob("*") if path.name.startswith("token")]


def test_without_credentials_a_call_is_told_how_to_get_some(rig, cloud, monkeypatch, tmp_path):
    cloud.storage.put("bucket", "a", b"alpha")
    stage = rig.plan(lambda path: None, shared={"path": File("gs://bucket/a")})
    monkeypatch.delenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    assert "gcloud auth application-default login" in stage.start().wait().tasks[0].verdicts[-1].message
