"""Drafts from what scripts in NumPy make. Each recipe must then convert other weights as its script does."""

import asyncio
import json
import re
import tomllib

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import restride
from tests.compare.models import (
    BFLOAT16,
    CONFIG,
    as_initialized,
    assert_replaces,
    assert_same,
    llama_shapes,
    weights,
)

LAYERS = range(CONFIG["num_hidden_layers"])


def interleaved(array, heads):
    return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def as_meta(model, config=CONFIG):
    """Other names, and each head's halves interleaved."""
    names = {"model.": "", "self_attn": "attention", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "lm_head": "output"}
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    result = {}
    for name, array in model.items():
        count = heads.get(name.split(".")[-2])
        result[re.sub("|".join(names), lambda found: names[found[0]], name)] = (
            interleaved(array, count) if count else array
        )
    return result


def fused_by_groups(model, groups=3):
    result = dict(model)
    for name in [name for name in model if "q_proj" in name]:
        parts = [result.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        rest = parts[0].shape[1:]
        joined = np.concatenate([part.reshape(groups, -1, *rest) for part in parts], 1)
        result[name.replace("q_proj", "qkv")] = joined.reshape(-1, *rest)
    return result


def stacked_experts(model, count=5):
    """Gate and up interleaved and inputs first, as gpt-oss has them."""
    result = {name: array for name, array in model.items() if "experts" not in name}
    for prefix in {name.partition("experts")[0] for name in model if "experts" in name}:
        for kind in {name.rpartition(".")[2] for name in model if "experts" in name}:
            gate, up, down = (
                np.stack([model[f"{prefix}experts.{e}.{own}_proj.{kind}"].T for e in range(count)])
                for own in ("gate", "up", "down")
            )
            result[f"{prefix}experts.gate_up_{kind}"] = np.stack([gate, up], -1).reshape(*gate.shape[:-1], -1)
            result[f"{prefix}experts.down_{kind}"] = down
    return result


def stacked_layers(model):
    result = {name: array for name, array in model.items() if "layers" not in name}
    for name in [name for name in model if "layers.0" in name]:
        result[name.replace("layers.0", "scan")] = np.stack(
            [model[name.replace("layers.0", f"layers.{n}")] for n in LAYERS]
        )
    return result


def changed(pattern, function):
    return lambda model: {name: function(array) if re.search(pattern, name) else array for name, array in model.items()}


def renamed(pattern, replacement):
    return lambda model: {re.sub(pattern, replacement, name): array for name, array in model.items()}


def padded_heads(model):
    def padded(array):
        return np.pad(array.reshape(-1, 8, 48), [(0, 0), (0, 4), (0, 0)]).reshape(-1, 48)

    return fused_by_groups(changed("[qkv]_proj", padded)(model), 1)


SCRIPTS = {
    "unchanged": dict,
    "as-meta": as_meta,
    "fused-by-groups": fused_by_groups,
    "stacked-layers": stacked_layers,
    "transposed": changed("proj.weight", lambda array: array.T.copy()),
    "one-layer-transposed": changed(r"1\.self_attn\.o_proj.weight", lambda array: array.T.copy()),
    "all-but-one-layer-transposed": changed(r"[02]\.self_attn\.o_proj.weight", lambda array: array.T.copy()),
    "padded-vocabulary": changed("embed|lm_head", lambda array: np.pad(array, [(0, 28), (0, 0)])),
    "cut-vocabulary": changed("embed|lm_head", lambda array: array[:7]),
    "half-precision": changed("", lambda array: array.astype(np.float16)),
    "wider-norms": changed("norm", lambda array: array.astype(np.float32)),
    "fp8": changed("up_proj.weight", lambda array: array.astype(ml_dtypes.float8_e4m3fn)),
    "layers-from-one": renamed(r"model\.layers\.(\d+)", lambda found: f"block_{int(found[1]) + 1}"),
    "layers-reversed": renamed(r"layers\.(\d+)", lambda found: f"layers.{2 - int(found[1])}"),
    "slashes": renamed(r"\.", "/"),
    "a-prefix": renamed("^", "language_model."),
    "swapped-names": renamed("([kv])_proj", lambda found: {"k": "v_proj", "v": "k_proj"}[found[1]]),
    "dropped-layer": lambda model: {name: array for name, array in model.items() if "layers.2" not in name},
    "head-from-embedding": lambda model: model | {"lm_head.weight": model["model.embed_tokens.weight"].T.copy()},
    "fused-and-kept": lambda model: model | fused_by_groups(model),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_draft_replaces_a_script(name):
    drafted = assert_replaces(SCRIPTS[name], llama_shapes(biases=True), config=CONFIG)
    assert drafted.unproven == []
    assert "unproven" not in drafted.text
    assert tomllib.loads(drafted.text) == drafted.recipe
    assert drafted.text.count("[[rule]]  # ") == len(drafted.recipe.get("rule", []))


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() - {"all-but-one-layer-transposed"}))
def test_norms_of_ones_and_biases_of_zeros_follow_their_weights_and_are_unproven(name):
    drafted = assert_replaces(SCRIPTS[name], llama_shapes(biases=True), config=CONFIG, prepared=as_initialized)
    assert drafted.unproven == [
        own for own in SCRIPTS[name](weights(llama_shapes(biases=True))) if re.search("norm|bias", own)
    ]
    assert "unproven" in drafted.text


