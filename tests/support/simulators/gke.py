"""GKE's call that describes a cluster, and a front door that lets Google's tokens into a real one."""

import base64
import datetime
import ipaddress
import json
import re
import socket
import ssl
import tempfile
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.simulators.server import ApiError


class Gke:
    def __init__(self, tokens):
        self.tokens = tokens
        self._clusters = {}

    def add_cluster(
        self,
        name,
        *,
        endpoint,
        ca_pem,
        project="acme",
        location="europe-west1",
        dns_endpoint="",
        **fields,
    ):
        """`endpoint` is a host, with a port if need be, or None for a cluster without IP access.

        `fields` add to the JSON, such as `nodePools`.
        """
        pem = ca_pem.encode() if isinstance(ca_pem, str) else ca_pem
        endpoint = endpoint and endpoint.removeprefix("https://")
        self._clusters[project, location, name] = {
            "name": name,
            "location": location,
            "status": "RUNNING",
            "endpoint": endpoint or dns_endpoint,
            "masterAuth": {"clusterCaCertificate": base64.b64encode(pem).decode()},
            "controlPlaneEndpointsConfig": {
                "ipEndpointsConfig": {"enabled": True, "publicEndpoint": endpoint}
                if endpoint
                else {"enabled": False},
                "dnsEndpointConfig": {"endpoint": dns_endpoint},
            },
            **fields,
        }

    def routes(self):
        return [("GET", "/v1/projects/([^/]+)/locations/([^/]+)/clusters/([^/]+)", self._get)]

    def _get(self, request, project, location, name):
        path = f"projects/{project}/locations/{location}/clusters/{name}"
        self.tokens.check(request, "container.clusters.get", path)
        if (project, location, name) not in self._clusters:
            raise ApiError(404, "notFound", f"Not found: {path}.")
        return self._clusters[project, location, name]


class ControlPlane:
    """Checks a Google token, then passes the request to a real API server with a Kubernetes one.

    `upstream` is a `urllib3.PoolManager` that trusts the server at `url`. `log` holds (method, target, status).
    """

    def __init__(self, tokens, upstream, url, token):
        self.tokens, self.upstream, self.url, self.token = tokens, upstream, url, token
        self.log = deque(maxlen=200_000)
        self.down = False
        """While true, it hangs up on every request, as a restarting server does."""
        self.sockets = set()
        self._faults = []
        self._lock = threading.Lock()
        self.ca_pem, self.tls = _self_signed()
        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder)
        self._listener.socket.listen(256)
        self._listener.owner = self
        self.endpoint = f"127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, daemon=True).start()

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()
        self.hang_up()

    def hang_up(self):
        for connection in list(self.sockets):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def fail(self, method, pattern, status, reason="", message="Injected"):
        """Refuse the next such request. A 410 comes inside the watch, and with None only the reply is lost."""
        self._faults.append((method, pattern, status, reason, message))

    def count(self, method=None, pattern="", status=None):
        return sum(
            method in (None, entry[0]) and status in (None, entry[2]) and bool(re.search(pattern, entry[1]))
            for entry in list(self.log)
        )

    @property
    def faults_left(self):
        return len(self._faults)

    def take_fault(self, method, target):
        with self._lock:
            for fault in self._faults:
                if fault[0] == method and re.search(fault[1], target):
                    self._faults.remove(fault)
                    return fault[2:]
        return None


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.request = self.server.owner.tls.wrap_socket(
            self.request, server_side=True, do_handshake_on_connect=False
        )
        super().setup()

    def handle(self):
        self.server.owner.sockets.add(self.connection)
        with suppress(OSError, urllib3.exceptions.HTTPError):
            super().handle()
        self.server.owner.sockets.discard(self.connection)

    def finish(self):
        with suppress(OSError):
            super().finish()
        self.connection.close()

    def log_message(self, *_):
        pass

    def serve(self):
        owner = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if owner.down:
            raise ConnectionResetError
        try:
            owner.tokens.authenticate(self)
            fault = owner.take_fault(self.command, self.path)
        except ApiError:
            fault = 401, "Unauthorized", "Unauthorized"
        if fault and fault[0]:
            return self._refuse(*fault)
        headers = {"Authorization": f"Bearer {owner.token}", "Content-Type": "application/json"}
        answer = owner.upstream.request(
            self.command, owner.url + self.path, body=body or None, headers=headers, preload_content=False
        )
        try:
            if fault:
                raise ConnectionResetError
            return self._reply(answer.status, answer.stream())
        finally:
            answer.close()

    do_GET = do_POST = do_DELETE = serve

    def _refuse(self, code, reason, message):
        status = {"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message}
        body = {"type": "ERROR", "object": status} if code == 410 else status
        self._reply(200 if code == 410 else code, [json.dumps(body).encode() + b"\n"])

    def _reply(self, status, pieces):
        self.server.owner.log.append((self.command, self.path, status))
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in filter(None, pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


def _self_signed():
    """A certificate for 127.0.0.1, and a server's TLS context that presents it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "simulated-gke")])
    day, address = datetime.timedelta(days=1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:
        file.write(private + certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return certificate, context
