"""Cuts a weight into bands of whole blocks, and finds where each band's codes and scales go."""

import math
from collections.abc import Callable, Container, Iterator

import numpy as np

from restride.mapping.interfaces import EncodeCall, Encoding
from restride.tensors.dtypes import Array
from restride.values.table import format_named

Range = tuple[int, int, Array]
"""The index of an output, an offset in it, and the bytes from there on."""


def bands(encoding: Encoding, most_elements: int) -> Iterator[range]:
    """Ranges of the weight's elements. None is less than one row of blocks."""
    block_rows, (height, width) = format_named(encoding.format).block[0], _matrix(encoding)
    step, size = max(1, most_elements // (block_rows * width)) * block_rows * width, height * width
    for start in range(0, encoding.weight.spec.length, size):
        yield from (range(begin, min(begin + step, start + size)) for begin in range(start, start + size, step))


def _matrix(encoding: Encoding) -> tuple[int, int]:
    """The rows and columns that are encoded as one. That is a whole stack, unless each matrix ends in a short block."""
    *stack, rows, columns = encoding.weight.spec.shape
    is_ragged = rows % format_named(encoding.format).block[0]
    return rows if is_ragged else rows * math.prod(stack), columns


def encoded_bytes(encoding: Encoding, size_bytes: int) -> int:
    """About what this much of the weight becomes."""
    spec = encoding.weight.spec
    return sum(own.size_bytes for own in format_named(encoding.format).specs(spec)) * size_bytes // spec.size_bytes


def encode_calls(
    encoding: Encoding,
    offset_bytes: int,
    data: Array,
    buffer: Callable[[int, int, int], Array | None],
    wanted: Container[int],
) -> Iterator[tuple[EncodeCall, list[Range]]]:
    """The calls that encode a band or a whole weight into a sink's buffers, each with the ranges that have none."""
    format, (name, spec, _), (height, width) = format_named(encoding.format), encoding.weight, _matrix(encoding)
    rows, block_rows = data.view(spec.dtype.carrier).reshape(-1, width), format.block[0]
    first = offset_bytes // (width * spec.dtype.width_bytes)
    unplaced: list[Range] = []

    def memory(index: int, begin: int, size_bytes: int) -> Array:
        if index in wanted and (own := buffer(index, begin, size_bytes)) is not None:
            return own
        new = np.empty(size_bytes, np.uint8)
        if index in wanted:
            unplaced.append((index, begin, new))
        return new

    for begin in range(0, len(rows), height):
        band, (matrix, row), results = rows[begin : begin + height], divmod(first + begin, height), list[Array]()
        for index, own in zip(encoding.outputs, format.coded_specs(spec), strict=False):
            step, row_bytes = block_rows if results else 1, own.shape[-1] * own.dtype.width_bytes
            start = matrix * math.ceil(height / step) + row // step
            results.append(memory(index, start * row_bytes, math.ceil(len(band) / step) * row_bytes))
        if format.shape_name and not first + begin:
            memory(encoding.outputs[-1], 0, 8 * len(spec.shape))[:] = np.array(spec.shape, "<i8").view(np.uint8)
        yield EncodeCall(name, format.name, spec.dtype, band, results), unplaced
        unplaced = []
