"""A module beside the corpus, which that sets up."""

from pathlib import Path

FACTOR = 1
OPTIONS = {"mode": "plain"}
HANDLERS = {}
SHARED = []


class Model:
    size = "small"


def handler(function):
    HANDLERS[function.__name__] = function
    return function


def shared_items():
    return list(SHARED)


def rates():
    return Path(__file__).with_name("parity_rates.txt").read_text().split()
