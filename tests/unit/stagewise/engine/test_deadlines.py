"""`start_timeout` across a restart of the triggerer."""

import pytest

from stagewise.engine.tasks.task import Task
from tests.support.world import World

OVER_HALF = 0.6e9
"""Of the world's `start_timeout`."""


def watch(world):
    """No pod takes a step."""
    for _ in range(6):
        world.watch(0)


@pytest.mark.parametrize(("started", "state"), [(False, "failed"), (True, "deferred")])
def test_the_deadline_outlives_the_triggerer_but_spares_a_task_that_began_meanwhile(started, state):
    world = World()
    folder = world.add_stage(1, 1)
    (instance,) = world.instances
    world.trigger(instance, 0)
    watch(world)
    world.watch(0, OVER_HALF)
    watch(world)
    assert instance.state == "deferred"
    (pod,) = world.pods.values()
    world.restart(0)
    if started:
        pod.step()
    world.now += OVER_HALF
    world.trigger(instance, 0)
    watch(world)
    assert (instance.state, pod.alive) == (state, started)
    task = Task(world.store, folder, 0)
    task.catch_up()
    assert (task.state.ended and task.state.ended.cause) == (None if started else "expired")
