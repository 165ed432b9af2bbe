import pytest

from stagewise_plugin.status.masking import masked
from stagewise_plugin.status.terminal import summary, time_text


def test_values_with_sensitive_names_are_masked():
    given = """user='ann', password='it\\'s', config={'api_key': "k", 'size': 'big'}"""
    assert masked({"failures": [{"arguments": given}]}) == {
        "failures": [{"arguments": "user='ann', password='***', config={'api_key': '***', 'size': 'big'}"}]
    }


@pytest.mark.parametrize(
    "text",
    [
        """body='{"user": "ann", "password": "hunter2"}'""",
        """body=b'{"user":"ann","token":"hunter2"}'""",
        """RuntimeError: "ann refused with secret='hunter2'" """,
        """    login(user = "ann", password = "hunter2")""",
    ],
)
def test_so_are_those_inside_other_text(text):
    shown = masked({"error": text})["error"]
    assert ("hunter2" in shown, "ann" in shown) == (False, True)


def test_a_calls_text_cannot_steer_the_terminal():
    text = summary({"dag_id": "d", "run_id": "r", "state": "failed", "notice": "é\x1b[2J\n", "stages": []})
    assert text == "d / r: failed\né\\x1b[2J\\n"


def test_times_are_short():
    times = [0.0042, 0.0999, 12.3, 59.7, 3599.9, 90_000]
    assert list(map(time_text, times)) == ["4.2 ms", "0.1 s", "12 s", "1 min 0 s", "1 h 0 min", "25 h 0 min"]
