"""What a DAG file does beyond defining things: it sets up modules beside it, variables and random generators.

A task gets all that by running the file. To learn it for a machine, `plan` runs the file again, with its
neighbours freshly imported, and looks at what has changed.
"""

from __future__ import annotations

import ast
import importlib
import io
import os
import re
import sys
import time
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stagewise.planning import generators
from stagewise.planning.code.dag_folder import DagFolder
from stagewise.planning.fingerprint import Unstable, fingerprint
from stagewise.planning.secrets import names_a_secret
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.values import randomness

Place = tuple[str, tuple[str, ...]]
"""A module, and the path to an attribute of it or of one of its classes."""
_OF_THE_HOST = re.compile(
    r"(?i)^_?(AIRFLOW|PYTHON|LD_|STAGEWISE|CUDA_VISIBLE|GCE_)|(PATH|HOME|DIR|CREDENTIALS|CONFIG|PROXY)$"
)
_ABOUT_AIRFLOW = {"os", "sys", "logging", "warnings", "airflow", "stagewise", "decimal", "builtins"}


@dataclass
class _Rerun:
    places: set[Place] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    generators: set[bytes | None] = field(default_factory=set)
    hidden: dict[str, Any] = field(default_factory=dict)
    """The states of the hidden generators that it has touched."""


class Effects:
    def __init__(self, folder: DagFolder) -> None:
        self._folder = folder
        self._module = folder.dag_module()
        self._source = folder.dag_source()
        self.in_place: set[Place] = set()
        """The lists, dicts and sets among the `settings` that it has changed rather than replaced."""

    def settings(self, first: Iterable[str], shipped: Collection[str]) -> dict[Place, Any]:
        """What the DAG file has set on the modules that travel, with the values. A machine imports `first` first."""
        loaded = [name for name in self._folder.neighbours() if name.partition(".")[0] in shipped]
        if not loaded:
            return {}
        places = (
            self._rerun([name for name in loaded if name in first], loaded).places if self._module else set()
        )
        values = {place: value for name in loaded for place, value in _attributes(name)}
        return {
            place: value
            for place, value in values.items()
            if place in places or generators.is_generator(value)
        }

    def variables(self, mentioned: Collection[str]) -> dict[str, str]:
        """Those of the environment that the DAG file sets. One about Airflow's own host must be `mentioned` too."""
        if not self._module or not any(re.search("environ|dotenv", text) for text in self._sources()):
            return {}
        names = set(self._reruns[0].variables)
        if unsure := (os.environ.keys() & mentioned) - names:
            with suppress(ConfigError):  # It may set a variable only if it finds none.
                names |= self._rerun([], [], hidden_variables=unsure).variables
        return {
            name: os.environ[name]
            for name in sorted(names & os.environ.keys())
            if name in mentioned or not (_OF_THE_HOST.search(name) or names_a_secret(name))
        }

    def seeded(self) -> dict[str, Any]:
        """The states of the hidden generators that the DAG file seeds."""
        if not self._module or not any("seed" in text.lower() for text in self._sources()):
            return {}
        first, second = self._reruns[0].hidden, self._reruns[-1].hidden
        return {name: state for name, state in first.items() if second.get(name) == state}

    def reduce_generator(self, obj: Any) -> tuple[Any, ...] | None:
        """For one that the DAG file has made: None if it is seeded, and so may be copied."""
        if not generators.is_generator(obj):
            return None
        state = generators.state_of(obj)
        if state is not None and not self._module:
            raise ConfigError(
                f"The stage uses a {type(obj).__name__} from outside a DAG file, and every call would draw the same "
                "numbers from it. Create it inside the function."
            )
        return (
            None
            if state and all(state in run.generators for run in self._reruns)
            else generators.unseeded(obj)
        )

    def refuse_lost_options(self, used: Collection[str]) -> None:
        """Such as `pandas.set_option(...)`, which a machine would run without."""
        for statement in _run_while_parsing(ast.parse(self._source)):
            for target in _set_by(statement):
                package = self._package_of(target)
                raises_warnings = package == "warnings" and "'error'" in ast.unparse(statement)
                if raises_warnings or (
                    package in used
                    and package not in _ABOUT_AIRFLOW
                    and not self._folder.holds_module(package)
                ):
                    raise ConfigError(
                        f"Line {statement.lineno} of the DAG file sets up {package} with {ast.unparse(target)}, which "
                        "a machine would not run. Move that line into the function."
                    )

    def _package_of(self, target: ast.expr) -> str | None:
        while isinstance(target, (ast.Attribute, ast.Subscript)):
            target = target.value
        found = vars(self._module).get(getattr(target, "id", "")) if self._module else None
        name = found.__name__ if isinstance(found, types.ModuleType) else None
        if isinstance(found, types.FunctionType):
            name = found.__module__
        return (
            None if name is None or name == getattr(self._module, "__name__", "") else name.partition(".")[0]
        )

    def _sources(self) -> list[str]:
        return [
            self._source,
            *(self._folder.source_of(sys.modules[name]) for name in self._folder.in_memory()),
        ]

    @cached_property
    def _reruns(self) -> list[_Rerun]:
        """A second one tells a seed from a draw, if the first leaves that open."""
        first = self._rerun([], [])
        by_clock = any(re.search(r"\b(time|now)\(\)", text) for text in self._sources())
        if by_clock and (first.generators or first.hidden):
            time.sleep(1)  # A seed of whole seconds has moved on by then.
        elif not first.hidden:
            return [first]
        return [first, self._rerun([], [])]

    def _rerun(self, first: list[str], loaded: list[str], hidden_variables: Collection[str] = ()) -> _Rerun:
        assert self._module is not None
        run, older = _Rerun(), {id(each): each for each in generators.all_generators()}
        name = self._module.__name__.replace("__main__", "unusual_prefix_0_main")
        with _afresh([*self._folder.in_memory(), name]), _recording(run.variables, hidden_variables):
            hidden = randomness.states()
            before: dict[str, dict[Place, str]] = {}
            for group in (first, loaded):
                for each in group:
                    _again(each, lambda: importlib.import_module(each))  # noqa: B023
                for each in {*loaded} & sys.modules.keys():
                    before.setdefault(each, _marks(each))
            objects = {place: value for each in loaded for place, value in _attributes(each)}
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = self._module.__file__
            code = compile(self._source, str(module.__file__), "exec", dont_inherit=True)
            _again("the DAG file", lambda: exec(code, vars(module)))
            pristine = {place: mark for each in loaded for place, mark in before[each].items()}
            run.places = {
                place
                for each in loaded
                for place, mark in _marks(each).items()
                if pristine.get(place) != mark
            }
            same = (
                place for each in loaded for place, value in _attributes(each) if objects.get(place) is value
            )
            self.in_place |= {
                place for place in same if type(objects.get(place)) in (list, dict, set)
            } & run.places
            run.generators = {
                generators.state_of(g) for g in generators.all_generators() if id(g) not in older
            }
            run.hidden = {
                key: state for key, state in randomness.states().items() if state != hidden.get(key)
            }
        if run.places:  # A module that was imported later may have copied what was set.
            run.places |= {
                place
                for each in loaded
                for place, mark in _marks(each).items()
                if pristine.get(place) != mark
            }
        return run


