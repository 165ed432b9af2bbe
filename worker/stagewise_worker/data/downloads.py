"""Keeps `File.download` from putting one file of a run in the place of another.

Each download is marked, in an extended attribute, with its source and with who fetched it.
"""

from __future__ import annotations

import filecmp
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stagewise_worker.common.disk import locked_folder
from stagewise_worker.common.errors import ConfigError

_ATTRIBUTE = "user.stagewise"


class Downloader(NamedTuple):
    run: str
    task: str
    """The task or call. A later `attempt` of it may replace what an earlier one fetched."""
    attempt: str


_downloader = Downloader(uuid.uuid4().hex, "", "")
_marks: dict[Path, tuple[int, bytes]] = {}
"""By path, with the file's time: for a disk that has no extended attributes."""


def download_as(downloader: Downloader) -> None:
    global _downloader
    _downloader = downloader


def place(url: str, draft: Path, target: Path) -> None:
    mark = json.dumps([url, *_downloader]).encode()
    with locked_folder(target.parent):
        if (earlier := _rival(url, target)) and not filecmp.cmp(draft, target, shallow=False):
            raise ConfigError(
                f"{target} is {earlier}, which this run downloaded, and {url} would overwrite it. "
                "Give each a folder of its own, or delete the first when you are done with it."
            )
        try:
            os.setxattr(draft, _ATTRIBUTE, mark)
        except (OSError, AttributeError):
            _marks[target] = draft.stat().st_mtime_ns, mark
        draft.replace(target)


def _rival(url: str, target: Path) -> str | None:
    if not target.is_file():
        return None
    written, mark = _marks.get(target, (0, b""))
    mark = mark if written == target.stat().st_mtime_ns else b""
    with suppress(OSError, AttributeError):
        mark = os.getxattr(target, _ATTRIBUTE)
    if not mark:
        return None
    source, *who = json.loads(mark)
    earlier, own = Downloader(*who), _downloader
    is_rerun = earlier.task == own.task and earlier.attempt != own.attempt
    return source if source != url and earlier.run == own.run and not is_rerun else None
