"""A rule's scale, shift and fold, and a recipe's from_like, against NumPy and torch."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

import restride
from tests.refusals import refused

RANDOM = np.random.default_rng(20)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def one_rule(**rule):
    return {"rule": [{"match": "w", **rule}]}


def assert_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("source", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("target", ["float32", "bfloat16"])
def test_scale_and_shift_are_computed_in_float32_and_rounded_once(client, source, target):
    w = normal(37, 19, dtype=source)
    result = client.convert({"w": w}, recipe=one_rule(scale=1.7, shift=-0.3), dtype=target)
    assert_bits(result["w"], (w.astype(np.float32) * np.float32(1.7) + np.float32(-0.3)).astype(target))


def test_arithmetic_goes_with_a_transpose_of_many_slabs_and_leaves_padding_zero(embedded):
    w = normal(3001, 1500)
    rule = one_rule(shift=1, resize={"O": 3008}, to="IO", **{"from": "OI"})
    assert_bits(embedded.convert({"w": w}, recipe=rule)["w"], np.pad(w + 1, [(0, 7), (0, 0)]).T.copy())


def test_a_strided_source_and_a_scalar_are_scaled(embedded):
    model = {"w": normal(8, 6).T[::2], "s": np.array(3, np.float32)}
    result = embedded.convert(model, recipe={"rule": [{"match": "*", "scale": 2}]})
    assert_bits(result["w"], model["w"] * 2)
    assert result["s"] == 6


@pytest.mark.parametrize(
    ("text", "value"), [("sqrt(size)", 8), ("1 / sqrt(size) * 2", 0.25), ("-1e-1 * inner.rate", -0.05), ("size/4", 16)]
)
def test_a_scale_may_come_from_the_config(embedded, text, value):
    config = {"size": 64, "inner": {"rate": 0.5}}
    result = embedded.convert({"w": np.ones(2, np.float32)}, recipe=one_rule(scale=text), config=config)
    assert result["w"].tolist() == [np.float32(value)] * 2


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        ("sqrt(sise)", "UNKNOWN_CONFIG_KEY"),
        ("1 / 0", "INVALID_RECIPE"),
        ("sqrt(-4)", "INVALID_RECIPE"),
        ("name", "INVALID_RECIPE"),
        (True, "INVALID_RECIPE"),
        (float("nan"), "INVALID_RECIPE"),
    ],
)
def test_a_scale_that_is_no_number_is_refused(embedded, scale, reason):
    with refused(reason, "scale"):
        embedded.convert({"w": normal(2)}, recipe=one_rule(scale=scale), config={"size": 4, "name": "x"})


def test_a_result_that_overflows_is_refused(embedded):
    with refused("CAST_OVERFLOW", "w"):
        embedded.convert({"w": np.full(2, 6e4, np.float16)}, recipe=one_rule(scale=2))
    with refused("CAST_OVERFLOW", "w"):
        embedded.convert({"w": np.full(2, 3e38, np.float32)}, recipe=one_rule(scale=2))


def test_integers_and_codes_are_not_scaled(embedded):
    with refused("UNSUPPORTED_CAST", "w"):
        embedded.convert({"w": np.arange(3)}, recipe=one_rule(scale=2))
    layer = {"a.weight": np.ones((16, 16), "float8_e4m3fn"), "a.weight_scale": normal(16, 1)}
    with refused("UNSUPPORTED_CAST", "a.weight", "dequantize"):
        embedded.convert(layer, recipe={"rule": [{"match": "a.weight", "shift": 1}]})


def test_a_model_is_scaled_into_itself(embedded):
    model = {"w": normal(64, 64)}
    expected = model["w"].T * 2
    embedded.convert(model, recipe=one_rule(scale=2, to="IO", **{"from": "OI"}), into=model)
    np.testing.assert_array_equal(model["w"], expected)


EMBEDDING = "model.embed_tokens.weight"
COPY_HEAD = {"match": EMBEDDING, "rename": "lm_head.weight", "keep": True}
SCALE = {"match": EMBEDDING, "scale": "sqrt(hidden_size)"}
TIED = {"hidden_size": 24, "tie_word_embeddings": True}


@pytest.mark.parametrize("config", [TIED, {"hidden_size": 24, "architectures": ["GemmaForCausalLM"]}])
def test_an_embedding_is_not_scaled_while_the_head_is_tied_to_it(embedded, config):
    with refused("INVALID_RECIPE", EMBEDDING, "keep = true"):
        embedded.convert({EMBEDDING: normal(9, 24)}, recipe={"rule": [SCALE]}, config=config)


def test_a_folder_whose_config_would_still_tie_the_head_is_refused(embedded, tmp_path):
    with refused("REQUIREMENT_NOT_MET", "tie_word_embeddings"):
        embedded.prepare({EMBEDDING: normal(9, 24)}, tmp_path / "out", recipe={"rule": [COPY_HEAD, SCALE]}, config=TIED)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_reverse_takes_a_tied_table_from_its_exact_copy_and_checks_the_scaled_one(embedded, dtype):
    model = {EMBEDDING: normal(500, 24, dtype=dtype), "norm.weight": normal(24, dtype=dtype)}
    options = {"recipe": {"rule": [COPY_HEAD, SCALE, {"match": "norm.weight", "shift": 1}]}, "config": TIED}
    forwards = embedded.convert(model, **options)
    assert_bits(forwards["lm_head.weight"], model[EMBEDDING])
    back = embedded.convert(forwards, reverse=True, like=model, **options)
    assert_bits(back[EMBEDDING], model[EMBEDDING])
    assert_bits(back["norm.weight"], (forwards["norm.weight"].astype(np.float32) - 1).astype(dtype))
    forwards[EMBEDDING][3, 3] += 1
    with refused("REPLICAS_DIFFER", "lm_head.weight"):
        embedded.convert(forwards, reverse=True, like=model, **options)


def test_a_file_with_arithmetic_goes_back_only_by_its_own_recipe(embedded, tmp_path):
    model, path = {"w": normal(4)}, tmp_path / "shifted.safetensors"
    embedded.prepare(model, path, recipe=one_rule(shift=1))
    restride.verify(path)
    with refused("NOT_REVERSIBLE", "arithmetic", "reverse"):
        embedded.restore(path, tmp_path / "restored.safetensors")
    with refused("TARGET_MISMATCH", "another recipe"):
        embedded.convert(path, reverse=True, like=model, recipe=one_rule(shift=2))
    back = embedded.convert(path, reverse=True, like=model, recipe=one_rule(shift=1))
    np.testing.assert_allclose(back["w"], model["w"], atol=2e-7)


def test_a_pack_takes_no_arithmetic(client):
    with refused("INVALID_RECIPE", "convert"):
        client.pack({"w": normal(4)}, recipe=one_rule(shift=1))


FOLD = {"match": ["*.weight_g", "*.weight_v"], "rename": "*.weight", "fold": "weight_norm"}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("match", [FOLD["match"], FOLD["match"][::-1]])
def test_weight_norm_folds_to_the_weight_that_torch_computes(embedded, dim, match):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.utils.weight_norm(torch.nn.Conv1d(5, 7, 3), dim=dim)
    layer.weight_g.data *= torch.rand_like(layer.weight_g) + 1
    layer(torch.zeros(1, 5, 9))
    model, recipe = torch.nn.ModuleDict({"conv": layer}).state_dict(), {"rule": [FOLD | {"match": match}]}
    result = embedded.convert(model, recipe=recipe)
    assert list(result) == ["conv.bias", "conv.weight"]
    torch.testing.assert_close(result["conv.weight"], layer.weight.detach(), rtol=4e-7, atol=0)
    for_mlx = embedded.convert(model, recipe=recipe, preset="mlx")
    assert torch.equal(for_mlx["conv.weight"], result["conv.weight"].permute(0, 2, 1))


def test_the_other_keys_of_a_fold_act_on_its_result(client):
    g, v = normal(6, 1), normal(6, 4)
    rule = FOLD | {"from": "OI", "to": "IO", "shard": "I", "scale": 2}
    result = client.convert({"a.weight_g": g, "a.weight_v": v}, recipe={"rule": [rule]}, shard=(1, 2))
    np.testing.assert_allclose(result["a.weight"], (2 * g * v / np.linalg.norm(v, axis=1, keepdims=True)).T[2:], 1e-6)


def test_a_fold_that_cannot_be_done_is_refused(embedded):
    recipe, v = {"rule": [FOLD]}, normal(6, 4)
    with refused("SHAPE_MISMATCH", "a.weight_g"):
        embedded.convert({"a.weight_g": normal(5, 1), "a.weight_v": v}, recipe=recipe)
    with refused("MISSING_PART", "a.weight_g"):
        embedded.convert({"a.weight_v": v}, recipe=recipe)
    with refused("NOT_FINITE", "a.weight_v"):
        embedded.convert({"a.weight_g": normal(6, 1), "a.weight_v": v * 0}, recipe=recipe)
    with refused("NOT_REVERSIBLE", "fold"):
        embedded.convert({"a.weight": v}, recipe=recipe, reverse=True, like={"a.weight_v": v})


FROM_LIKE = {"from_like": ["*.mask", "absent"], "dtype": "float16"}


@pytest.fixture
def target():
    return {"w": np.zeros(3, np.float16), "attn.mask": np.tril(np.ones((4, 4), np.float32))}


def test_from_like_copies_what_only_the_target_has(embedded, target, tmp_path):
    model = {"w": np.arange(3, dtype=np.float16)}
    result = embedded.convert(model, recipe=FROM_LIKE, like=target)
    assert_bits(result["attn.mask"], target["attn.mask"])
    assert not np.shares_memory(result["attn.mask"], target["attn.mask"])
    embedded.prepare(model, path := tmp_path / "out.safetensors", recipe=FROM_LIKE, like=target, alignment=64)
    assert_bits(restride.load(path)["attn.mask"], target["attn.mask"])
    embedded.restore(path, tmp_path / "restored.safetensors")
    assert list(restride.load(tmp_path / "restored.safetensors")) == ["w"]
    assert list(embedded.convert(path, reverse=True, like=model, recipe=FROM_LIKE)) == ["w"]


def test_from_like_leaves_the_tensors_of_into_alone(embedded, target):
    embedded.convert({"w": np.ones(3)}, recipe=FROM_LIKE, into=target)
    assert (target["w"].sum(), target["attn.mask"].sum()) == (3, 10)
    with refused("TARGET_MISMATCH", "other"):
        embedded.convert({"w": np.ones(3)}, recipe=FROM_LIKE, into=target | {"other": np.ones(1)})


def test_the_store_computes_arithmetic_and_the_reader_adds_from_like(target, tmp_path):
    recipe = FROM_LIKE | one_rule(scale="factor")
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", {"w": np.ones(3, np.float32)}, config={"factor": 4})
        fetched = client.fetch("m", recipe=recipe, like=target)
        client.pull("m", tmp_path / "out", recipe=recipe, like=target)
        into = client.fetch("m", recipe=recipe, into={name: array.copy() for name, array in target.items()})
    for result in (fetched, into, restride.load(tmp_path / "out")):
        assert (result["w"].tolist(), result["attn.mask"].sum()) == ([4, 4, 4], 10)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"factor": 4}


@pytest.mark.parametrize("rule", [{"shift": 1}, {"rename": "fc.weight", "quantize": "int4"}])
def test_a_lone_file_whose_changed_tensors_are_all_computed_has_the_converted_config(embedded, rule, tmp_path):
    model, lone, source_config = {"w": normal(4, 128)}, tmp_path / "lone.safetensors", {"model_type": "gemma"}
    recipe = one_rule(**rule) | {"config": {"model_type": "llama"}}
    embedded.prepare(model, lone, config=source_config, recipe=recipe)
    embedded.prepare(lone, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"
    embedded.prepare(model, lone, config=source_config, recipe=recipe | {"require": {"model_type": ["other"]}})
    with refused("REQUIREMENT_NOT_MET", "no config fits"):
        embedded.prepare(lone, tmp_path / "unfit")
