import dataclasses

import pytest

from stagewise.backends.connection import filled_in
from stagewise.backends.registry import BACKENDS, backend_from_json
from stagewise_plugin.form import FORM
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


def test_the_form_has_only_real_arguments_and_all_required_ones():
    fields = [field for backend in BACKENDS.values() for field in dataclasses.fields(backend)]
    form = FORM["conn-fields"]
    assert {field.name for field in fields if field.metadata["example"]} <= form.keys()
    assert form.keys() - {field.name for field in fields} == {"backend"}
    assert form["backend"]["schema"]["enum"] == list(BACKENDS)


def test_blank_fields_of_other_back_ends_are_ignored():
    blank = {**dict.fromkeys(FORM["conn-fields"]), "spot": False, "zones": [], "image": ""}
    assert backend_from_json(filled_in({**blank, "backend": "local", "gpus": 0})) == BACKENDS["local"]()
    kept = {"backend": "compute_engine", "on_demand_after": None, "external_ip": False}
    assert filled_in(kept) == kept
