"""The tab's routes. Each is below a DAG's id, and is refused to those who may not read that DAG's logs."""

from __future__ import annotations

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models.dag import DagModel
from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import Response

from stagewise_plugin.status.masking import learn_secrets, masked
from stagewise_plugin.status.overview import overview
from stagewise_plugin.status.runs import find_run
from stagewise_plugin.tab.page import PAGE, POLICY
from stagewise_worker.common.errors import NotFound
from stagewise_worker.stores.base import to_json

PATIENCE = 0.5
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
}

app = FastAPI(
    openapi_url=None,
    redirect_slashes=False,
    dependencies=[
        Depends(requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)),
        Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS)),
    ],
)


@app.get("/{dag_id}/")
def page(dag_id: str) -> Response:
    return Response(PAGE, media_type="text/html", headers=_HEADERS)


@app.get("/{dag_id}/report")
def report(dag_id: str, run_id: str, user: GetUserDep) -> Response:
    try:
        run = find_run(dag_id, run_id) if "\0" not in dag_id + run_id else None
    except NotFound:
        run = None
    if run is None:
        raise HTTPException(404, "There is no such run. It may have been deleted.")
    found = overview(run, PATIENCE)
    learn_secrets()
    may_clear = get_auth_manager().is_authorized_dag(
        method="PUT",
        access_entity=DagAccessEntity.TASK_INSTANCE,
        details=DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id)),
        user=user,
    )
    return Response(
        to_json({**masked(found), "may_clear": may_clear}), media_type="application/json", headers=_HEADERS
    )
