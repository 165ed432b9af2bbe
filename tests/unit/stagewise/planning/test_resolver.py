"""What `plan` takes from its run. The context stands in for Airflow's."""

from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pendulum
import pytest
from airflow.sdk import DAG, task

from stagewise import Cached, File, Local, current, stage
from stagewise.planning.resolver import Resolver
from tests.support.rig import Rig


@pytest.fixture
def rig(tmp_path):
    on = Local(store=tmp_path / "store", cache_dir=str(tmp_path / "cache"), idle_timeout=1)
    rig = Rig(on, tmp_path)
    yield rig
    rig.close()


def cached_output(value):
    """`Cached(an upstream task's output)`, once that task has given `value`."""
    with DAG("dag") as dag:
        stage(lambda data: None, task_id="read")(data=Cached(task(lambda: None, task_id="up")()))
    ti = SimpleNamespace(xcom_pull=lambda *_, **__: value)
    resolver = Resolver(plan := dag.get_task("read.plan"), plan.stage, {"ti": ti})
    resolver._knows_variables = True  # Only a running Airflow can list them.
    return resolver.shared()


def test_a_cached_file_from_a_task_is_the_version_that_the_task_gave(rig, tmp_path):
    def publish(text):
        (tmp_path / "draft").write_text(text)
        return current().keep(tmp_path / "draft", to=tmp_path / "model")

    def read(file):
        return rig.run(lambda data: data.read_text(), shared=cached_output(file))

    first = publish("first")
    assert read(first).collect() == "first"
    second = publish("second")
    assert read(second).collect() == "second"
    publish("third")
    assert (read(first).collect(), read(File(second.url)).collect()) == ("first", "third")
    lost = publish("fourth")
    publish("fifth")
    assert "no longer exists" in read(lost).tasks[0].verdicts[-1].message


def test_a_cached_file_that_was_kept_in_another_store_comes_along(rig, tmp_path):
    def make():
        (current().scratch / "model").write_text("weights")
        return current().keep(current().scratch / "model")

    maker = rig.run(make, on=Local(store=tmp_path / "other", idle_timeout=1))
    reader = rig.plan(lambda data: data.read_text(), shared=cached_output(maker.collect()))
    (tmp_path / "other/v1/runs").rename(tmp_path / "unreachable")
    assert reader.start().wait().collect() == "weights"
    assert reader.plan.relies_on == [maker.folder.path]


@pytest.mark.parametrize(
    ("start", "end", "hours"),
    [
        ((3, 29, 0), (3, 30, 0), 23),
        ((10, 25, 0), (10, 26, 0), 25),
        ((10, 25, 2), (10, 25, 2), 1),
        ((10, 26, 0), (10, 26, 0), 0),
    ],
    ids=["short day", "long day", "repeated hour", "empty"],
)
def test_a_runs_dates_are_plain_utc_instants_across_clock_changes(monkeypatch, start, end, hours):
    monkeypatch.setenv("AIRFLOW__STAGEWISE__INSTALLATION", "here")
    began, ended = (
        pendulum.datetime(2026, *moment, tz="Europe/Berlin", fold=fold)
        for fold, moment in enumerate([start, end])
    )
    with DAG("dag") as dag:
        stage(lambda: None, task_id="s")()
    dates = {"logical_date": None, "data_interval_start": began, "data_interval_end": ended}
    run = SimpleNamespace(run_id="run", run_type="scheduled", clear_number=0, start_date=None, **dates)
    context = {"dag_run": run, "params": {}, "ti": SimpleNamespace(max_tries=3, try_number=1)}
    values = Resolver(plan := dag.get_task("s.plan"), plan.stage, context).run().values
    first, last = values["data_interval_start"], values["data_interval_end"]
    assert (type(first), first.tzinfo, first.timestamp()) == (datetime, timezone.utc, began.timestamp())
    assert (last - first, values["logical_date"]) == (timedelta(hours=hours), None)
