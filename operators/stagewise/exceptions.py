"""The exceptions that stagewise raises."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowFailException

from stagewise_worker.common.errors import ConfigError, StagewiseError, StoreError

__all__ = ["CallFailed", "ConfigError", "MachineLost", "StageFailed", "StagewiseError", "StoreError"]


class MachineLost(StagewiseError):
    """A task's machine went away. Airflow retries the task at once."""


class CallFailed(StagewiseError):
    """A call raised, crashed, timed out or ran out of memory. Airflow retries the task."""


class StageFailed(StagewiseError, AirflowFailException):
    """A stage, or one of its tasks, has failed for good. Airflow does not retry it."""
