"""The other ways to encode and decode a bfloat16 matrix, each at the best of its settings.

A codec takes a slab of the values, and the same slab of each stored tensor, and writes one side from the other. Threads
share out the slabs, and torch starts none of its own, so that each slab stays in the cache of one core.
"""

import ctypes
import importlib
import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, bfloat16, float16, float32, int8, int16, int32, uint8
from torch._inductor.inductor_prims import force_stride_order

from restride.values.table import FORMATS, GGUF

Codec = Callable[..., object]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else int(os.getenv("OMP_NUM_THREADS", "1"))
_POOL = ThreadPoolExecutor(CORES)
_SLAB_ROWS = (16, 32, 64, 128, 256, 512)
_COMPILED_SLAB_ROWS = (64, 256, 1024)

warnings.filterwarnings("ignore", "bf16 and fp16 are mixed")
torch.set_num_threads(1)
torch._dynamo.config.automatic_dynamic_shapes = False  # Only a slab's height varies.


def _largest(values: Tensor, axes: int | tuple[int, ...] = -1) -> Tensor:
    """The largest magnitude. Eager torch finds it sooner among integers."""
    if torch.compiler.is_compiling():
        return values.abs().amax(axes, keepdim=True)
    return (values.view(int16) & 0x7FFF).amax(axes, keepdim=True).view(bfloat16)


def _integers(values: Tensor) -> Tensor:
    """Eager torch is faster with int16, but the compiler does not vectorize a loop that has one."""
    return values.to(int32 if torch.compiler.is_compiling() else int16)


def _once(values: Tensor) -> Tensor:
    """Has the compiler store it, and not compute it again wherever it is used."""
    return force_stride_order(values, values.stride()) if torch.compiler.is_compiling() else values


def _pack_nibbles(codes: Tensor, out: Tensor) -> None:
    pairs = _integers(codes).to(uint8).view(int16)
    out.copy_(pairs | pairs >> 4)


def _nibbles(codes: Tensor) -> Tensor:
    pairs = codes.to(int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(uint8)


def _pair_table(values: Sequence[float]) -> Tensor:
    """The two bfloat16 values of each byte, as one word."""
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=bfloat16).view(int32).flatten()


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten().int()).view(indices.shape)


_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E2M1_PAIRS = _pair_table([*_E2M1, *(-float(value) for value in _E2M1)])
_INT4_PAIRS, _UINT4_PAIRS = _pair_table(range(-8, 8)), _pair_table(range(16))


def _to_e4m3(values: Tensor, out: Tensor) -> None:
    out.copy_(values.clamp_(-448, 448))


def _to_e4m3_by_bits(values: Tensor, out: Tensor) -> None:
    """Over 256, a value is a float16 whose high bits are its code. That rounds twice."""
    bits = values.clamp_(-448, 448).mul_(1 / 256).half().view(int16)
    out.view(uint8).copy_((bits + 64).bitwise_right_shift_(7).bitwise_and_(127).bitwise_or_(bits >> 8 & 128))


def encode_fp8_block(values: Tensor, codes: Tensor, scales: Tensor, cast: Codec = _to_e4m3) -> None:
    largest = _largest(values, (1, 3)).float()
    factor = _once(torch.where(largest > 0, 448 / largest, 1))
    scales.copy_(1 / factor)
    cast(values.float().mul_(factor), codes)


def encode_fp8_row(values: Tensor, codes: Tensor, scales: Tensor, cast: Codec = _to_e4m3) -> None:
    scales.copy_(scale := _nonzero(_largest(values) / 448))
    cast(values / scale, codes)


def _nonzero(scale: Tensor) -> Tensor:
    return _once(torch.where(scale > 0, scale, torch.finfo(bfloat16).eps))


