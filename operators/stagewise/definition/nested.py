"""Goes through plain lists, tuples, sets and dicts, however deep they are and even if they hold themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from stagewise_worker.common.errors import ConfigError

_CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
_NUMBERS = frozenset({int, float, bool, bytes, type(None)})


def leaves(value: Any) -> Iterator[Any]:
    """All but the containers, the numbers and a dict's keys."""
    waiting, seen = [value], set()
    while waiting:
        if type(item := waiting.pop()) not in _CONTAINERS:
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            inside = item.values() if type(item) is dict else item
            waiting += reversed([each for each in inside if type(each) not in _NUMBERS])


def changed(value: Any, change: Callable[[Any, tuple[Any, ...]], Any], keys: tuple[Any, ...] = ()) -> Any:
    """The value with `change(leaf, the keys above it)` in each leaf's place. What does not change is not copied."""
    done: dict[int, Any] = {}
    cyclic: set[int] = set()

    def visit(item: Any, keys: tuple[Any, ...]) -> Any:
        kind = type(item)
        if kind not in _CONTAINERS:
            return item if kind in _NUMBERS else change(item, keys)
        if id(item) in done:
            cyclic.add(id(item))
            return done[id(item)]
        done[id(item)] = item
        if kind is dict:
            old, new = list(item.values()), [visit(each, (*keys, key)) for key, each in item.items()]
        else:
            old, new = item, [each if type(each) in _NUMBERS else visit(each, keys) for each in item]
        if any(before is not after for before, after in zip(old, new, strict=True)):
            if id(item) in cyclic:
                raise ConfigError(
                    "An argument holds itself, and also a template, a secret or a task's output. Pass the template, "
                    "secret or output as a separate argument."
                )
            done[id(item)] = dict(zip(item, new, strict=True)) if kind is dict else kind(new)
        return done[id(item)]

    try:
        return visit(value, keys)
    except RecursionError:
        raise ConfigError("An argument is nested too deeply to be pickled. Flatten it.") from None
