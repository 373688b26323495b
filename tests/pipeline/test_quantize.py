"""Which weights are encoded, and that every path gives the bytes of one call on the whole weight.

tests/kernel holds each encoder to its reference, and tests/ports the folders to their loaders.
"""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

import restride
from restride.cancellation import Cancellation
from restride.mapping.interfaces import EncodeCall
from restride.tensors import dtypes
from restride.tensors.spec import checked_spec
from restride.tensors.views import as_bytes
from restride.values.table import FORMATS, format_named
from tests.refusals import refused

RANDOM = np.random.default_rng(20)
CONFIG = {"model_type": "llama", "hidden_size": 128, "vocab_size": 384, "dtype": "bfloat16"}
IN_FOLDERS = [name for name in FORMATS if not name.startswith("q")]


def normal(*shape, dtype=bfloat16):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def llama(**shapes):
    """Other shapes, or further layers, are given by their names within a block."""
    usual = {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256), "norm": (128,)}
    usual = {f"self_attn.{letter}_proj": (128, 128) for letter in "qkvo"} | usual
    shapes = usual | {name.replace("__", "."): shape for name, shape in shapes.items()}
    model = {f"model.layers.0.{name}.weight": normal(*shape) for name, shape in shapes.items() if shape}
    return {"model.embed_tokens.weight": normal(384, 128), **model, "lm_head.weight": normal(384, 128)}


@pytest.fixture(scope="module")
def encoded(embedded):
    """Encodes each matrix of a weight in one call of the engine."""
    from restride_server.service.engine import NativeEngine

    def encode(name, weight, format_name):
        format, dtype, matrices = format_named(format_name), dtypes.from_numpy(weight.dtype), []
        for matrix in np.ascontiguousarray(weight).reshape(-1, *weight.shape[-2:]):
            specs = format.coded_specs(checked_spec(dtype, matrix.shape))
            matrices.append(arrays := [np.empty(spec.shape, spec.dtype.numpy) for spec in specs])
            call = EncodeCall(name, format.name, dtype, matrix.view(dtype.carrier), list(map(as_bytes, arrays)))
            NativeEngine(1 << 40, 1 << 40).encode([call], Cancellation())
        stacked = [np.stack(own).reshape(*weight.shape[:-2], *own[0].shape) for own in zip(*matrices, strict=True)]
        return dict(zip(format.names(name), [*stacked, np.array(weight.shape)], strict=False))

    return encode


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def taken(client, model, format="fp8-block", config=CONFIG, **options):
    manifest = client.convert(model, quantize=format, config=config, dry_run=True, **options)
    return {
        encoding.weight.name.removesuffix(".weight").removeprefix("model.layers.0.") for encoding in manifest.encodings
    }


