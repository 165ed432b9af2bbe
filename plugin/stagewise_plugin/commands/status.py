"""`airflow stagewise status`: the Stages tab, in a terminal."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from contextlib import redirect_stdout, suppress

from airflow.cli.cli_config import ActionCommand, Arg

from stagewise_plugin.commands._shared import command

_WATCH_SECONDS = 3
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@command
def status(arguments: Namespace) -> None:
    from stagewise_plugin.status.masking import learn_secrets, masked
    from stagewise_plugin.status.overview import overview
    from stagewise_plugin.status.runs import find_run
    from stagewise_plugin.status.terminal import summary

    run_id, as_json = arguments.run_id, arguments.output == "json"
    clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
    with suppress(KeyboardInterrupt):
        while True:
            with redirect_stdout(sys.stderr):
                run = find_run(arguments.dag_id, run_id)
                learn_secrets()
                found = masked(overview(run))
            print(json.dumps(found) if as_json else f"{clear}{summary(found)}\n", flush=True)
            if not arguments.watch or run.state in ("success", "failed"):
                return
            run_id = run.run_id
            time.sleep(_WATCH_SECONDS)


COMMAND = ActionCommand(
    name="status",
    help="Show the progress, failures and cost of a run's stages",
    func=status,
    args=(
        Arg(("dag_id",), metavar="DAG_ID", help="The DAG"),
        Arg(("run_id",), metavar="RUN_ID", nargs="?", help="The run (default: the latest)"),
        Arg(
            ("-w", "--watch"), action="store_true", help="Show it again every few seconds, until the run ends"
        ),
        Arg(("-o", "--output"), choices=("text", "json"), default="text", help="With json, a line each time"),
    ),
)
