"""Quantized folders, against transformers' loader and the encoders of transformers and compressed-tensors."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

import restride
from tests.ports.checkpoints import assert_close, read_config, read_weights, write_weights
from tests.ports.llamas import SMOLLM2, TOKENS, save_wide
from tests.refusals import refused

FORMATS = ["fp8-block", "fp8-row", "int4", "int4:32", "mxfp4"]
PRESETS = {"fp8-row": "FP8_DYNAMIC", "int4": "W4A16", "mxfp4": "MXFP4A16"}
LINEAR = r".*\.(._proj|gate_proj|up_proj|down_proj|w\d)\.weight"
FEW_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MEMBERS = {
    "untied": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 3}),
    "tied-experts": ("qwen3_moe", FEW_EXPERTS | {"tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: save_wide(tmp_path_factory.mktemp(name), family, **keys) for name, (family, keys) in MEMBERS.items()}


def scheme_of(format):
    name, _, group = format.partition(":")
    scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
    if group:
        scheme.weights.group_size = int(group)
    return scheme


def rounded(weight, format):
    """Encoded and decoded by the format's reference."""
    if format == "fp8-block":
        quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
        codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
        return Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales})["weight"].bfloat16()
    arguments = scheme_of(format).weights
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    return fake_quantize(weight, *calculate_qparams(groups.amin(-1), groups.amax(-1), arguments), arguments)


def load(folder, auto=AutoModelForCausalLM):
    model, problems = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def rounding_inputs(layer, inputs):
    arguments = scheme_of("fp8-row").input_activations
    limits = inputs[0].amin(-1, keepdim=True), inputs[0].amax(-1, keepdim=True)
    return fake_quantize(inputs[0], *calculate_qparams(*limits, arguments), arguments)


@torch.no_grad()
def assert_gives_the_references_logits(folder, original, formats):
    """`formats` are by patterns of the weights' names, and the first that matches counts."""
    weights, reference = read_weights(original), folder.with_name("reference")
    taken = {name: format for at, format in reversed(formats.items()) for name in weights if re.fullmatch(at, name)}
    reference.mkdir()
    (reference / "config.json").write_text((original / "config.json").read_text())
    changed = {name: rounded(weights[name], format) for name, format in taken.items()}
    write_weights(reference / "model.safetensors", weights | changed)
    expected = load(reference)
    for name, layer in expected.named_modules():
        if taken.get(f"{name}.weight") == "fp8-row":
            layer.register_forward_pre_hook(rounding_inputs)
    assert_close(load(folder)(TOKENS).logits, expected(TOKENS).logits, tolerance=0)


@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_gives_the_logits_of_the_references_quantization(originals, member, format, tmp_path):
    restride.prepare(originals[member], tmp_path / "out", quantize=format)
    assert_gives_the_references_logits(tmp_path / "out", originals[member], {LINEAR: format})


@pytest.mark.real_model
@pytest.mark.parametrize("format", ["fp8-row", "int4:32", "mxfp4"])
def test_smollm2_gives_the_logits_of_the_references_quantization(download, format, tmp_path):
    restride.prepare(original := download(SMOLLM2), tmp_path / "out", quantize=format)
    assert_gives_the_references_logits(tmp_path / "out", original, {LINEAR: format})


@pytest.mark.parametrize(
    ("member", "format", "pattern", "other"),
    [
        ("tied", "int4", "*.down_proj.weight", "fp8-row"),
        ("untied", "mxfp4", "*.self_attn.*_proj.weight", "int4:32"),
        ("experts", "int4", "*.self_attn.*_proj.weight", "fp8-row"),
        ("experts", "fp8-row", "*.experts.*", "mxfp4"),
        ("tied-experts", "int4", "*.experts.*", "int4:32"),
    ],
)
def test_a_rule_mixes_in_another_format(originals, member, format, pattern, other, tmp_path):
    recipe = {"quantize": format, "rule": [{"match": pattern, "quantize": other}]}
    restride.prepare(originals[member], tmp_path / "out", recipe=recipe)
    formats = {pattern.replace("*", ".*"): other, LINEAR: format}
    assert_gives_the_references_logits(tmp_path / "out", originals[member], formats)


