from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.backends.fleet.placement import Traits, fits, less, needs_of, place
from tests.support.launches import launches


def placed(wanted, cpus, **traits):
    free = {name: {"cpus": count, "gpus": 0} for name, count in cpus.items()}
    chosen = place(
        wanted, free, {name: Traits(name, **{"labels": {}, **traits.get(name, {})}) for name in free}
    )
    return [chosen.get(launch.id) for launch in wanted]


def test_the_fullest_machine_is_filled_first_so_that_others_can_end():
    assert placed(launches(4), {"empty": 8, "busy": 2}) == ["busy", "busy", "empty", "empty"]


def test_prefer_yields_and_require_does_not():
    assert placed(launches(2, prefer=["b"]), {"a": 1, "b": 1}) == ["b", "a"]
    assert placed(launches(2, require={"k": "v"}), {"a": 1, "b": 1}, b={"labels": {"k": "v"}}) == ["b", None]


def test_a_launch_waits_for_a_warm_machine_only_until_cache_wait():
    wanted, warm = launches(2, datasets={"d": 1}), {"datasets": frozenset("d")}
    assert placed(wanted, {"cold": 1, "warm": 1}, warm=warm) == ["warm", None]
    late = [replace(launch, since=launch.since - 61) for launch in wanted]
    assert placed(late, {"cold": 1, "warm": 1}, warm=warm) == ["warm", "cold"]


def test_a_machine_of_the_wrong_sort_is_neither_used_nor_waited_for():
    spot = {"datasets": frozenset("d"), "suits": lambda launch: launch.barren_losses < 3}
    assert placed(launches(1, barren=3, datasets={"d": 1}), {"spot": 1, "plain": 2}, spot=spot) == ["plain"]


def test_retries_go_first():
    assert placed(launches(1) + launches(1, stage="b", number=5), {"a": 1}) == [None, "a"]


def test_small_launches_cannot_starve_an_earlier_large_one():
    assert placed(launches(1, cpu=4) + launches(2, stage="b"), {"a": 3, "b": 1}) == [None, "b", None]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([0.1, 1, 2, 3]), max_size=8), st.lists(st.integers(1, 8), max_size=5))
def test_no_machine_is_overfilled_and_equal_launches_leave_no_room_unused(sizes, cpus):
    wanted = [each for stage, cpu in enumerate(sizes) for each in launches(3, stage=str(stage), cpu=cpu)]
    machines = {f"m{number}": count for number, count in enumerate(cpus)}
    homes = placed(wanted, machines)
    for name, count in machines.items():
        held = [needs_of(launch) for launch, home in zip(wanted, homes, strict=True) if home == name]
        assert fits({"cpus": 0}, less({"cpus": count}, held))
    assert Counter(placed(launches(40), machines)) - Counter([None] * 40) == Counter(machines)
