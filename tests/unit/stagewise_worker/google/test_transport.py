"""Proxies and certificates, against a proxy and a TLS server on loopback."""

import base64
import ipaddress
import os
import select
import socket
import ssl
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from stagewise.storage.address import StoreAddress
from stagewise_worker.common.errors import ConfigError, StoreError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.metadata import Metadata
from stagewise_worker.google.transport import Transport

LOGIN = "Basic " + base64.b64encode(b"me:p@ss").decode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(200)

    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != LOGIN:
            return self.answer(407)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as origin:
            self.answer(200, b"")
            peer = {origin: self.connection, self.connection: origin}
            while data := (ready := select.select(list(peer), [], [])[0][0]).recv(1 << 16):
                peer[ready].sendall(data)
        self.close_connection = True
        return None

    def answer(self, status, body=b"{}"):
        self.server.seen.append((self.command, self.path, self.headers["Proxy-Authorization"]))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def certificate(tmp_path):
    key, now, pem = (
        ec.generate_private_key(ec.SECP256R1()),
        datetime.now(timezone.utc),
        serialization.Encoding.PEM,
    )
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "test.pem").write_bytes(signed.public_bytes(pem) + private)
    return str(tmp_path / "test.pem")


@pytest.fixture
def origin(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with serving(tls) as server:
        yield server


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving() as server:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://me:p%40ss@{server.address}")
        yield server


def get(transport):
    return transport.send("GET", "/path?a=1", {}, None, 10).json()


def test_https_goes_through_one_tunnel_and_only_the_proxy_sees_its_login(proxy, origin, certificate):
    transport = Transport(f"https://{origin.address}", ca_bundle=certificate)
    assert [get(transport), get(transport)] == [{}, {}]
    assert proxy.seen == [("CONNECT", origin.address, LOGIN)]
    assert origin.seen == [("GET", "/path?a=1", None)] * 2


def test_plain_http_is_asked_of_the_proxy(proxy, origin):
    get(Transport(f"http://{origin.address}"))
    assert proxy.seen == [("GET", f"http://{origin.address}/path?a=1", LOGIN)]


def test_no_proxy_is_honoured(proxy, origin, certificate, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    get(Transport(f"https://{origin.address}", ca_bundle=certificate))
    assert (len(proxy.seen), len(origin.seen)) == (0, 1)


def test_the_metadata_server_is_never_asked_through_a_proxy(proxy, cloud):
    assert Metadata().get("project/project-id") == "acme"
    assert proxy.seen == []


def test_a_refusal_names_the_proxy_but_not_its_password(proxy, origin, monkeypatch):
    monkeypatch.setenv("https_proxy", f"me:wrong@{proxy.address}")
    with pytest.raises(ApiError, match=f"through the proxy {proxy.address}.*407") as caught:
        get(Transport(f"https://{origin.address}"))
    assert "wrong" not in str(caught.value)


def test_another_kind_of_proxy_is_refused(proxy, origin, monkeypatch):
    monkeypatch.setenv("https_proxy", f"socks5://{proxy.address}")
    with pytest.raises(ConfigError, match=r"socks5://.*no_proxy"):
        Transport(f"https://{origin.address}")


def test_airflow_trusts_what_requests_does(cloud, origin, certificate, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"https://{origin.address}")
    with pytest.raises(StoreError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
        StoreAddress("gs://bucket").open().folders("")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    assert StoreAddress("gs://bucket").open().folders("") == []
