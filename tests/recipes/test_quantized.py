"""A quantized layer moves as a whole, or the job stops."""

import os
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import restride
from tests.recipes.plans import packed, printed_rules, refusal
from tests.refusals import refused

os.environ["KERAS_BACKEND"] = "jax"

FP8 = ml_dtypes.float8_e4m3fn
BF16 = ml_dtypes.bfloat16

# A layer of 256 inputs and 128 outputs, as each library saves it. The weight comes first.
WHOLE = {
    "bitsandbytes int8": {"weight": ("i1", 128, 256), "SCB": ("f4", 128), "weight_format": ("u1",)},
    "compressed-tensors FP8": {"weight": (FP8, 128, 256), "weight_scale": (BF16, 1), "input_scale": (BF16, 1)},
    "compressed-tensors FP8 blocks": {"weight": (FP8, 128, 256), "weight_scale": (BF16, 1, 2)},
    "compressed-tensors MXFP8": {"weight": (FP8, 128, 256), "weight_scale": ("u1", 128, 8)},
    "compressed-tensors W8A8": {"weight": ("i1", 128, 256), "weight_scale": (BF16, 128, 1)},
}
UNNAMED = {
    "quanto int8": {"weight._data": ("i1", 128, 256), "weight._scale": ("f4", 128, 1), "input_scale": ("f4",)},
    "torchao": {
        "_weight_qdata": ("i1", 128, 256),
        "_weight_scale": (BF16, 128, 8),
        "_weight_zero_point": ("i1", 128, 8),
    },
}
PACKED = {
    "AWQ": {"qweight": ("i4", 256, 16), "scales": ("f2", 4, 128), "qzeros": ("i4", 4, 16)},
    "GPTQ": {"qweight": ("i4", 32, 128), "scales": ("f2", 4, 128), "qzeros": ("i4", 4, 16), "g_idx": ("i4", 256)},
    "HQQ": {"W_q": ("u1", 256, 64), "scale": ("f4", 512, 1), "zero": ("f4", 512, 1), "shape": ("i8", 2)},
    "MLX": {"weight": ("u4", 128, 32), "scales": ("f4", 128, 4), "biases": ("f4", 128, 4)},
    "bitsandbytes NF4": {"weight": ("u1", 16384, 1), "weight.absmax": ("f4", 512), "weight.quant_map": ("f4", 16)},
    "bitsandbytes in floats": {
        "weight": (BF16, 8192, 1),
        "weight.absmax": ("f4", 512),
        "weight.quant_state.bitsandbytes__fp4": ("u1", 79),
    },
    "compressed-tensors NVFP4": {
        "weight_packed": ("u1", 128, 128),
        "weight_scale": (FP8, 128, 16),
        "weight_global_scale": ("f4", 1),
    },
    "compressed-tensors W4A16": {
        "weight_packed": ("i4", 128, 32),
        "weight_scale": (BF16, 128, 2),
        "weight_shape": ("i8", 2),
    },
    "quanto int4": {"weight._data._data": ("u1", 128, 128), "weight._scale": ("f4", 256, 1)},
    "unknown names": {"codes": ("u2", 128, 64), "steps": ("f2", 128, 2)},
    "two values in an int8": {"weight": ("i1", 64, 256), "scale": ("f2", 128, 2)},
}
ALL = WHOLE | UNNAMED | PACKED


