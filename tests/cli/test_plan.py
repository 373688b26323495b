"""The plan that `--dry-run` and `inspect` print, and `restride recipes`."""

import json
import re
import tomllib
from textwrap import dedent

import numpy as np
import pytest

import restride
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
    assert shown == dedent("""\
        count  tensor
        12     l.*.qk (6, 3)
                 from l.*.q (4, 3)
                 from l.*.k (2, 3)
                 joined along O: rule 1
        1      mask (2,)
                 dropped
        12 other tensors: unchanged. --all lists them.

        24 tensors, 12 changed, 1008 B.
        Dropped: 1 tensor (mask).
        `restride restore` cannot undo the drops.
        """)
    assert run_cli(*arguments).stdout.endswith("\nDropped: 1 tensor (mask).\n")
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
    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nmatch = "*"\nfrom = "OI"\nto = "IO"\n')
    shown = cells(run_cli("prepare", tmp_path / "m.npz", "--recipe", recipe, "--dry-run").stdout)
    assert shown[1:5:2] == [["3", "h*.fc1 (4, 3) -> (3, 4)"], ["3", "h*.fc2 (3, 4) -> (4, 3)"]]


def test_all_lists_the_real_names(run_cli, tmp_path):
    model = {f"l.{n}.{name}": iota(2, 3) + n for n in range(3) for name in ("norm", "e.0.w", "e.1.w")}
    np.savez(source := tmp_path / "m.npz", **model)
    (recipe := tmp_path / "r.toml").write_text(
        '[[rule]]\nmatch = "l.*.e.{E}.w"\nrename = "l.*.stack"\nfrom = "OI"\nto = "EOI"\nstack = "E"\n'
    )
    run_cli("prepare", source, stacked := tmp_path / "stacked.st", "--recipe", recipe)
    for command in ("inspect", source), ("inspect", stacked), ("diff", source, stacked):
        shown = run_cli(*command, "--all").stdout
        assert "*" not in shown and set(model) <= set(shown.split())


def test_what_was_asked_for_is_done_and_the_plan_says_what_cannot_be_undone(run_cli, tmp_path):
    np.savez(source := tmp_path / "m.npz", w=iota(4, 2), b=iota(2))
    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nmatch = "w"\nfrom = "OI"\nshard = "O"\n')
    output, flags = tmp_path / "out.st", ("--recipe", recipe, "--shard", "0/2", "--dtype", "float16")
    done = "\nSharded: 1 tensor of the source.\nCast: 2 tensors to float16.\n"
    assert run_cli("prepare", source, output, *flags).stdout.endswith(done)
    warning = "`restride restore` cannot undo the narrowing casts or the sharding.\n"
    assert run_cli("inspect", output).stdout.endswith(done + warning)
    assert "NOT_REVERSIBLE" in run_cli("restore", output, tmp_path / "back.st").stderr
    assert "cannot undo" not in run_cli("prepare", source, "--dtype", "float64", "--dry-run").stdout


def test_a_like_that_passes_is_named(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("m.npz", w=iota(4, 2))
    np.savez("my target.npz", w=iota(4, 2))
    np.savez("other.npz", w=iota(2, 4))
    run_cli("push", "m.npz", "m", "--store", "store")
    for command in ("prepare", "m.npz"), ("pull", "m", "--store", "store"):
        for output in "out.st", "--dry-run":
            assert run_cli(*command, output, "--like", "my target.npz").stdout.endswith("\nFits my target.npz.\n")
            assert "Fits" not in run_cli(*command, output, "--like", "other.npz").stdout
            assert "Fits" not in run_cli(*command, output).stdout


def test_long_names_stay_whole_within_80_columns(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stem = "model.vision_tower.vision_model.encoder.layers.{}.self_attn.{}_proj.weight"
    random = np.random.default_rng(0)
    model = {stem.format(n, name): random.normal(size=(16, 8)) for n in range(12) for name in ("q", "k", "out")}
    np.savez("m.npz", **model)
    rule = {"match": [stem.format("*", "q"), stem.format("*", "k")], "rename": stem.format("*", "qk")}
    restride.prepare("m.npz", "fused.st", recipe={"rule": [rule | {"from": "OI", "join": "O"}]}, dtype="float16")
    np.savez("tuned.npz", **{name: array + 0.01 for name, array in model.items()})
    run_cli("push", "m.npz", "m", "--store", "store", "--metadata", json.dumps({"note": "a long remark " * 9}))
    for command in (
        ("inspect", "m.npz"),
        ("inspect", "fused.st"),
        ("diff", "m.npz", "fused.st"),
        ("diff", "m.npz", "tuned.npz"),
    ):
        for flags, layer in ((), "*"), (("--all",), 11):
            shown = run_cli(*command, *flags).stdout
            assert max(map(len, shown.splitlines())) <= 80 and stem.format(layer, "k") in shown.split(), shown
    for command in ("draft", "m.npz", "fused.st"), ("recipes",), ("list", "m", "--store", "store"):
        assert 0 < max(map(len, run_cli(*command).stdout.splitlines())) <= 80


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


def test_a_shard_that_is_converted_again_still_names_its_rank(run_cli, tmp_path):
    np.savez(model := tmp_path / "m.npz", w=iota(6, 2))
    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nmatch = "w"\nfrom = "OI"\nshard = "O"\n')
    run_cli("prepare", model, shard := tmp_path / "rank1.safetensors", "--recipe", recipe, "--shard", "1/3")
    assert "rank 1 of 3" in run_cli("prepare", shard, folder := tmp_path / "r1").stdout
    assert "rank 1 of 3" in run_cli("inspect", folder).stdout
    assert "rank" not in run_cli("inspect", model).stdout
