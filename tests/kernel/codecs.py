"""The codecs in NumPy, and hard cases for them. test_codec_references.py holds the encoders to their libraries."""

import ml_dtypes
import numpy as np

from restride.cancellation import Cancellation
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.tensors import dtypes
from restride.tensors.spec import checked_spec
from restride.values.table import format_named
from restride_server.service.engine import NativeEngine
from tests.kernel.guarded import guarded

ENGINE = NativeEngine(1 << 32, 1 << 30)
DTYPES = ("float32", "bfloat16", "float16")
SCALE_DTYPES = (*DTYPES, "float8_e4m3fn", "float8_e8m0fnu")
FORMATS = ("fp8-block", "fp8-row", "int4", "int4:16", "int4:48", "mxfp4", "mlx4", "mlx4:32", "mlx8:128", "q8_0", "q4_0")
ELEMENTS = (("e4m3", 8), ("e2m1", 4), ("int8", 8), *(("uint", bits) for bits in range(1, 9)), ("q8_0", 8), ("q4_0", 4))
E4M3, E2M1, F32 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, np.float32


def numpy_dtype(name):
    return dtypes.from_name(name).numpy


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def packed(codes, bits):
    """Each row as one stream of bits, the lowest first."""
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(len(codes), -1), axis=-1, bitorder="little")


