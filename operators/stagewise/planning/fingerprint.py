"""A hash of a value's meaning, which is the same in every process. Pickles are not: their bytes vary."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from stagewise_worker.values.definitions import captured, reduce_helper, reduce_per_process, travels_by_value
from stagewise_worker.values.pickling import PYTHON

_ATOMS = (type(None), bool, int, float, complex, type(Ellipsis))
_INCIDENTAL = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}


class Unstable(Exception):
    """The value has no fingerprint that can be trusted."""


def fingerprint(value: Any, meaning: Callable[[Any], Any] = lambda obj: obj) -> str:
    """`meaning` is shown each object that is not plain data, and gives what to hash in its place."""
    try:
        return _Hasher(meaning).hash(value).hex()
    except Exception as error:
        raise Unstable(f"{type(error).__name__}: {error}") from error


class _Hasher:
    def __init__(self, meaning: Callable[[Any], Any]) -> None:
        self._meaning = meaning
        self._path: dict[int, int] = {}
        self._definitions: dict[int, tuple[Any, bytes]] = {}

    def hash(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS:
            return _digest(kind.__name__, (hex(value) if kind is int else repr(value)).encode())
        if kind in (str, bytes, bytearray):
            return _digest(kind.__name__, value.encode("utf-8", "surrogatepass") if kind is str else value)
        if id(value) in self._path:
            return _digest("cycle", str(len(self._path) - self._path[id(value)]).encode())
        if id(value) in self._definitions:
            return self._definitions[id(value)][1]
        self._path[id(value)] = len(self._path)
        try:
            result = self._composite(value)
        finally:
            del self._path[id(value)]
        if isinstance(value, (type, types.FunctionType)):
            self._definitions[id(value)] = value, result
        return result

    def _composite(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            return _digest(kind.__name__, *map(self.hash, value))
        if kind in (set, frozenset):
            return _digest(kind.__name__, *sorted(map(self.hash, value)))
        if kind is dict:
            return _digest("dict", *(self.hash(key) + self.hash(item) for key, item in value.items()))
        meant = self._meaning(value)
        return _digest("object", self.hash(_parts(value) if meant is value else meant))


def _parts(value: Any) -> Any:
    if reduced := reduce_helper(value) or reduce_per_process(value):
        return reduced
    if isinstance(value, types.ModuleType):
        return "module", value.__name__
    if isinstance(value, types.CodeType):
        shape = (
            value.co_argcount,
            value.co_kwonlyargcount,
            value.co_flags,
            getattr(value, "co_exceptiontable", b""),
        )
        return (
            PYTHON,
            value.co_code,
            value.co_consts,
            value.co_names,
            value.co_varnames,
            value.co_freevars,
            shape,
        )
    if isinstance(value, (type, types.FunctionType)) and not travels_by_value(value):
        return "imported", value.__module__, value.__qualname__
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, captured(value), vars(value)
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if name not in _INCIDENTAL}
        return value.__qualname__, value.__bases__, type(value), members
    if isinstance(value, (set, frozenset)):
        return type(value), set(value), getattr(value, "__dict__", None)
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return "global", getattr(value, "__module__", None), reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _digest(tag: str, *parts: bytes) -> bytes:
    checksum = hashlib.sha256(tag.encode() + b"\0")
    for part in parts:
        checksum.update(part)
    return checksum.digest()
