import random
import tracemalloc

from stagewise_worker.agent import logs
from stagewise_worker.agent.logs import AttemptLog
from stagewise_worker.common.masking import Masker


def relayed(*calls, secret=None):
    """The lines that Airflow gets from calls that each write these pieces, and everything that is stored."""
    stored, mask = {}, Masker()
    mask.add(secret or "")
    log = AttemptLog(stored.__setitem__, "store/", mask)
    for index, pieces in enumerate(calls):
        log.begin_call(index, "")
        for piece in pieces:
            log.write(piece)
        log.end_call()
    log.flush()
    return [line for number in range(log.chunks) for line in stored[number].decode().split("\n")], stored


def test_however_output_is_cut_the_lines_are_the_same():
    data = "né €\r\n\nthe s3cret!\nlast".encode() + b"\xff\0"
    chance = random.Random(0)
    for _ in range(200):
        cuts = [0, *sorted(chance.sample(range(len(data)), 6)), len(data)]
        lines, _ = relayed([data[a:b] for a, b in zip(cuts, cuts[1:], strict=False)], secret="s3cret")  # noqa: RUF007
        assert lines == ["né €", "", "the ***!", "last\ufffd\ufffd"]


def test_each_line_of_a_secret_is_masked_even_in_an_endless_line():
    key = "BEGIN-KEY\nab\\cdef\n"
    lines, stored = relayed(
        [key.encode(), repr(key).encode()], [b"x" * 300_000 + b"BEGIN", b"-KEY"], secret=key
    )
    assert lines[:3] == ["***", "***", "'***\\n***\\n'"]
    assert not any(b"BEGIN" in data for data in stored.values())


def test_memory_does_not_grow_with_the_output():
    log = AttemptLog(lambda name, data: None, "store/", Masker())
    tracemalloc.start()
    try:
        for piece in (b"x" * (1 << 20), (b"x" * 1023 + b"\n") * 1024):
            for _ in range(64):
                log.write(piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 48 << 20


def test_a_progress_bar_shows_few_lines_and_its_last_state():
    lines, _ = relayed([f"\r{n}%".encode() for n in range(100_000)])
    assert lines[-1] == "99999%"
    assert len(lines) < 5


def test_a_flood_is_announced_kept_in_the_store_and_ends_with_its_end():
    lines, stored = relayed([b"y" * (1 << 16)] * 80 + [b"\nthe end"], [b"next call"])
    assert any("more of its output is in store/call-0.*" in line for line in lines)
    assert lines[-2:] == ["the end", "next call"]
    assert max(map(len, lines)) <= logs.LINE_LIMIT
    assert sum(map(len, lines)) < 1.1 * logs.CALL_ALLOWANCE
    shown = sum(
        len(line) for line in lines[: next(n for n, line in enumerate(lines) if "[stagewise]" in line)]
    )
    assert shown + stored["call-0.0"].count(b"y") == 80 << 16
