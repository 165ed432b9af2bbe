"""What can be reached from a stage's function and arguments, in an order that is the same in every process."""

from __future__ import annotations

import gc
import logging
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from stagewise_worker.values.definitions import captured, is_attribute, stem, travels_by_value

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """It stops at what a machine would import, and at other tasks' outputs."""
    waiting, seen = list(roots)[::-1], {}
    while waiting:
        if id(obj := waiting.pop()) not in seen:
            seen[id(obj)] = obj
            yield obj
            waiting += reversed([each for each in _held_by(obj) if type(each) not in _ATOMS])


def name_local_classes(roots: Iterable[Any]) -> dict[type, str]:
    """`roots` are the functions and arguments of all a DAG's stages, so that each stage gives the same names."""
    names: dict[type, str] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for cls in reachable(roots):
        if isinstance(cls, type) and travels_by_value(cls) and not is_attribute(cls):
            key = stem(cls.__module__), cls.__qualname__
            names[cls] = f"{cls.__qualname__}#{counts[key]}"
            counts[key] += 1
    return names


def _held_by(obj: Any) -> Iterable[Any]:
    if isinstance(obj, (types.ModuleType, logging.Logger)) or hasattr(type(obj), "iter_references"):
        return ()
    if not isinstance(obj, (type, types.FunctionType)):
        return type(obj), *gc.get_referents(obj)
    if not travels_by_value(obj):
        return ()
    if isinstance(obj, type):
        return *obj.__bases__, *vars(obj).values()
    return *captured(obj).values(), obj.__defaults__, obj.__kwdefaults__, obj.__annotations__, vars(obj)
