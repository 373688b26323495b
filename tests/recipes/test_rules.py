"""Recipes: their files, their rules and stated layouts."""

import fnmatch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride
from restride.recipes.parse import load_recipe
from restride.recipes.patterns import NameIndex
from restride.recipes.presets import NAMES
from tests.recipes.plans import change, packed, plan, refusal

TEXT = """preset = "flax"  # é

[[rule]]
match = "*.c_attn.weight"
role = "dense_io"

[[rule]]
match = "fc1.weight"
from = "O(CHW)"
to = "(HWC)O"
sizes = { C = 64, H = 7, W = 7 }
flip = ["H", "W"]
rename = "fc1.kernel"
"""
SHAPES = {"conv.weight": (6, 4, 3, 3), "conv.bias": (6,), "fc.weight": (5, 6)}


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.rstrip()])
def test_a_file_gives_every_key_however_it_was_saved(tmp_path, saved):
    (tmp_path / "r.toml").write_bytes(saved.encode())
    recipe = load_recipe(None, tmp_path / "r.toml")
    first, second = recipe.rules
    assert (recipe.preset, first.match, first.role) == ("flax", "*.c_attn.weight", "dense_io")
    assert (change(second), second.rename) == (("O(CHW)", "(HWC)O"), "fc1.kernel")
    assert (dict(second.transform.sizes), list(second.transform.flip)) == ({"C": 64, "H": 7, "W": 7}, ["H", "W"])
    assert load_recipe("flax", str(tmp_path / "r.toml")) == recipe


