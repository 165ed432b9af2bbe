from pathlib import Path

from stagewise import current, stage


def double(x):
    return int(Path(__file__).with_name("factor.txt").read_text()) * x


@stage
def where(x):
    return double(x), current().index