def decode_fp8(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    values.copy_(codes.float().mul_(scales.float()))


def decode_fp8_by_bits(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    small = codes.view(int8).to(int16).bitwise_left_shift_(7).bitwise_and_(~0x4000).view(float16)
    values.copy_(small.float().mul_(scales.float() * 256))


def encode_int4(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    scales.copy_(scale := _nonzero(_largest(values) / 7.5))
    _pack_nibbles((values / scale).clamp_(-8, 7).round_().add_(8), codes)


def decode_int4(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    values.copy_(_nibbles(codes).float().sub_(8).mul_(scales.float()))


def decode_int4_by_table(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    torch.mul(_look_up(_INT4_PAIRS, codes).view(bfloat16), scales, out=values)


def encode_mxfp4(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    exponent = (((_largest(values).float().view(int32) + (1 << 21)) >> 23) - 2).clamp_(min=0)
    scales.copy_(exponent)
    size = values.float().abs_().mul_(_once((254 - exponent) << 23).view(float32))
    # A code is a concave function of the magnitude, with three straight pieces.
    code = torch.minimum(torch.minimum(size * 2, size + 2), size.mul(0.5).add_(4)).round_().clamp_(max=7)
    sign = torch.where(values < 0, 8.0, 0.0) if torch.compiler.is_compiling() else values.view(int16) >> 12 & 8
    _pack_nibbles(_integers(code).bitwise_or_(_integers(sign)), codes)


def decode_mxfp4(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    code = _nibbles(codes).float()
    size = torch.where(code < 8, code, code - 8)
    size = torch.maximum(torch.maximum(size / 2, size - 2), size * 2 - 8)
    values.copy_(torch.where(code < 8, size, -size).mul_(_once(scales.int() << 23).view(float32)))


def decode_mxfp4_by_table(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    torch.mul(_look_up(_E2M1_PAIRS, codes).view(bfloat16), (scales.to(int16) << 7).view(bfloat16), out=values)


def encode_affine(values: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> None:
    wide, top = values.float(), 255 if codes.shape == values.shape else 15
    low, high = wide.amin(-1, keepdim=True), wide.amax(-1, keepdim=True)
    is_low, scale = low.abs() > high.abs(), ((high - low) / top).clamp_(min=1e-7)
    edge, scale = torch.where(is_low, low, high), torch.where(is_low, scale, -scale)
    steps = (edge / scale).round_()
    scales.copy_(scale := _once(torch.where(steps != 0, edge / steps, scale)))
    biases.copy_(bias := _once(torch.where(steps != 0, edge, 0)))
    wide = wide.sub_(bias).div_(scale).round_().clamp_(0, top)
    if top == 15:
        _pack_nibbles(wide, codes)
    else:
        codes.copy_(_integers(wide))


def decode_affine(values: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> None:
    codes = codes if codes.shape == values.shape else _nibbles(codes)
    values.copy_(codes.float().mul_(scales.float()).add_(biases.float()))


def decode_affine_by_table(values: Tensor, codes: Tensor, scales: Tensor, biases: Tensor) -> None:
    torch.addcmul(biases, _look_up(_UINT4_PAIRS, codes).view(bfloat16), scales, out=values)


def _reciprocal(scale: Tensor) -> Tensor:
    return _once(torch.where(scale != 0, 1 / scale, 0))


def _write_blocks(blocks: Tensor, scale: Tensor, codes: Tensor) -> None:
    blocks[:, :2], blocks[:, 2:] = scale.half().view(uint8), _once(codes.to(uint8))


def _block_scales(blocks: Tensor) -> Tensor:
    return _once(blocks[:, :2].contiguous().view(float16).float())


def encode_q8_0(values: Tensor, blocks: Tensor) -> None:
    scale = _largest(values).float() / 127
    _write_blocks(blocks, scale, _integers(values.float().mul_(_reciprocal(scale)).round_()))


def decode_q8_0(values: Tensor, blocks: Tensor) -> None:
    values.copy_(blocks[:, 2:].to(int8).float().mul_(_block_scales(blocks)))


def encode_q4_0(values: Tensor, blocks: Tensor) -> None:
    wide = values.float()
    low, high = wide.amin(-1, keepdim=True), wide.amax(-1, keepdim=True)
    scale = torch.where(-low > high, low, high) / -8
    codes = _integers(wide.mul_(_reciprocal(scale)).add_(8.5).clamp_(max=15))
    _write_blocks(blocks, scale, codes[:, :16] | codes[:, 16:] << 4)


def decode_q4_0(values: Tensor, blocks: Tensor) -> None:
    codes = blocks[:, 2:].contiguous()
    values.copy_(torch.cat([codes & 15, codes >> 4], 1).float().sub_(8).mul_(_block_scales(blocks)))


# The first of each is also compiled.
_IN_TORCH: dict[str, dict[str, list[Codec]]] = {
    "encode": {
        "fp8-block": [encode_fp8_block, partial(encode_fp8_block, cast=_to_e4m3_by_bits)],
        "fp8-row": [encode_fp8_row, partial(encode_fp8_row, cast=_to_e4m3_by_bits)],
        "int4": [encode_int4],
        "mxfp4": [encode_mxfp4],
        "mlx4": [encode_affine],
        "mlx8": [encode_affine],
        "q8_0": [encode_q8_0],
        "q4_0": [encode_q4_0],
    },
    "decode": {
        "fp8-block": [decode_fp8, decode_fp8_by_bits],
        "fp8-row": [decode_fp8, decode_fp8_by_bits],
        "int4": [decode_int4, decode_int4_by_table],
        "mxfp4": [decode_mxfp4, decode_mxfp4_by_table],
        "mlx4": [decode_affine, decode_affine_by_table],
        "mlx8": [decode_affine],
        "q8_0": [decode_q8_0],
        "q4_0": [decode_q4_0],
    },
}


class Job(NamedTuple):
    action: str
    """Either "encode" or "decode"."""
    format: str
    values: Tensor
    stored: Sequence[Tensor]
    """As Restride gives them: the codes, the scales and any biases."""

    def slabs(self, rows: int) -> list[tuple[Tensor, ...]]:
        """Views with a block to each index of the first axis, or a row of blocks if they are square."""
        (height, width), (block_rows, block_columns) = self.values.shape, FORMATS[self.format].block
        codes, *others = self.stored[: len(FORMATS[self.format].tensors)]
        tensors = [self.values, codes if codes.is_floating_point() else codes.view(uint8), *others]
        across = width // (block_columns or width)
        if block_rows == 1:
            views, step = [tensor.view(height * across, -1) for tensor in tensors], rows * across
        else:
            down = height // block_rows
            views = [tensor.view(down, len(tensor) // down, across, -1) for tensor in tensors]
            step = rows // block_rows
        return list(zip(*(view.split(step) for view in views), strict=True))


class Setting(NamedTuple):
    codec: Codec
    rows: int

    def bound(self, job: Job, threads: int = CORES) -> Callable[[], object]:
        """The slabs are cut here, outside the time."""
        slabs = job.slabs(self.rows)
        for tensor in (tensor for slab in slabs for tensor in slab):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

        def run(first: int = 0) -> None:
            for slab in slabs[first::threads]:
                self.codec(*slab)

        return run if threads == 1 else lambda: list(_POOL.map(run, range(threads)))


def _swept(job: Job, codecs: Sequence[Codec], slab_rows: Sequence[int] = _SLAB_ROWS) -> list[Setting]:
    heights = {max(min(rows, len(job.values) // CORES), FORMATS[job.format].block[0]) for rows in slab_rows}
    return [Setting(codec, rows) for codec in codecs for rows in sorted(heights)]


def with_torch(job: Job) -> list[Setting]:
    return _swept(job, _IN_TORCH[job.action][job.format])


def with_compile(job: Job) -> list[Setting]:
    codec = torch.compile(_IN_TORCH[job.action][job.format][0], fullgraph=True)
    return _swept(job, [codec], _COMPILED_SLAB_ROWS)


@cache
def optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"{name} is not installed, so it is left out.\n", flush=True)
        return None


@cache
def _ggml() -> ctypes.CDLL | None:
    """The library with the vectorized functions. It also gives those of libggml-base, which it depends on."""
    program = shutil.which("llama-quantize")
    folders = [Path(program).resolve().parent / folder for folder in (".", "../lib")] if program else []
    paths = [folder / f"libggml-cpu.{ending}" for folder in folders for ending in ("so", "dylib")]
    if (path := next(filter(Path.exists, paths), None)) is None:
        print("No llama-quantize with a libggml-cpu is on PATH, so ggml is left out.\n", flush=True)
        return None
    library = ctypes.CDLL(str(path))
    library.ggml_cpu_init()
    if not (library.ggml_cpu_has_avx2() or library.ggml_cpu_has_neon()):
        print("This build of ggml has neither AVX2 nor NEON, so a build for this CPU would be faster.\n", flush=True)
    return library


def with_ggml(job: Job) -> list[Setting]:
    """ggml's codecs work on float32, so each slab passes through a buffer. Either ggml or torch casts it."""
    if FORMATS[job.format].family != GGUF or not (library := _ggml()):
        return []
    own = threading.local()

    def call(name: str, source: Tensor, out: Tensor, count: int) -> None:
        getattr(library, name)(*map(ctypes.c_void_p, (source.data_ptr(), out.data_ptr())), ctypes.c_int64(count))

    def codec(values: Tensor, blocks: Tensor, *, cast: str) -> None:
        if not hasattr(own, "wide") or own.wide.shape != values.shape:
            own.wide = torch.empty(values.shape)
        source, out = (values, own.wide) if job.action == "encode" else (own.wide, values)
        if job.action == "decode":
            call(f"dequantize_row_{job.format}", blocks, own.wide, values.numel())
        if cast:
            call(cast, source, out, values.numel())
        else:
            out.copy_(source)
        if job.action == "encode":
            call(f"quantize_row_{job.format}", own.wide, blocks, values.numel())

    casts = ("", "ggml_cpu_bf16_to_fp32" if job.action == "encode" else "ggml_cpu_fp32_to_bf16")
    return _swept(job, [partial(codec, cast=cast) for cast in casts], (4, 16, 64, 256))


def with_gguf(job: Job) -> list[Setting]:
    if FORMATS[job.format].family != GGUF or not (gguf := optional("gguf")):
        return []
    kind = gguf.quants.Q8_0 if job.format == "q8_0" else gguf.quants.Q4_0

    def encode(values: Tensor, blocks: Tensor) -> None:
        blocks.numpy()[:] = kind.quantize_blocks(values.float().numpy())

    def decode(values: Tensor, blocks: Tensor) -> None:
        values.copy_(torch.from_numpy(kind.dequantize_blocks(blocks.numpy())))

    return _swept(job, [encode if job.action == "encode" else decode], (16, 64))


SLAB_PEERS = {"torch": with_torch, "torch.compile": with_compile, "ggml": with_ggml, "gguf": with_gguf}

_MLX_OPTIONS = {"mlx4": {"bits": 4}, "mlx8": {"bits": 8}, "mxfp4": {"mode": "mxfp4"}}


def with_mlx(job: Job) -> Callable[[], Sequence[object]] | None:
    """MLX cannot write into given memory, but it reuses that of its last results. It has a stream for each core."""
    if job.format not in _MLX_OPTIONS or not (mx := optional("mlx.core")):
        return None

    def to_mlx(tensor: Tensor) -> object:
        is_wide = tensor.dtype == bfloat16
        return mx.array(tensor.view(uint8).numpy()).view(mx.bfloat16 if is_wide else mx.uint8)

    streams, given = [mx.new_stream(mx.cpu) for _ in range(CORES)], []
    for shares in zip(*(tensor.chunk(CORES) for tensor in (job.values, *job.stored)), strict=True):
        values, codes, *others = map(to_mlx, shares)
        given.append([values] if job.action == "encode" else [codes.view(mx.uint32), *others])
    mx.eval(given)
    function = partial(mx.quantize if job.action == "encode" else mx.dequantize, **_MLX_OPTIONS[job.format])

    def run() -> Sequence[object]:
        results = [function(*arrays, stream=stream) for arrays, stream in zip(given, streams, strict=True)]
        mx.eval(results)
        return results

    return run


def copy_from_mlx(job: Job, results: Sequence[object]) -> None:
    is_encoded, byte = job.action == "encode", optional("mlx.core").uint8
    by_tensor = zip(*results, strict=True) if is_encoded else [results]
    for out, shares in zip(job.stored if is_encoded else [job.values], by_tensor, strict=True):
        out.view(uint8).numpy()[:] = np.concatenate([np.array(share.view(byte)) for share in shares])


def plain_copy(source: Tensor, out: Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, copy in (("torch", Tensor.copy_), ("NumPy", lambda to, of: np.copyto(to.numpy(), of.numpy()))):
        shares = out.view(uint8).chunk(CORES), source.view(uint8).chunk(CORES)
        yield f"a copy by {name}", lambda copy=copy, shares=shares: list(_POOL.map(copy, *shares))


def compressed_tensors_converter(source: Path, format: str | None) -> Callable[[Path], object] | None:
    """Its own dequantizer. It ships no quantizer of files, so that is its converter around its own functions."""
    if not optional("compressed_tensors"):
        return None
    from compressed_tensors import logger, quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints import convert
    from compressed_tensors.quantization.utils import calculate_qparams

    logger.disable("compressed_tensors")
    if format is None:
        return partial(
            convert.convert_checkpoint, source, converter=convert.FP8BlockDequantizer.from_pretrained(source)
        )
    preset, storage = {"fp8-block": ("FP8_BLOCK", "float-quantized"), "int4": ("W4A16", "pack-quantized")}[format]
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    compressor, (rows, columns) = BaseCompressor.get_value_from_registry(storage), FORMATS[format].block

    class Quantizer(convert.Converter):
        def process(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            results = {}
            for name, weight in tensors.items():
                blocks = weight.view(len(weight) // rows, rows, -1, columns)
                scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
                stored = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
                results |= {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}
            return results

        def validate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return tensors

        def update_config(self, config: object) -> object:
            groups = {"group_0": scheme}
            return quantization.QuantizationConfig(
                config_groups=groups, format=storage, quantization_status="compressed"
            )

        def get_dependencies(self, weight_name: str) -> set[str]:
            return set()

    return partial(convert.convert_checkpoint, source, converter=Quantizer())
