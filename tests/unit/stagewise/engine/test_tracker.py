import pytest

from stagewise.engine.events import Output, Started
from stagewise.engine.ledgers.ledger import Ledger
from stagewise.engine.tracker import Phase
from stagewise_worker.common.errors import StoreError
from stagewise_worker.protocol.fleet import FleetLedger
from stagewise_worker.protocol.records import Close, End
from tests.support.world import World


def test_a_try_goes_through_its_phases_and_tells_of_each():
    world = World()
    world.add_stage(2, 1, workers=1)
    for instance in world.instances:
        world.trigger(instance, 0)
    second = world.instances[1].triggers[0]
    phases = [second.phase]
    for _ in range(30):
        world.watch(0, 0.5)
        phases += [second.phase] * (second.phase is not phases[-1])
        for pod in list(world.pods.values()):
            pod.step()
    assert phases == [
        Phase.DECIDING,
        Phase.QUEUED,
        Phase.STARTING,
        Phase.RUNNING,
        Phase.STOPPING,
        Phase.DECIDING,
        Phase.DONE,
    ]
    assert [type(event) for event in second.events][-4:] == [Started, Output, Close, End]


def test_a_slot_is_kept_until_the_failures_of_its_attempt_are_counted():
    """Otherwise a call could start that `give_up_after` should have stopped."""
    world = World(bad=[0])
    folder = world.add_stage(2, 1, workers=1, give_up_after=0)
    world.settle()
    write = world.store.replace
    world.store.replace = lambda key, *rest: None if key == folder.progress else write(key, *rest)
    world.calls_running()[0].step()
    world.settle()
    assert [slot["granted"] for slot in world.slots() if slot["task"] == 0] == [True]
    world.store.replace = write
    world.finish()
    assert world.recorded == {(folder, 0): 1}


def test_no_call_starts_in_the_slot_that_another_watcher_freed_as_it_halted_the_stage():
    world = World(bad=[0])
    folder = world.add_stage(2, 1, workers=1, give_up_after=0)
    for slot, instance in enumerate(world.instances):
        world.trigger(instance, slot)
        for _ in range(3):
            world.watch(slot)
    world.settle()
    (pod,) = world.calls_running()
    pod.step()
    world.watch(1)
    world.watch(0, 0)  # It stores the halt and frees the slot, just after the other has read the progress.
    assert world.store.get_json(folder.progress)["halted"]
    world.watch(1)
    assert [each for each in world.pods.values() if each is not pod] == []
    world.finish()
    assert world.recorded == {(folder, 0): 1}


def test_stages_at_rest_cost_few_reads():
    world = World()
    for _ in range(20):
        world.add_stage(2, 1, capacity=4)
    world.settle()
    reads, read = [], world.store.read
    world.store.read = lambda key: reads.append(key) or read(key)
    for _ in range(30):
        world.watch(0)
    assert 0 < sum(key.endswith("/progress") for key in reads) <= 20 * 10


def test_a_ledger_of_an_unknown_shape_is_refused_and_left_alone():
    world, stored = World(), b'{"placements": {"id": {"later": 1}}}'
    world.store.put("fleet", stored)
    with pytest.raises(StoreError, match="not a ledger that this stagewise can read"):
        Ledger(world.store, "fleet", FleetLedger).update(lambda ledger: None)
    assert world.store.get("fleet") == stored
