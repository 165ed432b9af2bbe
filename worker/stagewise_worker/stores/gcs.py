"""A store in Cloud Storage, through its JSON API."""

from __future__ import annotations

import re
import uuid
from typing import Any
from urllib.parse import quote, urlsplit

from stagewise_worker.common.backoff import PATIENCE
from stagewise_worker.google.api import Api
from stagewise_worker.google.faults import ApiError
from stagewise_worker.google.transfers import ChunkReply, Download
from stagewise_worker.google.transport import TIMEOUT, Reply
from stagewise_worker.stores.base import to_json
from stagewise_worker.stores.bucket import ENTRY_FIELDS, BucketStore, Upload

_BYTES = "application/octet-stream"


class GcsStore(BucketStore):
    def __init__(self, url: str, *, patience: float = PATIENCE, timeout: float = TIMEOUT) -> None:
        super().__init__(url, patience)
        self._api = Api("storage", timeout=timeout)
        self._objects = f"/storage/v1/b/{self.bucket}/o"

    def _describe(self, name: str) -> dict[str, Any]:
        return dict(self._api.send("GET", self._path(name), {"fields": f"{ENTRY_FIELDS},metadata"}).json())

    def _list(self, prefix: str, delimiter: str | None, fields: str, token: str | None) -> dict[str, Any]:
        query = {"prefix": prefix, "delimiter": delimiter, "fields": fields, "pageToken": token}
        return dict(self._api.send("GET", self._objects, {**query, "prettyPrint": "false"}).json())

    def _download(self, name: str, start: int, stop: int | None, generation: str | None) -> Download:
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
        md5 = re.search(r"md5=([^,\s]+)", ",".join(reply.headers.get_all("x-goog-hash", [])))
        return Download(
            body=reply,
            length=None if length is None else int(length),
            generation=reply.headers["x-goog-generation"],
            md5=md5[1] if md5 else None,
        )

    def _upload_whole(self, upload: Upload, data: bytes) -> str:
        boundary = uuid.uuid4().hex
        parts = [
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n".encode(),
            _resource(upload),
            f"\r\n--{boundary}\r\nContent-Type: {_BYTES}\r\n\r\n".encode(),
            data,
            f"\r\n--{boundary}--".encode(),
        ]
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        return str(self._post(upload, "multipart", b"".join(parts), headers).json()["generation"])

    def _start_upload(self, upload: Upload) -> str:
        headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(upload.size)}
        reply = self._post(upload, "resumable", _resource(upload), headers)
        reply.read()
        return reply.headers["Location"]

    def _send_chunk(self, url: str, content_range: str, chunk: bytes) -> ChunkReply:
        parts = urlsplit(url)
        headers = {"Content-Range": content_range}
        reply = self._api.send("PUT", f"{parts.path}?{parts.query}", body=chunk, headers=headers)
        return ChunkReply(reply.status, reply.headers["Range"], reply.read())

    def _remove(self, name: str) -> None:
        self._api.send("DELETE", self._path(name)).read()

    def _post(self, upload: Upload, kind: str, body: bytes, headers: dict[str, str]) -> Reply:
        query = {"uploadType": kind, "ifGenerationMatch": upload.if_generation, "fields": "generation"}
        return self._api.send("POST", f"/upload{self._objects}", query, body, headers)

    def _path(self, name: str) -> str:
        return f"{self._objects}/{quote(name, safe='')}"


def _covers(start: int, stop: int | None, size: str | None) -> bool:
    return start == 0 and stop is not None and size is not None and int(size) <= stop


def _resource(upload: Upload) -> bytes:
    return to_json(
        {"name": upload.name, "md5Hash": upload.md5, "metadata": upload.metadata, "contentType": _BYTES}
    )
