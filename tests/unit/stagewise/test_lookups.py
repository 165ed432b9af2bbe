"""Airflow calls a connection or a variable missing when it only cannot reach its API server."""

from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse

from stagewise import Local, settings
from stagewise.backends.kubernetes.cluster.connect import connect
from stagewise.storage.credentials import google_credentials
from stagewise_worker.common.errors import ConfigError, TemporaryError


def supervisor_answers(monkeypatch, error):
    def send(msg):
        raise AirflowRuntimeError(ErrorResponse(error=error, detail={}))

    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", SimpleNamespace(send=send), raising=False)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda: settings.find_backend("named"),
        lambda: settings.find_backend(None, "LocalExecutor"),
        settings.installation,
        lambda: google_credentials("named"),
        lambda: google_credentials(None),
        lambda: connect("named", None),
        lambda: connect("kubernetes_default", None),
    ],
)
def test_an_outage_is_no_final_error_and_selects_no_default(monkeypatch, look_up):
    supervisor_answers(monkeypatch, ErrorType.API_SERVER_ERROR)
    with pytest.raises(TemporaryError, match="could not look up"):
        look_up()


def test_a_missing_connection_is_a_final_error_or_selects_the_default(monkeypatch):
    supervisor_answers(monkeypatch, ErrorType.CONNECTION_NOT_FOUND)
    assert settings.find_backend(None, "LocalExecutor") == Local()
    with pytest.raises(ConfigError, match="There is no connection 'named'"):
        settings.find_backend("named")