LINEAR = {*(f"self_attn.{letter}_proj" for letter in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_of_many_slabs_is_encoded_as_if_it_were_whole(client, encoded, format):
    weight, bias = normal(2304, 2048), normal(2304)
    result = client.convert({"up.weight": weight, "up.bias": bias}, quantize=format)
    assert_same(result, encoded("up.weight", weight, format) | {"up.bias": bias})


@pytest.mark.parametrize("shape", [(3, 200, 300), (2, 2100, 2100), (5000, 1001)])
def test_a_rule_writes_short_last_blocks_in_each_matrix_of_a_stack(embedded, encoded, shape):
    weight = normal(*shape)
    result = embedded.convert({"w": weight}, recipe={"rule": [{"match": "w", "quantize": "fp8-block"}]})
    assert_same(result, encoded("w", weight, "fp8-block"))
    assert list(result) == ["w", "w_scale_inv"]


@pytest.mark.parametrize("format", ["fp8-row", "int4:32"])
def test_encoding_comes_after_the_join_the_shard_the_scale_and_the_cast(client, encoded, format):
    q, k = normal(256, 128, dtype=np.float32), normal(128, 256, dtype=np.float32).T
    rule = {
        "match": ["q.weight", "k.weight"],
        "rename": "qk.weight",
        "from": "OI",
        "join": "O",
        "shard": "I",
        "scale": 3,
    }
    recipe = {"rule": [rule], "quantize": format, "dtype": "float16"}
    expected = (np.concatenate([q, k])[:, 64:] * 3).astype(np.float16)
    result = client.convert({"q.weight": q, "k.weight": k}, recipe=recipe, shard=(1, 2))
    assert_same(result, encoded("qk.weight", expected, format))


@pytest.mark.parametrize("format", ["fp8-block", "int4", "mlx8"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.safetensors", {}),
        ("out.safetensors", {"alignment": 4096, "max_bucket_size": 1 << 20}),
        ("out", {"max_file_size": 40_000}),
        ("out.pt", {}),
    ],
)
def test_every_output_holds_what_convert_gives(embedded, format, name, options, tmp_path):
    if name.endswith(".pt"):
        pytest.importorskip("torch")
    model, reports = llama(mlp__down_proj=(128, 36_864)), []
    model["model.layers.0.twin_proj.weight"] = model["model.layers.0.mlp.up_proj.weight"]
    expected = embedded.convert(model, quantize=format)
    embedded.prepare(model, tmp_path / name, quantize=format, progress=lambda *own: reports.append(own), **options)
    assert_same(embedded.convert(tmp_path / name), expected)
    assert all(done <= total for done, total in reports)
    if not name.endswith(".pt"):
        restride.verify(tmp_path / name)


def test_a_model_wide_format_takes_the_linear_layers(embedded):
    assert taken(embedded, llama()) == LINEAR
    assert (
        taken(embedded, llama(), "mlx4")
        == taken(embedded, llama(), "q8_0")
        == LINEAR | {"model.embed_tokens", "lm_head"}
    )
    assert "lm_head" not in taken(embedded, llama(), "mlx4", CONFIG | {"tie_word_embeddings": True})


def test_weights_that_are_fused_are_taken_all_or_none(embedded):
    assert LINEAR - taken(embedded, llama(self_attn__k_proj=(64, 128))) == {f"self_attn.{own}_proj" for own in "qkv"}
    recipe = {"rule": [{"match": "*.up_proj.weight", "quantize": "none"}]}
    assert LINEAR - taken(embedded, llama(), recipe=recipe) == {"mlp.gate_proj", "mlp.up_proj"}


def with_experts(width):
    shapes = {"gate_proj": (width, 128), "up_proj": (width, 128), "down_proj": (128, width)}
    experts = {f"mlp__experts__{number}__{name}": shape for number in range(2) for name, shape in shapes.items()}
    return llama(mlp__gate=(128, 128), **experts, **{f"mlp__{name}": None for name in shapes})


def test_a_router_is_left_alone_and_the_experts_of_a_layer_go_together(embedded):
    assert sum("experts" in name for name in taken(embedded, with_experts(128), "int4")) == 6
    assert not any("mlp" in name for name in taken(embedded, with_experts(192), "int4"))
    assert "mlp.gate" not in taken(embedded, with_experts(128), "mlx4")


def test_a_weight_is_taken_only_if_its_inputs_end_up_last(embedded):
    gpt2 = {"h.0.mlp.c_fc.weight": normal(128, 512), "h.0.mlp.c_fc.bias": normal(512)}
    with refused("NOTHING_TO_QUANTIZE", "c_fc", "inputs first"):
        taken(embedded, gpt2)
    turned = {"rule": [{"match": "*.weight", "from": "AB", "to": "BA"}]}
    assert taken(embedded, gpt2, recipe=turned) == taken(embedded, gpt2, preset="mlx") == {"h.0.mlp.c_fc"}
    with refused("NOTHING_TO_QUANTIZE", "inputs first"):
        taken(embedded, llama(), preset="flax")


@pytest.mark.parametrize(("inputs_first", "count"), [(False, 2), (True, 0)])
def test_fused_experts_show_their_order_by_their_shapes(embedded, inputs_first, count):
    stacks = {"gate_up_proj": normal(2, 256, 128), "down_proj": normal(2, 128, 128)}
    model = {f"mlp.experts.{name}": own.swapaxes(1, 2) if inputs_first else own for name, own in stacks.items()}
    assert sum("experts" in name for name in taken(embedded, llama() | model)) == count


def test_a_matrix_of_unknown_use_stops_a_model_that_has_a_config(embedded):
    model = llama() | {"model.thing.weight": normal(256, 128)}
    with refused("ROLE_UNDECIDED", "model.thing.weight", 'quantize = "none"'):
        taken(embedded, model)
    assert taken(embedded, model, recipe={"rule": [{"match": "*.thing.*", "quantize": "none"}]}) == LINEAR


def test_blocks_that_divide_nothing_are_refused(embedded):
    model = {"up.weight": normal(96, 96)}
    with refused("NOTHING_TO_QUANTIZE", "up.weight", "int4:32"):
        embedded.convert(model, quantize="int4")
    with refused("SHAPE_MISMATCH", "up.weight", "96"):
        embedded.convert(model, recipe={"rule": [{"match": "*", "quantize": "mlx4"}]})


@pytest.mark.parametrize("name", ["fp8", "q4_k_m", "int4:7", "mlx4:16", "mxfp4:64"])
def test_an_unknown_format_is_refused(embedded, name):
    with refused("UNKNOWN_QUANTIZATION", name):
        embedded.convert(llama(), quantize=name)


def test_a_model_is_not_cast_to_8_bits(client):
    with refused("UNSUPPORTED_CAST", "quantize"):
        client.convert(llama(), dtype="float8_e4m3fn")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_leaves_no_output(client, value, tmp_path):
    model = llama()
    model["model.layers.0.mlp.up_proj.weight"][200, 5] = value
    with refused("NOT_FINITE", "model.layers.0.mlp.up_proj.weight"):
        client.prepare(model, tmp_path / "out", quantize="int4", config=CONFIG)
    assert not list(tmp_path.iterdir())


def test_like_is_compared_before_encoding_and_into_after_it(embedded):
    model = llama()
    expected = embedded.convert(model, quantize="int4", like=model)
    into = {name: np.zeros(array.shape[::-1], array.dtype).T for name, array in expected.items()}
    assert_same(embedded.convert(model, quantize="int4", into=into), expected)
    into["lm_head.weight"] = into["lm_head.weight"].astype(np.float32)
    with refused("TARGET_MISMATCH", "lm_head.weight"):
        embedded.convert(model, quantize="int4", into=into)


@pytest.mark.parametrize("format", IN_FOLDERS)
def test_a_quantized_like_is_named_as_the_cause_and_fits_once_it_is_dequantized(embedded, format, tmp_path):
    embedded.prepare(model := llama(), tmp_path / "codes", quantize=format, config=CONFIG)
    for quantize in format, "int4":
        with refused("TARGET_MISMATCH", "`like` is quantized", "before that is encoded", "dequantize"):
            embedded.convert(model, quantize=quantize, like=tmp_path / "codes")
    embedded.prepare(tmp_path / "codes", tmp_path / "plain", dequantize=True)
    embedded.convert(model, quantize=format, like=tmp_path / "plain")


def test_an_encoded_model_neither_restores_nor_runs_backwards(embedded, tmp_path):
    embedded.prepare(model := llama(), tmp_path / "out", quantize="fp8-row")
    with refused("NOT_REVERSIBLE", "dequantize"):
        embedded.restore(tmp_path / "out", tmp_path / "restored")
    with refused("NOT_REVERSIBLE", "dequantize"):
        embedded.convert(tmp_path / "out", quantize="fp8-row", reverse=True, like=model)


@pytest.mark.parametrize("format", IN_FOLDERS)
def test_a_lone_file_knows_its_formats(embedded, format, tmp_path):
    model, file = llama(), tmp_path / "lone.safetensors"
    manifest = embedded.prepare(model, file, quantize=format, config=CONFIG)
    embedded.prepare(model, tmp_path / "direct", quantize=format, config=CONFIG)
    embedded.prepare(file, tmp_path / "later")
    assert (tmp_path / "later/config.json").read_text() == (tmp_path / "direct/config.json").read_text()
    decoded = embedded.convert(file, dequantize=True, dtype="float32")
    weights = {encoding.weight.name: model[encoding.weight.name].astype(np.float32) for encoding in manifest.encodings}
    errors = [np.linalg.norm(decoded[name] - own) / np.linalg.norm(own) for name, own in weights.items()]
    assert manifest.encoding_error.mean == pytest.approx(np.mean(errors), rel=0.1)


def test_a_folder_lists_what_was_left_alone_and_a_tied_head(embedded, tmp_path):
    model = with_experts(192)
    del model["lm_head.weight"]
    embedded.prepare(model, tmp_path / "out", quantize="fp8-block", config=CONFIG)
    left = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert {"lm_head", "model.layers.0.mlp.experts", "model.layers.0.mlp.gate"} <= set(left)
    assert not any("attn" in name for name in left)


@pytest.mark.parametrize(
    ("model", "rule", "words"),
    [
        (llama(), {"match": "*.o_proj.weight", "quantize": "mlx4"}, "one family"),
        (with_experts(128), {"match": "*.experts.1.up_proj.weight", "quantize": "mxfp4"}, "one module"),
        (llama() | {"mlp.experts.down_proj": normal(2, 128, 128)}, {"match": "x", "drop": True}, "unstack"),
    ],
)
def test_a_folder_that_no_loader_reads_is_refused(embedded, model, rule, words, tmp_path):
    options = {"quantize": "int4", "config": CONFIG, "recipe": {"rule": [rule | {"optional": True}]}}
    with refused("REQUIREMENT_NOT_MET", words):
        embedded.prepare(model, tmp_path / "out", **options)
    assert embedded.prepare(model, tmp_path / "out.safetensors", **options).encodings


def test_the_store_encodes_and_decodes_as_convert_does(embedded, tmp_path):
    model = llama()
    embedded.prepare(model, tmp_path / "fp8", quantize="fp8-block", config=CONFIG)
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("fp8", tmp_path / "fp8", targets={"mps": {"quantize": "mlx4"}})
        assert_same(client.fetch("fp8", dequantize=True), embedded.convert(tmp_path / "fp8", dequantize=True))
        assert_same(client.fetch("fp8", device="mps"), embedded.convert(tmp_path / "fp8", quantize="mlx4"))
        _, manifest = client.pull("fp8", tmp_path / "pulled", quantize="int4")
    prepared = embedded.prepare(tmp_path / "fp8", tmp_path / "prepared", quantize="int4")
    assert_same(restride.load(tmp_path / "pulled"), restride.load(tmp_path / "prepared"))
    assert (tmp_path / "pulled/config.json").read_text() == (tmp_path / "prepared/config.json").read_text()
    assert manifest.encoding_error == prepared.encoding_error


def test_the_commands_say_what_is_decoded_encoded_and_left_alone(embedded, run_cli, tmp_path):
    embedded.prepare(llama(self_attn__k_proj=(64, 128)), tmp_path / "rows", quantize="fp8-row", config=CONFIG)
    planned = run_cli("prepare", tmp_path / "rows", "--quantize", "fp8-block", "--dry-run").stdout
    written = run_cli("prepare", tmp_path / "rows", tmp_path / "out", "--quantize", "fp8-block").stdout
    for text in (planned, written, run_cli("inspect", tmp_path / "out").stdout):
        text = " ".join(text.split())
        assert "Decoded: 7 weights from fp8-row. Encoded: 4 weights as fp8-block." in text
        assert "1 weight (its blocks do not divide it)" in text
        assert "384.3 KiB from 346.4 KiB" in text
    assert "Relative error, in a sample: mean 2." in written


def test_a_format_has_few_spellings_since_a_server_remembers_each():
    with refused("UNKNOWN_QUANTIZATION"):
        format_named("int4" + " " * 1000)


def test_an_adapter_is_not_quantized_into_a_folder(embedded, tmp_path):
    with refused("REQUIREMENT_NOT_MET", "adapter"):
        embedded.prepare({"q_proj.lora_A.weight": normal(8, 128)}, tmp_path / "out", quantize="int4")
