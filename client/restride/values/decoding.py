"""Reads windows of a quantized layer's values. Only the codes and scales under a window are read.

The engine decodes a matrix whose rows are streams of codes. GPTQ's and AWQ's codes are transposed into that form while
they are still packed, and gpt-oss's values are transposed after it.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, sanitize
from restride.mapping.boxes import Box, simplified
from restride.mapping.interfaces import DecodeCall, Engine, Reader
from restride.mapping.tensor_map import Input, Output, Part, TensorMap
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import checked_spec
from restride.tensors.views import as_bytes, contiguous_strides
from restride.values import ggml
from restride.values.arithmetic import FLOAT32
from restride.values.layers import StoredLayer
from restride.values.rectangles import ComputedReader, rectangle
from restride.values.schemes import AWQ, GPT_OSS, GPTQ, ROWS, WHOLE

_NATIVE_BLOCKS = ("q8_0", "q4_0")
_BAND_VALUES = 1 << 22
_DIRECT_BAND_VALUES = 1 << 24
"""Where the engine reads the stored codes as they lie, and no temporary need fit the cache."""
_MOST_BYTES_PER_VALUE = 16
"""In a call: its result, its code, and a scale and a bias of its own."""
_WORD_VALUES = 32
"""So many codes of any width fill whole words."""
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where a word has each of its eight outputs."""


def open_decoded(layer: StoredLayer, dtype: DType, engine: Callable[[], Engine], stop: Cancellation) -> Reader:
    return ComputedReader(layer.shape, dtype, _Decoder(layer, dtype, engine(), stop).compute)


@cache
def package_decoder(format: str) -> Callable[[Array], Array] | None:
    """The `gguf` package's decoder of one of GGUF's types. None if the engine has its own."""
    if format in _NATIVE_BLOCKS:
        return None
    try:
        import gguf
    except ImportError:
        raise Error(
            Reason.MISSING_DEPENDENCY, f"decoding {format} needs the gguf package. Run: pip install 'restride[gguf]'"
        ) from None
    code, _, block_bytes = ggml.block_type(format)
    try:
        kind = gguf.GGMLQuantizationType(code)
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)  # It also makes its tables, before any thread does.
    except (ValueError, NotImplementedError):
        raise InputError(
            Reason.UNKNOWN_QUANTIZATION, f"the gguf package cannot decode {format}. Convert it with llama-quantize."
        ) from None
    return lambda blocks: gguf.dequantize(blocks, kind)


