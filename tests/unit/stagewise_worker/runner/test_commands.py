import datetime

import pytest

from stagewise_worker.common.errors import StagewiseError
from stagewise_worker.runner import commands
from stagewise_worker.runner.context import with_own_call

run = with_own_call(commands.run)
HOSTILE = "a  b; echo second $(echo c) `echo d` '\"\\ * $HOME"


@pytest.mark.parametrize(
    "shell",
    [["sh", "-c"], ["env", "-i", "/bin/bash", "-euo", "pipefail", "-c"], ["flock", "-s", "/dev/null", "-c"]],
)
@pytest.mark.parametrize(
    "script",
    [
        "printf '<%s>' {x}",
        "printf '%s' '<{x}>'",
        'printf %s "<{x}>"',
        "printf %s \"$(printf '<%s>' {x})\"",
        "# it's a comment\nprintf '<%s>' {x}",
        "tr -d '\\n' <<END\n<{x}>\nEND",
    ],
)
def test_a_value_stays_one_word_in_a_script(shell, script):
    assert run([*shell, script], x=HOSTILE) == f"<{HOSTILE}>"


def test_a_list_gives_several_words():
    words = ["a b", 2, datetime.date(2026, 1, 2)]
    assert run(["printf", "<%s>", "{x}"], x=words) == "<a b><2><2026-01-02>"
    assert run(["sh", "-c", "for w in {x}; do printf '<%s>' \"$w\"; done"], x=words) == "<a b><2><2026-01-02>"
    assert run(["sh", "-c", "printf $(( (1 + {x}) * 2 ))"], x=3) == "8"


@pytest.mark.parametrize(
    ("command", "value", "message"),
    [
        (["printf", "\\377{x}"], "", "not UTF-8 text.* {out}"),
        (["echo", "--in={x}"], [1], "Put it alone"),
        (["echo", "{x}"], None, "has None as its value"),
        (["echo", "{x}"], [{"a": 1}], "cannot be an argument"),
        (["bash", "-c", "echo $(({x}))"], "a[$(echo)]", "no integer"),
        (
            ["sh", "-c", "seq 5000 >&2; echo {x} >&2; exit 3"],
            "the cause",
            r"exited with 3: .*5000 \| the cause$",
        ),
    ],
)
def test_what_would_be_damaged_is_an_error(command, value, message):
    with pytest.raises(StagewiseError, match=message):
        run(command, x=value)


@pytest.mark.parametrize(
    "script", ["cat <<'END'\n{x}\nEND", "xargs sh -c 'echo {x}'", "cat <<A-B\n$(echo {x})\nA-B"]
)
def test_a_field_that_no_quoting_can_protect_is_refused_before_the_run(script):
    with pytest.raises(StagewiseError, match="quoted here-document"):
        commands.check(["sh", "-c", script])
