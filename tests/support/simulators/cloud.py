"""The simulated Google APIs together on one port, with the settings that lead a process to them."""

import functools
import json
import tempfile
from pathlib import Path
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

from tests.support.simulators.gke import Gke
from tests.support.simulators.metadata import MetadataServer
from tests.support.simulators.secret_manager import SecretManager
from tests.support.simulators.server import Response, Server, Tokens
from tests.support.simulators.storage import Storage

PROJECT = "acme"
AIRFLOW_ACCOUNT = "airflow@acme.iam.gserviceaccount.com"


class OAuth:
    """Exchanges a service account's signed assertion for a token."""

    def __init__(self, tokens):
        self.tokens = tokens
        self.accounts = set()
        tokens.verify_self_signed = self._verify_self_signed

    def routes(self):
        return [("POST", "/token", self._grant)]

    def _verify_self_signed(self, token):
        # Given a key, Google's generated clients sign their own tokens and never ask for one.
        try:
            claims = jwt.decode(token, _key_pair()[1], clock_skew_in_seconds=10)
        except ValueError:
            return None, 0
        return (claims["iss"], claims["exp"]) if claims["iss"] in self.accounts else (None, 0)

    def _grant(self, request):
        form = dict(parse_qsl(request.body.decode()))
        if form.get("grant_type") != "urn:ietf:params:oauth:grant-type:jwt-bearer":
            return _refusal("unsupported_grant_type", "Invalid grant_type.")
        try:
            claims = jwt.decode(form.get("assertion", ""), _key_pair()[1], clock_skew_in_seconds=10)
        except ValueError:
            return _refusal("invalid_grant", "Invalid JWT Signature.")
        if claims["iss"] not in self.accounts:
            return _refusal("invalid_grant", "Invalid grant: account not found")
        if not claims.get("scope"):
            return _refusal("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
        token, lifetime = self.tokens.issue(claims["iss"])
        return {"access_token": token, "expires_in": lifetime, "token_type": "Bearer"}


class Cloud(Server):
    """Add more APIs with `mount`. `metadata` is the pods' metadata server, on a port of its own."""

    def __init__(self, *, host="127.0.0.1", port=0, token_lifetime=3600):
        self.tokens = Tokens(token_lifetime)
        self.storage = Storage(self.tokens)
        self.secrets = SecretManager(self.tokens)
        self.gke = Gke(self.tokens)
        self.oauth = OAuth(self.tokens)
        self.metadata = MetadataServer(self.tokens, project=PROJECT, host=host)
        self._keys = tempfile.TemporaryDirectory(prefix="simulated-keys-")
        super().__init__(self.storage, self.secrets, self.gke, self.oauth, host=host, port=port)

    def close(self):
        self._keys.cleanup()
        try:
            self.metadata.close()
        finally:
            super().close()

    def key_file(self, account=AIRFLOW_ACCOUNT):
        """The path of a service account key whose tokens come from here."""
        path = Path(self._keys.name, f"{account}.json")
        self.oauth.accounts.add(account)
        key = {
            "type": "service_account",
            "project_id": PROJECT,
            "private_key_id": "simulated",
            "private_key": _key_pair()[0],
            "client_email": account,
            "token_uri": f"{self.url}/token",
        }
        if not path.exists():
            path.write_text(json.dumps(key))
        return str(path)

    def connection(self, account=AIRFLOW_ACCOUNT):
        """A value for an `AIRFLOW_CONN_...` variable."""
        extra = {"key_path": self.key_file(account), "project": PROJECT}
        return json.dumps({"conn_type": "google_cloud_platform", "extra": extra})

    def worker_env(self, metadata=None):
        """For a pod, or for the VM whose metadata server is given."""
        return {**self._endpoints(), **(metadata or self.metadata).env}

    def airflow_env(self):
        """For Airflow on a laptop: it has a key, and its requests for metadata find nothing."""
        return {
            **self._endpoints(),
            "GCE_METADATA_HOST": self.address,
            "GCE_METADATA_IP": self.address,
            "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": self.connection(),
            "GOOGLE_APPLICATION_CREDENTIALS": self.key_file(),
        }

    def _endpoints(self):
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "STAGEWISE_GOOGLE_ENDPOINT": self.url,
            "NO_GCE_CHECK": "true",
        }


def _refusal(error, description):
    return Response.json({"error": error, "error_description": description}, 400)


def set_env(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@functools.cache
def _key_pair():
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()
