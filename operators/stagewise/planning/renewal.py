"""Gives a cleared task the stage's code, options and shared arguments as they are now."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagewise.planning.arguments.dataset_versions import DatasetVersions
from stagewise.planning.arguments.encoder import Encoder
from stagewise.planning.job import store_job
from stagewise.planning.plan import shared_arguments, written_inputs
from stagewise.planning.recipe import Recipe
from stagewise.planning.run import Run
from stagewise_worker.common.errors import ConfigError
from stagewise_worker.protocol.documents import Job, Plan, load
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.stores.base import Store
from stagewise_worker.values.secret import Secret


def renew_job(store: Store, folder: PlanFolder, run: Run, recipe: Recipe, shared: Mapping[str, Any]) -> str:
    """What it is mapped over stays as it was planned, since the other tasks have the rest of that."""
    plan = load(Plan, store, folder.plan)
    before = load(Job, store, plan.job)
    recipe.prepare()
    # Lists that differ in an unedited file, such as those made from the clock, are no reason to stop.
    if plan.written_inputs and all(map(str.__ne__, plan.written_inputs, written_inputs(recipe))):
        raise ConfigError(
            "The values that it is mapped over were edited in the DAG file after plan ran. Clear its plan task."
        )
    if before.vault:
        recipe.sealer.take_over(store, before.vault)
    with tempfile.TemporaryDirectory(prefix="stagewise-") as scratch:
        encoder = Encoder(
            store, folder, Path(scratch), DatasetVersions(store, folder, run, renewing=True), recipe
        )
        refs = {
            name: encoder.encode(value, f"The argument {name!r}", name, instead_of=plan.shared.get(name))
            for name, value in shared_arguments(recipe, run, shared).items()
        }
        encoder.flush()
    needs = encoder.needs
    needs.modules.update(before.modules)
    needs.secrets.update(Secret(**fields) for fields in before.secrets if fields not in before.env.values())
    return store_job(
        store, folder, recipe, needs, preflight=False, shared=None if refs == plan.shared else refs
    )[0]
