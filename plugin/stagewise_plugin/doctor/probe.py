"""The doctor's call. It travels as source, so it must run on any Python that the worker does."""

from __future__ import annotations

import sys

GREETING = "The doctor's call is running."


def probe(script: str) -> dict[str, object]:
    from stagewise import current

    print(GREETING)
    names: dict[str, object] = {}
    exec(script, names)
    return {
        "machine": current().machine,
        "python": "{}.{}".format(*sys.version_info),
        "finding": names.get("finding"),
    }