@pytest.mark.parametrize(
    ("content", "reason", "words"),
    [
        (TEXT.replace("rename", "renam"), "UNKNOWN_RECIPE_KEY", "rule 2: unknown key renam. Did you mean rename?"),
        (TEXT.replace("[[rule]]", "[[rules]]"), "UNKNOWN_RECIPE_KEY", "Did you mean rule?"),
        (TEXT + 'preset = "mlx"', "UNKNOWN_RECIPE_KEY", "above the first [[rule]]"),
        (TEXT.replace("flax", "mlx"), "PRESET_CONFLICT", "mlx"),
        (TEXT.replace('"dense_io"', "dense_io"), "INVALID_RECIPE", "line 5"),
        (TEXT.replace("64", "true"), "INVALID_RECIPE", "sizes.C"),
        (TEXT.replace('["H", "W"]', '"HW"'), "INVALID_RECIPE", "flip"),
        ('[rule]\nmatch = "*"', "INVALID_RECIPE", "[[rule]]"),
        (TEXT.encode("utf-16"), "INVALID_RECIPE", "UTF-8"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, content, reason, words):
    path = tmp_path / "r.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    message = refusal(reason, load_recipe, "flax", path)
    assert "r.toml" in message
    assert words in message


def test_a_missing_file_is_refused_by_name(tmp_path):
    assert "absent.toml" in refusal("FILE_NOT_FOUND", load_recipe, None, tmp_path / "absent.toml")


@pytest.mark.parametrize(
    ("rule", "reason", "words"),
    [
        ({"match": "fc.wieght", "role": "dense"}, "RULE_MATCHES_NOTHING", "nearest name is fc.weight"),
        ({"match": "fc", "role": "dense"}, "RULE_MATCHES_NOTHING", "whole"),
        ({"match": "fc.weight", "role": "dens"}, "UNKNOWN_ROLE", "Did you mean dense?"),
        ({"role": "dense"}, "INVALID_RECIPE", "no match"),
        ({"match": "fc.weight"}, "INVALID_RECIPE", "either role"),
        ({"match": "fc.weight", "to": "OI"}, "INVALID_RECIPE", "to needs from"),
        ({"match": "fc.weight", "role": "dense", "from": "OI", "to": "IO"}, "INVALID_RECIPE", "either role"),
        ({"match": "fc.weight", "role": "dense", "sizes": {"G": 2}}, "INVALID_RECIPE", "groups"),
        ({"match": "fc.weight", "from": "OI", "to": "IO", "flip": ["H"]}, "INVALID_RECIPE", "flip"),
        ({"match": "fc.weight", "from": "OI", "to": "OW"}, "LAYOUT_MISMATCH", "same letters"),
        ({"match": "conv.*", "role": "conv"}, "RANK_MISMATCH", "conv.bias"),
        ({"match": "conv.weight", "role": "depthwise"}, "SHAPE_MISMATCH", "second axis"),
    ],
)
def test_a_faulty_rule_is_refused_by_its_number(rule, reason, words):
    message = refusal(reason, plan, SHAPES, "flax", rules=[rule])
    assert "rule 1" in message
    assert words in message


def test_an_unknown_preset_is_refused_with_the_nearest():
    assert "Did you mean channels-last?" in refusal("UNKNOWN_PRESET", plan, SHAPES, "channels_last")
    assert set(NAMES) == {"channels-last", "mlx", "flax", "keras", "onednn-8", "onednn-16"}


def test_a_role_without_a_preset_is_refused():
    refusal("INVALID_RECIPE", plan, SHAPES, rules=[{"match": "fc.weight", "role": "dense"}])


def test_rules_come_before_the_preset_and_the_first_match_wins():
    rules = [
        {"match": "fc.w?ight", "role": "other", "rename": "head"},
        {"match": "fc.*", "role": "dense", "optional": True},
    ]
    decisions = plan(SHAPES, "flax", rules=rules)
    assert (decisions["fc.weight"].name, change(decisions["fc.weight"])) == ("head", None)
    assert "rule 1" in decisions["fc.weight"].reason
    assert change(decisions["conv.weight"]) == ("OIHW", "HWIO")


def test_without_a_preset_only_matched_tensors_change():
    decisions = plan(SHAPES, rules=[{"match": "fc.weight", "from": "OI", "to": "IO"}])
    assert [change(each) for each in decisions.values()] == [None, None, ("OI", "IO")]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("a.*?[/", max_size=6), st.lists(st.text("ab.[/", max_size=6), unique=True))
def test_only_star_and_question_mark_are_special(pattern, names):
    plain = [name.replace("[", "x") for name in names]
    expected = [position for position, name in enumerate(plain) if fnmatch.fnmatchcase(name, pattern.replace("[", "x"))]
    assert list(NameIndex(names).matching(pattern)) == expected


def test_a_pattern_of_many_stars_does_not_blow_up():
    refusal("RULE_MATCHES_NOTHING", plan, {"a" * 4000: (1,)}, rules=[{"match": "*a" * 500 + "b", "role": "other"}])


def test_too_many_comparisons_are_refused():
    rules = [{"match": "*x*", "role": "other"}] * 1000
    refusal("LIMIT_EXCEEDED", plan, {f"x{index}": () for index in range(30_000)}, rules=rules)


def test_a_dense_layer_after_a_flatten_is_reordered(embedded):
    rule = {"match": "fc.weight", "from": "O(CHW)", "to": "O(HWC)", "sizes": {"C": 2, "H": 2, "W": 2}}
    arrays = packed(embedded, {"fc.weight": np.arange(8).reshape(1, 8)}, recipe={"rule": [rule]})
    assert arrays["fc.weight"].tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]


def test_equal_axes_are_no_evidence_of_an_earlier_conversion(embedded):
    weight = np.arange(64).reshape(8, 8, 1)
    arrays = packed(embedded, {"conv.weight": weight}, preset="mlx")
    np.testing.assert_array_equal(arrays["conv.weight"], weight.transpose(0, 2, 1))


def test_a_recorded_layout_decides_over_the_shape(embedded):
    weight = np.arange(81).reshape(3, 3, 3, 3)
    tensors = {"conv.weight": restride.Tensor(weight, layout="OHWI")}
    np.testing.assert_array_equal(packed(embedded, tensors, preset="channels-last")["conv.weight"], weight)
    np.testing.assert_array_equal(packed(embedded, tensors, preset="flax")["conv.weight"], weight.transpose(1, 2, 3, 0))


