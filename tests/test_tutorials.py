"""Types the commands of every page as a reader does, so that an output that a page shows cannot drift."""

import pytest

from tests.manual import ROOT, Command, follow, offline, steps_of

PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {page.name: page.read_text() for page in PATHS}


def count_commands(steps):
    return sum(isinstance(step, Command) for step in steps)


ALL_COMMANDS = {name: count_commands(steps_of(text)) for name, text in PAGES.items()}
OFFLINE_COMMANDS = {name: count_commands(offline(steps_of(text))) for name, text in PAGES.items()}


@pytest.mark.parametrize("name", [name for name in PAGES if OFFLINE_COMMANDS[name]])
def test_every_command_before_the_first_download_prints_what_the_page_shows(name, tmp_path):
    follow(PAGES[name], tmp_path)


@pytest.mark.real_model
@pytest.mark.parametrize("name", [name for name in PAGES if OFFLINE_COMMANDS[name] < ALL_COMMANDS[name]])
def test_every_command_prints_what_the_page_shows(name, tmp_path, hub):
    follow(PAGES[name], tmp_path, hub)


def test_a_command_may_have_several_lines_and_a_block_may_be_excused(tmp_path):
    page = (
        "```console\n$ echo one \\\n    $COLUMNS\none 80\n```\n<!-- not run: it fails -->\n```console\n$ false\n```\n"
    )
    follow(page, tmp_path)


@pytest.mark.parametrize("session", ["$ echo one\ntwo\n", "$ echo one; echo two\none\n", "$ false\n"])
def test_another_output_or_status_is_caught(session, tmp_path):
    with pytest.raises(AssertionError, match="The page shows"):
        follow(f"```console\n{session}```\n", tmp_path)
