"""Pickles what travels by value, and finds out what else that needs."""

from __future__ import annotations

import io
import os
import sys
import types
from collections.abc import Callable, Collection
from pathlib import PosixPath
from typing import Any

from stagewise.planning.code.dag_folder import MAX_CODE_BYTES, DagFolder
from stagewise.planning.code.effects import Effects
from stagewise.planning.secrets import Sealer, names_a_secret
from stagewise_worker.common.errors import ConfigError, StagewiseError
from stagewise_worker.common.text import size_text
from stagewise_worker.runner.code import BESIDE, SEALED
from stagewise_worker.stores.base import to_json
from stagewise_worker.values.definitions import DefinitionPickler, captured, travels_by_value
from stagewise_worker.values.secret import Sealed, Secret, is_distinctive

_DEFINITIONS = (type, types.FunctionType, types.ModuleType)


class Needs:
    """The classes, functions, modules and secrets that some values refer to."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.definitions: dict[Any, Any] = {}
        self.secrets: set[Secret] = set()
        self.paths: dict[int, str] = {}
        """Texts and `Path`s that lead into the DAG folder, by id."""
        self.subclasses: list[type] = []
        """Classes that no code names, but that `__subclasses__()` would find."""

    def meet(self, obj: Any) -> None:
        if isinstance(obj, Secret):
            self.secrets.add(obj)
        elif isinstance(obj, types.ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, _DEFINITIONS) and (key := getattr(obj, "__code__", obj)) not in self.definitions:
            self.definitions[key] = obj

    @property
    def by_value(self) -> list[Any]:
        return list(filter(travels_by_value, self.definitions.values()))

    @property
    def functions(self) -> list[types.FunctionType]:
        return [each for each in self.by_value if isinstance(each, types.FunctionType)]

    def used_paths(self) -> set[str]:
        """cloudpickle gives every function its `__file__`, whether it uses it or not."""
        files = {id(each.__globals__.get("__file__")) for each in self.functions}
        unused = files - {id(value) for each in self.functions for value in captured(each).values()}
        return {path for key, path in self.paths.items() if key not in unused}


class Pickler:
    def __init__(self, folder: DagFolder, effects: Effects, sealer: Sealer) -> None:
        self.folder = folder
        self.effects = effects
        self.sealer = sealer

    def dump(self, value: Any, found: Needs, moved: Collection[str] = ()) -> bytes:
        """`moved` are the paths for which a machine may have to use its own copy."""
        _Pickler(file := io.BytesIO(), self, found, moved).dump(value)
        if file.tell() > MAX_CODE_BYTES:
            raise ConfigError(
                f"The function and the variables that it uses come to {size_text(file.tell())}, over the limit of "
                f"{size_text(MAX_CODE_BYTES)}. Pass large values as arguments, or load them inside the function."
            )
        return file.getvalue()

    def survey(self, value: Any, found: Needs, blame: Callable[[Exception], str]) -> None:
        try:
            self.dump(value, found)
        except StagewiseError:
            raise
        except Exception as error:
            raise ConfigError(blame(error)) from error

    def blame(self, function: Any, error: Exception, seen: tuple[Any, ...] = ()) -> str:
        """Names the variable, in the author's own code, that cannot be pickled."""
        variables = captured(function) if isinstance(function, types.FunctionType) else {}
        for name, value in variables.items():
            if any(value is other for other in (function, *seen)):
                continue
            try:
                self.dump(value, Needs())
            except Exception as cause:
                if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
                    return self.blame(value, cause, (*seen, function))
                return (
                    f"{function.__name__}() uses {name!r}, a {type(value).__name__} from outside it, which cannot be "
                    f"sent to a machine ({cause}). Create it inside the function, or in a module beside the DAG file."
                )
        return f"The function cannot be sent to a machine ({error}). Create what it needs inside it."


class _Pickler(DefinitionPickler):
    def __init__(self, file: io.BytesIO, owner: Pickler, found: Needs, moved: Collection[str]) -> None:
        super().__init__(file)
        self._owner = owner
        self._found = found
        self._moved = moved
        self._names: dict[int, str] = {}
        """By the id of a text: the key, such as `password`, that it stands under."""
        self._annotations: set[int] = set()

    def persistent_id(self, obj: Any) -> bytes | None:
        if type(obj) is dict and id(obj) not in self._annotations:
            named = ((key, text) for key, text in obj.items() if type(text) is str and " " not in text)
            self._names.update(
                (id(text), key) for key, text in named if names_a_secret(key) and is_distinctive(text)
            )
        if type(obj) not in (str, PosixPath):
            return None
        if type(obj) is str and isinstance(
            sealed := self._owner.sealer.seal(obj, self._names.get(id(obj), "")), Sealed
        ):
            return to_json([SEALED, sealed.sealed])
        if place := self._owner.folder.split_path(text := os.fspath(obj)):
            self._found.paths[id(obj)] = text
            return to_json([BESIDE, *place, type(obj) is not str]) if text in self._moved else None
        return None

    def reducer_override(self, obj: Any) -> Any:
        self._found.meet(obj)
        if isinstance(obj, (type, types.FunctionType)):
            self._annotations.add(
                id(vars(obj).get("__annotations__") if isinstance(obj, type) else obj.__annotations__)
            )
        if type(obj) is object:  # A sentinel is nothing but its identity.
            for module in (sys.modules[name] for name in self._owner.folder.neighbours()):
                for name in (name for name, value in vars(module).items() if value is obj):
                    return getattr, (module, name)
        return self._owner.effects.reduce_generator(obj) or super().reducer_override(obj)
