import pytest

from stagewise.execution.collect import gather
from stagewise.storage.results import open_manifest

MODULE = """
from stagewise import Results, Stage

def double(x: int, scores: Results[int] = None, other: Stage[[int], int] = None, more: Stage[..., int] = None):
    return 2 * x
"""


@pytest.mark.parametrize("by_value", [False, True])
def test_a_machine_accepts_generic_annotations(rig, by_value, write):
    write("annotated.py", MODULE)
    exec(MODULE, names := {"__name__": "__main__"})
    stage = rig.plan(names["double"] if by_value else "annotated:double", {"x": [2]}).start().wait()
    assert list(open_manifest(stage.address, gather(stage.store, stage.folder).publish())) == [4]
