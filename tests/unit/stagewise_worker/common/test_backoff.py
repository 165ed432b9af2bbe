import time

import pytest

from stagewise_worker.common.backoff import patiently, retrying
from stagewise_worker.common.errors import NotFound, StoreUnavailable, TemporaryError
from stagewise_worker.google.faults import ApiError


def failing(*errors):
    left = list(errors)

    def attempt():
        if left:
            raise left.pop(0)
        return "done"

    return attempt


def test_pauses_grow_up_to_a_limit():
    pauses, faults = [], [TemporaryError(), StoreUnavailable(), ApiError("", 503), ApiError("")] * 5
    assert patiently(failing(*faults), lambda error, seconds: pauses.append(seconds)) == "done"
    assert len(pauses) == 20
    assert pauses[0] <= 0.05
    assert pauses[:8] == sorted(pauses[:8])
    assert all(4 <= seconds <= 8 for seconds in pauses[8:])


@pytest.mark.parametrize("error", [NotFound(), ApiError("", 403), OSError()])
def test_a_lasting_fault_is_raised_at_once(error):
    with pytest.raises(type(error)):
        patiently(failing(error))


@pytest.mark.parametrize("patience", [0, 0.2])
def test_the_last_fault_is_raised_when_patience_ends(patience):
    began = time.monotonic()
    with pytest.raises(TemporaryError):
        retrying(failing(*[TemporaryError()] * 10), patience)
    assert time.monotonic() - began >= patience
