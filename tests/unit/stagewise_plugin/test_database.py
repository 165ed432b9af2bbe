"""What the plugin reads from Airflow's own tables."""

import pytest
from airflow.models.connection import Connection
from airflow.models.variable import Variable
from airflow.models.xcom import XComModel
from sqlalchemy import create_engine, insert
from sqlalchemy.orm import Session

from stagewise_plugin.status.masking import _learn_stored, masked
from stagewise_plugin.status.runs import _places


@pytest.fixture
def session():
    engine = create_engine("sqlite://")
    for model in (Connection, Variable, XComModel):
        model.__table__.create(engine)
    with Session(engine) as made:
        yield made
    engine.dispose()


def test_a_connection_that_cannot_be_read_hides_neither_the_page_nor_other_secrets(session):
    for row in (
        {"conn_id": "lost_key", "password": "gAAAAABnot-ours", "is_encrypted": True},
        {"conn_id": "malformed", "extra": "[1]"},
        {"conn_id": "good", "password": "open-sesame", "extra": '{"api_key": "abracadabra"}'},
    ):
        session.execute(insert(Connection.__table__).values(conn_type="http", **row))
    _learn_stored(session)
    assert masked({"error": "open-sesame abracadabra"}) == {"error": "*** ***"}


def test_an_edited_xcom_leads_to_no_other_dags_data(rig, session):
    def pushed(**run):
        stage = rig.plan(lambda: 1, run={"stage": "group.fit", "run_id": "manual__01:02+00:00", **run})
        return {"store": stage.address.to_json(), "folder": stage.folder.path}

    def found(value):
        session.execute(XComModel.__table__.delete())
        row = {"dag_id": "dag", "run_id": "manual__01:02+00:00", "task_id": "group.fit.plan", "key": "plan"}
        session.execute(insert(XComModel.__table__).values(dag_run_id=1, map_index=-1, value=value, **row))
        return _places(session, "dag", row["run_id"], ["group.fit"])

    own, other = pushed(), pushed(dag_id="private")
    assert found(own) == {"group.fit": (rig.stages[0].address, rig.stages[0].folder)}
    climbing = {**own, "folder": f"{own['folder']}/../../../../../../../{other['folder']}"}
    for value in (other, climbing, {"folder": own["folder"]}, "{", "text", [1], None):
        assert found(value) == {}, value
