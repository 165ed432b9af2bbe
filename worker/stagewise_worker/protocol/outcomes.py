"""What stands for a call's arguments, and for its outcome."""

from dataclasses import dataclass
from typing import NamedTuple, Union

from stagewise_worker.protocol.codec import Word


class Blob(NamedTuple):
    """A pickle that is an object in the store, or a part of one."""

    key: str
    offset: int
    size: int
    sha256: str


Ref = Union[str, Blob]
"""A stored pickle. A tiny one is given as itself, in base64."""
Arguments = dict[str, Ref]


@dataclass(frozen=True)
class Parts:
    """What a generator has yielded."""

    parts: list[Ref]


@dataclass(frozen=True)
class Passed:
    """An upstream `Failure`, which is handed on without a call."""

    passed: Ref


class ErrorKind(Word):
    ERROR = "error"
    EXIT = "exit"
    MEMORY = "memory"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class CallError:
    kind: ErrorKind
    error: str
    traceback: str = ""
    arguments: str = ""
    """A preview of them."""


Outcome = Union[Ref, Parts, Passed]
Result = Union[Ref, Passed, CallError]
"""One place in a stage's results."""


class Given(NamedTuple):
    """An outcome that is known before its call runs."""

    call: int
    outcome: Outcome
