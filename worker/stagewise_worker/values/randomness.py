"""The hidden generators behind `random.random()`, `numpy.random.rand()` and `torch.rand()`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple


class _Hidden(NamedTuple):
    path: str
    """Where it is in its module."""
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], Any]
    scramble: Callable[[Any], Any]


_HIDDEN = {
    "random": _Hidden(
        "_inst", lambda g: g.getstate(), lambda g, s: g.setstate(s), lambda g: g.seed(_entropy())
    ),
    "numpy.random": _Hidden(
        "mtrand._rand",
        lambda g: tuple(part.tolist() if hasattr(part, "tolist") else part for part in g.get_state()),
        lambda g, s: g.set_state(s),
        lambda g: g.seed(memoryview(os.urandom(16)).cast("I").tolist()),
    ),
    "torch": _Hidden(
        "default_generator",
        lambda g: g.get_state().tolist(),
        lambda g, s: g.set_state(sys.modules["torch"].ByteTensor(s)),
        lambda g: g.seed(),
    ),
}


def states() -> dict[str, Any]:
    """As plain data, by module."""
    return {name: _HIDDEN[name].get(generator) for name, generator in _loaded().items()}


def reset(seeded: Mapping[str, Any]) -> None:
    """Put these in the given states, and make the others unforeseeable."""
    for name, state in seeded.items():
        _HIDDEN[name].set(hidden_generator(name), state)
    for name, generator in _loaded().items():
        if name not in seeded:
            _HIDDEN[name].scramble(generator)


def reduce_global(obj: Any) -> tuple[Any, ...] | None:
    """`from random import random` gives a method of a hidden generator, which must travel by name."""
    if type(obj).__name__ in ("Random", "RandomState", "Generator"):
        for name, generator in _loaded().items():
            if obj is generator:
                return hidden_generator, (name,)
    return None


def hidden_generator(module: str) -> Any:
    """Stored pickles name this function: it may not move or change its parameters."""
    return reduce(getattr, _HIDDEN[module].path.split("."), importlib.import_module(module))


def _loaded() -> dict[str, Any]:
    found = {}
    for name, hidden in _HIDDEN.items():
        generator: Any = sys.modules.get(name)
        for part in hidden.path.split(".") if generator else ():
            generator = getattr(generator, part, None)
        if generator is not None:
            found[name] = generator
    return found


def _entropy() -> int:
    return int.from_bytes(os.urandom(16), "big")
