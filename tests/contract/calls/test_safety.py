"""Secrets, files that calls share, a store that misbehaves, and what must not grow."""

import dataclasses
import os
import stat
import time
from pathlib import Path

import pandas
import pytest
from airflow.sdk import DAG
from airflow.sdk._shared.secrets_masker import _secrets_masker, reset_secrets_masker

from devtools.waiting import wait_for
from stagewise import ComputeEngine, File, Kubernetes, current, stage
from stagewise.exceptions import ConfigError
from stagewise.planning.arguments.encoder import Encoder
from stagewise.planning.secrets import Sealer
from stagewise_worker.agent.logs import AttemptLog
from stagewise_worker.common.errors import StoreError, StoreUnavailable
from stagewise_worker.common.masking import Masker
from stagewise_worker.common.text import preview
from stagewise_worker.stores.directory import DirectoryStore

PASSWORD = "made-up-pa55word"
VMS = ComputeEngine(project="p", zones="europe-west1-b", store="gs://bucket", image="python:3")


@pytest.fixture
def masked():
    _secrets_masker().add_mask([PASSWORD, "postgres", "Ab3$xyz"])
    yield
    reset_secrets_masker()


def encode(rig, on, value, name="dsn_of"):
    (recipe := rig.recipe(print, on=on)).prepare()
    plan = rig.plan(lambda: None)
    return Encoder(plan.store, plan.folder, rig.dag_folder, None, recipe).encode(value, "It", name)


def test_only_real_secrets_count(masked):
    sealer = Sealer()
    sealer.note_template("{{ conn.db.password }}!", "postgres!")
    secret = [
        (f"x{PASSWORD}", "a"),
        ("pg://u:postgres@h", "a"),
        ("postgres!", "a"),
        ("hello", "PGPASSWORD"),
        ("Ab3$xyz", "a"),
    ]
    innocent = [("/var/lib/postgres", "a"), ("bert-base-uncased", "tokenizer"), ("<pad>", "pad_token")]
    innocent += [("/run/keys/db", "password_file"), ("airflow", "password")]
    assert [bool(sealer.secrets_in(text, (name,))) for text, name in secret + innocent] == [True] * 5 + [
        False
    ] * 5


def test_a_secret_that_cannot_be_handed_over_is_refused(rig, masked):
    with pytest.raises(ConfigError, match=r'no private way .* Secret\("url"\)'):
        encode(rig, VMS, {"url": f"pg://u:{PASSWORD}@h"})
    with pytest.raises(ConfigError, match="would be written to the store"):
        rig.plan(lambda x: 1, {"x": [Path(PASSWORD)]})
    template = {"spec": {"containers": [{"name": "c", "env": [{"name": "PGPASSWORD", "value": "hunter2"}]}]}}
    with pytest.raises(ConfigError, match="gives PGPASSWORD a value"):
        encode(rig, Kubernetes(store="gs://bucket", pod_template=template), 1)


def test_a_path_that_the_machines_do_not_share_is_refused(rig):
    volumes = {"containers": [{"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/data"}]}]}
    pods = Kubernetes(
        store="gs://bucket", pod_template={"spec": {**volumes, "volumes": [{"name": "v", "emptyDir": {}}]}}
    )
    for on in (VMS, pods):
        with pytest.raises(ConfigError, match="do not share the path /data/x"):
            encode(rig, on, File("/data/x"))


def test_two_calls_cannot_publish_different_files_at_one_place_and_a_rerun_can(rig, tmp_path):
    folder = f"{tmp_path}/out/"

    def work(x):
        (path := current().scratch / "report").write_text(x)
        path.chmod(0o600)
        return current().keep(path, to="relative/" if x == "c" else folder).name

    first, equal, other, relative = rig.run(
        work, {"x": list("aabc")}, batch_size=4, run={"stage": "s"}
    ).collect()
    assert (first, equal) == ("report", "report")
    assert "Call 0 of this stage has already kept a different file" in other.error
    assert "removed when the call ends" in relative.error
    assert list(rig.run(work, {"x": ["z"]}, run={"stage": "s"}).collect()) == ["report"]
    copy = File(folder + "report").download(tmp_path / "got")
    assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == ("z", 0o600)