def test_a_recipe_has_one_rule_for_all_layers_and_fits_a_larger_model_by_its_config():
    recipe = assert_replaces(as_meta, llama_shapes(), config=CONFIG).recipe
    assert recipe["rule"] == [
        {"match": f"*.{kind}_proj.weight", "from": "(HPD)I", "to": "(HDP)I", "sizes": {"H": key, "P": 2}}
        for kind, key in (("q", "num_attention_heads"), ("k", "num_key_value_heads"))
    ]
    larger = CONFIG | {"hidden_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 12}
    model = weights(llama_shapes(larger))
    assert_same(restride.convert(model, recipe=recipe, config=larger), as_meta(model, larger))


def test_a_split_takes_its_parts_from_the_config():
    model = weights(llama_shapes())
    recipe = restride.draft(fused_by_groups(model, 1), model, CONFIG).recipe
    larger = CONFIG | {"hidden_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = weights(llama_shapes(larger))
    assert_same(restride.convert(fused_by_groups(model, 1), recipe=recipe, config=larger), model)


def test_padding_inside_each_part_of_a_join_is_a_resize():
    assert len(assert_replaces(padded_heads, llama_shapes()).recipe["rule"]) == 1


@pytest.mark.parametrize("prepared", [dict, as_initialized])
def test_experts_are_stacked_and_unstacked(prepared):
    shapes = llama_shapes(biases=True, experts=5)
    assert len(assert_replaces(stacked_experts, shapes, prepared=prepared).recipe["rule"]) == 4
    model, other = prepared(weights(shapes)), weights(shapes, 3)
    drafted = restride.draft(stacked_experts(model), model)
    assert_same(restride.convert(stacked_experts(other), recipe=drafted.recipe), other)


def test_experts_that_are_copies_of_one_are_told_apart_by_their_names():
    def copied(model):
        return {name: model[re.sub(r"experts\.\d+", "experts.0", name)].copy() for name in model}

    def script(model):
        return stacked_experts(model, 20)

    shapes = llama_shapes(experts=20)
    drafted = assert_replaces(script, shapes, prepared=copied)
    assert set(drafted.unproven) == {name for name in script(weights(shapes)) if "experts" in name}
    model, other = copied(weights(shapes)), weights(shapes, 3)
    assert_same(restride.convert(script(other), recipe=restride.draft(script(model), model).recipe), other)
    assert_replaces(renamed("mlp", "moe"), shapes, prepared=copied)


@pytest.mark.parametrize("copy", [np.asarray, np.copy])
def test_a_tied_head_keeps_its_own_source(copy):
    def tied(model):
        return model | {"lm_head.weight": copy(model["model.embed_tokens.weight"])}

    drafted = assert_replaces(
        lambda model: renamed("embed_tokens", "wte")(renamed("lm_", "")(model)), llama_shapes(), prepared=tied
    )
    assert "rule" not in drafted.recipe


def test_a_fused_bias_with_zeros_for_the_keys_is_a_join():
    def prepared(model):
        return changed("[kv]_proj.bias", np.zeros_like)(model)

    drafted = assert_replaces(lambda model: fused_by_groups(model, 1), llama_shapes(biases=True), prepared=prepared)
    assert drafted.unproven == [f"model.layers.{n}.self_attn.qkv.bias" for n in LAYERS]


def test_a_constant_follows_the_same_tensor_of_another_layer():
    def script(model):
        return renamed("post_attention_layernorm", "input_norm")(renamed("input_layernorm", "post_norm")(model))

    drafted = assert_replaces(script, llama_shapes(), prepared=changed(r"[01]\.\w+norm", np.ones_like))
    assert len(drafted.unproven) == 4


def test_a_bias_with_ones_for_one_gate_follows_its_weight():
    """Here a flip of the gates gives the same bias as their new order."""
    script = changed("", lambda array: np.concatenate([np.split(array, 4)[gate] for gate in (0, 3, 1, 2)]))
    prepared = changed("bias", lambda array: np.repeat([0, 1, 0, 0], 16).astype(array.dtype))
    drafted = assert_replaces(script, {"lstm.weight": (64, 20), "lstm.bias": (64,)}, prepared=prepared)
    assert drafted.unproven == ["lstm.bias"]


@pytest.mark.parametrize("regular", [lambda w: np.eye(16, dtype=w.dtype), lambda w: w + w.T, lambda w: w + w[::-1]])
def test_a_tensor_that_would_look_the_same_in_another_layout_is_unproven(regular):
    model = changed("mix", regular)(weights({"mix.weight": (16, 16), "out.weight": (16, 16)}))
    drafted = restride.draft(model, changed("", lambda array: array.T.copy())(model))
    assert (drafted.unexplained, drafted.unproven) == ([], ["mix.weight"])


def test_a_source_whose_transposed_copy_is_left_over_is_unproven():
    model = weights({"embedding": (20, 8), "other": (20, 8)})
    drafted = restride.draft(model | {"head": model["embedding"].T.copy()}, model | {"output": model["embedding"]})
    assert drafted.unproven == ["embedding", "output"]


def test_experts_are_shuffled_differently_in_each_layer():
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(12), (6, 1)), axis=1)

    def script(model):
        return {f"l.{n}.e.{e}.w": model[f"l.{n}.e.{old}.w"].T.copy() for (n, e), old in np.ndenumerate(orders)}

    assert_replaces(script, {f"l.{n}.e.{e}.w": (8, 12) for n, e in np.ndindex(orders.shape)})


