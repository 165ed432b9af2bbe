"""HTTP to one host, over connections that are kept alive."""

from __future__ import annotations

import base64
import functools
import http.client
import json
import os
import select
import ssl
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from stagewise_worker.common.errors import ConfigError
from stagewise_worker.google.faults import ApiError

Json = dict[str, Any]
"""An object as Google sent it."""

TIMEOUT = 30.0
"""Seconds of silence after which a request has failed."""

# Firewalls forget idle connections without telling either end.
_LONGEST_IDLE = 60.0


class Transport:
    """Safe across threads and forks: a connection serves one request, in the process that opened it."""

    def __init__(self, url: str, *, direct: bool = False, ca_bundle: str | None = None) -> None:
        """It uses the environment's proxy unless `direct`, and the system's certificates unless `ca_bundle`."""
        self._idle: deque[tuple[http.client.HTTPConnection, int, float]] = deque()
        self._url = _parse(url)
        self._secure = self._url.scheme == "https"
        self._ca_bundle = ca_bundle
        self._proxy = None if direct else _proxy_for(self._url)
        self.host = self._url.netloc + (f" through the proxy {_address(self._proxy)}" if self._proxy else "")

    def __del__(self) -> None:
        for connection, _, _ in self._idle:
            connection.close()

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Reply:
        """One try. Raises `ApiError` unless it succeeds. A redirect, as to a proxy's login page, is no success."""
        if self._proxy and not self._secure:
            target, headers = f"http://{self._url.netloc}{target}", {**headers, **_login(self._proxy)}
        connection = self._take(timeout)
        with self.guarding(connection):
            connection.request(method, target, body, headers)
            reply = Reply(self, connection, connection.getresponse())
        if reply.status >= 300 and not (reply.status == 308 and "Content-Range" in headers):
            raise ApiError.from_reply(reply.status, reply.read())
        return reply

    def give_back(self, connection: http.client.HTTPConnection) -> None:
        if connection.sock is not None:
            self._idle.append((connection, os.getpid(), time.monotonic()))

    @contextmanager
    def guarding(self, connection: http.client.HTTPConnection) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            connection.close()
            cure = f"Add its issuer to {self._ca_bundle}, or set REQUESTS_CA_BUNDLE."
            if not self._ca_bundle:
                cure = "Install ca-certificates in the image, or set SSL_CERT_FILE."
            message = f"The certificate of {self.host} is not trusted: {error.verify_message}. {cure}"
            raise ApiError(message, status=495) from error
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise ApiError(f"No answer from {self.host}: {str(error) or type(error).__name__}.") from error

    def _take(self, timeout: float) -> http.client.HTTPConnection:
        while True:
            try:
                connection, owner, since = self._idle.pop()
            except IndexError:
                break
            if owner == os.getpid() and time.monotonic() - since < _LONGEST_IDLE and _is_quiet(connection):
                connection.sock.settimeout(timeout)
                return connection
            connection.close()
        address = _address(self._proxy) if self._proxy else self._url.netloc
        if not self._secure:
            return http.client.HTTPConnection(address, timeout=timeout)
        connection = http.client.HTTPSConnection(address, timeout=timeout, context=_tls(self._ca_bundle))
        if self._proxy:
            connection.set_tunnel(self._url.netloc, headers=_login(self._proxy))
        return connection


class Reply:
    """Read it to the end or close it. A body that is cut short raises `ApiError`."""

    def __init__(
        self, transport: Transport, connection: http.client.HTTPConnection, response: http.client.HTTPResponse
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        self._transport = transport
        self._connection: http.client.HTTPConnection | None = connection
        self._response = response

    def read(self) -> bytes:
        if self._connection is None:
            return b""
        with self._transport.guarding(self._connection):
            body = self._response.read()
        self.close()
        return body

    def json(self) -> Any:
        body = self.read()
        try:
            return json.loads(body or b"{}")
        except ValueError:
            raise ApiError(f"The answer from {self._transport.host} is not JSON.") from None

    def readinto(self, buffer: Any) -> int:
        if self._connection is None:
            return 0
        with self._transport.guarding(self._connection):
            count = self._response.readinto(buffer)
            if not count and self._response.length:
                raise ConnectionError("the connection closed early")
        if self._response.isclosed():
            self.close()
        return count

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        if not self._response.isclosed() or self._response.length:
            self._response.close()
            connection.close()
        self._transport.give_back(connection)


def _is_quiet(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    poller = select.poll()
    poller.register(connection.sock, select.POLLIN)
    return not poller.poll(0)


def _parse(url: str) -> SplitResult:
    return urlsplit(url if "://" in url else f"http://{url}")


def _proxy_for(url: SplitResult) -> SplitResult | None:
    setting = getproxies().get(url.scheme)
    if not setting or proxy_bypass(url.netloc):
        return None
    proxy = _parse(setting)
    if proxy.scheme != "http":
        raise ConfigError(
            f"{url.scheme}_proxy names a {proxy.scheme}:// proxy, which stagewise cannot use. "
            f"Give an http:// proxy, or add {url.hostname} to no_proxy."
        )
    return proxy


def _address(proxy: SplitResult) -> str:
    """Without the password."""
    return proxy.netloc.rpartition("@")[2] + ("" if proxy.port else ":80")


def _login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    pair = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


@functools.cache
def _tls(ca_bundle: str | None) -> ssl.SSLContext:
    if ca_bundle and os.path.isdir(ca_bundle):
        return ssl.create_default_context(capath=ca_bundle)
    try:
        return ssl.create_default_context(cafile=ca_bundle)
    except OSError as error:
        raise ConfigError(
            f"Cannot read certificates from {ca_bundle}: {error}. Correct REQUESTS_CA_BUNDLE."
        ) from error
