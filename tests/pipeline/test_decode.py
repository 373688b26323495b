"""Which layers are decoded, by which evidence, and what becomes of the rest of the model."""

import json
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import restride
from fuzz import quantized
from restride.cancellation import Cancellation
from restride.formats.source import Source
from restride.pipeline.decode import decoded
from restride.pipeline.memory import memory_source
from restride.v1.pack_pb2 import PackOptions
from tests.refusals import refused
from tests.values.encoded import assert_decoded, encoded, fp8_config, gptq, in_module, mlx, weight

DECODE = PackOptions(dequantize=True)


def planned(tensors, config=None, options=DECODE):
    """Planning has no engine."""
    source = tensors if isinstance(tensors, Source) else memory_source(tensors)
    return decoded(replace(source, config_json=json.dumps(config) if config else ""), options, pytest.fail, None)


def renamed(layer, module):
    return {name.replace("fc", module, 1): tensor for name, tensor in layer.tensors.items()}


def with_settings(config, **settings):
    return {"quantization_config": config["quantization_config"] | settings}


def saved(folder, tensors, **files):
    folder.mkdir()
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("options", "is_decoded"),
    [
        ({}, False),
        ({"dequantize": True}, True),
        ({"recipe": {"dequantize": True}}, True),
        ({"dequantize": False, "recipe": {"dequantize": True}}, False),
        ({"dequantize": False, "quantize": "int4"}, True),
        ({"recipe": {"quantize": "int4"}}, True),
        ({"quantize": "none", "recipe": {"quantize": "int4"}}, False),
        ({"quantize": "none", "recipe": {"rules": [{"quantize": "int4"}]}}, True),
        ({"recipe": {"rules": [{"quantize": "none"}]}}, False),
    ],
)
def test_the_options_outrank_the_recipe(options, is_decoded):
    tensors, config, *_ = encoded("fp8-block")
    assert len(planned(tensors, config, PackOptions(**options)).tensors) == (1 if is_decoded else 2)


def test_a_model_with_no_quantized_layer_is_unchanged():
    tensors = {
        "fc.weight": weight(8, 8),
        "fc.scale": torch.ones(1),
        "cast.weight": weight(8, 8).to(torch.float8_e4m3fn),
        "attn.mask": torch.ones(8, 8, dtype=torch.uint8),
        "attn.relative_position_index": torch.ones(8, 8, dtype=torch.int32),
        "attn.k_scale": torch.ones(1),
    }
    source = memory_source(tensors)
    assert decoded(source, DECODE, pytest.fail, None) is source


def test_a_layer_takes_the_place_of_its_codes_and_only_its_shape_is_read():
    layer = encoded("int4")
    source = memory_source({"first": torch.ones(2), **layer.tensors, "fc.bias": torch.ones(72)})
    unreadable = [own if own.name == "fc.weight_shape" else own._replace(open=None) for own in source.tensors]
    result = planned(Source(unreadable, safetensors_header="{}", metadata={"gptq_bits": "4", "a": "b"}), layer.config)
    described = [(own.name, own.shape, own.decoded_from) for own in result.tensors]
    assert described == [("first", (2,), ""), ("fc.weight", (72, 256), "int4"), ("fc.bias", (72,), "")]
    assert result.stored_bytes == sum(own.nbytes for own in source.given.values())
    assert (result.safetensors_header, result.metadata) == (None, {"a": "b"})


@pytest.mark.parametrize(
    ("stated", "asked", "expected"),
    [
        ({}, None, torch.bfloat16),
        ({"torch_dtype": "float16"}, None, torch.float16),
        ({"dtype": "float32"}, "keep", torch.float32),
        ({"dtype": None, "text_config": {"dtype": "float16"}}, None, torch.float16),
        ({"dtype": "bfloat16"}, "float32", torch.float32),
        ({"dtype": "bfloat16"}, "float64", torch.float64),
    ],
)
def test_the_dtype_is_the_callers_else_the_configs(stated, asked, expected):
    layer = encoded("fp8-block")
    result = restride.convert(layer.tensors, config=layer.config | stated, dequantize=True, dtype=asked)
    assert_decoded(result["fc.weight"], layer, expected)