VALUES = {
    "uniform": lambda array: (
        np.random.default_rng(int(array.view(np.uint16).sum())).uniform(-0.1, 0.1, array.shape).astype(BFLOAT16)
    ),
    "sparse": lambda array: np.where(np.abs(array) > 0.085, array, 0).astype(BFLOAT16),
    "int8": lambda array: np.clip(array.astype(np.float32) * 1500, -127, 127).astype(np.int8),
    "fp8": lambda array: np.clip(array.astype(np.float32) * 5000, -448, 448).astype(ml_dtypes.float8_e4m3fn),
    "ternary": lambda array: np.clip(np.round(array.astype(np.float32) * 30), -1, 1).astype(BFLOAT16),
    "booleans": lambda array: array > 0,
    "float64": lambda array: array.astype(np.float64) / 3,
    "complex": lambda array: (array.astype(np.float32) * (1 + 2j)).astype(np.complex64),
    "not-finite": lambda array: np.where(array > 0.1, np.nan, np.where(array < -0.1, np.inf, array)).astype(BFLOAT16),
}


@pytest.mark.parametrize("script", [as_meta, fused_by_groups])
@pytest.mark.parametrize("kind", VALUES)
def test_values_of_any_kind_are_traced(kind, script):
    source, other = (changed("proj", VALUES[kind])(weights(llama_shapes(), seed)) for seed in (1, 2))
    drafted = restride.draft(source, script(source))
    assert drafted.unexplained == []
    assert_same(restride.convert(other, recipe=drafted.recipe), script(other))


