"""The docs are true, and the packages import in one direction."""

import ast
import configparser
import json
import re
import sys

import pytest

from stagewise.authoring.group import OPERATOR_ARGUMENTS
from stagewise.backends.registry import backend_from_json
from stagewise.definition import options
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def samples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@each_page
def test_samples_run_and_links_lead_somewhere(page, tmp_path):
    (script := tmp_path / "sample.py").write_text("\n".join(samples(page)))
    exec(compile(script.read_text(), str(script), "exec"), {"__name__": "sample"})
    for extra in filter(lambda text: text.startswith('{"backend"'), samples(page, "json")):
        backend_from_json(json.loads(extra))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_names_every_option():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in [*options.CHECKS, *OPERATOR_ARGUMENTS] if f"`{name}`" not in reference] == []


def sources(folder):
    return [ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py")]


def test_troubleshooting_quotes_real_messages():
    nodes = (
        node for folder in ("operators", "worker") for tree in sources(folder) for node in ast.walk(tree)
    )
    texts = "\n".join(
        node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in texts] == []


def imported_by(folder):
    nodes = [node for tree in sources(folder) for node in ast.walk(tree)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def test_the_worker_needs_no_library_and_nothing_needs_the_tests():
    """import-linter holds the layers, in `make lint`."""
    assert imported_by("worker") - sys.stdlib_module_names == {"stagewise_worker", "cloudpickle"}
    for folder in ("operators", "plugin"):
        assert not imported_by(folder) & {"devtools", "tests"}
    assert not imported_by("dags") & {"stagewise_worker", "stagewise_plugin", "devtools", "tests"}


PACKAGES = [
    path.parent for top in ("operators", "worker", "plugin") for path in (ROOT / top).rglob("__init__.py")
]


def test_no_package_has_over_ten_loose_modules():
    assert [
        package for package in PACKAGES if len({*package.glob("*.py")} - {package / "__init__.py"}) > 10
    ] == []


def test_every_package_is_installed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    names = [".".join(package.relative_to(ROOT).parts[1:]) for package in PACKAGES]
    assert sorted(setup["options"]["packages"].split()) == sorted(names)
