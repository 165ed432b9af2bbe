"""Runs a module's scenarios side by side, since each spends nearly all of its time waiting for Kubernetes."""

from concurrent.futures import ThreadPoolExecutor

import pytest


def side_by_side(*scenarios, at_once=8):
    """One test for each scenario. A scenario is a function of the `lab` and `new_rig` fixtures."""

    class Tests:
        @pytest.fixture(scope="class")
        @classmethod
        def running(cls, request, lab, node, new_rig):
            specs = [item.callspec for item in request.session.items if item.cls is cls]
            chosen = [spec.params["scenario"] for spec in specs]
            with ThreadPoolExecutor(at_once) as pool:
                yield {scenario: pool.submit(scenario, lab, new_rig) for scenario in chosen}

        @pytest.mark.parametrize("scenario", scenarios, ids=lambda scenario: scenario.__name__)
        def test(self, running, scenario):
            running[scenario].result()

    return Tests
