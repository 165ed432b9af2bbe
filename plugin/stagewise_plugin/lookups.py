"""What the commands read from Airflow's database, where the SDK has no supervisor to ask."""

from __future__ import annotations

import os
import uuid

from airflow.configuration import conf
from airflow.models.connection import Connection
from airflow.models.variable import Variable
from airflow.utils.session import create_session
from sqlalchemy import select

from stagewise import settings


def installation() -> str:
    # The SDK can read a Variable here, but cannot write one.
    if not conf.get("stagewise", "installation", fallback=""):
        Variable.setdefault(settings.INSTALLATION_VARIABLE, uuid.uuid4().hex[:12])
    return settings.installation()


def connections() -> list[str]:
    """Those of type stagewise in the database and the environment, or else the default."""
    with create_session() as session:
        found = set(session.scalars(select(Connection.conn_id).where(Connection.conn_type == "stagewise")))
    prefix = "AIRFLOW_CONN_"
    named = (
        name.removeprefix(prefix).lower()
        for name, value in os.environ.items()
        if name.startswith(prefix) and "stagewise" in value
    )
    found.update(id for id in named if Connection.get_connection_from_secrets(id).conn_type == "stagewise")
    return sorted(found) or [settings.DEFAULT_CONNECTION]
