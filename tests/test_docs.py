"""Holds the manual to the product."""

import re

import pytest

import restride
from tests.manual import ROOT, case, run_script, script_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: script_of(page.read_text()) for page in PAGES}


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


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_site_lists_every_page():
    nav = (ROOT / "mkdocs.yml").read_text()
    assert [page.name for page in PAGES[1:] if f" {page.name}\n" not in nav] == []


def test_the_api_reference_has_every_public_name():
    assert set(restride.__all__) <= set(re.findall(r"restride\.(\w+)", (ROOT / "docs/api.md").read_text()))


def test_every_reason_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [reason for reason in restride.Reason if f"`{reason}`" not in manual] == []
