"""The plan that `--dry-run` and `inspect` print, and `restride recipes`."""

import json
import re
import tomllib

import numpy as np
import pytest

from restride.recipes.parse import shipped_recipes
from tests.formats.models import iota

RECIPE = """
[[rule]]
match = ["*.q", "*.k"]
rename = "*.qk"
from = "OI"
join = "O"

[[rule]]
match = "mask"
drop = true
"""


@pytest.fixture
def arguments(tmp_path):
    layers = {f"l.{n}.{name}": iota(rows, 3) for n in range(12) for name, rows in (("q", 4), ("k", 2), ("norm", 1))}
    np.savez(tmp_path / "m.npz", **layers, mask=iota(2))
    (tmp_path / "r.toml").write_text(RECIPE)
    return "prepare", tmp_path / "m.npz", tmp_path / "out.safetensors", "--recipe", tmp_path / "r.toml"


def cells(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_each_change_is_shown_once_for_all_layers(run_cli, arguments):
    shown = run_cli(*arguments, "--dry-run").stdout
    assert cells(shown)[:5] == [
        ["count", "sources", "result", "reason"],
        ["12", "l.*.q (4, 3)", "l.*.qk (6, 3)", "joined along O"],
        ["l.*.k (2, 3)", "rule 1"],
        ["1", "mask (2,)", "dropped"],
        ["12 other tensors: unchanged. --all lists them."],
    ]
    assert "Lost: 1 tensor was dropped (mask)." in shown
    assert "l.*.norm (1, 3)" in run_cli(*arguments, "--dry-run", "--all").stdout
    assert "Lost:" in run_cli(*arguments).stdout
    assert run_cli("inspect", arguments[2]).stdout == shown
    assert json.loads(run_cli("inspect", arguments[2], "--json").stdout)["losses"][0]["source"] == "mask"


def test_a_model_that_is_not_prepared_is_listed_by_pattern(run_cli, arguments):
    assert ["12", "l.*.q", "(4, 3)", "float32"] in cells(run_cli("inspect", arguments[1]).stdout)


def test_shipped_recipes_are_listed_and_printed_with_a_comment_on_each_rule(run_cli):
    listed = run_cli("recipes").stdout
    for name in shipped_recipes():
        text = run_cli("recipes", name).stdout
        assert name in listed
        assert text.count("[[rule]]  # ") == len(tomllib.loads(text)["rule"])
    assert "Did you mean whisper-mlx?" in run_cli("recipes", "whisper").stderr


def test_numbered_layers_of_other_shapes_get_rows_of_their_own(run_cli, tmp_path):
    shapes = {"fc1": (4, 3), "fc2": (3, 4)}
    np.savez(tmp_path / "m.npz", **{f"h{n}.{name}": iota(*shape) for n in range(3) for name, shape in shapes.items()})
    shown = cells(run_cli("prepare", tmp_path / "m.npz", "--dtype", "float16", "--dry-run", "--all").stdout)
    assert [row[:2] for row in shown[1:3]] == [["3", "h*.fc1 (4, 3)"], ["3", "h*.fc2 (3, 4)"]]


def test_a_setting_at_the_end_of_a_recipe_is_not_swallowed_silently(run_cli, arguments):
    arguments[-1].write_text(RECIPE + '[config]\nmodel_type = "mine"\ndtype = "float16"\n')
    outcome = run_cli(*arguments, "--dry-run")
    assert outcome.exit_code
    assert "dtype stands in [config]" in outcome.stderr


def test_a_shard_that_was_taken_for_the_output_is_named(run_cli, tmp_path):
    np.savez(model := tmp_path / "m.npz", w=iota(4, 2))
    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nmatch = "w"\nfrom = "OI"\nshard = "O"\n')
    for rank in range(2):
        run_cli("prepare", model, tmp_path / f"s{rank}.safetensors", "--recipe", recipe, "--shard", f"{rank}/2")
    result = run_cli(
        "prepare",
        tmp_path / "s0.safetensors",
        tmp_path / "s1.safetensors",
        "--recipe",
        recipe,
        "--reverse",
        "--like",
        model,
    )
    assert result.exit_code == 1
    assert "s1.safetensors, was taken as the output" in result.stderr