def test_convolutions_share_one_rule_whatever_their_kernels():
    shapes = {"stem.conv.weight": (8, 3, 3, 5), "point.conv.weight": (16, 8, 1, 1), "depth.conv.weight": (16, 1, 3, 3)}
    drafted = assert_replaces(changed("", lambda array: array.transpose(2, 3, 1, 0).copy()), shapes)
    assert [(rule["from"], rule["to"]) for rule in drafted.recipe["rule"]] == [("OIHW", "HWIO")]


def test_a_shift_and_a_scale_are_offered():
    def script(model):
        model = changed("norm", lambda array: (array.astype(np.float32) + 1).astype(BFLOAT16))(model)
        model = changed("q_proj", lambda array: (array.astype(np.float32) * 0.125).astype(BFLOAT16))(model)
        return changed("embed", lambda array: (array.astype(np.float32) * np.float32(48**0.5)).astype(BFLOAT16))(model)

    rules = assert_replaces(script, llama_shapes(), config=CONFIG).recipe["rule"]
    assert {rule.get("scale") or rule["shift"] for rule in rules} == {"sqrt(hidden_size)", 0.125, 1}


def test_a_scale_is_found_beside_a_change_of_layout():
    script = changed("q_proj", lambda array: interleaved(array, 6).T.copy() * BFLOAT16.type(0.25))
    assert [rule["scale"] for rule in assert_replaces(script, llama_shapes()).recipe["rule"]] == [0.25]


def test_a_symmetric_matrix_is_transposed_like_those_of_the_other_layers():
    symmetric = changed(r"[01]\.self_attn\.o_proj", lambda array: array + array.T)
    drafted = assert_replaces(SCRIPTS["transposed"], llama_shapes(), prepared=symmetric)
    assert drafted.unproven == [f"model.layers.{n}.self_attn.o_proj.weight" for n in (0, 1)]


def test_a_step_that_the_planner_refuses_leaves_the_others():
    source = {name: array for name, array in weights(llama_shapes()).items() if name != "lm_head.weight"}
    target = changed("embed", lambda array: array * BFLOAT16.type(2))(as_meta(source))
    drafted = restride.draft(source, target, CONFIG | {"tie_word_embeddings": True})
    assert drafted.nearest == {"embed_tokens.weight": "model.embed_tokens.weight"}
    assert drafted.unexplained == ["embed_tokens.weight"]


