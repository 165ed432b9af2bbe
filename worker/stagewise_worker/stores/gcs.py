"""A store in Cloud Storage, through its JSON API."""

from __future__ import annotations

import base64
import io
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote, urlsplit

from stagewise_worker.common.backoff import PATIENCE, retrying
from stagewise_worker.common.errors import ConfigError, NotFound, StoreError, StoreUnavailable
from stagewise_worker.google import transfers
from stagewise_worker.google.api import Api
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.tokens import Login
from stagewise_worker.google.transport import TIMEOUT, Json, Reply
from stagewise_worker.stores.base import Entry, OpenStore, Store, to_json

T = TypeVar("T")

_ENTRY_FIELDS = "name,generation,size,updated,md5Hash,crc32c,contentEncoding"
_BYTES = "application/octet-stream"
_WRITER = "stagewise-writer"
_ONE_REQUEST = 8 << 20
_URL = re.compile(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/(.*))?")


@dataclass(frozen=True)
class _Upload:
    name: str
    size: int
    md5: str
    """In base64. Cloud Storage refuses bytes that do not match it."""
    writer: str
    if_generation: str | None
    """The generation that must be live, "0" for no object, or None to write regardless."""

    def resource(self) -> bytes:
        metadata = {_WRITER: self.writer}
        return to_json({"name": self.name, "md5Hash": self.md5, "metadata": metadata, "contentType": _BYTES})