@pytest.fixture
def swapping_layers(monkeypatch):
    """Where transformers finds no GPU it decodes FP8, and never reads modules_to_not_convert."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


def assert_holds_the_codes(folder, auto=AutoModelForCausalLM):
    held = sum(own.numel() for own in load(folder, auto).parameters() if own.dtype == torch.float8_e4m3fn)
    assert held == sum(own.numel() for own in read_weights(folder).values() if own.element_size() == 1) > 0


@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("exempt", ["*.0.self_attn.o_proj.weight", "*.1.*.experts.*"])
def test_transformers_swaps_exactly_the_layers_in_fp8(originals, swapping_layers, member, exempt, tmp_path):
    recipe = {"rule": [{"match": exempt, "quantize": "none", "optional": True}]}
    restride.prepare(originals[member], tmp_path / "out", recipe=recipe, quantize="fp8-block")
    assert_holds_the_codes(tmp_path / "out")


TEXT = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    # The loader has other names than the file for the head, and for a vision tower that is left alone.
    "gemma3": (transformers.AutoModelForImageTextToText, {"text_config": TEXT, "vision_config": VISION}),
    "gpt_neox": (AutoModelForCausalLM, {}),
    # The file lacks a tied head that is not lm_head.
    "bert": (transformers.AutoModelForMaskedLM, {"tie_word_embeddings": True}),
    # The router is a Linear, and is renamed.
    "phimoe": (AutoModelForCausalLM, {"num_local_experts": 3}),
    # The loader touches the weight of out_proj.
    "mamba": (AutoModelForCausalLM, {}),
    # The experts are left alone: stacks under another name, and stacks that are inputs first.
    "granitemoe": (AutoModelForCausalLM, {"num_local_experts": 3}),
    "gpt_oss": (AutoModelForCausalLM, {"num_local_experts": 4}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_load_as_their_decoded_models(family, request, tmp_path):
    auto, keys = FAMILIES[family]
    original = save_wide(tmp_path / "original", family, auto, **keys)
    restride.prepare(original, tmp_path / "int4", quantize="int4")
    restride.prepare(tmp_path / "int4", tmp_path / "decoded", dequantize=True)
    assert_close(load(tmp_path / "int4", auto)(TOKENS).logits, load(tmp_path / "decoded", auto)(TOKENS).logits, 0)
    restride.prepare(original, tmp_path / "fp8", quantize="fp8-block")
    request.getfixturevalue("swapping_layers")
    assert_holds_the_codes(tmp_path / "fp8", auto)


def test_an_entry_that_ends_another_layers_name_skips_only_its_own(tmp_path):
    weights = {f"{name}.weight": torch.ones(128, 128) for name in ("layers.0.up_proj", "audio.layers.0.up_proj")}
    recipe = {"quantize": "fp8-block", "rule": [{"match": "layers.*", "quantize": "none"}]}
    restride.prepare(weights, tmp_path / "out", recipe=recipe, config={"model_type": "new"})
    entries = read_config(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert [should_convert_module(name.removesuffix(".weight"), entries) for name in weights] == [False, True]


@pytest.mark.parametrize(
    ("family", "keys", "format", "words"),
    [
        ("falcon", {"head_dim": None}, "fp8-block", "Use fp8-row"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 128}, "int4", "Use fp8-block"),
    ],
)
def test_a_family_that_transformers_would_misread_is_refused(family, keys, format, words, tmp_path):
    original = save_wide(tmp_path / "original", family, **keys)
    with refused("REQUIREMENT_NOT_MET", words):
        restride.prepare(original, tmp_path / "out", quantize=format)
    restride.prepare(original, tmp_path / "out", quantize=words.removeprefix("Use "))
    load(tmp_path / "out")


def test_experts_in_memory_are_unstacked_as_save_pretrained_does(originals, tmp_path):
    model = load(original := originals["tied-experts"])
    with refused("REQUIREMENT_NOT_MET", "experts-unstacked"):
        restride.prepare(model, tmp_path / "out", quantize="int4")
    restride.prepare(model, tmp_path / "out", recipe="experts-unstacked", quantize="int4")
    assert_gives_the_references_logits(tmp_path / "out", original, {LINEAR: "int4"})


@pytest.mark.parametrize(
    ("pattern", "words"), [("*.1.mlp.experts.*", "all experts in one format"), ("*.embed_tokens.*", "embed_tokens")]
)
def test_a_rule_that_transformers_would_misread_is_refused(originals, pattern, words, tmp_path):
    recipe = {"quantize": "int4", "rule": [{"match": pattern, "quantize": "mxfp4"}]}
    with refused("REQUIREMENT_NOT_MET", words):
        restride.prepare(originals["tied-experts"], tmp_path / "out", recipe=recipe)
