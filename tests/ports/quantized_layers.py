"""Has AutoRound and ModelOpt encode and decode a layer in each of their formats, and saves all that in one file.

Both patch other libraries when they are imported, so this runs in a process of its own.
"""

import sys
from itertools import product

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

OUTPUTS, INPUTS, GROUP = 128, 256, 64


def scales_and_zeros(weight, bits):
    groups = weight.reshape(OUTPUTS, -1, GROUP)
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return scales, (-groups.amin(2) / scales).round()


def gptq(linear, bits, version, desc_act):
    library = qlinear_torch_zp if version == "gptq" else qlinear_torch
    layer = library.QuantLinear(bits, GROUP, INPUTS, OUTPUTS, bias=False, g_idx=desc_act)
    layer.device = "cpu"
    layer.pack(linear, *scales_and_zeros(linear.weight, bits), device="cpu")
    if desc_act:
        layer.g_idx = layer.g_idx[torch.randperm(INPUTS)]
    tensors = dict(layer.state_dict())
    settings = {"bits": bits, "group_size": GROUP, "desc_act": desc_act, "checkpoint_format": version}
    return tensors, {"quant_method": "gptq", **settings}, layer.float()(torch.eye(INPUTS)).T


def awq(linear):
    scales, zeros = (own.T.contiguous() for own in scales_and_zeros(linear.weight, 4))
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales, zeros=zeros, device="cpu")
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T
    return dict(layer.state_dict()), {"quant_method": "awq", "bits": 4, "group_size": GROUP}, values


def nvfp4(weight):
    codes, scales, factor = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, values


def fp8(weight, algorithm, **blocks):
    codes, scales = FP8QTensor.quantize(weight, **blocks)
    values = codes.dequantize(torch.float32, scale=scales, block_sizes=blocks.get("block_sizes"))
    tensors = {"weight": codes._quantized_data, "weight_scale": scales}
    return tensors, {"quant_method": "modelopt", "quant_algo": algorithm}, values


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    weight = linear.weight.data.normal_().mul_(torch.rand(OUTPUTS, 1) + 0.1)
    layers = [gptq(linear, *settings) for settings in product((2, 3, 4, 8), ("gptq", "gptq_v2"), (False, True))]
    layers += [awq(linear), nvfp4(weight), fp8(weight, "FP8"), fp8(weight, "FP8_PER_CHANNEL_PER_TOKEN", axis=0)]
    layers.append(fp8(weight, "FP8_PB_WO", block_sizes={-1: 128, -2: 128}))
    torch.save(layers, sys.argv[1])
