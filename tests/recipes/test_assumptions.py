"""What a recipe states of its source, and the recipes that would not do what they say."""

import json

import ml_dtypes
import numpy as np
import pytest

import restride
from restride.recipes import matching, planner
from tests.refusals import refused

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
WEIGHTS = {"w": np.arange(4, dtype=np.float32)}
CONFIG = {"model_type": "a", "null": None, "one": 1, "off": False, "rope": {"type": "x"}, "list": ["b"], "two": 2}


def written_config(tmp_path, recipe):
    restride.prepare(WEIGHTS, tmp_path / "out", recipe=recipe, config=CONFIG)
    return json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize(
    "require",
    [
        {"model_type": ["b", "a"], "one": [1.0], "off": ["unset", False], "list": [["b"]]},
        {"null": ["unset"], "absent": ["unset"], "null.inner": ["unset"], "absent.inner": [None]},
        {"rope.type": ["x"], "rope": {"type": ["x"]}},
        {"null": ["present"], "two": ["{absent}", "{one * 2}"]},
        {"when": {"b": {"one": [5]}}},
    ],
)
def test_a_config_that_meets_the_requirements_gives_a_folder(tmp_path, require):
    assert written_config(tmp_path, {"require": require}) == CONFIG


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("require", "words"),
    [
        ({"model_type": ["b", "c"]}, 'model_type is "a", not "b" or "c"'),
        ({"off": ["unset"]}, "off is false, not unset"),
        ({"one": [True]}, "one is 1, not true"),
        ({"absent": [0]}, "absent is missing"),
        ({"absent": ["present"]}, "absent is missing"),
        ({"rope": {"type": ["unset", "default"]}}, 'rope.type is "x"'),
        ({"when.a.one": [5]}, "one is 1, not 5"),
    ],
)
def test_a_config_that_fails_a_requirement_gives_no_folder(tmp_path, require, words, dry_run):
    with refused("REQUIREMENT_NOT_MET", words):
        restride.prepare(WEIGHTS, tmp_path / "out", recipe={"require": require}, config=CONFIG, dry_run=dry_run)
    assert not any(tmp_path.iterdir())


def test_a_model_with_no_config_is_asked_for_one(tmp_path):
    with refused("REQUIREMENT_NOT_MET", "--config"):
        restride.prepare(WEIGHTS, tmp_path / "out", recipe={"require": {"model_type": ["a"]}})


@pytest.mark.parametrize("dry_run", [False, True])
def test_only_a_pulled_folder_must_meet_a_targets_requirements(tmp_path, dry_run):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.publish("m", WEIGHTS, config=CONFIG, targets={"cpu": {"require": {"model_type": ["b"]}}})
        client.pull("m", tmp_path / "m.safetensors", device="cpu", dry_run=dry_run)
        assert client.fetch("m", device="cpu")["w"].tolist() == [0, 1, 2, 3]
        with refused("REQUIREMENT_NOT_MET", "model_type"):
            client.pull("m", tmp_path / "out", device="cpu", dry_run=dry_run)


@pytest.mark.parametrize("require", [["a"], {"a": "b"}, {"a": []}, {"a": {}}, {"": [1]}, {"a": [object()]}])
def test_a_malformed_requirement_is_refused_for_any_output(require):
    with refused("INVALID_RECIPE", "require"):
        restride.convert(WEIGHTS, recipe={"require": require})


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("{one | two}", 1),
        ("{absent|null|rope.type}", "x"),
        ("{off | one}", False),
        ("{absent * 2 | two * 3 | one}", 6),
        ("{absent | 1e-6}", 1e-6),
        ("{absent | 7}", 7),
        ("{absent | null?}", None),
        ("{null}", None),
    ],
)
def test_a_reference_takes_the_first_key_that_is_set(tmp_path, reference, expected):
    found = written_config(tmp_path, {"config": {"key": reference}})["key"]
    assert (found, type(found)) == (expected, type(expected))


def test_a_reference_with_no_key_set_names_them_all(tmp_path):
    with refused("UNKNOWN_CONFIG_KEY", "absent or null"):
        written_config(tmp_path, {"config": {"key": "{absent | null}"}})