def _fp8_block(values):
    rows, columns = values.shape
    padded = np.pad(values.astype(F32), ((0, -rows % 128), (0, -columns % 128)))
    blocks = padded.reshape(len(padded) // 128, 128, -1, 128)
    largest = abs(blocks).max(axis=(1, 3), keepdims=True)
    multiplier = np.where(largest > 0, 1 / largest * F32(448), F32(1))
    codes = np.copysign(np.fmin(abs(blocks * multiplier), F32(448)), blocks).astype(E4M3)
    return codes.reshape(padded.shape)[:rows, :columns], 1 / multiplier


def _symmetric(x, dtype, largest_code):
    scales = (abs(x).max(axis=1, keepdims=True) / F32(largest_code)).astype(dtype)
    scales[scales == 0] = ml_dtypes.finfo(dtype).eps
    return (x / scales.astype(F32)).astype(dtype).astype(F32) + F32(0), scales


def _mxfp4(x, dtype):
    largest = abs(x).max(axis=1, keepdims=True)
    mantissa, exponent = np.frexp(largest)
    exponent = np.minimum(exponent - 1 + (mantissa >= 0.875), ml_dtypes.finfo(dtype).maxexp - 1)
    exponent = np.where(largest > 0, np.maximum(exponent - 2, -127), -127)
    if dtype == np.float16:
        exponent = np.where(largest < 1.5 * 2**-15, 0, np.maximum(exponent, -16))
    quotients = np.ldexp(x, -exponent).astype(dtype).astype(F32) + F32(0)
    return packed(quotients.clip(-6, 6).astype(E2M1).view(np.uint8), 4), (exponent + 127).astype(np.uint8)


def _mlx(x, dtype, bits):
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    step = np.maximum((high - low) / F32(2**bits - 1), F32(1e-7))
    edge, step = np.where(abs(low) > abs(high), (low, step), (high, -step))
    steps = np.rint(edge / step)
    scales, biases = np.where(steps != 0, edge / steps, step), np.where(steps != 0, edge, F32(0))
    codes = np.nan_to_num(np.rint((x - biases) / scales)).clip(0, 2**bits - 1)
    return packed(codes, bits), scales.astype(dtype), biases.astype(dtype)


def _gguf(x, bits):
    extreme = np.take_along_axis(x, abs(x).argmax(axis=1, keepdims=True), axis=1) + F32(0)
    scales = abs(extreme) / F32(127) if bits == 8 else extreme / F32(-8)
    scaled = x * np.where(scales == 0, F32(0), 1 / scales)
    if bits == 8:
        codes = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
    else:
        codes = np.minimum(np.trunc(scaled + F32(8.5)), 15)
    codes = np.where(np.isfinite(scaled), codes, 0).astype(np.int8).view(np.uint8)
    codes = codes if bits == 8 else codes[:, :16] | codes[:, 16:] << 4
    return (np.hstack([scales.astype(np.float16).view(np.uint8), codes]),)


@np.errstate(all="ignore")
def expected_encoding(name, values):
    """The bytes of each result."""
    format, dtype = format_named(name), values.dtype
    if name == "fp8-block":
        return [as_bytes(result) for result in _fp8_block(values)]
    x = values.astype(F32).reshape(-1, format.block[1] or values.shape[1])
    if name == "fp8-row":
        quotients, scales = _symmetric(x, dtype, 448)
        results = quotients.clip(-448, 448).astype(E4M3), scales
    elif format.encoder == "int4":
        quotients, scales = _symmetric(x, dtype, 7.5)
        results = packed(np.rint(quotients.clip(-8, 7)) + 8, 4), scales
    elif name == "mxfp4":
        results = _mxfp4(x, dtype)
    else:
        results = _mlx(x, dtype, format.bits) if format.family == "mlx" else _gguf(x, int(format.bits))
    return [as_bytes(result) for result in results]


def placed(rng, matrix):
    """A copy at a guard page, perhaps unaligned, with its rows apart or backwards."""
    rows, row_bytes = len(matrix), matrix.shape[1] * matrix.itemsize
    step = row_bytes + int(rng.choice([0, 0, 3, 64]))
    memory = guarded(np.full((rows - 1) * step + row_bytes, 0xFF, np.uint8), at_end=rng.random() < 0.8)
    view = np.ndarray(matrix.shape, matrix.dtype, memory, 0, (step, matrix.itemsize))[:: rng.choice([1, 1, 1, -1])]
    view[:] = matrix
    return view


def encode_call(name, values):
    dtype = dtypes.from_name(values.dtype.name)
    specs = format_named(name).coded_specs(checked_spec(dtype, values.shape))
    results = [guarded(np.full(spec.size_bytes, 0xA5, np.uint8), at_end=True) for spec in specs]
    return EncodeCall("w", name, dtype, values, results)


def encoded(name, values, engine=ENGINE):
    call = encode_call(name, values)
    engine.encode([call], Cancellation())
    return call.results


def hard_weights(rng, name, dtype_name, shape):
    """Blocks of every size that the format's scales can hold. Many have few digits, so that their values are ties."""
    dtype, (rows, columns) = numpy_dtype(dtype_name), shape
    block_rows, block_columns = format_named(name).block
    block_columns = block_columns or columns

    def for_each_block(draw):
        grid = draw((-(-rows // block_rows), -(-columns // block_columns)))
        return grid.repeat(block_rows, 0).repeat(block_columns, 1)[:rows, :columns]

    limits = for_each_block(lambda size: rng.choice([6, 7, 8, 12, 15, 16, 24, 30, 127, 254, 255, 448, 510], size))
    grid, bell = np.rint(rng.uniform(-1.1, 1.1, shape) * limits).clip(-limits, limits), rng.normal(size=shape)
    lone = np.where(rng.random(shape) < 0.05, bell, 0)
    spread = np.ldexp(bell, -rng.integers(0, 40, shape))
    kinds = [grid, grid, abs(grid), bell, bell, -abs(bell) - 3, spread, lone, bell * 0, limits * 1.0]
    values = np.choose(for_each_block(lambda size: rng.integers(len(kinds), size=size)), kinds)
    info = ml_dtypes.finfo(dtype)
    most = min(info.maxexp - 1, 18 if name.startswith("q") else 126)
    least = info.minexp - info.nmant
    sizes = for_each_block(lambda size: rng.choice([*range(least, most), *range(least, least + 24), *[-3] * 99], size))
    sizes = sizes - np.frexp(np.choose(values == grid, [8, limits]))[1]
    return np.ldexp(values, sizes).clip(-(2.0**most), 2.0**most).astype(dtype)


def encode_cases(rng, name, dtype):
    """Pairs of a call and its results' bytes: tiles that are whole and short, and ragged edges where they may be."""
    group = format_named(name).block[1]
    if name == "fp8-block":
        shapes = [(1, 1), (130, 31), (127, 129), (256, 2048), (129, 2048 + 128 + 47)]
    elif name == "fp8-row":
        shapes = [(40, columns) for columns in (1, 7, 8, 16, 31, 32, 33, 100, 1000)] + [(600, 259)]
    else:
        shapes = [(rows, blocks * group) for rows, blocks in ((1, 1), (9, 3), (5, 16), (7, 17), (3, 35), (130, 40))]
    weights = [hard_weights(rng, name, dtype, shape) for shape in shapes]
    return [(encode_call(name, placed(rng, values)), expected_encoding(name, values)) for values in weights]


@np.errstate(all="ignore")
def expected_decoding(call):
    rows, columns = call.result.shape
    if call.element in ("q8_0", "q4_0"):
        blocks = np.ascontiguousarray(call.codes).reshape(rows * columns // 32, -1)
        scales, codes = blocks[:, :2].copy().view(np.float16).astype(F32), blocks[:, 2:].view(np.int8)
        codes = codes if call.element == "q8_0" else np.hstack([codes & 15, codes >> 4 & 15]) - 8
        return (codes * scales).reshape(rows, columns).astype(call.dtype.numpy)
    stream = np.unpackbits(call.codes, axis=1, count=columns * call.bits, bitorder="little")
    codes = np.packbits(stream.reshape(rows, columns, -1), axis=2, bitorder="little")[..., 0]
    codes = codes.view({"e4m3": E4M3, "e2m1": E2M1, "int8": np.int8, "uint": np.uint8}[call.element]).astype(F32)
    places = np.arange(columns) // call.block[1] if call.groups is None else call.groups

    def spread(grid, default):
        return F32(default) if grid is None else grid.astype(F32)[np.arange(rows) // call.block[0]][:, places]

    values = (codes - spread(call.zeros, call.zero)) * (spread(call.scales, 1) * F32(call.factor))
    return (values if call.biases is None else values + spread(call.biases, 0)).astype(call.dtype.numpy)


def some_scales(rng, dtype, shape):
    """Small enough that no value overflows float16."""
    if dtype == "float8_e8m0fnu":
        return rng.choice([0, 1, 2, *range(95, 128)], shape).astype(np.uint8).view(numpy_dtype(dtype))
    exponents = rng.choice([-140, -128, -26, -18, *range(-12, 2)], shape)
    return np.ldexp(rng.normal(size=shape), exponents).astype(numpy_dtype(dtype))


def decode_call(rng, element, bits, dtype, shape, block=(1, 32), scale_dtype="float32", extras=(), **fields):
    """Random codes and scales. `extras` names the optional arrays."""
    rows, columns = shape
    if element in ("q8_0", "q4_0"):
        blocks = rng.integers(0, 256, (rows * columns // 32, 2 + 4 * bits), np.uint8)
        blocks[:, :2] = some_scales(rng, "float16", (len(blocks), 1)).view(np.uint8)
        codes, fields = blocks.reshape(rows, -1), {}
    else:
        codes = rng.integers(0, 256, (rows, -(-columns * bits // 8)), np.uint8)
        codes[(element == "e4m3") & (codes & 0x7F == 0x7F)] -= 1
        grid = -(-rows // block[0]), -(-columns // block[1])
        arrays = {
            "scales": some_scales(rng, scale_dtype, grid),
            "biases": some_scales(rng, scale_dtype, grid),
            "zeros": rng.integers(-130, 260, grid, np.int16),
        }
        fields |= {name: placed(rng, array) for name, array in arrays.items() if name in ("scales", *extras)}
        fields |= {"block": block, "scale_dtype": dtypes.from_name(scale_dtype)}
        if "groups" in extras:
            fields["groups"] = rng.integers(0, grid[1], columns, np.int32).repeat(rng.choice([1, 24, 96, 128]))[
                :columns
            ]
    result = placed(rng, np.ones(shape, numpy_dtype(dtype)))
    return DecodeCall("w", element, bits, placed(rng, codes), dtypes.from_name(dtype), result, **fields)


def decode_cases(rng, element, bits, dtype):
    """Calls with every kind of block, scale, zero and edge."""
    if element in ("q8_0", "q4_0"):
        return [decode_call(rng, element, bits, dtype, (5, 32 * blocks)) for blocks in (1, 3, 16, 64, 65, 150)]
    blocks = [(1, 16), (1, 32), (1, 48), (1, 128), (2, 128), (1, 1), (3, 7), (1, 24), (1, 4096), (1, 2500), (9, 10**6)]
    calls = []
    for block in blocks * 3:
        shape = rng.integers(1, 6), rng.choice([1, 15, 16, 33, 256, 300, 2048, 2049, 4096 + 64, 5001])
        is_plain = rng.random() < 0.4
        extras = [name for name in ("zeros", "biases", "groups") if not is_plain and rng.random() < 0.4]
        fields = {"factor": rng.choice([1, 0.37]), "zero": 0 if is_plain else int(rng.choice([0, 8, -3]))}
        calls.append(decode_call(rng, element, bits, dtype, shape, block, rng.choice(SCALE_DTYPES), extras, **fields))
    if (element, bits) == ("uint", 4):  # Spans that are long enough for tables.
        calls.append(decode_call(rng, element, bits, dtype, (9, 2304), (1, 64), "bfloat16", ["biases"]))
        calls.append(decode_call(rng, element, bits, dtype, (9, 2336), (1, 384), "float16", ["zeros"]))
    if element == "e2m1":  # MXFP4 and NVFP4, large enough for tables.
        calls.append(decode_call(rng, element, bits, dtype, (33, 2880), (1, 32), "float8_e8m0fnu"))
        calls.append(decode_call(rng, element, bits, dtype, (33, 2096), (1, 16), "float8_e4m3fn", factor=0.013))
    return calls
