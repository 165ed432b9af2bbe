"""`airflow stagewise replay`: run one call again, here."""

from __future__ import annotations

import sys
from argparse import Namespace

from airflow.cli.cli_config import ActionCommand, Arg

from stagewise_plugin.commands._shared import command


@command
def replay(arguments: Namespace) -> None:
    from stagewise_plugin.replay.call import replay_call
    from stagewise_plugin.replay.ownership import require_own_place
    from stagewise_plugin.status.runs import find_run
    from stagewise_worker.common.errors import NotFound

    stages = {stage.name: stage for stage in find_run(arguments.dag_id, arguments.run_id).stages}
    if arguments.stage not in stages:
        raise NotFound(f"The run has no stage {arguments.stage!r}. It has {', '.join(stages) or 'none'}.")
    if not (place := stages[arguments.stage].place):
        raise NotFound(f"The stage {arguments.stage} has not been planned in this run, so it has no calls.")
    require_own_place(arguments.dag_id, arguments.run_id, arguments.stage, *place)
    if not replay_call(place[0].open(), place[1], arguments.index, debug=arguments.pdb):
        sys.exit(1)


COMMAND = ActionCommand(
    name="replay",
    help="Run one call again in this terminal, with its stored arguments, and store nothing",
    func=replay,
    args=(
        Arg(("dag_id",), metavar="DAG_ID", help="The DAG"),
        Arg(("run_id",), metavar="RUN_ID", help="The run"),
        Arg(("stage",), metavar="STAGE", help="The stage's id"),
        Arg(("index",), metavar="INDEX", type=int, help="The call's position in the stage, from 0"),
        Arg(("--pdb",), action="store_true", help="Open the debugger where the call raises"),
    ),
)
