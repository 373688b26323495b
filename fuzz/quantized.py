"""Quantized layers whose configs and shapes are changed at random."""

import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from restride.cancellation import Cancellation
from restride.formats.source import Source, StoredTensor
from restride.mapping.windows import ArrayReader
from restride.pipeline.decode import decoded
from restride.tensors import dtypes
from restride.v1.pack_pb2 import PackOptions
from restride_server.embedded.transport import EmbeddedTransport

_GROUP = {
    "targets": ["Linear", "re:f.*"],
    "format": "pack-quantized",
    "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False},
}
_ROTATION = {"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}}
_NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
_LAYERS: list[tuple[dict[str, Any], str]] = [
    (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 48], "expert_dtype": "fp4"},
        "weight float8_e4m3fn 2 32 64, weight_scale_inv float32 2 2 2",
    ),
    (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": _GROUP},
            "ignore": [],
            "transform_config": _ROTATION,
        },
        "weight_packed int32 64 8, weight_scale float16 64 2, weight_zero_point int32 8 2, weight_shape int64 2",
    ),
    ({"quant_method": "mxfp4"}, "weight_blocks uint8 2 8 2 16, weight_scales uint8 2 8 2"),
    (
        {"bits": 4, "group_size": 64, "mode": "affine", "fc": {"bits": 3, "group_size": 32}},
        "weight uint32 8 6, scales float16 8 2, biases float16 8 2",
    ),
    (
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"fc": _NVFP4}}},
        "weight uint8 8 16, weight_scale float8_e4m3fn 8 2, weight_scale_2 float32, input_scale float32",
    ),
    (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "dynamic": {"+:fc": {"bits": 3}}},
        "qweight int32 6 32, qzeros int32 2 3, scales float16 2 32, g_idx int32 64",
    ),
    (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True, "backend": "auto"},
        "qweight int32 64 2, qzeros int32 2 2, scales float16 2 16",
    ),
]
_VALUES: list[Any] = [
    *(
        None,
        True,
        False,
        -1,
        0,
        1,
        2,
        3,
        4,
        8,
        16,
        32,
        64,
        2**30,
        2**70,
        4.0,
        float("nan"),
        [],
        [1, 1],
        [[]],
        {},
        {"": 0},
    ),
    *("", "re:(", "re:[[a]", "\ud800", "fp8", "gptq", "awq", "mxfp8", "FP8", "float", "tensor", "channel", "block"),
]


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from _places(holder[key])


def decode_changed(below: Callable[[int], int]) -> Source:
    """Plans a layer, and reads whatever the plan accepts. `below` chooses a number under its argument."""
    settings, parts = _LAYERS[below(len(_LAYERS))]
    config = {"dtype": "float32", "text_config": {"quantization_config": copy.deepcopy(settings)}}
    for _ in range(below(3)):
        places = list(_places(config))
        holder, key = places[below(len(places))]
        holder[key] = copy.deepcopy(_VALUES[below(len(_VALUES))])
    tensors = []
    for name, dtype_name, *sizes in map(str.split, parts.split(",")):
        dtype, shape = dtypes.from_name(dtype_name), list(map(int, sizes))
        if below(8) == 7:
            at = below(len(shape) + 1)
            shape[at : at + below(2)] = [below(4)] * below(2)
        if below(24) == 23:
            dtype = dtypes.ALL[below(len(dtypes.ALL))]
        array = np.full(shape, 64 if name == "weight_shape" else 1, dtype.carrier)
        tensors.append(StoredTensor(f"fc.{name}", dtype, array.shape, partial(ArrayReader, array)))
    source, stop = Source(tensors, config_json=json.dumps(config)), Cancellation()
    result = decoded(source, PackOptions(dequantize=True), partial(EmbeddedTransport().engine, None), stop)
    for tensor in result.tensors:
        assert tensor.read().shape == tensor.shape
    return result
