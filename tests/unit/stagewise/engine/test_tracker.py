from stagewise.engine.events import Output, Started
from stagewise.engine.tracker import Phase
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
