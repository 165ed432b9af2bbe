"""Moving big objects to and from Cloud Storage in bounded memory, across broken connections."""

from __future__ import annotations

import base64
import hashlib
import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from stagewise_worker.common.backoff import Backoff, retrying
from stagewise_worker.common.errors import StoreError
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.transport import Reply

CHUNK = 16 << 20
"""Bytes of an upload that one request carries: a multiple of 256 KiB."""
GENERATION = "x-goog-generation"


def new_md5(data: bytes = b"") -> hashlib._Hash:
    return hashlib.md5(data, usedforsecurity=False)


def in_base64(digest: hashlib._Hash) -> str:
    return base64.b64encode(digest.digest()).decode()


def check_md5(digest: hashlib._Hash, reply: Reply) -> None:
    """A reply names the MD5 of its whole object, unless that is composite."""
    expected = re.search(r"md5=([^,\s]+)", ",".join(reply.headers.get_all("x-goog-hash", [])))
    if expected and expected[1] != in_base64(digest):
        raise ApiError("The bytes that arrived do not match the object's MD5.")


class ObjectReader(io.RawIOBase):
    """Reads from `start` up to `stop`, and stays with the generation that it first finds.

    `fetch(start, stop, generation)` makes one request. `explained()` turns an `ApiError` into the store's.
    """

    def __init__(
        self,
        fetch: Callable[[int, int | None, str | None], Reply],
        span: tuple[int, int | None],
        generation: str | None,
        patience: float,
        explained: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._fetch = fetch
        self._position, self._stop = span
        self._generation = generation
        self._patience = patience
        self._explained = explained
        self._reply: Reply | None = None
        self._reply_end: int | None = None
        self._finished = False
        self._digest = new_md5() if span == (0, None) else None
        self._first: Reply | None = None
        with explained():
            retrying(self._connect, patience)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = 0
        with self._explained():
            while not count and not self._finished and len(buffer):
                count = retrying(lambda: self._read_once(buffer), self._patience)
            # Checked before the last bytes are handed over, since a caller may not read on to the end.
            if self._finished and self._digest and self._first:
                check_md5(self._digest, self._first)
        return count

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read_once(self, buffer: Any) -> int:
        reply = self._reply or self._connect()
        if reply is None:
            return 0
        try:
            count = reply.readinto(buffer)
        except ApiError:
            self._disconnect()
            raise
        self._position += count
        if self._digest:
            self._digest.update(memoryview(buffer)[:count])
        if not count or self._position == self._reply_end:
            self._finished = True
            self._disconnect()
        return count

    def _connect(self) -> Reply | None:
        try:
            reply = self._fetch(self._position, self._stop, self._generation)
        except ApiError as error:
            if error.status != 416:
                raise
            self._finished = True  # The range starts at or past the end.
            return None
        self._reply, self._generation = reply, reply.headers[GENERATION]
        length = reply.headers["Content-Length"]
        self._reply_end = None if length is None else self._position + int(length)
        self._first = self._first or reply
        return reply

    def _disconnect(self) -> None:
        if self._reply:
            self._reply.close()
            self._reply = None


def upload_in_chunks(
    send: Callable[[bytes, dict[str, str]], Reply], source: BinaryIO, size: int, patience: float
) -> str:
    """Fill a resumable upload through `send(chunk, headers)`, and give the object's generation."""
    backoff = Backoff(patience)
    stored, unsure = 0, False
    while True:
        chunk = b"" if unsure else _read_chunk(source, stored, size)
        span = f"{stored}-{stored + len(chunk) - 1}" if chunk else "*"
        try:
            reply = send(chunk, {"Content-Range": f"bytes {span}/{size}"})
            if reply.status != 308:
                return str(reply.json()["generation"])
            reply.read()
        except ApiError as error:
            if error.status in (404, 410):
                raise ApiError(
                    "Cloud Storage no longer has the upload's session, so it must start again."
                ) from error
            backoff.wait(error)
            unsure = True
            continue
        span = reply.headers["Range"]
        before, stored = stored, int(span.rpartition("-")[2]) + 1 if span else 0
        if stored > before:
            backoff.reset()
        elif not unsure:
            backoff.wait(ApiError("The upload makes no progress."))
        unsure = False


def _read_chunk(source: BinaryIO, start: int, size: int) -> bytes:
    source.seek(start)
    wanted = min(CHUNK, size - start)
    chunk = source.read(wanted)
    if len(chunk) < wanted:
        raise StoreError(f"{source.name} shrank while it was being uploaded. Finish writing it first.")
    return chunk
