"""What the commands share. They run beside Airflow's database, where the SDK has no supervisor to ask."""

from __future__ import annotations

import functools
import os
import sys
import uuid
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from airflow.cli.cli_config import Arg

if TYPE_CHECKING:
    from stagewise.backends.base import Backend

ARG_CONNECTIONS = Arg(
    ("conn_ids",), nargs="*", metavar="CONN_ID", help="Connections of type stagewise (default: all of them)"
)
ARG_DRY_RUN = Arg(("-n", "--dry-run"), action="store_true", help="Say what would go, and remove nothing")


def command(function: Callable[[Namespace], None]) -> Callable[[Namespace], None]:
    """Let a command read connections from the database, and fail with a message rather than a traceback."""

    @functools.wraps(function)
    def run(arguments: Namespace) -> None:
        os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
        from stagewise_worker.common.errors import StagewiseError

        try:
            function(arguments)
        except StagewiseError as error:
            sys.exit(str(error))

    return run


def installation() -> str:
    from airflow.configuration import conf
    from airflow.models.variable import Variable

    from stagewise import settings

    # The SDK can read a Variable here, but cannot write one.
    if not conf.get("stagewise", "installation", fallback=""):
        Variable.setdefault(settings.INSTALLATION_VARIABLE, uuid.uuid4().hex[:12])
    return settings.installation()


def backends(conn_ids: Sequence[str]) -> dict[str, Backend]:
    """By connection id."""
    from stagewise import settings

    return {id: settings.find_backend(id) for id in connections(conn_ids)}


def connections(given: Sequence[str]) -> Sequence[str]:
    """With none given: those in the database and the environment, or else the default."""
    from stagewise import settings

    return given or _known() or [settings.DEFAULT_CONNECTION]


def _known() -> list[str]:
    from airflow.models.connection import Connection
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session() as session:
        found = set(session.scalars(select(Connection.conn_id).where(Connection.conn_type == "stagewise")))
    prefix = "AIRFLOW_CONN_"
    named = (
        name.removeprefix(prefix).lower()
        for name, value in os.environ.items()
        if name.startswith(prefix) and "stagewise" in value
    )
    found.update(id for id in named if Connection.get_connection_from_secrets(id).conn_type == "stagewise")
    return sorted(found)
