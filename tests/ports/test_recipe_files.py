"""What holds for every shipped recipe."""

import re
from pathlib import Path

import pytest

from restride.recipes.parse import shipped_recipes

HERE = Path(__file__).parent


@pytest.mark.parametrize(("name", "path"), shipped_recipes().items())
def test_a_shipped_recipe_is_explained_documented_and_proved(name, path):
    assert not re.search(r"^\[\[rule\]\](?! +# \w)", path.read_text(), re.MULTILINE), "a rule has no comment"
    assert f"--recipe {name}" in (HERE.parents[1] / "docs/shipped-recipes.md").read_text()
    assert any(f'"{name}"' in each.read_text() for each in HERE.glob("test_*.py"))
