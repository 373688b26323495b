"""Each status of `diff`, for sources of every kind, and its command."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import restride
from tests.compare.models import BFLOAT16, CONFIG, as_initialized, assert_same, llama_shapes, weights
from tests.compare.test_draft import NO_RULE, SCRIPTS, as_meta, changed, fused_by_groups, stacked_experts

KEY, VALUE = (f"model.layers.1.self_attn.{kind}_proj.weight" for kind in "kv")
WIDE = CONFIG | {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 128}


def differing(result):
    return {name: (own.status, own.sources) for name, own in result.tensors.items() if own.status != "equal"}


def test_a_model_equals_itself_in_another_format_and_order(tmp_path):
    model = changed("lm_head", lambda array: np.where(array > 0.1, np.nan, array).astype(BFLOAT16))(
        weights(llama_shapes())
    )
    restride.prepare(model, tmp_path / "model.pt")
    result = restride.diff(dict(reversed(model.items())), tmp_path / "model.pt")
    assert result.equal and result.unused == []
    assert result.tensors == {name: restride.TensorDiff("equal", [name], 0, 0) for name in model}


def test_swapped_keys_and_values_are_derived_from_each_other():
    model = weights(llama_shapes())
    result = restride.diff(model, model | {KEY: model[VALUE], VALUE: model[KEY]})
    assert differing(result) == {KEY: ("derived", [VALUE]), VALUE: ("derived", [KEY])}
    assert not result.equal and result.unused == []


def test_swapped_norms_are_derived_although_they_are_close():
    model = changed("norm", lambda array: array + BFLOAT16.type(1))(weights(llama_shapes()))
    first, second = "model.norm.weight", "model.layers.0.input_layernorm.weight"
    result = restride.diff(model, model | {first: model[second], second: model[first]})
    assert differing(result) == {first: ("derived", [second]), second: ("derived", [first])}


def test_the_sources_of_a_join_are_in_the_order_of_their_places():
    model = weights(llama_shapes())
    result = restride.diff(model, fused_by_groups(model | {KEY: model[VALUE], VALUE: model[KEY]}))
    for n, kinds in enumerate(["qkv", "qvk", "qkv"]):
        tensor = result.tensors[f"model.layers.{n}.self_attn.qkv.weight"]
        assert (tensor.how, tensor.sources) == (
            "joined",
            [f"model.layers.{n}.self_attn.{own}_proj.weight" for own in kinds],
        )


def test_experts_in_another_order_are_derived():
    model = weights(llama_shapes(experts=5))
    first, second = (f"model.layers.1.mlp.experts.{e}.down_proj.weight" for e in (0, 3))
    result = restride.diff(model, stacked_experts(model | {first: model[second], second: model[first]}))
    tensor = result.tensors["model.layers.1.mlp.experts.down_weight"]
    assert [name.split(".")[5] for name in tensor.sources] == list("31204")


HOW = {
    "transposed": lambda array: array.T.copy(),
    "permuted": lambda array: array.reshape(4, 6, 48).transpose(1, 0, 2).copy(),
    "reshaped": lambda array: array.reshape(9, 128),
    "padded": lambda array: np.pad(array, [(0, 3), (2, 5)]),
    "cut": lambda array: array[5:20, :31],
    "flipped": lambda array: array[::-1].copy(),
    "reordered": NO_RULE["rows-by-their-norms"],
    "repeated": lambda array: np.concatenate([array, array]),
    "cast to float32": lambda array: array.astype(np.float32),
    "transposed, cast to float16": lambda array: array.T.astype(np.float16, "C"),
}


@pytest.mark.parametrize("how", HOW)
def test_the_report_says_how_a_tensor_was_derived(how):
    model = weights(llama_shapes())
    result = restride.diff(model, model | {VALUE: HOW[how](model[VALUE])})
    assert differing(result) == {VALUE: ("derived", [VALUE])}
    assert result.tensors[VALUE].how == how


@pytest.mark.parametrize(
    "change",
    [
        lambda array: np.repeat(array.reshape(3, 8, 48), 2, 0).reshape(-1, 48),
        lambda array: array[[*range(9), 10, 9, *range(11, 24)]],
        lambda array: np.random.default_rng(0).permutation(array, axis=1),
        NO_RULE["some-rows-interleaved"],
    ],
)
def test_copies_that_no_rule_can_say_are_derived_too(change):
    model = weights(llama_shapes())
    assert differing(restride.diff(model, model | {VALUE: change(model[VALUE])})) == {VALUE: ("derived", [VALUE])}


@pytest.mark.parametrize("prepared", [dict, as_initialized])
@pytest.mark.parametrize("name", ["as-meta", "fused-by-groups", "stacked-layers", "half-precision", "layers-from-one"])
def test_nothing_is_new_or_unused_after_a_port(name, prepared):
    model = prepared(weights(llama_shapes(biases=True)))
    result = restride.diff(model, SCRIPTS[name](model))
    assert {tensor.status for tensor in result.tensors.values()} <= {"equal", "derived"} and result.unused == []


CHANGES = {
    "one-element": NO_RULE["one-changed-element"],
    "one-zeroed-element": NO_RULE["one-zeroed-element"],
    "zeroed": np.zeros_like,
    "pruned-rows": lambda array: np.concatenate([array[:150], np.zeros_like(array[150:])]),
    "noise": lambda array: array + weights({"noise": array.shape}, dtype=array.dtype)["noise"] / array.dtype.type(8),
    "replaced": lambda array: weights({"noise": array.shape}, dtype=array.dtype)["noise"],
}


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_tensor_has_the_errors_that_float64_gives(name, dtype):
    model = weights({"w": (300, 500), "other": (300, 500)}, dtype=dtype) | {"zeros": np.zeros((300, 500), dtype)}
    after = CHANGES[name](model["w"]).astype(dtype)
    result, a, b = restride.diff(model, model | {"w": after}), model["w"].astype(float), after.astype(float)
    assert differing(result) == {"w": ("changed", ["w"])} and result.unused == []
    assert result.tensors["w"].max_error == pytest.approx(np.abs(b - a).max(), 1e-6)
    assert result.tensors["w"].relative_error == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), 1e-4)


@pytest.mark.parametrize(
    ("a", "b", "errors"),
    [
        ([1, 2, 3.0], [1, math.nan, 3], (math.nan, math.nan)),
        ([1, math.nan, 3], [1, 2, 3.0], (math.nan, math.nan)),
        ([3, math.nan, 4, math.inf], [3, math.nan, 5, math.inf], (1, 0.2)),
        ([1, 2, 3.0], [1, math.inf, 3], (math.inf, math.inf)),
        ([0, 0.0], [0, 2.0], (2, math.inf)),
        ([0.0, 1], [-0.0, 1], (0, 0)),
        (np.float32([3e30, 4e30]), np.float32([3e30, 5e30]), (1e30, 0.2)),
        (np.float32([3e-30, 4e-30]), np.float32([3e-30, 5e-30]), (1e-30, 0.2)),
        (np.float16([3, 4, math.inf]), np.float16([3, 4, 1]), (math.inf, math.inf)),
        ([2**62, 0], [2**62 + 1, 0], (1, 2.0**-62)),
        (np.uint8([3, 4]), np.uint8([3, 3]), (1, 0.2)),
        ([True, False], [True, True], (1, 1)),
        ([3j, 4], [3j, 4 + 1j], (1, 0.2)),
        ([3j, 4], [3j, 7 + 4j], (5, 1)),
        ([3j, 4], [0.0, 4], (3, 0.6)),
        ([math.nan, 1], [-math.nan, 1], (0, 0)),
        ([3.0, 4.5], [3, 4], (0.5, 0.5 / math.hypot(3, 4.5))),
        ([3.0, 4.0], [3, 5], (1, 0.2)),
    ],
)
def test_errors_of_unusual_values(a, b, errors):
    tensor = restride.diff({"w": np.array(a)}, {"w": np.array(b)}).tensors["w"]
    assert tensor.status == "changed"
    assert (tensor.max_error, tensor.relative_error) == pytest.approx(errors, rel=1e-6, abs=0, nan_ok=True)


@pytest.mark.parametrize("dtype", ["bool", "int64", "complex64", "complex128"])
def test_a_mask_of_floats_in_another_dtype_is_cast(dtype):
    mask = np.tri(6, dtype=np.float32)
    assert restride.diff({"w": mask}, {"w": mask.astype(dtype)}).tensors["w"].how == f"cast to {dtype}"


def test_a_join_is_cast_if_any_part_is():
    model = weights({"a": (6, 8)}, dtype=np.float32) | weights({"b": (6, 8)})
    joined = np.concatenate(list(model.values()), dtype=np.float32)
    assert restride.diff(model, {"ab": joined}).tensors["ab"].how == "joined, cast to float32"


def test_a_name_may_have_thousands_of_digits():
    model = weights({"w": (6, 8)})
    assert differing(restride.diff(model, {"9" * 5000: model["w"]})) == {"9" * 5000: ("derived", ["w"])}


def test_keys_choose_the_entries_of_checkpoints(run_cli, tmp_path):
    torch = pytest.importorskip("torch")
    weight, path = torch.from_numpy(weights({"w": (6, 8)}, dtype=np.float32)["w"]), tmp_path / "m.pt"
    torch.save({"model": {"fc.weight": weight}, "head": {"out.weight": weight.T.contiguous()}}, path)
    assert differing(restride.diff(path, path, key="model", target_key="head")) == {
        "out.weight": ("derived", ["fc.weight"])
    }
    assert restride.draft(path, path, key="head", target_key="model").recipe["names"] == {"out": "fc"}
    with pytest.raises(restride.InputError, match="--target-key"):
        restride.diff(path, path, key="model")
    for command in "diff", "draft":
        assert run_cli(command, path, path, "--key", "head", "--target-key", "head").exit_code == 0


def test_what_only_one_model_has_is_new_or_unused():
    model = weights(llama_shapes(biases=True))
    other = {name: array for name, array in model.items() if name != KEY} | weights({"gain": (2,), "extra": (24, 48)})
    result = restride.diff(model, other)
    assert differing(result) == {"gain": ("new", []), "extra": ("new", [])} and result.unused == [KEY]
    assert not restride.diff(model, {KEY: model[KEY]}).equal
    assert differing(restride.diff({}, {KEY: model[KEY]})) == {KEY: ("new", [])}


def test_one_changed_element_of_a_renamed_tensor_makes_it_new():
    model = weights(llama_shapes(biases=True))
    for name in "one-changed-element", "one-zeroed-element":
        result = restride.diff(model, as_meta(changed(r"1\.self_attn\.k", NO_RULE[name])(model)))
        assert [name for name, own in result.tensors.items() if own.status == "new"] == [
            "layers.1.attention.wk.weight",
            "layers.1.attention.wk.bias",
        ]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "model"
    restride.prepare(weights(llama_shapes(WIDE)), folder, config=WIDE | {"dtype": "bfloat16"})
    return folder


@pytest.mark.parametrize("format", ["fp8-row", "int4:32", "mlx8:32"])
def test_quantized_layers_are_decoded_and_a_recipe_to_their_plain_weights_dequantizes(wide, tmp_path, format):
    restride.prepare(wide, tmp_path / "small", quantize=format)
    original, plain = restride.convert(wide), restride.convert(tmp_path / "small", dequantize=True)
    result = restride.diff(wide, tmp_path / "small")
    assert result.tensors.keys() == original.keys() and result.tensors["model.norm.weight"].status == "equal"
    a, b = original[KEY].astype(float), plain[KEY].astype(float)
    assert result.tensors[KEY].relative_error == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), 1e-4)

    drafted = restride.draft(tmp_path / "small", as_meta(plain))
    assert drafted.unexplained == [] and drafted.recipe["dequantize"] is True


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8-row", None), ("mlx4:32", "float16"), ("int4:32", None), ("q8_0", None)]
)
def test_a_recipe_to_quantized_layers_quantizes_and_one_between_them_moves_their_codes(wide, tmp_path, format, dtype):
    def written(model, name):
        if format == "q8_0":
            return restride.convert(model, quantize=format)
        restride.prepare(model, tmp_path / name, quantize=format, dtype=dtype, config=WIDE)
        return tmp_path / name

    other = weights(llama_shapes(WIDE), 5)
    ported, other_ported = (written(fused_by_groups(own), str(id(own))) for own in (restride.convert(wide), other))
    for source, other_source in (wide, other), (written(wide, "small"), written(other, "other")):
        drafted = restride.draft(source, ported)
        assert ("quantize" in drafted.text) == (source is wide)
        # A table of a joined weight's shape is no copy of its parts' tables.
        assert drafted.unexplained == [
            name for name in restride.convert(ported) if source != wide and "qkv.weight_shape" in name
        ]
        expected = {
            name: own for name, own in restride.convert(other_ported).items() if name not in drafted.unexplained
        }
        assert_same(restride.convert(other_source, recipe=drafted.recipe, config=WIDE), expected)


def test_codes_whose_scales_changed_are_unexplained_with_them(wide, tmp_path):
    restride.prepare(wide, tmp_path / "small", quantize="fp8-row")
    target = changed(r"up_proj.weight_scale", np.exp)(restride.convert(tmp_path / "small"))
    restride.prepare(as_meta(target), tmp_path / "other", config=tmp_path / "small")
    drafted = restride.draft(tmp_path / "small", tmp_path / "other")
    assert set(drafted.unexplained) == {name for name in as_meta(target) if "up_proj" in name}
    expected = {name: array for name, array in as_meta(target).items() if "up_proj" not in name}
    assert_same(restride.convert(tmp_path / "small", recipe=drafted.recipe), expected)


def test_codes_under_names_that_no_format_has_are_moved_as_they_are(wide, tmp_path):
    restride.prepare(wide, tmp_path / "small", quantize="fp8-row")
    names = {"weight": "kernel", "weight_scale": "gain"}
    target = {
        name: array.copy() for name, array in restride.convert(tmp_path / "small", recipe={"names": names}).items()
    }
    assert restride.draft(tmp_path / "small", target).recipe == {"names": names}


def test_codes_that_no_config_explains_are_compared_only_with_other_codes(wide):
    codes = dict(restride.convert(wide, quantize="fp8-row").items())
    codes = {name: array.copy() for name, array in codes.items()}
    with pytest.raises(restride.InputError, match="no config states its format"):
        restride.diff(wide, codes)
    with pytest.warns(UserWarning, match="compared as they are stored"):
        assert restride.diff(codes, codes).equal
    with pytest.warns(UserWarning, match="compared as they are stored"):
        model = {"fc.weight": np.arange(24, dtype=np.int8).reshape(4, 6)}
        assert restride.diff(model, {"fc.kernel": model["fc.weight"].T}).tensors["fc.kernel"].how == "transposed"


@pytest.mark.parametrize("call", [restride.diff, restride.draft])
def test_memory_is_bounded_by_a_few_tensors(call, tmp_path):
    model = weights({f"layers.{n}.{kind}": (512, 512) for n in range(24) for kind in "qk"}, dtype=np.float32)
    safetensors.numpy.save_file(model, tmp_path / "a.st")
    fused = {f"{n}.qk": np.concatenate([model[f"layers.{n}.{kind}"] for kind in "qk"]).T.copy() for n in range(24)}
    safetensors.numpy.save_file(fused, tmp_path / "b.st")
    tracemalloc.start()
    try:
        call(tmp_path / "a.st", tmp_path / "b.st")
        assert tracemalloc.get_traced_memory()[1] < 8 * fused["0.qk"].nbytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def files(tmp_path):
    model = weights(llama_shapes(), dtype=np.float32)
    other = changed(r"[02]\.mlp\.up", lambda array: array * 1.25)(changed("embed", lambda array: array * 1.5)(model))
    other |= {KEY: model[VALUE], VALUE: model[KEY], "\x1b[2Jhead": model["lm_head.weight"] + 1}
    del other["lm_head.weight"]
    safetensors.numpy.save_file(model, tmp_path / "a.st")
    safetensors.numpy.save_file(other, tmp_path / "b.st")
    return tmp_path / "a.st", tmp_path / "b.st"


def test_the_command_folds_layers_and_puts_the_largest_error_first(run_cli, files, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    outcome = run_cli("diff", *files)
    rows = [line.split() for line in outcome.stdout.splitlines()]
    assert outcome.exit_code == 1
    assert [row[:4] for row in rows[1:3]] == [
        ["1", "model.embed_tokens.weight", "changed", "5.00e-01"],
        ["2", "model.layers.*.mlp.up_proj.weight", "changed", "2.50e-01"],
    ]
    assert rows[3:7] == [["1", r"\x1b[2Jhead", "new"], ["1", KEY, "derived"], ["from", VALUE], ["renamed"]]
    assert outcome.stdout.endswith("The models differ: 3 changed, 1 new, 2 derived, 24 equal, 1 unused.\n")
    assert run_cli("diff", files[0], files[0])[:2] == (0, "The models are equal: 30 tensors.\n")
    assert run_cli("diff", *files, "--all").stdout.count(" equal\n") == 24


def test_the_table_fits_a_narrow_terminal_and_cuts_no_name(run_cli, files, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    lines = run_cli("diff", *files).stdout.splitlines()
    assert max(map(len, lines)) <= 60 and KEY in " ".join(lines).split()


def test_the_command_prints_strict_json(run_cli, tmp_path):
    for name, value in ("a", 1), ("b", math.nan):
        safetensors.numpy.save_file({"w": np.float32([value, 2]), name: np.float32([3, 4, 5])}, tmp_path / f"{name}.st")
    outcome = run_cli("diff", tmp_path / "a.st", tmp_path / "b.st", "--json")
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout) == {
        "equal": False,
        "unused": [],
        "tensors": {
            "b": {"status": "derived", "sources": ["a"], "max_error": 0, "relative_error": 0, "how": "renamed"},
            "w": {"status": "changed", "sources": ["w"], "max_error": None, "relative_error": None, "how": ""},
        },
    }


def test_the_commands_read_published_versions(run_cli, files, wide, tmp_path, monkeypatch):
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "cache"))
    store = "--store", tmp_path / "store"
    restride.prepare(wide, tmp_path / "small", quantize="int4:32")
    for model in *files, tmp_path / "small", wide:
        assert run_cli("push", model, "policy", *store).exit_code == 0
    assert run_cli("diff", "policy@1", "policy@2", *store) == run_cli("diff", *files)
    assert run_cli("diff", "policy@4", "policy@3", *store) == run_cli("diff", wide, tmp_path / "small")
    assert run_cli("diff", "policy", wide, *store).exit_code == 0
    assert "MODEL_NOT_FOUND" in run_cli("diff", "policy@1", "policy@9", *store).stderr
    safetensors.numpy.save_file(as_meta(restride.convert(wide)), tmp_path / "meta.st")
    assert "num_attention_heads" in run_cli("draft", "policy@4", tmp_path / "meta.st", *store).stdout