def test_a_store_that_is_away_is_waited_for_and_never_begun_again(rig, tmp_path):
    gate, done, store = str(tmp_path / "gate"), str(tmp_path / "done"), tmp_path / "store"

    def work():
        print("began")
        while not os.path.exists(gate):
            time.sleep(0.05)
        Path(done).touch()
        return current().attempt

    staged = rig.plan(work).start()
    staged.wait_for_line("began")
    store.rename(tmp_path / "away")
    Path(gate).touch()
    staged.wait_for_line("is not there")
    wait_for(Path(done).exists, "the call to return")
    assert not store.exists()
    (tmp_path / "away").rename(store)
    assert (staged.wait().collect(), staged.tasks[0].outcomes) == (1, [("success", "")])


@pytest.mark.parametrize("number", [28, 30, 13], ids=["full", "read-only", "forbidden"])
def test_a_store_that_takes_no_writes_is_an_outage(tmp_path, monkeypatch, number):
    def refuse(descriptor):
        raise OSError(number, os.strerror(number))

    (store := DirectoryStore(tmp_path)).establish(private=True)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(StoreUnavailable):
        store.expect(0).put("v1/a", b"")


def test_a_damaged_record_is_named_and_a_killed_writers_draft_is_removed(rig):
    staged = rig.run(lambda: 1)
    (draft := Path(staged.store.url, staged.folder.path, ".stagewise-0f")).write_text("half")
    assert (staged.collect(), draft.exists()) == (1, False)
    for damage in (b'{"kind": "wa', b'{"kind": "open"}'):
        staged.store.put(staged.folder.record(0, 0), damage)
        with pytest.raises(StoreError, match=r"journal/0/000000 is damaged .* Clear the stage's plan"):
            staged.collect()


def test_failures_are_passed_on_without_their_arguments(rig):
    ballast = os.urandom(500_000)
    failed = rig.run(
        lambda x, big: 1 / 0, {"x": range(5)}, {"big": ballast}, batch_size=5, tolerate=5
    ).collect()
    for column in (failed, list(failed)):
        staged = rig.run(lambda x: x, {"x": column}, batch_size=5)
        assert staged.collect()[3].arguments == {"big": ballast, "x": 3}
        assert sum(entry.size for entry in staged.store.entries(staged.folder.path + "/")) < 50_000


def test_an_attempts_log_is_bounded_over_many_calls_and_failures():
    stored = {}
    log = AttemptLog(stored.__setitem__, "there/", Masker())
    for index in range(100_000):
        log.begin_call(index, f"[{index}] ")
        log.write(b"line\n")
        log.end_call()
        log.say("failed")
    log.flush(last=True)
    relayed = b"\n".join(data for name, data in stored.items() if isinstance(name, int)).split(b"\n")
    assert (len(relayed) < 85_000, relayed[-1]) == (True, b"[99999] failed")
    assert b"[70000] line" in b"".join(data for name, data in stored.items() if isinstance(name, str))


def test_a_large_argument_is_previewed_without_its_repr():
    class Item:
        def __repr__(self):
            raise SystemExit

    @dataclasses.dataclass
    class Table:
        name: str
        rows: object

    rows = Item()
    rows.cells = list(range(100_000))
    assert preview(Table("t", rows)) == "Table(name='t', rows=<Item>)"


def test_an_argument_may_hold_itself_and_a_frame_gets_advice_that_gives_rows(rig):
    (cycle := ["text"]).append(cycle)
    with DAG("dag"):
        stage(lambda x, y: 1, task_id="s").partial(y=cycle).expand(x=[cycle])
        with pytest.raises(ConfigError, match=r'to_dict\("records"\)'):
            stage(lambda row: 1, task_id="t").expand(row=pandas.DataFrame({"a": [1]}))
    assert rig.run(lambda y: y[1] is y, shared={"y": cycle}).collect() is True


def test_a_checkpoint_outlives_only_a_clear_that_changes_nothing(rig):
    def work(tag):
        found = current().restore()
        current().checkpoint("saved")
        raise ValueError(found)

    staged = rig.run(work, shared={"tag": {1, "a"}})
    for change, found in [({}, "saved"), ({"env": {"A": "1"}}, "None"), ({"shared": {"tag": 2}}, "None")]:
        staged.tasks[0].clear(work, **change)
        assert staged.wait().collect().error == f"ValueError: {found}"


def test_the_passwords_in_the_triggerers_environment_are_masked_on_local(rig, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_X", "pg://u:Env-conn-pw-123@host")
    assert "pg://u:***@host" in rig.run(lambda: print(os.environ["AIRFLOW_CONN_X"])).log