@pytest.mark.parametrize(
    ("name", "shape", "layout", "preset", "expected"),
    [
        ("w", (3, 3, 4, 6), "HWIO", "mlx", ("HWIO", "OHWI")),
        ("w", (4, 6, 3, 3), "IOHW", "keras", ("IOHW", "HWOI")),
        ("deconv.weight", (3, 3, 4, 6), "HWIO", "flax", None),
        ("w", (4, 6), "IO", "mlx", ("IO", "OI")),
        ("w", (4, 6), "io", "flax", None),
        ("wte.weight", (4, 6), "OI", "flax", None),
        ("w", (1, 1, 3, 3, 8, 8), "OIHW8i8o", "onednn-16", ("OIHW8i8o", "OIHW16i16o")),
        ("w", (2, 1, 1, 3, 3, 8, 8), "GOIHW8i8o", "onednn-8", None),
        ("dwconv.weight", (8, 3, 3, 1), "OHWI", "keras", ("(CM)HWI", "HWC(IM)")),
        ("image", (1, 3, 4, 4), "NCHW", "channels-last", None),
    ],
)
def test_a_stated_layout_gives_the_order_of_the_axes(name, shape, layout, preset, expected):
    assert change(plan({name: shape}, preset, layouts={name: layout})[name]) == expected


def test_a_weight_with_other_letters_is_refused():
    assert "KCRS" in refusal("LAYOUT_MISMATCH", plan, SHAPES, "flax", layouts={"conv.weight": "KCRS"})


@pytest.mark.parametrize("preset", ["channels-last", "flax", "keras", "onednn-8"])
def test_preparing_a_prepared_file_changes_nothing(embedded, tmp_path, preset):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "m.npz", **{"conv.weight": rng.random((3,) * 4), "deconv.weight": rng.random((3,) * 4)})
    embedded.prepare(tmp_path / "m.npz", tmp_path / "once.safetensors", preset=preset)
    embedded.prepare(tmp_path / "once.safetensors", tmp_path / "twice.safetensors", preset=preset)
    once, twice = (restride.load(tmp_path / f"{name}.safetensors") for name in ("once", "twice"))
    np.testing.assert_equal(twice, once)


_WORDS = st.sampled_from(["conv", "0", "1", "up", "dw", "embed", "pos_conv", "c_attn", "experts", "grouped", ""])
_LEAVES = st.sampled_from(["weight", "bias", "weight_g", "weight_v", "running_mean", "in_proj_weight", "w"])
_NAMES = st.builds(lambda words, leaf: ".".join([*words, leaf]), st.lists(_WORDS, max_size=2), _LEAVES)
_SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, -1, 2**62]), max_size=6).map(tuple)
_LAYOUTS = st.sampled_from(["", "", "", "OI", "OIHW", "IOW", "HWIO", "OIHW8i", "(OI)W", "NC", "?"])


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.dictionaries(_NAMES, st.tuples(_SHAPES, _LAYOUTS), min_size=1),
    st.sampled_from(NAMES),
    st.sampled_from([None, "conv", "depthwise", "dense"]),
)
def test_any_names_and_shapes_give_a_plan_or_a_refusal(tensors, preset, role):
    shapes, layouts = ({name: facts[index] for name, facts in tensors.items()} for index in (0, 1))
    rules = [{"match": next(iter(shapes)), "role": role}] if role else []
    try:
        assert [each.name for each in plan(shapes, preset, layouts=layouts, rules=rules).values()] == list(shapes)
    except restride.Error as error:
        assert isinstance(error, ValueError)


def test_a_role_does_not_excuse_a_layout_of_another_rank():
    rules = [{"match": "w", "role": "depthwise"}]
    assert "OIHW has 4 axes" in refusal("RANK_MISMATCH", plan, {"w": ()}, "flax", layouts={"w": "OIHW"}, rules=rules)
