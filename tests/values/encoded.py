"""Layers that other libraries encoded, each with its config and with what that library decodes it to."""

from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch


class Encoded(NamedTuple):
    tensors: dict
    config: dict
    values: torch.Tensor
    name: str = "fc.weight"
    rounding: float = 0.0
    """How far the library's own rounding may take a value, as a share of the largest. 0 if it rounds as we do."""


def weight(*shape, seed=0):
    """Its rows and columns differ in size, so a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = [torch.rand(own, generator=generator) * 3 + 0.1 for own in ((*shape[:-1], 1), shape[-1:])]
    return torch.randn(shape, generator=generator) * sizes[0] * sizes[1] * 0.05


def in_module(tensors, module="fc"):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def fp8_config(**settings):
    return {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128], **settings}}


def _fp8_operations(block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt))
    return Fp8Quantize(owner)._quantize_one, partial(Fp8Dequantize(owner)._dequantize_one, output_dtype=torch.float32)


def fp8(shape=(256, 384), block=(128, 128), name="fc.weight", scale_name=None, scale_dtype=None, scale_fmt="float"):
    encode, decode = _fp8_operations(block, scale_fmt)
    (_, codes), (own_name, scales) = encode(name, weight(*shape)).items()
    scales = scales.view(scale_dtype) if scale_dtype is torch.uint8 else scales.to(scale_dtype or scales.dtype)
    config = fp8_config(weight_block_size=block and list(block))
    values = decode(codes, scales)
    return Encoded({name: codes, scale_name or own_name: scales if block else scales.squeeze()}, config, values, name)


def ragged_fp8():
    """transformers would take 192 rows for two blocks of 96. So the edges are cut from a whole weight."""
    tensors, config, values, *_ = fp8()
    return Encoded(tensors | {"fc.weight": tensors["fc.weight"][:192, :300].contiguous()}, config, values[:192, :300])


def fp4_experts():
    tensors = compressed(**MXFP4).tensors
    codes, scales = tensors["fc.weight_packed"].view(torch.int8), tensors["fc.weight_scale"].view(torch.float8_e8m0fnu)
    values = _fp8_operations(None)[1](codes, scales)
    own = in_module({"weight": codes, "scale": scales}, "ffn.experts.0.w1")
    return Encoded(own, fp8_config() | {"expert_dtype": "fp4"}, values, "ffn.experts.0.w1.weight")


MXFP4 = {"format": "mxfp4-pack", "num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
NVFP4 = MXFP4 | {"format": "nvfp4-pack", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn}


def compressed(format, shape=(72, 256), **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, values, state = QuantizationArgs(**arguments), weight(*shape), {}
    rows, columns = (
        args.block_structure or {"tensor": shape, "channel": (1, shape[1])}.get(args.strategy) or (1, args.group_size)
    )
    padded = torch.nn.functional.pad(values, (0, -shape[1] % columns, 0, -shape[0] % rows))
    blocks = padded.reshape(-1, rows, padded.shape[1] // columns, columns)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=f"{format}-quantized")
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    state = compressor.compress(state | {"weight": values, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format, ignore=["lm_head"])
    decoded = compressor.decompress(state, scheme)["weight"].float()
    rounding = 2**-7 if format == "nvfp4-pack" else 0
    return Encoded(
        in_module(state), {"quantization_config": config.model_dump(mode="json")}, decoded, rounding=rounding
    )


def reordered_int4():
    """The columns of a plain layer, shuffled."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    tensors, config, values, *_ = compressed("pack", num_bits=4, group_size=64, symmetric=False)
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    codes = pack_to_int32(unpack_from_int32(tensors["fc.weight_packed"], 4, values.shape)[:, order], 4)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return Encoded(
        tensors | {"fc.weight_packed": codes, "fc.weight_g_idx": order.int() // 64}, config, values[:, order]
    )


def gpt_oss():
    from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

    tensors = compressed(**MXFP4, shape=(3 * 40, 96)).tensors
    blocks, scales = tensors["fc.weight_packed"].reshape(3, 40, 3, 16), tensors["fc.weight_scale"].reshape(3, 40, 3)
    own = in_module({"down_proj_blocks": blocks, "down_proj_scales": scales}, "experts")
    values = _convert_moe_packed_tensors(blocks, scales).float()
    return Encoded(own, {"quantization_config": {"quant_method": "mxfp4"}}, values, "experts.down_proj")


def mlx(shape=(24, 256), **settings):
    import mlx.core as mx

    arrays = mx.quantize(mx.array(weight(*shape).numpy()), **settings)
    values = mx.dequantize(*arrays, **settings, dtype=mx.float32)
    tensors = {
        name: torch.from_numpy(np.array(own)) for name, own in zip(("weight", "scales", "biases"), arrays, strict=False)
    }
    config = {"quantization": settings, "quantization_config": settings}
    return Encoded(in_module(tensors), config, torch.from_numpy(np.array(values)), rounding=2**-22)


def gptq(bits=4, group_size=64, version="gptq", desc_act=False, shape=(96, 256)):
    """By GPTQ's formula, with compressed-tensors' packing. tests/ports has the same against AutoRound."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def packed(codes):
        return pack_to_int32((codes - (1 << bits - 1)).to(torch.int8), bits)

    (outputs, inputs), generator = shape, torch.Generator().manual_seed(0)
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if group_size == -1 else group_size)
    groups = groups[torch.randperm(inputs, generator=generator)] if desc_act else groups
    codes = torch.randint(1 << bits, shape, generator=generator)
    zeros = torch.randint(int(version == "gptq"), 1 << bits, (int(groups.max()) + 1, outputs), generator=generator)
    scales = weight(*zeros.shape).abs().half()
    tensors = {"qweight": packed(codes).T.contiguous(), "qzeros": packed(zeros - int(version == "gptq"))}
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": version}
    return Encoded(
        in_module(tensors | {"scales": scales, "g_idx": groups}),
        {"quantization_config": {"quant_method": "gptq", **settings}},
        (codes - zeros[groups].T) * scales[groups].T.float(),
    )


def awq(shape=(72, 256)):
    """Any words are codes. compressed-tensors repacks them, and then decodes its own form."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    (outputs, inputs), generator = shape, torch.Generator().manual_seed(0)
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, generator=generator)
    tensors = {"qweight": words((inputs, outputs // 8)), "qzeros": words((inputs // 64, outputs // 8))}
    tensors = in_module(tensors | {"scales": weight(inputs // 64, outputs).abs().half()})
    converter = AutoAWQConverter(group_size=64)
    state = {
        name[3:]: own for name, own in converter.process(tensors | {"fc.scales": tensors["fc.scales"].float()}).items()
    }
    (scheme,) = converter.update_config(None).config_groups.values()
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
    return Encoded(
        tensors, {"quantization_config": settings}, PackedQuantizationCompressor.decompress(state, scheme)["weight"]
    )


def modelopt_nvfp4():
    """compressed-tensors' layer under ModelOpt's names. tests/ports has ModelOpt's own."""
    tensors, _, values, name, rounding = compressed(**NVFP4)
    own = {"weight": tensors["fc.weight_packed"], "weight_scale": tensors["fc.weight_scale"]}
    own |= {"weight_scale_2": 1 / tensors["fc.weight_global_scale"][0], "input_scale": torch.tensor(0.5)}
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    return Encoded(in_module(own), config, values, name, rounding)


_BUILDERS = {
    "fp8-block": fp8,
    "fp8 with bfloat16 scales": partial(fp8, scale_dtype=torch.bfloat16),
    "fp8 with E8M0 scales": partial(fp8, scale_fmt="ue8m0", scale_name="fc.scale"),
    "fp8 with scales as bytes": partial(fp8, block=(1, 32), scale_fmt="ue8m0", scale_dtype=torch.uint8),
    "fp8 stack": partial(fp8, (3, 64, 96), (32, 48), "experts.gate_up_proj"),
    "fp8 per tensor": partial(fp8, block=None, scale_name="fc.weight_scale"),
    "fp8 per expert": partial(fp8, (3, 40, 50), None, "experts.down_proj"),
    "ragged fp8": ragged_fp8,
    "fp4 experts": fp4_experts,
    "FP8": partial(compressed, "float", type="float", strategy="tensor"),
    "FP8_DYNAMIC": partial(compressed, "float", type="float", strategy="channel"),
    "FP8_BLOCK": partial(compressed, "float", (200, 300), type="float", strategy="block", block_structure=[128, 128]),
    "W8A8": partial(compressed, "int", strategy="channel"),
    "asymmetric int8": partial(compressed, "int", group_size=32, symmetric=False),
    "W4A8": partial(compressed, "int", num_bits=4, group_size=128),
    "int4": partial(compressed, "pack", num_bits=4, group_size=128),
    "int4 with padded rows": partial(compressed, "pack", (20, 101), num_bits=4, strategy="channel", symmetric=False),
    "int4 with one zero point": partial(compressed, "pack", num_bits=4, strategy="tensor", symmetric=False),
    "reordered int4": reordered_int4,
    **{
        f"asymmetric int{bits} in words": partial(compressed, "pack", num_bits=bits, group_size=32, symmetric=False)
        for bits in range(1, 9)
    },
    "mxfp4": partial(compressed, **MXFP4),
    "MXFP8": partial(compressed, "mxfp8", type="float", group_size=32, scale_dtype=torch.uint8),
    "nvfp4": partial(compressed, **NVFP4),
    "gpt-oss": gpt_oss,
    **{f"mlx{bits}": partial(mlx, bits=bits, group_size=64) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx stack": partial(mlx, (3, 8, 128), bits=4, group_size=32),
    "MLX's mxfp4": partial(mlx, bits=4, group_size=32, mode="mxfp4"),
    "MLX's mxfp8": partial(mlx, bits=8, group_size=32, mode="mxfp8"),
    "MLX's nvfp4": partial(mlx, bits=4, group_size=16, mode="nvfp4"),
    "modelopt": modelopt_nvfp4,
    "gptq": gptq,
    **{f"gptq{bits} with g_idx": partial(gptq, bits, desc_act=True) for bits in (2, 3, 4, 8)},
    "gptq_v2 per row": partial(gptq, group_size=-1, version="gptq_v2"),
    "gptq with a short group": partial(gptq, 3, 128, shape=(64, 224)),
    "awq": awq,
}
CASES = list(_BUILDERS)


@cache
def encoded(case):
    """The result is shared, so it must not be changed."""
    return _BUILDERS[case]()


def assert_decoded(found, layer, dtype=torch.float32):
    assert found.dtype == dtype
    allowed = layer.rounding * float(layer.values.abs().max())
    steps = torch.finfo(dtype).eps if allowed else 0
    torch.testing.assert_close(found.float(), layer.values.to(dtype).float(), rtol=steps, atol=allowed)