def test_a_value_that_float16_cannot_hold_follows_the_rule_for_overflow():
    tensors = in_module({"weight": torch.full((2, 2), 448).to(torch.float8_e4m3fn), "scale": torch.tensor([[1e3]])})
    options = {"config": fp8_config(), "dequantize": True, "dtype": "float16"}
    with pytest.raises(restride.Error, match=r"fc\.weight"):
        restride.convert(tensors, **options)
    assert restride.convert(tensors, overflow="saturate", **options)["fc.weight"].unique().tolist() == [65504]


def test_layers_stay_tied_if_they_share_their_scales():
    layer = encoded("mlx4")
    own_scales = renamed(layer, "other") | {"other.scales": layer.tensors["fc.scales"] * 2}
    result = planned(layer.tensors | renamed(layer, "head") | own_scales, layer.config)
    ties = {own.name: own.tied_to for own in result.tensors}
    assert ties == {"fc.weight": None, "head.weight": "fc.weight", "other.weight": None}


def test_scales_of_activations_go_but_learned_vectors_stay():
    layer = encoded("fp8 stack")
    gone = ["attn.k_proj.input_scale", "attn.k_proj.k_scale", "attn.v_scale", "experts.gate_up_proj_activation_scale"]
    tensors = layer.tensors | {name: torch.ones(()) for name in gone}
    tensors |= in_module({"weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "scale": torch.ones(1, 1)}, "attn.k_proj")
    kept = {"pool.q_scale": torch.ones(8), "block.output_scale": torch.ones(()), "attn.v_bias": torch.ones(4)}
    names = [own.name for own in planned(tensors | kept, layer.config).tensors]
    assert names == [layer.name, "attn.k_proj.weight", *kept]


def test_rules_see_the_decoded_tensors():
    first, second = encoded("awq"), encoded("awq")
    rule = {"match": ["fc.weight", "up.weight"], "rename": "both", "from": "OI", "to": "IO", "join": "O", "shard": "I"}
    tensors = first.tensors | renamed(second, "up")
    result = restride.convert(tensors, config=first.config, recipe={"dequantize": True, "rule": [rule]}, shard=(1, 4))
    assert torch.equal(result["both"], torch.cat([first.values, second.values]).T[64:128].bfloat16())


def test_a_folder_loses_its_quantization_entries_and_side_files(tmp_path):
    layer = encoded("modelopt")
    config = {"dtype": "bfloat16", "text_config": {"model_type": "a", **layer.config}, "quantization": {"codebooks": 8}}
    side_file = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    source = saved(tmp_path / "in", layer.tensors, config=config, hf_quant_config=side_file, generation_config={})
    restride.prepare(source, output := tmp_path / "out", dequantize=True, dtype="float16")
    assert {path.name for path in output.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    expected = {"dtype": "float16", "text_config": {"model_type": "a"}, "quantization": {"codebooks": 8}}
    assert json.loads((output / "config.json").read_text()) == expected
    assert_decoded(load_file(output / "model.safetensors")["fc.weight"], layer, torch.float16)


@pytest.mark.parametrize(
    ("case", "files"),
    [
        ("modelopt", {"hf_quant_config": {"producer": {}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}}),
        ("gptq", {"quantize_config": {"bits": 4, "group_size": 64, "desc_act": False}}),
        ("awq", {"quant_config": {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}}),
    ],
)
def test_a_side_file_explains_a_model_in_its_folder_or_beside_its_config(tmp_path, case, files):
    layer = encoded(case)
    whole, bare = saved(tmp_path / "whole", layer.tensors, config={}, **files), saved(tmp_path / "bare", layer.tensors)
    for source, config in ((whole, None), (whole / "model.safetensors", None), (bare, whole), (layer.tensors, whole)):
        result = restride.convert(source, config=config, dequantize=True, framework="torch")
        assert_decoded(result["fc.weight"], layer, torch.bfloat16)


def test_a_side_file_adds_to_the_config(tmp_path):
    layer = encoded("gptq_v2 per row")
    config = with_settings(layer.config, checkpoint_format=None)
    source = saved(tmp_path / "in", layer.tensors, config=config, quantize_config=layer.config["quantization_config"])
    assert_decoded(restride.convert(source, dequantize=True, framework="torch")["fc.weight"], layer, torch.bfloat16)


def assert_all_decoded(layers, config):
    tensors = {name: own for module, layer in layers.items() for name, own in renamed(layer, module).items()}
    result = restride.convert(tensors, config=config, dequantize=True, dtype="float32")
    assert list(result) == [f"{module}.weight" for module in layers]
    for module, layer in layers.items():
        assert_decoded(result[f"{module}.weight"], layer)


def test_a_name_outranks_a_pattern_and_a_pattern_a_class():
    cases = {"Linear": "int4", "re:.*mlp": "mxfp4", "a.mlp.up": "FP8_DYNAMIC", "Embedding": "asymmetric int8 in words"}
    groups = {
        case: encoded(case).config["quantization_config"]["config_groups"]["group_0"] | {"targets": [target]}
        for target, case in cases.items()
    }
    config = with_settings(encoded("int4").config, format="mixed-precision", config_groups=groups)
    modules = ("a.attn.q", "a.mlp.down", "a.mlp.up", "embed_tokens")
    assert_all_decoded(dict(zip(modules, map(encoded, cases.values()), strict=True)), config)


def test_layers_may_have_settings_of_their_own():
    settings = {"bits": 4, "group_size": 32, "mode": "mxfp4", "router": {"bits": 8, "group_size": 64}, "head": False}
    assert_all_decoded({"up": encoded("MLX's mxfp4"), "router": encoded("mlx8")}, {"quantization": settings})
    config = with_settings(encoded("gptq").config, dynamic={r"+:.*\.1\.": {"bits": 8, "group_size": 32}, "-:head": {}})
    assert_all_decoded({"a.0.up": encoded("gptq"), "a.1.up": gptq(8, 32)}, config)
    layers = {"experts": {"quant_algo": "NVFP4", "group_size": 16}, "q": {"quant_algo": "FP8"}}
    config = with_settings(encoded("modelopt").config, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert_all_decoded({"experts.0.up": encoded("modelopt"), "q": encoded("fp8 per tensor")}, config)


@pytest.mark.parametrize(
    ("case", "format"),
    [("ragged fp8", "fp8-block"), ("FP8_DYNAMIC", "fp8-row"), *((name, name) for name in ("int4", "mxfp4", "mlx8"))],
)
def test_a_stated_format_needs_no_config(embedded, case, format):
    layer = encoded(case)
    codes = "fc.weight" if "fc.weight" in layer.tensors else "fc.weight_packed"
    tensors = [
        own._replace(format=format) if own.name == codes else own for own in memory_source(layer.tensors).tensors
    ]
    options = PackOptions(dequantize=True, dtype="float32")
    (tensor,) = decoded(Source(tensors), options, embedded._session.engine, Cancellation()).tensors
    assert (tensor.name, tensor.decoded_from, tensor.format) == ("fc.weight", format, "")
    assert_decoded(torch.from_numpy(tensor.read()), layer)


@pytest.mark.parametrize("format", ["fp8-block", "fp8-row", "int4:32", "mxfp4", "mlx4"])
def test_a_file_that_restride_quantized_is_decoded_by_its_manifest(tmp_path, format):
    tensors = {"mlp.up_proj.weight": weight(128, 256), "norm.weight": torch.ones(256)}
    output = tmp_path / "q.safetensors"
    restride.prepare(tensors, output, quantize=format)
    result = restride.convert(output, dequantize=True, dtype="float32", framework="torch")
    assert result.keys() == tensors.keys()
    error = (result["mlp.up_proj.weight"] - tensors["mlp.up_proj.weight"]).norm() / tensors["mlp.up_proj.weight"].norm()
    assert 0 < error < (0.03 if "8" in format else 0.15)


def test_a_preset_still_knows_what_an_earlier_one_permuted(tmp_path):
    layer = encoded("mlx4")
    tensors = layer.tensors | {"conv.weight": weight(8, 4, 3, 5), "conv.bias": torch.ones(8)}
    restride.prepare(tensors, tmp_path / "mlx", config=layer.config, preset="mlx")
    result = restride.convert(tmp_path / "mlx", preset="mlx", dequantize=True, framework="torch")
    assert torch.equal(result["conv.weight"], tensors["conv.weight"].permute(0, 2, 3, 1))
    assert_decoded(result["fc.weight"], layer, torch.bfloat16)


@pytest.mark.parametrize("case", ["fp8-block", "fp8 per tensor", "fp8 stack", "int4", "gpt-oss", "mlx4", "gptq", "awq"])
def test_shapes_alone_explain_nothing(case):
    layer = encoded(case)
    with refused("UNKNOWN_QUANTIZATION", layer.name.removesuffix("weight"), "config="):
        planned(layer.tensors)


@pytest.mark.parametrize(
    ("case", "settings", "word"),
    [
        ("fp8-block", {"quant_method": "quark"}, "quark"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8-block", {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("int4", {"quant_method": "fp8"}, "do not cover"),
        ("int4", {"ignore": ["re:f"]}, "do not cover"),
        ("int4", {"ignore": ["re:("]}, "regular expression"),
        ("int4", {"ignore": ["re:(.*)*x"]}, "repeated group"),
        ("int4", {"ignore": ["re:" + r"\S*" * 20 + "x"]}, "fewer wildcards"),
        ("int4", {"format": "marlin-24"}, "marlin-24"),
        ("int4", {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}, "location"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"group_size": None}, "group_size is missing"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_config_that_does_not_explain_a_layer_is_refused(case, settings, word):
    with refused("UNKNOWN_QUANTIZATION", "fc.", word):
        planned(encoded(case).tensors, with_settings(encoded(case).config, **settings))


def test_layers_of_other_kinds_are_refused():
    nf4 = {"weight": torch.zeros(512, 1, dtype=torch.uint8), "weight.absmax": torch.ones(16)}
    with refused("UNKNOWN_QUANTIZATION", "fc.weight", "bitsandbytes"):
        planned(in_module(nf4), {"quantization_config": {"quant_method": "bitsandbytes"}})
    with refused("UNKNOWN_QUANTIZATION", "fc.trellis", "exl3"):
        planned({"fc.trellis": torch.zeros(4, 4, 48, dtype=torch.int16)}, fp8_config(quant_method="exl3"))
    with refused("UNKNOWN_QUANTIZATION", "fc.weight"):
        planned({"fc.weight": torch.zeros(4, 34, dtype=torch.uint8)})
    with refused("UNKNOWN_QUANTIZATION", "q.linear.weight"):
        planned({"q.linear.weight": weight(64, 64).to(torch.float8_e4m3fn), "q.scale": torch.ones(2, 2)})
    with refused("UNKNOWN_QUANTIZATION", "fc.weight", "scales of its own"):
        planned({"fc.weight": restride.Tensor(np.zeros((4, 4), np.int8), quantization=restride.Quantization(0.1, 0))})
    with refused("UNKNOWN_QUANTIZATION", "experts.0.w1.weight"):
        planned(encoded("fp4 experts").tensors, fp8_config())
    with refused("UNKNOWN_QUANTIZATION", "fc.pre_quant_scale"):
        planned(encoded("modelopt").tensors | {"fc.pre_quant_scale": torch.ones(256)}, encoded("modelopt").config)


@pytest.mark.parametrize(
    "case", ["fp8-block", "asymmetric int4 in words", "nvfp4", "gpt-oss", "mlx4", "gptq4 with g_idx", "awq"]
)
def test_each_missing_or_cut_part_is_refused(case):
    tensors, config, _, name, _ = encoded(case)
    for part, tensor in tensors.items():
        changes = [{}, {part: torch.cat([tensor, tensor], -1)}, {part: tensor.to(torch.float64)}]
        for change in changes:
            with refused("INVALID_QUANTIZATION", name.removesuffix("weight")):
                planned({own: tensors[own] for own in tensors if own != part} | change, config)


def test_scales_that_fit_other_blocks_are_refused():
    tensors, config, *_ = encoded("fp8-block")
    with refused("INVALID_QUANTIZATION", "fc.weight_scale_inv", "(2, 3)", "64 x 64", "(4, 6)"):
        planned(tensors, with_settings(config, weight_block_size=[64, 64]))
    with refused("INVALID_QUANTIZATION", "fc.weight_scale_inv"):
        planned(tensors, with_settings(config, weight_block_size=None))
    with refused("INVALID_QUANTIZATION", "fc."):
        planned(mlx(bits=4, group_size=64).tensors, {"quantization": {"bits": 8, "group_size": 64}})


def test_scales_that_would_be_lost_are_refused():
    tensors, config, *_ = encoded("awq")
    with refused("INVALID_QUANTIZATION", "mlp.act.scales"):
        planned(tensors | {"mlp.act.scales": torch.ones(72)}, config)
    with refused("INVALID_QUANTIZATION", "fc.weight", "already"):
        planned(tensors | {"fc.weight": torch.ones(72, 256)}, config)


def test_changed_configs_give_a_model_or_a_refusal():
    generator, outcomes = random.Random(0), set()
    for _ in range(1500):
        try:
            outcomes.add(len(quantized.decode_changed(generator.randrange).tensors))
        except restride.Error as error:
            outcomes.add(error.reason)
    assert {1, "UNKNOWN_QUANTIZATION", "INVALID_QUANTIZATION"} <= outcomes


def test_a_stack_is_decoded_in_bounded_memory():
    blocks, scales = torch.zeros(8, 4096, 128, 16, dtype=torch.uint8), torch.zeros(8, 4096, 128, dtype=torch.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    into = {"experts.down_proj": torch.ones(8, 4096, 4096, dtype=torch.bfloat16)}
    tracemalloc.start()
    try:
        restride.convert(tensors, config=encoded("gpt-oss").config, dequantize=True, into=into)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < into["experts.down_proj"].nbytes // 2
    assert not into["experts.down_proj"].view(torch.int64).any()


def test_a_decoded_folder_runs_in_transformers_as_the_quantized_one_does(tmp_path):
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    model.config.save_pretrained(source := tmp_path / "in")
    groups = {"W4A16_ASYM": ["re:.*mlp"], "W8A16": ["Linear"]}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith(("weight_scale", "weight_zero_point")):
            parameter.data.copy_(
                torch.rand(parameter.shape) * 0.01 + 0.001
                if "scale" in name
                else torch.tensor(1 if "mlp" in name else 0)
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), source / "model.safetensors", {"format": "pt"})
    compressor.update_config(source)
    restride.prepare(source, tmp_path / "out", dequantize=True, dtype="float32")
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.arange(10)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(plain(tokens).logits, expected)


@pytest.mark.real_model
def test_a_model_that_mlx_lm_quantized_is_decoded_as_mlx_lm_does(hub, tmp_path):
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model, quantize_model, save_config, save_model

    hub("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    original = hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors").parent
    model, config = quantize_model(
        *load_model(original),
        64,
        4,
        quant_predicate=lambda path, _: "v_proj" not in path or {"bits": 6, "group_size": 32},
    )
    save_model(source := tmp_path / "mlx", model)
    save_config(config, source / "config.json")
    model.set_dtype(mx.float32)
    save_model(tmp_path / "expected", dequantize_model(model))
    expected = load_file(tmp_path / "expected" / "model.safetensors")
    restride.prepare(source, tmp_path / "out", dequantize=True)
    result = load_file(tmp_path / "out" / "model.safetensors")
    assert result.keys() == expected.keys()
    for name, tensor in result.items():
        assert torch.equal(tensor, expected[name].bfloat16()), name


def test_versions_that_differ_only_in_a_side_file_are_decoded_apart(tmp_path):
    layer = encoded("gptq")
    with restride.connect(store=tmp_path / "store") as client:
        for version in ("gptq_v2", "gptq"):
            settings = {"bits": 4, "group_size": 64, "checkpoint_format": version}
            client.publish("m", saved(tmp_path / version, layer.tensors, config={"a": 1}, quantize_config=settings))
            found = client.fetch("m", dequantize=True, dtype="float32", framework="torch")
    assert_decoded(found["fc.weight"], layer)


def test_a_side_file_does_not_carry_over_to_plain_weights(tmp_path):
    norm, config = {"norm.weight": torch.ones(4)}, {"model_type": "a"}
    files = {"config": config, "tokenizer": {}, "hf_quant_config": {"quantization": {"quant_algo": "NVFP4"}}}
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", saved(tmp_path / "in", encoded("modelopt").tensors | norm, **files))
        client.publish("m", {"fc.weight": weight(8, 8)} | norm, config=config)
        client.pull("m", output := tmp_path / "out")
    assert {path.name for path in output.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("options", "keys"), [({"dequantize": True}, []), ({"quantize": "int4"}, ["quantization_config"])]
)
def test_plain_weights_lose_the_entries_of_the_model_that_they_were_decoded_from(tmp_path, options, keys):
    files = {"config": {"quantization": {"bits": 4, "group_size": 64}}, "quantize_config": {"bits": 4}}
    source = saved(tmp_path / "in", {"fc.weight": weight(8, 128)}, **files)
    restride.prepare(source, tmp_path / "prepared", **options)
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", source)
        client.pull("m", tmp_path / "pulled", **options)
    for output in (tmp_path / "prepared", tmp_path / "pulled"):
        assert {path.name for path in output.iterdir()} == {"config.json", "model.safetensors"}
        assert list(json.loads((output / "config.json").read_text())) == keys


def test_the_patterns_that_configs_really_have_are_tried_on_long_names():
    layer, module = encoded("int4"), "model.language_model.layers.10.block_sparse_moe.experts.100.down_proj"
    ignore = ["re:.*lm_head", r"re:.*layers.*\.mlp.*shared_experts.*", r"re:model\.layers\.\d+\..*\.(q|k|v)_proj$"]
    assert len(planned(renamed(layer, module), with_settings(layer.config, ignore=ignore)).tensors) == 1


def test_a_layer_is_rounded_once_to_the_dtype_of_its_destination(embedded):
    encoded = embedded.convert(
        {"up.weight": np.linspace(-1, 1, 256, dtype=np.float32).reshape(2, 128)}, quantize="int4"
    )
    expected = embedded.convert(encoded, dequantize=True, dtype="float32")["up.weight"]
    for name in ("up.weight", "renamed"):
        into, recipe = {name: np.empty((2, 128), np.float32)}, {"rule": [{"match": "up.weight", "rename": name}]}
        np.testing.assert_array_equal(
            embedded.convert(encoded, dequantize=True, recipe=recipe, into=into)[name], expected
        )


def test_decoded_weights_that_are_published_again_keep_their_tokenizer(embedded, tmp_path):
    embedded.prepare({"up.weight": np.ones((2, 128), np.float32)}, tmp_path / "int4", quantize="int4", config={"a": 1})
    (tmp_path / "int4/tokenizer.json").write_text("{}")
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("int4", tmp_path / "int4")
        client.publish("plain", client.fetch("int4", dequantize=True))
        client.pull("plain", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()
