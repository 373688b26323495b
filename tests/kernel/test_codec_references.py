"""Each encoder equals its reference, bit for bit, on the hard cases that hold the kernels to NumPy."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from restride.values.table import format_named
from tests.kernel.codecs import DTYPES, F32, FORMATS, as_bytes, encoded, expected_encoding, hard_weights

pytestmark = pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="too slow under make sanitize")


def to_torch(values):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(values.astype(F32)).to(getattr(torch, values.dtype.name))


def from_torch(tensors):
    torch = pytest.importorskip("torch")
    return [tensor.contiguous().view(torch.uint8).numpy() for tensor in tensors]


def by_transformers(format, values):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    results = fp8.Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"a.weight": to_torch(values)})
    codes, scales = from_torch(results.values())
    # Its multiplier overflows on a tiny block, whose zeros become NaN. Ours become 448, beside the same scale of 0.
    return np.where(codes & 0x7F == 0x7F, 0x7E | np.signbit(values.astype(F32)) << 7, codes).astype(np.uint8), scales


def by_compressed_tensors(format, values):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    preset, storage = {
        "fp8-row": ("FP8_DYNAMIC", "float-quantized"),
        "int4": ("W4A16", "pack-quantized"),
        "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    }[format.encoder]
    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), to_torch(values)
    if format.encoder == "int4":
        scheme.weights.group_size = format.block[1]
    blocks = weight.unflatten(1, (-1, format.block[1] or weight.shape[1]))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
    layer = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    results = BaseCompressor.get_value_from_registry(storage).compress(layer, scheme)
    return from_torch(results[name] for name, _ in format.tensors)


def by_mlx(format, values):
    mx = pytest.importorskip("mlx.core")
    with mx.stream(mx.cpu):
        weight = mx.array(values.view(np.uint8)).view(getattr(mx, values.dtype.name))
        return [np.array(result.view(mx.uint8)) for result in mx.quantize(weight, format.block[1], format.bits)]


@np.errstate(all="ignore")
def by_gguf(format, values):
    gguf = pytest.importorskip("gguf")
    # Unlike ggml, the package keeps the sign of a -0 that starts a block of zeros.
    return [gguf.quantize(values.astype(F32) + F32(0), gguf.GGMLQuantizationType[format.name.upper()])]


REFERENCES = {"fp8": by_transformers, "compressed-tensors": by_compressed_tensors, "mlx": by_mlx, "gguf": by_gguf}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel_and_the_numpy_oracle_equal_the_reference(name, dtype):
    format = format_named(name)
    values = hard_weights(np.random.default_rng(5), name, dtype, (1024, 1536) if name == "fp8-block" else (512, 384))
    wanted = REFERENCES[format.family](format, values)
    for ours, numpys, theirs in zip(encoded(name, values), expected_encoding(name, values), wanted, strict=True):
        np.testing.assert_array_equal(ours, as_bytes(theirs))
        np.testing.assert_array_equal(numpys, as_bytes(theirs))
