"""Each case is a list of passes by watchers, and the slots that should be left."""

import pytest

from stagewise.engine.ledgers import slots
from stagewise.engine.ledgers.admit import SlotsLedger
from stagewise.engine.tasks.steps import Try
from stagewise.engine.tasks.task import Task
from tests.support.journals import wanted
from tests.support.world import World


def a_pass(holding, released="", watcher="one", at=0, workers=2, freed=""):
    """Tasks go by letters: a to c are of one stage, and x to z of another owner's."""
    return holding, released, watcher, at, workers, freed


CASES = {
    "the oldest get the workers": ([a_pass("abc")], None, {"a": "granted", "b": "granted", "c": "waits"}),
    "a release makes room": ([a_pass("abc"), a_pass("bc", "a")], None, {"b": "granted", "c": "granted"}),
    "fewer workers ask the newest to yield": (
        [a_pass("ab"), a_pass("ab", workers=1)],
        None,
        {"a": "granted", "b": "yields"},
    ),
    "a request outlives a short silence": (
        [a_pass("abc"), a_pass("x", watcher="two", at=59)],
        None,
        {"a": "granted", "b": "granted", "c": "waits", "x": "granted"},
    ),
    "a long one drops it, but no grant": (
        [a_pass("abc"), a_pass("x", watcher="two", at=61)],
        None,
        {"a": "granted", "b": "granted", "x": "granted"},
    ),
    "a request that is no longer followed goes": (
        [a_pass("abc"), a_pass("")],
        None,
        {"a": "granted", "b": "granted"},
    ),
    "an orphan that is over is freed": (
        [a_pass("ab"), a_pass("c", watcher="two", at=61, freed="a")],
        None,
        {"b": "granted", "c": "granted"},
    ),
    "owners share a capacity": (
        [a_pass("abxy")],
        2,
        {"a": "granted", "b": "waits", "x": "granted", "y": "waits"},
    ),
    "a newcomer is owed half": (
        [a_pass("ab"), a_pass("xy", watcher="two")],
        2,
        {"a": "granted", "b": "yields", "x": "waits", "y": "waits"},
    ),
}


@pytest.mark.parametrize(("passes", "capacity", "expected"), CASES.values(), ids=CASES)
def test_who_holds_a_slot(passes, capacity, expected):
    world, ledger, tasks = World(), SlotsLedger(), {}
    for letters in ("abc", "xyz"):
        folder = world.add_stage(3, 1, letters, capacity)
        for index, letter in enumerate(letters):
            world.now += 1
            task = tasks[letter] = Task(world.store, folder, index, clock=world.clock)
            task.open_try(Try(1, 9, 9, task.plan.job))
            task.append(wanted(index))
    ids = {letter: task.ref(1).id for letter, task in tasks.items()}
    for holding, released, watcher, at, workers, freed in passes:
        claims = [slots.Claim(tasks[letter], letter in holding, workers) for letter in holding + released]
        for _ in range(2):  # A write whose reply was lost is applied again.
            slots.reconcile(ledger, watcher, claims, [ids[letter] for letter in freed], world.now + at)
    left = {letter: ledger.slots[id] for letter, id in ids.items() if id in ledger.slots}
    assert {
        letter: "yields" if slot.must_yield else "granted" if slot.granted else "waits"
        for letter, slot in left.items()
    } == expected
    assert ledger.plans.keys() == {slot.plan for slot in left.values()}
