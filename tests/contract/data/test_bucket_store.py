"""A whole stage whose store is a bucket."""

import json
import math

from stagewise import File
from stagewise.execution.collect import gather
from stagewise.storage.results import make_handle, open_manifest


def test_a_thousand_calls_outlast_their_tokens_and_unreadable_logs_in_few_requests(rig, local, cloud):
    on = local(store="gs://bucket/store", idle_timeout=10)
    stage = rig.plan(lambda x: print(x) or bytes(500 + x), {"x": range(1000)}, on=on, batch_size=500)
    unreadable = cloud.fail("GET", r"/log/0/\d+/\d+", 403, times=math.inf, reason="forbidden")
    stage.start().wait_for_line("Running")
    cloud.tokens.expire_all()
    manifest = gather(stage.wait().store, stage.folder).publish()
    assert [len(value) - 500 for value in open_manifest(stage.address, manifest)] == list(range(1000))
    assert [task.outcomes for task in stage.tasks] == [[("success", "")]] * 2

    assert any("could not be read" in line for line in stage.tasks[0].log)
    assert "[999] 999" in stage.tasks[1].log
    assert cloud.count(status=401) > 0
    # The simulator gives 429 to a second write of one object within a second.
    assert cloud.count(status=429) == 0
    assert cloud.count("POST") < 200

    unreadable.clear()
    written = [stage.store.get(entry.key) for entry in stage.store.entries("")]
    written.append(json.dumps([make_handle(stage.address, manifest), stage.log]).encode())
    assert not [token for token in list(cloud.tokens.issued) if token.encode() in b"".join(written)]


def test_a_file_made_in_a_call_is_read_with_the_machines_token(rig, local, cloud):
    def read(name):
        import sys

        return File(f"gs://bucket/{name}").download(".").read_text(), "google.auth" in sys.modules

    cloud.storage.put("bucket", "key", b"x")
    stage = rig.plan(read, {"name": ["key"]}, on=local()).start().wait()
    manifest = gather(stage.store, stage.folder).publish()
    assert list(open_manifest(stage.address, manifest)) == [("x", False)]
