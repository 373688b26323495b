"""Follows the README and the tutorials as a reader does."""

import pytest

from tests.manual import MODEL, ROOT, follow, typed_in

PATHS = [ROOT / "README.md", ROOT / "docs/drafting.md", *sorted((ROOT / "docs").glob("tutorial-*.md"))]
PAGES = {page.name: page.read_text() for page in PATHS}


@pytest.mark.parametrize("name", PAGES)
def test_every_command_before_the_first_download_prints_what_the_page_shows(name, tmp_path):
    follow(PAGES[name], tmp_path)


@pytest.mark.real_model
@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if MODEL.search(typed_in(text))])
def test_every_command_prints_what_the_page_shows(name, tmp_path, hub):
    follow(PAGES[name], tmp_path, hub)