@pytest.mark.parametrize("table", ["names", "config", "require"])
@pytest.mark.parametrize(
    "line", ['dtype = "float16"', 'preset = "flax"', 'overflow = "ieee"', "keep_config = true", 'file_stem = "x"']
)
def test_a_setting_that_was_typed_under_a_table_is_refused(tmp_path, table, line):
    (recipe := tmp_path / "r.toml").write_text(f"[{table}]\n{line}\n")
    with refused("INVALID_RECIPE", f"{line.split()[0]} stands in [{table}]"):
        restride.convert(WEIGHTS, recipe=recipe)


def test_a_part_of_a_name_that_is_spelled_like_a_setting_can_be_renamed():
    assert list(restride.convert({"preset.w": WEIGHTS["w"]}, recipe={"names": {"preset": "p"}})) == ["p.w"]


def test_an_empty_recipe_file_is_refused(tmp_path):
    (recipe := tmp_path / "r.toml").write_text("# Nothing.\n")
    with refused("INVALID_RECIPE", "empty"):
        restride.convert(WEIGHTS, recipe=recipe)


def test_a_rule_that_earlier_ones_shadow_is_refused_unless_it_is_optional():
    cast, rename = {"match": "*", "dtype": "float16"}, {"match": "w", "rename": "v"}
    with refused("RULE_MATCHES_NOTHING", "rule 2 (w)", "rule 1 (*)"):
        restride.convert(WEIGHTS, recipe={"rule": [cast, rename]})
    assert list(restride.convert(WEIGHTS, recipe={"rule": [cast, rename | {"optional": True}]})) == ["w"]


@pytest.mark.parametrize("pattern", ["w", "absent"])
def test_a_shard_that_divides_no_tensor_is_refused(pattern):
    rules = [{"match": "*", "dtype": "float16"}, {"match": pattern, "from": "O", "shard": "O", "optional": True}]
    with refused("INVALID_RECIPE", "every rank would get all"):
        restride.convert(WEIGHTS, recipe={"rule": rules}, shard=(0, 2))


BIAS = np.linspace(4, 4.25, 64, dtype=np.float32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(64,), (1, 64)])
def test_a_cast_to_16_bits_spares_the_float32_vectors_of_a_16_bit_model(dtype, shape):
    model = {"w": np.ones((64, 8), BF16), "bias": BIAS.reshape(shape), "small": np.ones((2, 2), np.float32)}
    result = restride.convert(model, dtype=dtype)
    assert [each.dtype.name for each in result.values()] == [dtype, "float32", dtype]
    assert result["bias"].tobytes() == BIAS.tobytes()
    plan = restride.convert(model, dtype=dtype, dry_run=True)
    assert ["kept in float32" in entry.reason for entry in plan.tensors] == [False, True, False]


def test_the_codes_of_quantized_layers_do_not_hide_a_16_bit_model():
    layer = {"fc.weight": np.ones((64, 64), FP8), "fc.weight_scale": np.ones((64, 1), np.float32)}
    model = layer | {"embed.weight": np.ones((64, 8), BF16), "router.bias": BIAS}
    assert restride.convert(model, dtype="bfloat16")["router.bias"].dtype == np.float32


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        (np.float32, {"dtype": "bfloat16"}),
        (BF16, {"recipe": {"dtype": "bfloat16", "rule": [{"match": "bias", "dtype": "bfloat16"}]}}),
    ],
)
def test_a_vector_is_cast_in_a_float32_model_or_by_its_own_rule(weight, options):
    result = restride.convert({"w": np.ones((64, 8), weight), "bias": BIAS}, **options)
    assert result["bias"].tobytes() == BIAS.astype(BF16).tobytes()


def fuse(part):
    return {"match": [f"*.{x}_proj.{part}" for x in "qkv"], "rename": f"*.qkv.{part}", "from": "OI", "join": "O"}


def attention(parts):
    weights = {f"a.{x}_proj.weight": np.full((4, 8), n, FP8) for n, x in enumerate("qkv")}
    scales = {f"a.{x}_proj.weight_scale": np.full((4, 1), n + 1, np.float32) for n, x in enumerate("qkv")}
    return weights | (scales if "weight_scale" in parts else {})


