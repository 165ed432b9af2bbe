import json

import pytest

from stagewise_worker.common.errors import Damaged, StoreError
from stagewise_worker.protocol.codec import decode
from stagewise_worker.protocol.documents import Environment
from stagewise_worker.protocol.fleet import Ended, FleetLedger, Placement
from stagewise_worker.protocol.journal import Journal
from stagewise_worker.protocol.layout import PlanFolder
from stagewise_worker.protocol.news import News, Written
from stagewise_worker.protocol.outcomes import Blob, Parts, Passed
from stagewise_worker.protocol.records import Cause, Close, Data, Finished, GiveUp, Past
from stagewise_worker.protocol.settings import Settings
from stagewise_worker.stores import open_store
from tests.support.journals import job, opened, raised, wanted

BLOB = Blob("key", 1, 2, "sum")
FOLDER = PlanFolder("v1/plan")
DOCUMENTS = [
    opened(3, clear=True),
    wanted(past={"1": Past(1, 2, BLOB), "2": Past()}, give_up=GiveUp(1, 2, 3)),
    Data([Finished(0, each, 0, 0, 0, 0) for each in ("dg==", BLOB, Parts([BLOB, "dg=="]), Passed(BLOB))]),
    raised(1),
    Close(Cause.LOST, "why"),
    job(environment=Environment("image"), shared={"format": BLOB}, env={"A": {"name": "n", "key": None}}),
    News("m", {"id": Written(1, 2)}),
    FleetLedger({}, {"id": Placement("a", None, {"cpus": 1}, ended=Ended(Cause.LOST, "", 0))}),
]
each_document = pytest.mark.parametrize("document", DOCUMENTS, ids=lambda each: type(each).__name__)


@each_document
def test_it_comes_back_with_its_types_whatever_fields_were_added(document):
    stored = {**json.loads(document.to_bytes()), "added_later": 1}
    assert repr(decode(type(document), stored, "here")) == repr(document)


@each_document
def test_a_later_format_is_refused(document):
    stored = {**json.loads(document.to_bytes()), "format": document.FORMAT + 1}
    with pytest.raises(StoreError, match=f"here has store format {document.FORMAT + 1}.*Upgrade"):
        decode(type(document), stored, "here")


def test_a_worker_ignores_a_setting_that_it_does_not_know():
    given = {"store": "s", "installation": "i", "process": "p", "machine": "m", "added_later": 1}
    assert decode(Settings, given, "") == Settings("s", "i", "p", "m")


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"kind": "claim"}, StoreError, "the kind 'claim', which this stagewise does not know. Upgrade"),
        ({"kind": "close", "cause": "lost", "format": 2}, StoreError, "has store format 2"),
        ({"kind": "close", "cause": "eaten"}, Damaged, "'eaten' is not a valid Cause"),
        ({"kind": "close"}, Damaged, "cause"),
        ({"kind": "data", "outcomes": [[0, {"new": 1}, 0, 0, 0, 0]]}, Damaged, "is damaged"),
        ({}, Damaged, "it is not a record"),
    ],
)
def test_an_unknown_record_is_refused_and_not_skipped(tmp_path, fields, error, words):
    store = open_store(str(tmp_path))
    store.put(FOLDER.record(0, 0), json.dumps({"at": 0, "by": "", **fields}).encode())
    journal = Journal(store, FOLDER, 0, "reader")
    with pytest.raises(error, match=words):
        journal.next()
    assert journal.position == 0
