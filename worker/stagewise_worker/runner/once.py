"""What `current().once` holds: the one thing of a call's own that outlives it."""

from __future__ import annotations

import enum
import hashlib
import inspect
import io
import os
import random
import threading
import types
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stagewise_worker.common.errors import ConfigError
from stagewise_worker.values.definitions import DefinitionPickler, captured, travels_by_value

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_USED_UP = (types.GeneratorType, types.AsyncGeneratorType, map, filter, zip)
_FEW = 100


class NotPartOfAKey:
    """Each call has its own, and a loader may well refer to it."""


class Memo:
    def __init__(self) -> None:
        self._held: dict[Any, Any] = {}
        self._ids: set[int] = set()
        self._locks: dict[Any, threading.RLock] = {}
        self.loading = 0
        """How many loaders are running."""
        self.around: Callable[[], Any] = _nothing_to_replay
        """Gives a context for a loader to run in. Its value redoes, for a later call, what the loader did."""
        self.settings: list[Any] = []
        """What the DAG file has set on other modules, which any loader may use."""
        self.strict = False
        """Whether each call gets globals of its own, so that what a loader does to them is lost."""

    def get(self, load: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        key = self._key(load, ()), self._key(args, ())
        with self._locks.setdefault(key, threading.RLock()):
            if key in self._held:
                value, replay, _ = self._held[key]
                replay()
            else:
                value = self._load(key, load, args)
        return value.get() if isinstance(value, _Awaited) else value

    def _load(self, key: Any, load: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        before = self._key(self.settings, ())
        with self._running() as replay:
            value = load(*args)
        if inspect.iscoroutine(value):
            value = _Awaited(self._finish(value, key, load, before))
        else:
            self._accept(value, key, load, before)
        # The arguments are kept, so that no id in the key comes round again.
        self._held[key] = value, replay, (load, args)
        return value

    async def _finish(
        self, loading: Coroutine[Any, Any, Any], key: Any, load: Callable[..., Any], before: Any
    ) -> Any:
        try:
            with self._running() as replay:
                value = await loading
            self._accept(value, key, load, before)
        except BaseException:
            del self._held[key]
            raise
        awaited, _, kept = self._held[key]
        self._held[key] = awaited, replay, kept
        return value

    def _accept(self, value: Any, key: Any, load: Callable[..., Any], before: Any) -> None:
        name = getattr(load, "__name__", "the function")
        if isinstance(value, _USED_UP):
            raise ConfigError(
                f"once({name}) gave an iterator, which the first call would use up. Return a list."
            )
        if self.strict and (self._key(load, ()), self._key(self.settings, ())) != (key[0], before):
            raise ConfigError(
                f"once({name}) changes a variable from outside it, and later calls would not see that. "
                "Have it return what it makes."
            )
        self._ids.add(id(value))

    @contextmanager
    def _running(self) -> Iterator[Callable[[], None]]:
        self.loading += 1
        try:
            with self.around() as replay:
                yield replay
        finally:
            self.loading -= 1

    def _key(self, value: Any, within: tuple[int, ...]) -> Any:
        """Equal for equal contents, since each call unpickles its own functions and arguments."""
        if id(value) in within or isinstance(value, NotPartOfAKey):
            return None
        within = (*within, id(value))
        if isinstance(value, (list, tuple, dict)) and len(value) <= _FEW and id(value) not in self._ids:
            items = value.items() if isinstance(value, dict) else value
            return type(value), tuple(self._key(item, within) for item in items)
        if isinstance(value, types.FunctionType) and travels_by_value(value):
            return value.__code__, self._key(
                [captured(value), value.__defaults__, value.__kwdefaults__], within
            )
        if isinstance(value, types.MethodType):
            return self._key([value.__func__, value.__self__], within)
        if isinstance(value, (str, os.PathLike)) and _is_in_working_folder(value):
            return os.path.abspath(value)
        if isinstance(value, type) and travels_by_value(value):
            members = {
                name: each for name, each in vars(value).items() if not name.startswith(("__", "_abc"))
            }
            return value, self._key([] if isinstance(value, enum.EnumMeta) else members, within)
        if isinstance(value, (classmethod, staticmethod, property)):
            return self._key(getattr(value, "__func__", None) or getattr(value, "fget", None), within)
        if isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
            return type(value)  # An unseeded one is another in each call.
        return value if isinstance(value, _NAMED) else self._key_of_object(value, within)

    def _key_of_object(self, value: Any, within: tuple[int, ...]) -> Any:
        hashing: Any = type(value).__hash__
        if hashing not in (None, object.__hash__):
            with suppress(TypeError):
                return hash(value), type(value), value
        if id(value) not in self._ids:
            with suppress(Exception):
                pickler = _DataPickler(file := io.BytesIO())
                pickler.dump(value)
                definitions = tuple(self._key(each, within) for each in pickler.definitions)
                return hashlib.sha256(file.getbuffer()).digest(), definitions
        return id(value)


class _DataPickler(DefinitionPickler):
    """Sets aside the author's classes and functions, whose pickles differ from one call to the next."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, types.FunctionType)) and travels_by_value(obj):
            self.definitions.append(obj)
            return NotPartOfAKey, ()
        return super().reducer_override(obj)


class _Awaited:
    """A coroutine can be awaited only once, and its task by any number of calls."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._task: Any = None

    async def get(self) -> Any:
        import asyncio

        self._task = self._task or asyncio.ensure_future(self._coroutine)
        return self._task.result() if self._task.done() else await asyncio.shield(self._task)


def _is_in_working_folder(path: Any) -> bool:
    with suppress(ValueError):
        return not os.path.isabs(path) and os.path.isfile(path)
    return False


@contextmanager
def _nothing_to_replay() -> Iterator[Callable[[], None]]:
    yield lambda: None


memo = Memo()
