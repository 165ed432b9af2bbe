"""Turns typed values into JSON and back, and checks each document's version as it is read.

A dataclass is stored as an object, and a NamedTuple as an array, which keeps the rows of a million calls small.
Python 3.9 must be able to evaluate the annotations of the worker's own, so they say `Optional[X]`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any, ClassVar, TypeVar, cast, get_args, get_origin, get_type_hints

from stagewise_worker.common.errors import Damaged, NotFound, StoreError
from stagewise_worker.stores.base import Store, to_json

T = TypeVar("T")
_Decoder = Callable[[Any], Any]


class Word(str, Enum):
    """An enum that is stored and printed as its value."""

    __str__ = str.__str__


class Document:
    """A dataclass that is one object in the store. A field that is added later needs a default."""

    FORMAT: ClassVar[int] = 1
    """Raise it when an older reader, which ignores the fields that it does not know, would go wrong."""

    def to_bytes(self) -> bytes:
        return to_json({"format": self.FORMAT, **{name.rstrip("_"): v for name, v in vars(self).items()}})


def decode(kind: type[T], data: Any, where: str) -> T:
    """`data` is parsed JSON, and `where` is its URL."""
    latest = getattr(kind, "FORMAT", 1)
    try:
        if isinstance(data, dict) and data.get("format", 1) > latest:
            raise StoreError(
                f"{where} has store format {data['format']}, and this stagewise reads up to {latest}. "
                "Upgrade airflow-provider-stagewise here."
            )
        return cast("T", (_decoder(cast("Any", kind)) or _same)(data))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Damaged(where, repr(error)) from None


def read(kind: type[T], store: Store, key: str) -> T:
    return decode(kind, store.get_json(key), f"{store.url}/{key}")


def find(kind: type[T], store: Store, key: str) -> T | None:
    with suppress(NotFound):
        return read(kind, store, key)
    return None


def find_intact(kind: type[T], store: Store, key: str) -> T | None:
    """For a document that can be done without: a damaged one counts as none."""
    with suppress(Damaged):
        return find(kind, store, key)
    return None


def _same(data: Any) -> Any:
    return data


@cache
def _decoder(kind: Any) -> _Decoder | None:
    """None if JSON already gives a value of that kind."""
    origin, members = get_origin(kind), get_args(kind)
    if origin in (list, dict):
        item = _decoder(members[-1])
        if origin is list:
            return item and (lambda data: list(map(item, data)))
        return item and (lambda data: {key: item(value) for key, value in data.items()})
    if origin:
        return _union_decoder(members) if any(map(_decoder, members)) else None
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or hasattr(kind, "__total__"):
        return _fields_decoder(kind)
    return None


def _fields_decoder(kind: Any) -> _Decoder | None:
    hints = get_type_hints(kind)
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else list(hints)
    nested = {name: decoder for name in names if (decoder := _decoder(hints[name]))}
    by_key, by_place = (
        {name.rstrip("_"): name for name in names},
        [(names.index(n), d) for n, d in nested.items()],
    )

    def from_array(row: list[Any]) -> Any:
        for place, decoder in by_place:
            row[place] = decoder(row[place])
        return kind(*row)

    def converted(fields: Any) -> Any:
        fields.update((name, nested[name](fields[name])) for name in nested.keys() & fields.keys())
        return fields

    if issubclass(kind, dict):
        return converted if nested else None
    if issubclass(kind, tuple):
        return from_array
    return lambda data: kind(**converted({by_key[key]: v for key, v in data.items() if key in by_key}))


def _union_decoder(members: tuple[Any, ...]) -> _Decoder:
    """Several dataclasses are told apart by their first fields."""
    typed = {member: decoder for member in members if (decoder := _decoder(member))}
    arrays = [d for member, d in typed.items() if get_origin(member) is list or hasattr(member, "_fields")]
    others = {member: decoder for member, decoder in typed.items() if decoder not in arrays}
    objects = {dataclasses.fields(m)[0].name: d for m, d in others.items() if len(others) > 1}

    def either(data: Any) -> Any:
        if type(data) in members:
            return data
        if isinstance(data, list):
            return arrays[0](data)
        (chosen,) = (objects[name] for name in objects.keys() & data.keys()) if objects else others.values()
        return chosen(data)

    return either