def _again(what: str, action: Any) -> None:
    try:
        action()
    except Exception as error:
        raise ConfigError(
            f"To learn what the DAG file sets up, plan runs it and its neighbours a second time, and {what} then "
            f"raised {type(error).__name__}: {error}. Import such a module inside the function."
        ) from error


@contextmanager
def _afresh(modules: list[str]) -> Iterator[None]:
    kept = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    path, variables, states = list(sys.path), dict(os.environ), randomness.states()
    randomness.reset({})
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(kept)
        sys.path[:] = path
        os.environ.update(variables)
        randomness.reset(states)


@contextmanager
def _recording(names: set[str], hidden: Collection[str]) -> Iterator[None]:
    plain: Any = type(os.environ)

    class Recording(plain):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            names.add(name)
            super().__setitem__(name, value)

        def __contains__(self, name: object) -> bool:
            return (name not in hidden or name in names) and super().__contains__(name)

        def get(self, name: str, default: Any = None) -> Any:
            return super().get(name, default) if name in self else default

        def setdefault(self, name: str, value: str) -> Any:
            names.add(name)
            return super().setdefault(name, value)

    os.environ.__class__ = Recording
    try:
        yield
    finally:
        os.environ.__class__ = plain


def _attributes(module: str) -> Iterator[tuple[Place, Any]]:
    for name, value in list(vars(sys.modules[module]).items()):
        if not name.startswith("__") and not isinstance(value, types.ModuleType):
            yield (module, (name,)), value
            if isinstance(value, (type, types.FunctionType)) and value.__module__ == module:
                members = vars(value).items()
                if hasattr(value, "dispatch") and "registry" in vars(value) and not isinstance(value, type):
                    members = {"registry": dict(vars(value)["registry"])}.items()
                yield from (
                    ((module, (name, key)), each)
                    for key, each in members
                    if not key.startswith(("__", "_abc"))
                )


def _marks(module: str) -> dict[Place, str]:
    def mark(value: Any, depth: int = 2) -> str:
        try:
            return fingerprint(value)
        except Unstable:
            inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            parts = [f"{key} {mark(each, depth - 1)}" for key, each in list(inside.items())] if depth else []
            return " ".join([type(value).__qualname__, *parts])

    return {place: mark(value) for place, value in _attributes(module)}


def _run_while_parsing(module: ast.Module) -> Iterator[ast.stmt]:
    """Its statements at any depth, with those of its own functions that it calls, and of those under `@dag`."""
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    waiting: list[ast.AST] = list(module.body)
    while waiting:
        node = waiting.pop(0)
        called = functions.pop(getattr(node.func, "id", ""), None) if isinstance(node, ast.Call) else None
        if called and all(
            re.match(r"(\w+\.)*(dag|task_group)\b", ast.unparse(d)) for d in called.decorator_list
        ):
            waiting += called.body
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            waiting += ast.iter_child_nodes(node)


def _set_by(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return [target for target in statement.targets if isinstance(target, (ast.Attribute, ast.Subscript))]
    call = statement.value if isinstance(statement, ast.Expr) else None
    name = ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
    return (
        [call.func]
        if isinstance(call, ast.Call)
        and name.startswith(("set", "simplefilter", "filterwarnings"))
        and "seed" not in name
        else []
    )
