"""Imports stagewise once in the scheduler, the triggerer and the DAG processor, so that what they fork need not."""

from __future__ import annotations

import importlib

from airflow.listeners import hookimpl

_MODULES = (
    "stagewise",
    "stagewise.execution.collect",
    "stagewise.planning.resolver",
    "stagewise.storage.results",
    "stagewise.triggers",
)


@hookimpl
def on_starting(component: object) -> None:
    # A task's own process comes here too, and should load only what its DAG needs.
    if type(component).__name__ == "Job":
        from jinja2 import Environment

        for name in _MODULES:
            importlib.import_module(name)
        # Jinja keeps its lexer, which each `run` needs for its name in the grid.
        Environment().from_string("")