class _Decoder:
    def __init__(self, layer: StoredLayer, dtype: DType, engine: Engine, stop: Cancellation) -> None:
        scheme = layer.scheme
        if scheme.order == ROWS and scheme.block[0] == 1 and layer.parts.keys().isdisjoint(("zeros", "factor")):
            layer = layer._replace(stack=(), outputs=math.prod(layer.stack) * layer.outputs)  # As one matrix.
        self._layer, self._scheme, self._dtype, self._engine, self._stop = layer, scheme, dtype, engine, stop
        self._readers = {role: tensor.open() for role, tensor in layer.parts.items() if role != "shape"}
        self._block, self._grid = layer.block, layer.grid
        self._groups, self._factors = self._read_groups(), self._read_factors()
        self._has_column_blocks = self._groups is None and scheme.block[1] != WHOLE
        self._step = math.lcm(_WORD_VALUES, self._block[1] if self._has_column_blocks else 1)
        is_direct = scheme.order == ROWS and (bool(scheme.scales) or scheme.name in _NATIVE_BLOCKS)
        self._band_values = min(
            _DIRECT_BAND_VALUES if is_direct else _BAND_VALUES, engine.call_bytes // _MOST_BYTES_PER_VALUE
        )
        if scheme.order == GPTQ and scheme.zero and layer.outputs and layer.inputs:
            self._check_version()

    def compute(self, rows: range, columns: range, out: Array) -> None:
        """The rows are counted through the whole stack."""
        inputs_first = self._scheme.order == GPT_OSS
        height, block = (self._layer.inputs, self._step) if inputs_first else (self._layer.outputs, self._block[0])
        width = len(columns) if inputs_first else len(self._widened(columns))
        for matrix, band, begin in _bands(rows, height, block, max(1, self._band_values // width)):
            self._stop.check()
            part = out[begin : begin + len(band)]
            outputs, inputs = (columns, band) if inputs_first else (band, columns)
            wide = self._widened(inputs)
            if wide == inputs and not inputs_first:
                self._decode(matrix, outputs, inputs, part)
                continue
            self._decode(matrix, outputs, wide, values := np.empty((len(outputs), len(wide)), out.dtype))
            values = values[:, inputs.start - wide.start : inputs.stop - wide.start]
            if inputs_first:
                self._permute(values, (1, 0), part)
            else:
                part[...] = values

    def _widened(self, inputs: range) -> range:
        """To whole blocks and words."""
        step = self._step
        return range(inputs.start // step * step, min(-(-inputs.stop // step) * step, self._layer.inputs))

    def _decode(self, matrix: int, outputs: range, inputs: range, out: Array) -> None:
        """The outputs start on a block, or lie within one."""
        scheme, name = self._scheme, self._layer.parts["codes"].name
        codes = self._codes(matrix, outputs, inputs)
        call = DecodeCall(name, scheme.element, scheme.bits, codes, self._dtype, out)
        if scheme.scales:
            call = self._with_scales(call, matrix, outputs, inputs)
        elif decode := package_decoder(scheme.name):
            with np.errstate(all="ignore"):
                values = decode(codes)
            if not np.isfinite(values).all():
                raise InputError(Reason.NOT_FINITE, f"{sanitize(name)} holds NaN or infinity, so its file is damaged.")
            self._apply(values, FLOAT32, Box((out.size,), 0, (1,), 0, (1,)), out, self._dtype)
            return
        self._engine.decode([call], self._stop)

    def _with_scales(self, call: DecodeCall, matrix: int, outputs: range, inputs: range) -> DecodeCall:
        scheme, (height, width) = self._scheme, self._block
        rows = range(outputs.start // height, -(-outputs.stop // height))
        columns = range(self._grid[1])
        if self._has_column_blocks:
            columns = range(inputs.start // width, -(-inputs.stop // width))
        scale_dtype = self._layer.parts["scales"].dtype
        return call._replace(
            block=self._block,
            scale_dtype=dtypes.from_name(scheme.byte_scales) if scale_dtype is dtypes.UINT8 else scale_dtype,
            scales=self._per_block("scales", matrix, rows, columns),
            factor=self._factors[matrix % len(self._factors)],
            zero=scheme.zero,
            zeros=self._zeros(matrix, rows, columns) if "zeros" in self._readers else None,
            biases=self._per_block("biases", matrix, rows, columns) if "biases" in self._readers else None,
            groups=None if self._groups is None else self._groups[inputs.start : inputs.stop],
        )

    def _rectangle(self, role: str, rows: range, columns: range, width: int | None = None, first: int = 0) -> Array:
        """`first` is the row that `rows` are counted from."""
        rows = range(first + rows.start, first + rows.stop)
        return rectangle(self._readers[role], self._layer.parts[role].dtype, rows, columns, width)

    def _codes(self, matrix: int, outputs: range, inputs: range) -> Array:
        """A row of bytes for each output."""
        scheme, codes = self._scheme, self._layer.parts["codes"]
        if scheme.order == AWQ:
            return self._awq_codes(outputs, inputs)
        if scheme.scales:
            words = _words(inputs, scheme.bits, 8 * codes.dtype.width_bytes)
        else:
            _, block_values, block_bytes = ggml.block_type(scheme.name)
            words = range(inputs.start // block_values * block_bytes, inputs.stop // block_values * block_bytes)
        if scheme.order == GPTQ:
            return self._permute(self._rectangle("codes", words, outputs), (1, 0)).view(np.uint8)
        width = self._layer.inputs // 2 if scheme.order == GPT_OSS else None
        return self._rectangle("codes", outputs, words, width, matrix * self._layer.outputs).view(np.uint8)

    def _awq_codes(self, outputs: range, inputs: range) -> Array:
        """Two inputs trade nibbles, so that each byte is one output's. The bytes can then be transposed."""
        words = _words(outputs, 4)
        stored, low = self._rectangle("codes", inputs, words).view(np.uint32), np.uint32(0x0F0F0F0F)
        even, odd = traded = self._permute(stored.reshape(-1, 2, len(words)), (1, 0, 2))
        difference = even >> 4
        difference ^= odd
        difference &= low
        odd ^= difference
        difference <<= 4
        even ^= difference
        # Nibble n of byte 2a + b is output 4b + 2n + a of its word.
        codes = self._permute(traded.view(np.uint8).reshape(2, len(even), len(words), 2, 2), (2, 4, 0, 3, 1))
        return codes.reshape(-1, len(even))[outputs.start % 8 :][: len(outputs)]

    def _per_block(self, role: str, matrix: int, rows: range, columns: range) -> Array:
        if self._scheme.order in (GPTQ, AWQ):
            return np.ascontiguousarray(self._rectangle(role, columns, rows).T)
        is_shared = math.prod(self._layer.parts[role].shape) == 1
        return self._rectangle(role, rows, columns, self._grid[1], 0 if is_shared else matrix * self._grid[0])

    def _zeros(self, matrix: int, rows: range, columns: range) -> Array:
        scheme, stored = self._scheme, self._layer.parts["zeros"]
        if stored.dtype.width_bytes == 1:
            return self._per_block("zeros", matrix, rows, columns).astype(np.int16) + np.int16(scheme.zero)
        # They are packed along the outputs.
        first = rows.start // _WORD_VALUES * _WORD_VALUES
        words = _words(range(first, rows.stop), scheme.bits)
        if scheme.order == ROWS:
            packed = self._rectangle("zeros", words, columns, first=matrix * stored.shape[-2]).T
        else:
            packed = self._rectangle("zeros", columns, words)
        zeros = _unpacked(np.ascontiguousarray(packed).view(np.uint8), scheme.bits)
        if scheme.order == AWQ:
            zeros = zeros.reshape(len(columns), -1, 8)[..., _AWQ_NIBBLES].reshape(len(columns), -1)
        if scheme.are_zeros_one_less:
            zeros = (zeros + np.uint8(1)) & np.uint8((1 << scheme.bits) - 1)
        return np.ascontiguousarray(zeros[:, rows.start - first : rows.stop - first].T, np.int16)

    def _check_version(self) -> None:
        """Some symmetric models state the wrong version of GPTQ, which would shift every weight by one step."""
        zeros, middle = self._zeros(0, range(self._layer.outputs), range(1)), self._scheme.zero
        is_first = self._scheme.are_zeros_one_less
        if (zeros == middle + (1 if is_first else -1)).all():
            raise InputError(
                Reason.INVALID_QUANTIZATION,
                f"{sanitize(self._layer.parts['zeros'].name)} gives zero points of {zeros[0, 0]}, but the config says "
                f"sym, which means {middle}. Set its checkpoint_format to {'gptq_v2' if is_first else 'gptq'}.",
            )

    def _read_groups(self) -> Array | None:
        """None if the inputs lie in the order of their groups. compressed-tensors may say that with -1 throughout."""
        if (stored := self._layer.parts.get("groups")) is None:
            return None
        groups = self._readers["groups"].read().view(stored.dtype.carrier)
        is_unset = self._scheme.order == ROWS and (groups == -1).all()
        if is_unset or np.array_equal(groups, np.arange(len(groups)) // self._block[1]):
            return None
        if not 0 <= groups.min() <= groups.max() < self._grid[1]:
            raise InputError(
                Reason.INVALID_QUANTIZATION,
                f"{sanitize(stored.name)} names the groups {groups.min()} to {groups.max()}, but its layer has scales "
                f"for 0 to {self._grid[1] - 1}. The file is damaged, or its config is another model's.",
            )
        return np.ascontiguousarray(groups, np.int32)

    def _read_factors(self) -> list[float]:
        """One for each matrix, or one for all."""
        if (stored := self._layer.parts.get("factor")) is None:
            return [1.0]
        stated = self._readers["factor"].read().view(stored.dtype.numpy).astype(np.float32).reshape(-1)
        with np.errstate(all="ignore"):
            factors = 1 / stated if self._scheme.is_divisor else stated
        if not np.isfinite([stated, factors]).all():
            raise InputError(
                Reason.NOT_FINITE, f"{sanitize(stored.name)} gives a scale of NaN or infinity, so its file is damaged."
            )
        return [float(factor) for factor in factors]

    def _permute(self, array: Array, axes: tuple[int, ...], out: Array | None = None) -> Array:
        """As `np.transpose` and a copy, which a local engine does several times as fast."""
        permuted = array.transpose(axes)
        out = np.empty(permuted.shape, array.dtype) if out is None else out
        if self._engine.is_local:
            dtype, strides = dtypes.from_numpy(array.dtype), contiguous_strides(array.shape, 1)
            box = Box(out.shape, 0, tuple(strides[axis] for axis in axes), 0, contiguous_strides(out.shape, 1))
            self._apply(array, dtype, box, out, dtype)
        else:
            out[...] = permuted
        return out

    def _apply(self, array: Array, dtype: DType, box: Box, out: Array, out_dtype: DType) -> None:
        name = self._layer.name
        tensor_map = TensorMap(
            [Input(name, checked_spec(dtype, array.shape))],
            [Output(name, checked_spec(out_dtype, out.shape), (Part(0, (simplified(box),)),))],
        )
        self._engine.apply(tensor_map, [array], [as_bytes(out)], self._stop)


def _bands(rows: range, height: int, block: int, most: int) -> Iterator[tuple[int, range, int]]:
    """Cuts a stack's rows into bands that start on a block or lie within one.

    Each comes with the number of its matrix, its rows in that, and its place in `rows`.
    """
    row = rows.start
    while row < rows.stop:
        matrix, begin = divmod(row, height)
        length = most // block * block or most
        if begin % block:
            length = min(length, -begin % block)
        length = min(length, height - begin, rows.stop - row)
        yield matrix, range(begin, begin + length), row - rows.start
        row += length


def _words(values: range, bits: int, word_bits: int = 32) -> range:
    """The words that hold these values of a stream."""
    return range(values.start * bits // word_bits, -(-values.stop * bits // word_bits))


def _unpacked(streams: Array, bits: int) -> Array:
    """A byte for each code, from rows of bytes with the lowest bits first."""
    if 8 % bits == 0:
        fields = [(streams >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(len(streams), -1)
    single = np.unpackbits(streams, 1, streams.shape[1] * 8 // bits * bits, "little")
    return np.packbits(single.reshape(len(streams), -1, bits), -1, "little")[..., 0]
