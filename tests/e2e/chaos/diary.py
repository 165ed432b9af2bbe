"""Reads what the calls of a chaos run wrote about themselves."""

import json
import threading
import time
from dataclasses import dataclass


@dataclass
class Execution:
    """One run of one call. If it was killed, `last` is its last sign of life."""

    id: str
    stage: str
    index: int
    machine: str
    source: str
    began: float
    last: float
    ended: bool = False

    @property
    def call(self):
        return self.stage, self.index


class Diary:
    def __init__(self, path):
        path.touch()
        path.chmod(0o666)
        self._path, self._offset, self._seen = path, 0, {}
        self._lock = threading.Lock()

    def executions(self):
        with self._lock, self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._add(**json.loads(line))
            return list(self._seen.values())

    def calls_begun(self):
        return len({execution.call for execution in self.executions()})

    def running(self):
        return [each for each in self.executions() if not each.ended and time.time() - each.last < 0.5]

    def _add(self, id, at, ended=False, **facts):
        if facts:
            self._seen[id] = Execution(id, began=at, last=at, **facts)
        self._seen[id].last, self._seen[id].ended = at, ended
