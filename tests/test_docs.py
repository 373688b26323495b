"""Holds the manual to the product."""

import ast
import re
from functools import cache

import pytest

import restride
from scripts import errors_page
from tests.manual import ROOT, case, run_script, script_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: script_of(page.read_text()) for page in PAGES}


@cache
def source(pattern):
    """The text of the product's files that match."""
    return "".join(path.read_text() for side in ("client", "server") for path in (ROOT / side).rglob(pattern))


@pytest.mark.parametrize("name", [case(name, script) for name, script in SCRIPTS.items() if script])
def test_the_python_examples_run(name, tmp_path):
    run_script(SCRIPTS[name], tmp_path)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_code_has_at_most_the_100_columns_that_the_site_shows():
    code = "".join(block for page in PAGES for block in re.findall(r"(?ms)^```.*?^```\n", page.read_text()))
    assert code and [line for line in code.splitlines() if len(line) > 100] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_site_lists_every_page():
    nav = (ROOT / "mkdocs.yml").read_text()
    assert [page.name for page in PAGES[1:] if f" {page.name}\n" not in nav] == []


def test_the_api_reference_has_every_public_name():
    assert set(restride.__all__) <= set(re.findall(r"restride\.(\w+)", (ROOT / "docs/api.md").read_text()))


def test_the_files_that_the_architecture_names_exist():
    folders = ["client/restride", "server/restride_server", "server/restride_server/kernel/native", "."]
    text = re.sub(r"\[.*?\]\(", "", (ROOT / "docs/architecture.md").read_text())
    names = re.findall(r"`(\w[\w/]*(?:/|\.py|\.cpp|\.h))`", text)
    assert names and [name for name in names if not any((ROOT / top / name).exists() for top in folders)] == []


def test_the_page_of_errors_is_current():
    assert errors_page.PAGE.read_text() == errors_page.render(), "Run scripts/errors_page.py."


def test_the_page_of_errors_has_each_reason_that_the_code_uses_and_no_other():
    listed = re.findall(r"^\| `(\w+)` \|", errors_page.PAGE.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(restride.Reason) == sorted(set(re.findall(r"\bReason\.([A-Z]\w+)", source("*.py"))))


def test_the_page_of_errors_has_the_statuses_that_the_code_gives():
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", errors_page.PAGE.read_text(), re.MULTILINE))
    calls = [node for node in ast.walk(ast.parse(source("*.py"))) if isinstance(node, ast.Call) and len(node.args) == 3]
    given = {
        (reason.attr, status.value)
        for reason, _, status in (call.args for call in calls)
        if isinstance(status, ast.Constant) and ast.unparse(reason).startswith("Reason.")
    }
    assert ("STALE_STEP", "FAILED_PRECONDITION") in given
    assert [(reason, status) for reason, status in given if f"`{status}`" not in rows[reason]] == []


def test_the_page_of_variables_has_those_that_the_code_reads():
    named = r"(?:RESTRIDE|AWS|XDG)_[A-Z0-9_]*[A-Z0-9]"
    read = set(re.findall(f'"({named})"', source("*.py") + source("*.cpp")))
    listed = set(re.findall(named, (ROOT / "docs/environment.md").read_text()))
    assert read - listed == set()
    assert {name for name in listed if name.startswith("RESTRIDE_")} - read == set()