class GcsStore(Store):
    pace = 1.0

    def __init__(
        self,
        url: str,
        open_other: OpenStore | None = None,
        login: Login | None = None,
        *,
        patience: float = PATIENCE,
        timeout: float = TIMEOUT,
    ) -> None:
        match = _URL.fullmatch(url)
        if match is None:
            raise ConfigError(
                f"{url!r} is not a Cloud Storage URL. Write gs://BUCKET or gs://BUCKET/FOLDER, where the "
                "bucket's name has 3 or more lowercase letters, digits, dots, dashes and underscores."
            )
        self.bucket, folder = match[1], (match[2] or "").rstrip("/")
        url = f"gs://{self.bucket}/{folder}".rstrip("/")
        super().__init__(url, open_other or partial(GcsStore, login=login))
        self.login = login
        self._root = f"{folder}/" if folder else ""
        self._objects = f"/storage/v1/b/{self.bucket}/o"
        self._api = Api("storage", login, timeout=timeout)
        self._patience = patience

    def stat(self, key: str) -> Entry | None:
        found = self._find(key)
        return None if found is None else self._entry(found)

    def open(
        self, key: str, *, start: int = 0, length: int | None = None, generation: str | None = None
    ) -> BinaryIO:
        if length == 0:
            # HTTP cannot ask for no bytes, but the object must still exist.
            self.open(key, start=start, length=1, generation=generation).close()
            return io.BytesIO()
        fetch = partial(self._download, self._existing_name(key))
        span = (start, None if length is None else start + length)
        explained = partial(self._explained, "read", key)
        reader = transfers.ObjectReader(fetch, span, generation, self._patience, explained)
        return io.BufferedReader(reader, 1 << 16)

    def read(self, key: str) -> tuple[bytes, str]:
        name = self._existing_name(key)
        return self._request("read", key, lambda: self._read_once(name))

    def put(self, key: str, data: bytes | Path) -> None:
        self._write(key, data, None)

    def create(self, key: str, data: bytes | Path) -> bool:
        return self._write(key, data, "0") is not None

    def replace(self, key: str, data: bytes, generation: str | None) -> str | None:
        return self._write(key, data, generation or "0")

    def delete(self, key: str) -> None:
        with suppress(NotFound):
            path = self._path(self._existing_name(key))
            self._request("delete", key, lambda: self._api.send("DELETE", path).read())

    def entries(self, prefix: str) -> Iterator[Entry]:
        for page in self._pages(prefix, None, f"items({_ENTRY_FIELDS})"):
            yield from (self._entry(item) for item in page.get("items", ()) if _is_file(item["name"]))

    def folders(self, prefix: str) -> list[str]:
        start = len(self._name(prefix))
        pages = self._pages(prefix, "/", "prefixes")
        return sorted({folder[start:-1] for page in pages for folder in page.get("prefixes", ())} - {""})

    def _pages(self, prefix: str, delimiter: str | None, fields: str) -> Iterator[Json]:
        query = {"prefix": self._name(prefix), "delimiter": delimiter, "fields": f"nextPageToken,{fields}"}
        while True:
            page = self._get_json("list", prefix, self._objects, query)
            yield page
            query["pageToken"] = page.get("nextPageToken")
            if not query["pageToken"]:
                return

    def _find(self, key: str) -> Json | None:
        try:
            path = self._path(self._existing_name(key))
            return self._get_json("read", key, path, {"fields": f"{_ENTRY_FIELDS},metadata"})
        except NotFound:
            return None

    def _get_json(self, action: str, key: str, path: str, query: Mapping[str, object]) -> Json:
        query = {**query, "prettyPrint": "false"}
        return dict(self._request(action, key, lambda: self._api.send("GET", path, query).json()))

    def _read_once(self, name: str) -> tuple[bytes, str]:
        reply = self._download(name, 0, None, None)
        transfers.check_md5(transfers.new_md5(data := reply.read()), reply)
        return data, reply.headers[transfers.GENERATION]

    def _download(self, name: str, start: int, stop: int | None, generation: str | None) -> Reply:
        # Unless gzip is accepted, an encoded object is decompressed and the range is ignored.
        headers = {"Accept-Encoding": "gzip"}
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        query = {"alt": "media", "generation": generation}
        reply = self._api.send("GET", f"/download{self._path(name)}", query, headers=headers)
        length = reply.headers["Content-Length"]
        if "Range" in headers and reply.status != 206 and not _covers(start, stop, length):
            reply.close()
            raise ApiError("The whole object came in place of the range that was asked for.")
        return reply

    def _write(self, key: str, data: bytes | Path, if_generation: str | None) -> str | None:
        """The new generation, or None if the condition does not hold."""
        name, writer = self._name(key), uuid.uuid4().hex
        try:
            with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as source:
                size, md5 = _measure(source)
                upload = _Upload(name, size, md5, writer, if_generation)
                generation = self._request("write", key, lambda: self._upload_once(upload, source))
        except OSError as error:
            raise StoreError(f"Cannot upload {error.filename or key}: {error.strerror}.") from error
        if generation is not None:
            return generation
        # The write in the way may be our own, sent again because its reply was lost.
        found = self._find(key) or {}
        return found["generation"] if found.get("metadata", {}).get(_WRITER) == writer else None

    def _upload_once(self, upload: _Upload, source: BinaryIO) -> str | None:
        try:
            if upload.size <= _ONE_REQUEST:
                source.seek(0)
                return self._upload_whole(upload, source.read(upload.size))
            return self._upload_resumably(upload, source)
        except ApiError as error:
            if error.status == 412 and upload.if_generation is not None and _is_conflict(error):
                return None
            if error.status == 400 and "MD5" in str(error):
                source.seek(0)
                if _measure(source) == (upload.size, upload.md5):
                    raise ApiError(f"The bytes were damaged on the way. {error}") from error
                message = f"{source.name} changed while it was being uploaded. Finish writing it first."
                raise StoreError(message) from error
            raise

    def _upload_whole(self, upload: _Upload, data: bytes) -> str:
        boundary = uuid.uuid4().hex
        parts = [
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n".encode(),
            upload.resource(),
            f"\r\n--{boundary}\r\nContent-Type: {_BYTES}\r\n\r\n".encode(),
            data,
            f"\r\n--{boundary}--".encode(),
        ]
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        return str(self._post(upload, "multipart", b"".join(parts), headers).json()["generation"])

    def _upload_resumably(self, upload: _Upload, source: BinaryIO) -> str:
        headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(upload.size)}
        reply = self._post(upload, "resumable", upload.resource(), headers)
        reply.read()
        session = urlsplit(reply.headers["Location"])  # It is a credential.
        send = partial(self._api.send, "PUT", f"{session.path}?{session.query}", None)
        return transfers.upload_in_chunks(send, source, upload.size, self._patience)

    def _post(self, upload: _Upload, kind: str, body: bytes, headers: dict[str, str]) -> Reply:
        query = {"uploadType": kind, "ifGenerationMatch": upload.if_generation, "fields": "generation"}
        return self._api.send("POST", f"/upload{self._objects}", query, body, headers)

    def _path(self, name: str) -> str:
        return f"{self._objects}/{quote(name, safe='')}"

    def _name(self, key: str) -> str:
        if key.startswith("/") or ".." in key.split("/"):
            raise StoreError(f"The name {key!r} leads outside {self.url}.")
        return self._root + key

    def _existing_name(self, key: str) -> str:
        name = self._name(key)
        if not _is_file(name):
            raise NotFound(f"{self.url}/{key} is a folder, not an object.")
        return name

    def _entry(self, item: Json) -> Entry:
        md5, crc32c = item.get("md5Hash"), item.get("crc32c")
        return Entry(
            key=item["name"][len(self._root) :],
            generation=item["generation"],
            size=int(item["size"]),
            updated=datetime.fromisoformat(item["updated"].replace("Z", "+00:00")).timestamp(),
            md5=base64.b64decode(md5).hex() if md5 else None,
            encoded=item.get("contentEncoding") == "gzip",
            crc32c=base64.b64decode(crc32c).hex() if crc32c else None,
        )

    def _request(self, action: str, key: str, attempt: Callable[[], T]) -> T:
        with self._explained(action, key):
            return retrying(attempt, self._patience)

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            raise self._fault(action, f"{self.url}/{key}", error) from error

    def _fault(self, action: str, url: str, error: ApiError) -> StoreError:
        cause = f"Cannot {action} {url}: {error}"
        if error.retryable:
            return StoreUnavailable(cause)
        if error.status == 404:
            if action in ("write", "list") or str(error).startswith("The specified bucket does not exist"):
                return StoreError(
                    f"Cannot {action} {url}: the bucket {self.bucket} does not exist. "
                    f"Check its name, or make it with `gcloud storage buckets create gs://{self.bucket}`."
                )
            return NotFound(f"{url}, or the version of it that was being read, does not exist.")
        if error.status == 403:
            role = "objectViewer" if action in ("read", "list") else "objectUser"
            return StoreError(f"{cause} Grant this account roles/storage.{role} on gs://{self.bucket}.")
        return StoreError(cause)


def _is_file(name: str) -> bool:
    """Consoles and FUSE mounts mark a folder with an empty object whose name ends in a slash."""
    return bool(name) and not name.endswith("/")


def _covers(start: int, stop: int | None, size: str | None) -> bool:
    return start == 0 and stop is not None and size is not None and int(size) <= stop


def _is_conflict(error: ApiError) -> bool:
    """An organisation's policy can also answer 412, and then nobody else has written."""
    return error.reason != "orgPolicyConstraintFailed"


def _measure(source: BinaryIO) -> tuple[int, str]:
    digest = transfers.new_md5()
    while block := source.read(1 << 20):
        digest.update(block)
    return source.tell(), transfers.in_base64(digest)