def with_one_change(array):
    array = array.copy()
    array.flat[array.size // 3] *= 2
    return array


NO_RULE = {
    "one-changed-element": with_one_change,
    "one-zeroed-element": lambda array: np.where(array == array.max(), 0, array).astype(BFLOAT16),
    "a-slice-from-the-middle": lambda array: array[5:20],
    "repeated-heads": lambda array: (
        np.repeat(array.reshape(3, 8, 48), 2, 0).reshape(-1, 48) * 2 ** np.arange(48).astype(BFLOAT16)
    ),
    "some-rows-interleaved": lambda array: np.concatenate([interleaved(array[:8], 1), array[8:], array[:3]]),
    "rows-by-their-norms": lambda array: array[np.argsort(np.abs(array.astype(np.float32)).sum(1))],
    "rounded-twice": lambda array: array.astype(ml_dtypes.float8_e4m3fn).astype(BFLOAT16),
    "arithmetic": lambda array: np.exp(array),
    "new": lambda array: weights({"other": array.shape})["other"],
}


@pytest.mark.parametrize("name", NO_RULE)
def test_what_no_rule_makes_is_unexplained_and_the_rest_is_exact(name):
    source = weights(llama_shapes())
    target = as_meta(changed(r"1\.self_attn\.v_proj", NO_RULE[name])(source))
    drafted = restride.draft(source, target, CONFIG)
    assert drafted.unexplained == ["layers.1.attention.wv.weight"]
    del target["layers.1.attention.wv.weight"]
    assert_same(restride.convert(source, recipe=drafted.recipe, config=CONFIG), target)


def test_the_nearest_source_of_an_unexplained_tensor_is_named():
    source = weights(llama_shapes())
    drafted = restride.draft(source, changed(r"1\.attention\.wq", with_one_change)(as_meta(source)))
    assert drafted.nearest == {"layers.1.attention.wq.weight": "model.layers.1.self_attn.q_proj.weight"}


@pytest.mark.parametrize("kind", ["uniform", "ternary", "booleans"])
def test_nothing_of_an_unrelated_model_is_claimed(kind):
    source, target = (changed("", VALUES[kind])(weights(llama_shapes(biases=True), seed)) for seed in (1, 2))
    drafted = restride.draft(source, target)
    assert drafted.unexplained == list(target)
    assert restride.convert(source, recipe=drafted.recipe) == {}


def test_scalars_and_empty_tensors_are_renamed():
    source = {"a.steps": np.array(7), "a.mask": np.zeros((0, 4), np.float32), "a.gain": np.array(0.3, np.float32)}
    target = renamed("^a", "b")(source)
    assert_same(restride.convert(source, recipe=restride.draft(source, target).recipe), target)


def test_a_cast_that_overflowed_is_said_to():
    source = {"w": np.array([1, 2.5, 1e9, -3, 0.25], np.float32)}
    with np.errstate(over="ignore"):
        drafted = restride.draft(source, {"w": source["w"].astype(np.float16)})
    assert drafted.recipe == {"dtype": "float16", "overflow": "ieee"}


@pytest.mark.parametrize(
    "name",
    [
        'quo"te\\',
        "line\nbreak\x1b[0m",
        "bra{ce}s",
        "st*r",
        "whi?",
        "größe",
        "a..b",
        "007",
        ".x.",
        "a\0b",
    ],
)
def test_odd_names_stay_text(name):
    array, other = weights({"a": (6, 8), "b": (6, 8)}).values()
    for source, target in (
        ({name: array, "z": other}, {"w": array.T.copy(), "z": other}),
        ({"w": array, "z": other}, {name: array.T.copy(), "z": other}),
    ):
        drafted = restride.draft(source, target)
        assert all(line.isprintable() for line in drafted.text.split("\n"))
        assert set(drafted.unexplained) <= {name} and (not drafted.unexplained or "{" in name or "*" in name)
        expected = {key: own for key, own in target.items() if key not in drafted.unexplained}
        assert_same(restride.convert(source, recipe=drafted.recipe), expected)


def test_a_converted_file_is_drafted_back_to_its_original(tmp_path):
    source = weights(llama_shapes())
    restride.prepare(source, tmp_path / "meta.safetensors", recipe=restride.draft(source, as_meta(source)).recipe)
    drafted = restride.draft(tmp_path / "meta.safetensors", source)
    assert_same(restride.convert(tmp_path / "meta.safetensors", recipe=drafted.recipe), source)


def test_each_client_drafts_alike(client):
    source = weights(llama_shapes())
    assert client.draft(source, as_meta(source), CONFIG) == restride.draft(source, as_meta(source), CONFIG)


def test_the_async_client_has_both_calls():
    async def run(source):
        async with restride.connect_async() as client:
            return await client.draft(source, as_meta(source)), await client.diff(source, source)

    drafted, compared = asyncio.run(run(weights(llama_shapes())))
    assert drafted.unexplained == [] and compared.equal


def test_the_command_prints_the_recipe_and_fails_only_if_something_is_unexplained(run_cli, tmp_path):
    source = weights(llama_shapes(), dtype=np.float32)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file(source, original := tmp_path / "model.safetensors")
    for target, status in (source, 0), (as_meta(source), 0), (changed("^norm", with_one_change)(as_meta(source)), 1):
        safetensors.numpy.save_file(target, tmp_path / "target.st")
        outcome = run_cli("draft", original, tmp_path / "target.st")
        assert outcome.exit_code == status
        assert (
            outcome.stderr
            == ["", "The recipe does not make 1 tensor:\n  norm.weight, nearest model.norm.weight\n"][status]
        )
        (tmp_path / "recipe.toml").write_text(outcome.stdout)
        made = restride.convert(original, recipe=tmp_path / "recipe.toml")
        assert_same(made, {name: array for name, array in target.items() if not (status and name == "norm.weight")})
