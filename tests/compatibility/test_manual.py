"""The Python examples of the released manual run on this code, once the changelog's steps are applied to them."""

import subprocess
from pathlib import PurePosixPath
from typing import NamedTuple

import pytest

from tests.compatibility.released import COMMIT
from tests.conftest import missing
from tests.manual import ROOT, case, follow, run_script, script_of, typed_in


class Edit(NamedTuple):
    """What a reader changes in an example, to follow an upgrade step."""

    page: str
    """Its path in the release, such as "docs/bundle.md"."""
    old: str
    """Code that the page runs. Every occurrence is replaced."""
    new: str
    step: str
    """Words of the step in CHANGELOG.md, where a line break counts as a space."""


# They are applied in order. A new release starts with none.
EDITS: list[Edit] = [
    Edit(
        "docs/bundle.md",
        'prepare("w.npy", "w.safetensors", ',
        'prepare("w.npy", "w.safetensors", format="bundle", ',
        'To keep a bundle, pass `format="bundle"`',
    ),
]


def read_released_pages():
    """Gives no pages where the history lacks the release."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout

    try:
        paths = git("ls-tree", "--name-only", COMMIT, "README.md", "docs/").splitlines()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return {}
    return {path: git("show", f"{COMMIT}:{path}") for path in paths if PurePosixPath(path).suffix == ".md"}


PAGES = read_released_pages()


def upgraded(page, edits=EDITS):
    text = PAGES[page]
    for edit in edits:
        if edit.page == page:
            assert edit.old in script_of(text) + typed_in(text), f"{page} runs no {edit.old!r}"
            text = text.replace(edit.old, edit.new)
    return text


def check_edits(edits, changelog):
    steps = " ".join(changelog.split())
    for edit in edits:
        assert edit.page in PAGES, f"the release has no {edit.page}"
        assert edit.step.strip() and " ".join(edit.step.split()) in steps, f"the changelog lacks {edit.step!r}"
        upgraded(edit.page, edits)


@pytest.fixture
def history():
    if not PAGES:
        missing(f"the released commit, {COMMIT}, is not in this clone")


def test_every_edit_matches_an_example_and_names_a_step_of_the_changelog(history):
    check_edits(EDITS, (ROOT / "CHANGELOG.md").read_text() if EDITS else "")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"page": "docs/none.md"}, "has no"),
        ({"old": "no such code"}, "runs no"),
        ({"old": "# Restride"}, "runs no"),
        ({"step": "Call close"}, "lacks"),
        ({"step": ""}, "lacks"),
    ],
)
def test_an_edit_without_an_example_or_a_step_is_caught(history, change, complaint):
    edit, changelog = Edit("README.md", "restride.connect(", "restride.open(", "Call open"), "Call\nopen instead."
    check_edits([edit], changelog)
    assert edit.new in script_of(upgraded(edit.page, [edit]))
    with pytest.raises(AssertionError, match=complaint):
        check_edits([edit._replace(**change)], changelog)


@pytest.mark.parametrize("page", [case(page, script_of(text)) for page, text in PAGES.items() if script_of(text)])
def test_the_python_examples_run(page, tmp_path):
    run_script(script_of(upgraded(page)), tmp_path)


@pytest.mark.parametrize(
    "page", [case(page, typed_in(text)) for page, text in PAGES.items() if "```python title=" in text]
)
def test_the_programs_of_a_tutorial_print_what_it_shows(page, tmp_path, hub):
    """They need the commands between them, whose wording may change."""
    follow(upgraded(page), tmp_path, hub, is_compared=lambda command: command.startswith("python "))