def values(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(1, 15, shape).astype(dtype)


def layer(parts, module="attn.q_proj", seed=0):
    return {f"{module}.{name}": np.asarray(values(*spec, seed=seed)) for name, spec in parts.items()}


def dequantized(weight, scale):
    """Blocks are equal, or have 128 indices with a partial last one."""
    for axis, (length, count) in enumerate(zip(weight.shape, scale.shape, strict=True)):
        scale = np.repeat(scale, 128 if length % count else length // count, axis).take(range(length), axis)
    return weight.astype("f8") * scale.astype("f8")


def rules(*each):
    return {"rule": list(each)}


@pytest.mark.parametrize(
    ("dtype", "name", "shape"),
    [
        (FP8, "q_proj.scale_weight", (256, 1)),
        (FP8, "q_proj.scale", (2, 2)),
        (FP8, "q_proj.weight_scale_inv", (2, 2)),
        (FP8, "q_proj.weight_quantizer.amax", (256, 1)),
        (FP8, "q_proj.quantizer.state.scale", (2, 2)),
        (FP8, "q_proj_scale", (2, 2)),
        ("i1", "q_proj.alpha", (256, 4)),
        ("i1", "q_proj.offset_bias", (256, 4)),
        (ml_dtypes.float8_e5m2, "q_proj.xyz", (1, 256)),
    ],
)
@pytest.mark.parametrize("config", [None, {"model_type": "llama"}])
def test_scales_move_with_their_weight_whatever_their_name(embedded, dtype, name, shape, config):
    weight, scale = values(dtype, 256, 256), values("f4", *shape)
    model = {"attn.q_proj.weight": weight, f"attn.{name}": scale, "norm.weight": values("f4", 256)}
    new_weight, new_scale, _ = embedded.convert(model, preset="flax", config=config).values()
    np.testing.assert_array_equal(dequantized(new_weight, new_scale), dequantized(weight, scale).T)


def test_a_convolutions_scales_keep_its_axes(embedded):
    weight, scale = values("i1", 8, 4, 3, 3), values("f4", 8, 1, 1, 1)
    result = packed(embedded, {"conv.weight": weight, "conv.step": scale}, preset="flax")
    np.testing.assert_array_equal(dequantized(*result.values()), dequantized(weight, scale).transpose(2, 3, 1, 0))


@pytest.mark.parametrize("library", [*WHOLE, *UNNAMED])
def test_each_librarys_unpacked_layer_is_transposed_as_a_whole(embedded, library):
    model, recipe = layer(ALL[library]), None
    if library in UNNAMED:
        message = refusal("ROLE_UNDECIDED", embedded.convert, model, preset="flax")
        recipe = rules(*printed_rules(message, role="dense"))
    for name, result in embedded.convert(model, preset="flax", recipe=recipe).items():
        np.testing.assert_array_equal(result, model[name].T)


@pytest.mark.parametrize("library", PACKED)
def test_packed_words_are_never_offered_as_dense(embedded, library):
    model = layer(PACKED[library])
    message = refusal("ROLE_UNDECIDED", embedded.convert, model, preset="flax")
    assert "quantized layer" in message
    assert "dense" not in message
    for name, result in embedded.convert(
        model, preset="flax", recipe=rules(*printed_rules(message, role="other"))
    ).items():
        np.testing.assert_array_equal(result, model[name])


@pytest.mark.parametrize("shape", [(512, 1), (7, 3), (128, 2, 1), (100,)])
@pytest.mark.parametrize("recipe", [None, rules({"match": "*.weight", "role": "dense"})])
def test_scales_that_fit_no_axes_stop_the_job(embedded, shape, recipe):
    with refused("ROLE_UNDECIDED", "quantized layer"):
        embedded.convert(layer({"weight": ("i1", 128, 256), "scale": ("f4", *shape)}), preset="flax", recipe=recipe)


@pytest.mark.parametrize("library", ALL)
def test_no_cast_touches_a_quantized_layer(embedded, library):
    model = layer(ALL[library] | {"bias": ("f4", 128)}) | {"attn.norm.weight": values("f4", 8)}
    dtypes = [each.dtype for each in embedded.convert(model, dtype="float64").values()]
    assert dtypes == [np.float64 if "norm" in name else each.dtype for name, each in model.items()]
    with refused("UNSUPPORTED_CAST", weight := next(iter(model))):
        embedded.convert(model, recipe=rules({"match": weight, "dtype": "float32"}))


@pytest.mark.parametrize("dtype", ["i4", "u2", "u1", "i1", FP8])
def test_tables_that_only_lie_side_by_side_are_no_quantized_layer(embedded, dtype):
    model = {"a.in0": values(dtype, 2, 1), "a.in1": values(dtype, 6, 1), "a.gain": values("f4", 3, 5)}
    join = {"match": ["a.in0", "a.in1"], "rename": "out", "from": "OI", "join": "O", "shard": "O"}
    result = embedded.convert(model, recipe=rules(join), shard=(1, 2), dtype="float16")
    np.testing.assert_array_equal(result["out"], np.concatenate([model["a.in0"][1:], model["a.in1"][3:]]))
    assert result["a.gain"].dtype == np.float16


STEPS = [
    {"to": "OI"},
    {"to": "IO"},
    {"shard": "O"},
    {"shard": "I"},
    {"shard": "O", "to": "IO"},
    {"from": "(GO)I", "sizes": {"G": 2}, "shard": "O"},
    {"from": "(GO)I", "sizes": {"G": 2}, "order": {"G": [1, 0]}},
    {"from": "(GO)I", "sizes": {"G": 4}, "order": {"G": [0, 2, 1, 3]}},
    {"from": "(GO)I", "sizes": {"G": 4}, "order": {"G": [0, 1, 3, 2]}},
    {"from": "(GHO)I", "to": "(HGO)I", "sizes": {"G": 2, "H": 2}},
    {"from": "O(GI)", "sizes": {"G": 2}, "order": {"G": [1, 0]}},
]


@pytest.mark.parametrize(("steps", "own_steps"), list(product(STEPS, [*STEPS, None])))
def test_two_rules_are_accepted_if_and_only_if_the_layer_keeps_its_values(embedded, steps, own_steps):
    weight, scale = values("i1", 32, 32), np.arange(1.0, 17).reshape(4, 4)

    def converted(array, keys):
        return embedded.convert({"w": array} | other, recipe=rules(*rule("w", keys), divided), shard=(1, 2))["w"]

    def rule(name, keys):
        return [{"match": name, "from": "OI"} | keys] if keys else []

    # A shard must divide some tensor, whatever the steps are.
    other, divided = {"z.bias": np.ones(2)}, {"match": "z.bias", "from": "O", "shard": "O"}
    expected = converted(dequantized(weight, scale), steps)
    new_weight, new_scale = converted(weight, steps), converted(scale, own_steps)
    is_right = np.array_equal(dequantized(new_weight, new_scale), expected)
    # A kernel may want its scales in another layout than its weight, and two rules can say so.
    is_chosen = steps in STEPS[:2] and own_steps in (*STEPS[:2], STEPS[9])
    recipe = rules(*rule("p.weight", steps), *rule("p.scale", own_steps), divided)
    if is_right or is_chosen:
        result = embedded.convert({"p.weight": weight, "p.scale": scale} | other, recipe=recipe, shard=(1, 2))
        np.testing.assert_array_equal(result["p.scale"], new_scale)
    else:
        with refused("QUANTIZED_LAYER_CUT", "rule", "p.weight", "p.scale"):
            embedded.convert({"p.weight": weight, "p.scale": scale} | other, recipe=recipe, shard=(1, 2))


def join(part, order="qk", **keys):
    return {"match": [f"{each}.{part}" for each in order], "rename": f"all.{part}", "from": "OI", "join": "O"} | keys


def two_layers(q_rows, k_rows, scale_shape):
    parts = [{"weight": (FP8, rows, 256), "scale": ("f4", *scale_shape(rows))} for rows in (q_rows, k_rows)]
    return layer(parts[0], "q") | layer(parts[1], "k", seed=1)


def in_blocks(rows):
    return -(-rows // 128), 2


@pytest.mark.parametrize(("q_rows", "k_rows"), [(256, 128), (256, 256), (384, 320), (256, 64)])
def test_a_join_keeps_each_blocks_scale_and_a_split_undoes_it(embedded, q_rows, k_rows):
    model, recipe = two_layers(q_rows, k_rows, in_blocks), rules(join("weight"), join("scale"))
    result = embedded.convert(model, recipe=recipe)
    expected = [dequantized(model[f"{each}.weight"], model[f"{each}.scale"]) for each in "qk"]
    np.testing.assert_array_equal(dequantized(*result.values()), np.concatenate(expected))

    def split(part, order="qk"):
        parts = [len(model[f"{each}.{part}"]) for each in "qk"]
        names = [f"{each}.{part}" for each in order]
        return {"match": f"all.{part}", "rename": names, "from": "OI", "split": "O", "parts": parts}

    for name, array in embedded.convert(result, recipe=rules(split("weight"), split("scale"))).items():
        np.testing.assert_array_equal(array, model[name])
    with refused("QUANTIZED_LAYER_CUT", "all.scale"):
        embedded.convert(result, recipe=rules(split("weight"), split("scale", "kq")))


@pytest.mark.parametrize("scale_shape", [in_blocks, lambda _: (1,)])
@pytest.mark.parametrize("others", [[], [join("weight"), {"match": "q.scale", "rename": "all.scale"}]])
def test_codes_are_never_kept_without_their_scales(embedded, scale_shape, others):
    recipe = rules(*others, {"match": "k.scale", "drop": True})
    with refused("QUANTIZED_LAYER_CUT", "k.scale", "k.weight", "dequantize"):
        embedded.convert(two_layers(256, 64, scale_shape), recipe=recipe, dry_run=True)


@pytest.mark.parametrize(
    ("model", "others", "words"),
    [
        (two_layers(256, 256, in_blocks), [], "q.scale"),
        (two_layers(256, 256, in_blocks), [join("scale", "kq")], "q.scale"),
        (two_layers(256, 256, in_blocks), [join("scale", join="I")], "q.scale"),
        (two_layers(320, 256, in_blocks), [join("scale")], "128"),
        (two_layers(256, 256, lambda rows: (rows,)), [], "q.scale"),
        (two_layers(256, 256, lambda _: ()), [], "dequantize"),
        (layer({"weight": (FP8, 8, 8), "scale": ("f4", 8, 1)}, "q") | layer({"weight": (FP8, 8, 8)}, "k"), [], "k.w"),
    ],
)
def test_a_join_that_would_lose_track_of_the_scales_is_refused(embedded, model, others, words):
    with refused("QUANTIZED_LAYER_CUT", "rule 1", words):
        embedded.convert(model, recipe=rules(join("weight"), *others), dry_run=True)


def test_single_scales_are_joined_into_one_for_each_part(embedded):
    model = two_layers(256, 128, lambda _: (1,))
    result = embedded.convert(model, recipe=rules(join("weight"), join("scale", **{"from": "O"})))
    assert result["all.scale"].tolist() == [model["q.scale"][0], model["k.scale"][0]]


@pytest.mark.parametrize("library", ALL)
def test_experts_are_stacked_with_all_their_parts_or_not_at_all(embedded, library):
    model = {name: array for n in range(3) for name, array in layer(ALL[library], f"moe.{n}.fc", n).items()}
    stacks = [{"match": f"moe.{{E}}.fc.{part}", "rename": f"moe.{part}", "stack": "E"} for part in ALL[library]]
    result = embedded.convert(model, recipe=rules(*stacks))
    for part in ALL[library]:
        np.testing.assert_array_equal(result[f"moe.{part}"], [model[f"moe.{n}.fc.{part}"] for n in range(3)])
    with refused("QUANTIZED_LAYER_CUT", "rule 1"):
        embedded.convert(model, recipe=rules(*stacks[:-1]))


def test_experts_are_unstacked_with_their_scales(embedded):
    model = {"moe.up_blocks": values("u1", 12, 8, 4, 16), "moe.up_scales": values("u1", 12, 8, 4)}
    both = {"match": "moe.up_{part}", "rename": "moe.{E}.{part}", "unstack": "E"}
    np.testing.assert_array_equal(
        embedded.convert(model, recipe=rules(both))["moe.11.scales"], model["moe.up_scales"][11]
    )
    with refused("QUANTIZED_LAYER_CUT", "moe.up_scales"):
        embedded.convert(model, recipe=rules({"match": "moe.up_blocks", "rename": "moe.{E}.blocks", "unstack": "E"}))


def test_a_vector_beside_a_square_weight_needs_a_rule_that_tells_its_axis(embedded):
    model = layer({"weight": ("i1", 8, 8), "SCB": ("f4", 8)}, "p")

    def scales(letter, *own):
        recipe = rules(
            {"match": "p.weight", "from": "OI", "shard": letter}, *({"match": "p.SCB"} | each for each in own)
        )
        return embedded.convert(model, recipe=recipe, shard=(1, 2))["p.SCB"].tolist()

    assert scales("O", {"from": "O", "shard": "O"}) == model["p.SCB"][4:].tolist()
    assert scales("I", {"role": "other"}) == model["p.SCB"].tolist()
    for arguments in (["O"], ["I"], ["O", {"from": "O", "to": "O"}], ["I", {"from": "O", "shard": "O"}]):
        with refused("QUANTIZED_LAYER_CUT", "p.SCB"):
            scales(*arguments)


@pytest.mark.parametrize(
    ("library", "letter", "world", "others", "words"),
    [
        ("AWQ", "O", 2, [], None),
        ("AWQ", "I", 4, [], None),
        ("GPTQ", "O", 16, [], None),
        ("GPTQ", "I", 2, [{"match": "*.g_idx", "drop": True}], None),
        ("GPTQ", "O", 32, [], "packed word"),
        ("GPTQ", "I", 8, [], "packed word"),
        ("GPTQ", "I", 2, [], "g_idx"),
        ("GPTQ", "I", 2, [{"match": "*.g_idx", "from": "I", "shard": "I"}], "group numbers"),
    ],
)
def test_packed_words_are_sharded_between_words_and_groups(embedded, library, letter, world, others, words):
    model = layer(PACKED[library], "p")
    shards = [{"match": f"p.{part}", "from": "IO", "shard": letter} for part in ("qweight", "scales", "qzeros")]
    options = {"recipe": rules(*shards, *others), "shard": (1, world)}
    if words:
        with refused("QUANTIZED_LAYER_CUT", words):
            embedded.convert(model, **options)
    else:
        expected = np.split(model["p.qzeros"], world, "IO".index(letter))[1]
        np.testing.assert_array_equal(embedded.convert(model, **options)["p.qzeros"], expected)


@pytest.mark.parametrize("library", ["HQQ", "bitsandbytes NF4", "compressed-tensors W4A16", "quanto int4"])
def test_a_layer_whose_parts_fit_no_axes_is_not_cut(embedded, library):
    model = layer(PACKED[library])
    shards = [{"match": name, "from": "OI", "shard": "O"} for name, array in model.items() if array.ndim == 2]
    with refused("QUANTIZED_LAYER_CUT"):
        embedded.convert(model, recipe=rules(*shards), shard=(0, 2))
    assert embedded.convert(model, recipe=rules(*shards)).keys() == model.keys()


def test_a_blocked_layout_keeps_its_vector_of_scales(embedded):
    model = layer({"weight": ("i1", 12, 4, 3, 3), "scale": ("f4", 12)}, "conv")
    result = embedded.convert(model, recipe=rules({"match": "*.weight", "from": "OIHW", "to": "OIHW8o"}))
    np.testing.assert_array_equal(result["conv.scale"], model["conv.scale"])
    with refused("QUANTIZED_LAYER_CUT", "conv.scale"):
        embedded.convert(model, recipe=rules({"match": "*.weight", "from": "OIHW", "to": "OIHW", "flip": ["O"]}))


@pytest.mark.parametrize(("mode", "letter"), list(product(["affine", "mxfp4", "mxfp8"], "OI")))
def test_mlx_computes_the_same_from_joined_shards_of_its_own_layers(embedded, tmp_path, mode, letter):
    import mlx.core as mx
    import mlx.nn

    model = mlx.nn.Module()
    model.q, model.k = mlx.nn.Linear(128, 16, bias=False), mlx.nn.Linear(128, 8, bias=False)
    mlx.nn.quantize(model, mode=mode)
    model.save_weights(str(tmp_path / "model.safetensors"))
    recipe = rules(*(join(part, shard=letter) for part in model.q.parameters()))
    share = embedded.convert(tmp_path / "model.safetensors", recipe=recipe, shard=(1, 2), framework="mlx")
    fused = mlx.nn.QuantizedLinear(*((128, 12) if letter == "O" else (64, 24)), bias=False, mode=mode)
    fused.load_weights([(name.removeprefix("all."), array) for name, array in share.items()], strict=True)
    x = mx.eye(128)
    if letter == "O":
        found, expected = fused(x), mx.concatenate([model.q(x)[:, 8:], model.k(x)[:, 4:]], 1)
    else:
        found, expected = fused(mx.eye(64)), mx.concatenate([model.q(x), model.k(x)], 1)[64:]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_keras_int8_layer_is_transposed_and_its_int4_layer_stops(embedded, tmp_path):
    import keras
    from safetensors.numpy import save_file

    def saved(mode):
        dense = keras.layers.Dense(16, name="fc")
        dense.build((1, 256))
        dense.quantize(mode)
        save_file({each.path: each.numpy() for each in dense.weights}, tmp_path / mode, {"format": "tf"})
        return dense

    dense, _ = saved("int8"), saved("int4")
    result = embedded.convert(tmp_path / "int8", preset="mlx")
    expected = np.asarray(dense(np.eye(256, dtype="f4"))).T
    np.testing.assert_allclose(result["fc/kernel"] / result["fc/kernel_scale"][:, None], expected, atol=1e-5)
    with refused("ROLE_UNDECIDED", "pack several values"):
        embedded.convert(tmp_path / "int4", preset="mlx")


def test_a_tensor_that_carries_its_scales_needs_no_siblings(embedded):
    quantization = restride.Quantization(scale=[0.5], zero_point=[3])
    result = embedded.convert(
        {"fc.weight": restride.Tensor(values("u1", 4, 6), quantization=quantization)}, preset="flax"
    )
    np.testing.assert_array_equal(result["fc.weight"].array, values("u1", 4, 6).T)


def test_no_cast_touches_a_quantized_weight_in_reverse(embedded):
    model = layer(WHOLE["compressed-tensors FP8 blocks"])
    wide = {name: array.astype("f4") for name, array in model.items()}
    for source, into in ((wide, None), (model, wide)):
        with refused("UNSUPPORTED_CAST", "q_proj.weight"):
            embedded.convert(source, reverse=True, like=model, into=into)


@pytest.mark.parametrize("name", ["q_proj.scale", "q_proj.quantizer.step", "scales.q_proj"])
@pytest.mark.parametrize("shape", [(64, 1), (2, 4)])
def test_a_preset_asks_about_scales_outside_their_weights_module(embedded, name, shape):
    scales = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    model = {"q_proj.linear.weight": np.ones((64, 128), FP8), name: scales}
    with refused("ROLE_UNDECIDED", f'match = "{name}"', "q_proj.linear.weight", "dense if it holds such scales"):
        embedded.convert(model, preset="flax")
    for role, expected in ("dense", scales.T), ("other", scales):
        result = embedded.convert(model, preset="flax", recipe={"rule": [{"match": name, "role": role}]})
        assert result[name].tolist() == expected.tolist()
    assert embedded.convert(model, preset="mlx")[name].shape == shape


def test_a_model_that_was_only_cast_to_fp8_keeps_its_tables(embedded):
    tables = {"a.pos_embed": np.ones((16, 128), "f4"), "a.offsets": np.ones((5, 7), "f4")}
    result = embedded.convert({"a.fc.weight": np.ones((64, 128), FP8), **tables}, preset="flax")
    assert [each.shape for each in result.values()] == [(128, 64), (16, 128), (5, 7)]
