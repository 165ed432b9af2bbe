"""Random generators that a DAG file makes. A task would make its own, so an unseeded one must not be copied."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from typing import Any

from stagewise_worker.values import randomness


def _kinds() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    names = ("Generator", "RandomState", "BitGenerator", "SeedSequence") if numpy else ()
    return random.Random, *(getattr(numpy, name) for name in names)


def is_generator(obj: Any) -> bool:
    return issubclass(type(obj), _kinds()) and not randomness.reduce_global(obj)


def all_generators() -> list[Any]:
    kinds = _kinds()
    return [obj for obj in gc.get_objects() if issubclass(type(obj), kinds)]


def state_of(generator: Any) -> bytes | None:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return repr(generator.getstate()).encode()
    source = getattr(generator, "_bit_generator", generator)
    return pickle.dumps(source.state)


def unseeded(generator: Any) -> tuple[Any, ...]:
    """How to make another of its kind."""
    source = getattr(generator, "_bit_generator", None)
    return (type(generator), ()) if source is None else (type(generator), (_Made(type(source)),))


class _Made:
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return self._kind, ()
