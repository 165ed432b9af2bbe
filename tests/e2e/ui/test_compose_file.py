import pytest

from devtools.compose import ROOT, compose_config, make_env

COMPONENTS = ["api-server", "scheduler", "triggerer", "dag-processor"]


def mounts(service):
    return {volume["target"]: volume for volume in service["volumes"]}


def test_it_will_not_start_without_secrets_of_ones_own(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(RuntimeError, match="Run docker/make-env first"):
        compose_config(tmp_path / "empty")
    first = make_env(tmp_path / "first").read_text()
    assert not set(first.split()) & set(make_env(tmp_path / "second").read_text().split())
    assert make_env(tmp_path / "first").read_text() == first
    assert (tmp_path / "first").stat().st_mode & 0o077 == 0


def test_ports_are_on_loopback_and_components_share_the_store_and_the_examples(tmp_path):
    services = compose_config(make_env(tmp_path / "env"))["services"]
    ports = [
        (name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])
    ]
    assert ports == [("api-server", "127.0.0.1")]
    for name in COMPONENTS:
        assert mounts(services[name])["/opt/airflow/stagewise"]["source"] == "store"
        assert mounts(services[name])["/opt/airflow/dags"]["source"] == str(ROOT / "dags")
        assert services[name]["environment"]["GOOGLE_APPLICATION_CREDENTIALS"] == ""


def test_google_credentials_are_mounted_when_named(tmp_path):
    key = str(tmp_path / "key.json")
    services = compose_config(make_env(tmp_path / "env"), {"GOOGLE_CREDENTIALS": key})["services"]
    for name in COMPONENTS:
        mount = mounts(services[name])[services[name]["environment"]["GOOGLE_APPLICATION_CREDENTIALS"]]
        assert (mount["source"], mount["read_only"]) == (key, True)


def test_the_image_has_the_pinned_airflow():
    (pin,) = (
        line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("apache-airflow==")
    )
    assert f"FROM apache/airflow:slim-{pin.partition('==')[2]}-" in (ROOT / "docker/Dockerfile").read_text()
