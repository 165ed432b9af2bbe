"""Credentials on Airflow's side, and the simulators as Google's own clients see them."""

import base64
import gzip
import os
import subprocess
import sys
import urllib.request

import pytest
from google.api_core import exceptions
from google.cloud import container_v1, secretmanager, storage

from stagewise import File, Local, Results
from stagewise.storage.address import StoreAddress
from stagewise.storage.credentials import google_credentials
from stagewise_worker.common.errors import ConfigError, StoreError
from tests.support.simulators.cloud import AIRFLOW_ACCOUNT

THROUGH_A_CONNECTION = """
import os
from concurrent.futures import ThreadPoolExecutor
from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError

store = StoreAddress("gs://bucket", "ours").open()
chained = StoreAddress("gs://bucket", "ours", ("first@acme", "last@acme")).open()
print("acts as", chained.login.credentials.service_account_email)
del os.environ["AIRFLOW_CONN_OURS"]
ThreadPoolExecutor().submit(store.put, "key", b"x").result()
try:
    StoreAddress("gs://bucket", "ours").open()
except ConfigError as error:
    print(error)
"""


def test_a_connection_is_looked_up_once_and_supplies_the_account(cloud, tmp_path):
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path), "AIRFLOW_CONN_OURS": cloud.connection("ours@acme")}
    output = subprocess.check_output([sys.executable, "-c", THROUGH_A_CONNECTION], env=env, text=True)
    assert [entry.principal for entry in cloud.log if "/upload/" in entry.target] == ["ours@acme"]
    assert "acts as last@acme" in output
    assert "connection 'ours' does not exist" in output


def test_a_file_from_no_store_is_read_through_the_default_connection(cloud, tmp_path):
    cloud.storage.put("bucket", "key", b"x")
    assert File("gs://bucket/key").download(tmp_path).read_bytes() == b"x"
    assert {entry.principal for entry in cloud.log if "/storage/" in entry.target} == {AIRFLOW_ACCOUNT}


def test_the_quota_project_is_named(cloud, monkeypatch):
    monkeypatch.delenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "billed")
    assert StoreAddress("gs://bucket").open().login.headers()["x-goog-user-project"] == "billed"


@pytest.mark.parametrize(
    "use", [lambda url: Local(store=url), lambda url: Results.open(url, "dag", "run", "stage")]
)
def test_an_unknown_scheme_is_refused_and_the_known_ones_are_named(use):
    with pytest.raises(ConfigError, match=r"no store for s3:// URLs.*gs://"):
        use("s3://bucket/store")


def test_default_credentials_can_impersonate(cloud):
    assert google_credentials(None, ["first@acme", "last@acme"]).service_account_email == "last@acme"


def test_missing_credentials_name_the_fix(cloud, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    monkeypatch.delenv("AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT")
    with pytest.raises(ConfigError, match="application-default login"):
        StoreAddress("gs://bucket").open()


def test_a_revoked_key_fails_at_once(cloud):
    cloud.oauth.accounts.clear()
    with pytest.raises(StoreError, match=r"refused the credentials.*account not found"):
        StoreAddress("gs://bucket").open().stat("key")
    assert cloud.count("POST", "/token") == 1


def test_googles_client_fetches_a_cluster_and_a_secret(cloud):
    options = {"credentials": google_credentials(None), "transport": "rest"}
    options["client_options"] = {"api_endpoint": cloud.url}
    cloud.gke.add_cluster("batch", endpoint="https://127.0.0.1:6443", ca_pem="PEM")
    clusters = container_v1.ClusterManagerClient(**options)
    cluster = clusters.get_cluster(name="projects/acme/locations/europe-west1/clusters/batch")
    assert cluster.endpoint == "127.0.0.1:6443"
    assert base64.b64decode(cluster.master_auth.cluster_ca_certificate) == b"PEM"
    with pytest.raises(exceptions.NotFound):
        clusters.get_cluster(name="projects/acme/locations/europe-west1/clusters/absent")
    cloud.secrets.add("key", "value")
    secrets = secretmanager.SecretManagerServiceClient(**options)
    version = secrets.access_secret_version(name="projects/acme/secrets/key/versions/latest")
    assert version.payload.data == b"value"


def test_the_storage_simulator_is_as_strict_as_the_service(cloud, monkeypatch):
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    bucket = storage.Client(project="acme", credentials=google_credentials(None)).bucket("bucket")
    part = bucket.blob("part", chunk_size=256 << 10)
    with part.open("wb") as file:
        file.write(bytes(600_000))
    whole = bucket.blob("whole")
    whole.compose([part, part])
    assert (whole.md5_hash, len(whole.download_as_bytes(checksum="crc32c"))) == (None, 1_200_000)
    with pytest.raises(exceptions.NotModified):
        whole.reload(if_generation_not_match=whole.generation)
    with pytest.raises(exceptions.Forbidden, match=r"storage\.buckets\.get"):
        bucket.reload()
    cloud.storage.rewrite_interval = 60
    with pytest.raises(exceptions.TooManyRequests):
        bucket.blob("whole").upload_from_string(b"again", retry=None)


def test_the_storage_simulator_ignores_a_range_when_it_decompresses(cloud):
    headers = {"Authorization": f"Bearer {cloud.tokens.issue('someone')[0]}", "Range": "bytes=0-1"}
    send = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    upload = f"{cloud.url}/upload/storage/v1/b/bucket/o?uploadType=media&name=key&contentEncoding=gzip"
    send(urllib.request.Request(upload, gzip.compress(b"plain text"), headers)).close()
    with send(
        urllib.request.Request(f"{cloud.url}/storage/v1/b/bucket/o/key?alt=media", None, headers)
    ) as reply:
        assert (reply.status, reply.headers["Content-Length"], reply.read()) == (200, None, b"plain text")
