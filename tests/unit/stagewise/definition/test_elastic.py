import threading
from datetime import datetime

import pytest

from stagewise import Elastic, office_hours
from stagewise.definition import elastic
from stagewise.exceptions import ConfigError

FACTS = {"waiting": 7, "running": 2, "done": 1, "now": None, "params": {}}


def at(workers, moment):
    return elastic.ask(workers, {**FACTS, "now": datetime.fromisoformat(moment + "+00:00")})


def test_the_function_gets_what_it_names_and_its_answer_is_capped():
    functions = [
        lambda: 0,
        lambda running, done: running + done,
        lambda **facts: facts["waiting"],
        lambda: 4.0,
    ]
    assert [elastic.ask(Elastic(func, max_workers=5), FACTS) for func in functions] == [0, 3, 5, 4]


@pytest.mark.parametrize(
    ("func", "error"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: exit(3), "raised SystemExit"),
        *(
            (lambda answer=answer: answer, "It must be a whole number")
            for answer in (None, -1, 2.5, True, "many")
        ),
        (lambda: threading.Event().wait(5), "gave no answer"),
    ],
)
def test_a_function_that_misbehaves_gives_a_clear_error(func, error, monkeypatch):
    monkeypatch.setattr(elastic, "_MOST_PATIENCE", 1)
    with pytest.raises(ConfigError, match=error):
        elastic.ask(Elastic(func, max_workers=5), FACTS)


@pytest.mark.parametrize(
    ("moment", "workers"),
    [
        ("2026-03-27T07:59", 100),  # Friday, at UTC+1.
        ("2026-03-27T08:00", 5),
        ("2026-03-27T15:59", 5),
        ("2026-03-27T16:00", 100),
        ("2026-03-28T12:00", 100),
        ("2026-03-30T06:59", 100),  # Monday, at UTC+2.
        ("2026-03-30T07:00", 5),
        ("2026-03-30T15:00", 100),
        ("2026-10-26T07:00", 100),  # Monday, at UTC+1 again.
        ("2026-10-26T08:00", 5),
    ],
)
def test_office_hours_follow_the_local_clock(moment, workers):
    assert at(office_hours(5, otherwise=100, tz="Europe/Berlin"), moment) == workers


def test_a_night_shift_belongs_to_the_day_that_it_began_and_covers_a_repeated_hour():
    night = office_hours(9, otherwise=0, tz="Europe/Berlin", start="22:00", end="03:00", days="sat")
    moments = ["24T00:30", "24T19:59", "24T20:00", "25T00:30", "25T01:30", "25T02:00", "25T21:00"]
    assert [at(night, f"2026-10-{moment}") for moment in moments] == [0, 0, 9, 9, 9, 0, 0]


def test_days_may_wrap_round_the_week():
    whole_days = office_hours(1, otherwise=0, tz="UTC", start="00:00", end="24:00", days="Sat-Mon, wed")
    assert [at(whole_days, f"2026-06-0{day}T12:00") for day in range(1, 8)] == [1, 0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    "bad", [{"tz": "Mars/Olympus"}, {"tz": ""}, {"start": "9am"}, {"end": "25:00"}, {"days": "weekdays"}]
)
def test_bad_office_hours_are_refused(bad):
    with pytest.raises(ConfigError, match=f"{next(iter(bad))}=.* is not valid: give"):
        office_hours(1, otherwise=2, **{"tz": "UTC", **bad})