@pytest.mark.parametrize("parts", [["weight"], ["weight", "weight_scale"]])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_fp8_projections_are_fused_and_the_scales_of_their_cache_are_carried(parts, shape):
    scalars = {"a.k_proj.k_scale": np.full(shape, 0.5, np.float32), "a.v_proj.v_scale": np.full(shape, 3, np.float32)}
    model = attention(parts) | scalars
    result = restride.convert(model, recipe={"rule": list(map(fuse, parts))})
    fused = {f"a.qkv.{part}": np.concatenate([model[f"a.{x}_proj.{part}"] for x in "qkv"]) for part in parts}
    assert {name: each.tolist() for name, each in result.items()} == {
        name: each.tolist() for name, each in (fused | scalars).items()
    }


@pytest.mark.parametrize("name", ["weight_scale_2", "scale", "input_scale"])
def test_a_scalar_that_makes_one_part_another_kind_of_layer_stops_the_join(name):
    parts = ["weight", "weight_scale"]
    model = attention(parts) | {f"a.k_proj.{name}": np.ones((), np.float32)}
    with refused("QUANTIZED_LAYER_CUT", "quantized in another way"):
        restride.convert(model, recipe={"rule": list(map(fuse, parts))})


def test_a_rule_may_not_move_a_weight_away_from_the_scales_in_its_wrapper():
    model = {"q.linear.weight": np.ones((256, 256), FP8), "q.scale": np.float32([[1, 2], [3, 4]])}
    transpose = {"from": "OI", "to": "IO"}
    with refused("QUANTIZED_LAYER_CUT", "q.scale"):
        restride.convert(model, recipe={"rule": [{"match": "*.weight"} | transpose]})
    assert restride.convert(model, recipe={"rule": [{"match": "*"} | transpose]})["q.scale"].tolist() == [
        [1, 3],
        [2, 4],
    ]


@pytest.mark.parametrize("keys", [{}, {"from": "EO"}, {"from": "(EA)O", "sizes": {"A": 1}}])
def test_unstacks_that_together_pass_the_limit_are_refused_before_any_is_arranged(monkeypatch, keys):
    monkeypatch.delattr(planner, "arrange")
    model = {name: np.zeros((600_000, 1), np.int8) for name in "ab"}
    with refused("LIMIT_EXCEEDED", "1200000 tensors"):
        restride.convert(model, recipe={"rule": [{"match": "*", "rename": "*.{E}", "unstack": "E"} | keys]})


def test_keep_rules_that_pass_the_limit_are_refused_before_any_group_is_made(monkeypatch):
    monkeypatch.delattr(matching, "_groups")
    model = {f"w{n}": np.zeros(1, np.int8) for n in range(1000)}
    rules = [{"match": "*", "rename": f"{n}.*", "keep": True} for n in range(1001)]
    with refused("LIMIT_EXCEEDED", "tensors"):
        restride.convert(model, recipe={"rule": rules}, dry_run=True)


RELABEL = {"rule": [{"match": "w", "rename": "v"}], "config": {"model_type": "new"}}


def test_a_file_ignores_the_requirements_and_keeps_its_sources_config(tmp_path):
    recipe = RELABEL | {"require": {"model_type": ["b"]}}
    manifest = restride.prepare(WEIGHTS, tmp_path / "m.safetensors", recipe=recipe, config=CONFIG)
    assert json.loads(manifest.file.config_json) == CONFIG
    assert not manifest.file.HasField("converted_config_json")


def test_a_file_that_fails_the_requirements_does_not_replace_its_source(tmp_path):
    restride.prepare(WEIGHTS, tmp_path / "m", config=CONFIG)
    with refused("OUTPUT_IS_SOURCE"):
        restride.prepare(tmp_path / "m", tmp_path / "m/model.safetensors", recipe=RELABEL | {"require": {"one": [2]}})


def test_a_recipe_on_its_own_output_is_told_so_first(tmp_path):
    restride.prepare(WEIGHTS, tmp_path / "m.safetensors", recipe=RELABEL)
    with refused("RULE_MATCHES_NOTHING", "m.safetensors: its manifest shows that it was converted already"):
        restride.convert(tmp_path / "m.safetensors", recipe=RELABEL)
