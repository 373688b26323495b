"""W + s·BA in float32, for any rectangle of W, rounded once to W's dtype.

The order in which BLAS adds an element's terms depends on the shape of the call, on the element's place in it, and on
the number of threads. So the product is made of tiles of one shape, on a grid that is fixed to the whole matrix, and an
element has the same bits in every slab and shard. A tile is too small for BLAS to start threads of its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from restride.cancellation import Cancellation
from restride.errors import InputError, sanitize
from restride.mapping.boxes import run
from restride.mapping.interfaces import Engine, Reader
from restride.mapping.tensor_map import Input, Output, Part, TensorMap
from restride.mapping.windows import copied
from restride.reasons import Reason
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import TensorSpec, checked_spec
from restride.tensors.views import as_bytes
from restride.values.rectangles import ComputedReader, rectangle

# OpenBLAS adds the terms of a call's first and last 8 columns in another order than the rest, and than torch does.
_MARGIN = 8
_TILE_ROWS, _TILE_COLUMNS, _TILE_TERMS = 48, (256, 128, 64), 128
_ONE_THREAD_PRODUCTS = 1 << 19
# The factors are read once for each band, which is summed one row of tiles at a time, to stay in the cache.
_BAND_ROWS, _BAND_COLUMNS = 16 * _TILE_ROWS, 8 * _TILE_COLUMNS[0]
_LEAST_ENGINE_ELEMENTS = 1 << 14

Values = Callable[[range, range], Array]
"""Gives these rows and columns of a matrix, as numbers."""


class Update(NamedTuple):
    """scale · left @ right."""

    left: Values
    right: Values
    rank: int
    scale: float


def values_of(reader: Reader, dtype: DType) -> Values:
    width = row_length(reader.shape)
    return lambda rows, columns: rectangle(reader, dtype, rows, columns, width).view(dtype.numpy)


def transposed(values: Values) -> Values:
    return lambda rows, columns: values(columns, rows).T


def row_length(shape: tuple[int, ...]) -> int:
    """A convolution is a matrix with a row for each output, and a vector is one row."""
    return math.prod(shape[1:] or shape)


def updated(name: str, spec: TensorSpec, base: Values, updates: Sequence[Update], engine: Engine) -> Reader:
    """`base` plus each update in turn, as a tensor of this shape and dtype."""
    dtype, width = spec.dtype, row_length(spec.shape)

    def fill(rows: range, columns: range, out: Array) -> None:
        before, products = base(rows, columns), [_Product(update, rows, columns) for update in updates]
        sums = np.empty((_TILE_ROWS, len(columns)), np.float64 if before.itemsize == 8 else np.float32)
        for piece in _cut(rows, _TILE_ROWS):
            total = _cast(before[_within(piece, rows)], sums[: len(piece)], engine)
            for product in products:
                total += product.rows(piece)
            _check_finite(name, total, dtype)
            _cast(total, out[_within(piece, rows)], engine)

    def compute(rows: range, columns: range, out: Array) -> None:
        with np.errstate(all="ignore"):
            for down in _cut(rows, _BAND_ROWS):
                for across in _cut(columns, _BAND_COLUMNS):
                    fill(down, across, out[_within(down, rows), _within(across, columns)].view(dtype.numpy))

    reader = ComputedReader((math.prod(spec.shape) // max(width, 1), width), dtype, compute)
    reader.shape = spec.shape  # Its windows count elements in C order, which is the matrix's too.
    return reader


class _Product:
    """One band of an update."""

    def __init__(self, update: Update, rows: range, columns: range) -> None:
        rank, terms = update.rank, min(update.rank, _TILE_TERMS)
        width = next(own for own in _TILE_COLUMNS if _TILE_ROWS * (own + 2 * _MARGIN) * terms < _ONE_THREAD_PRODUCTS)
        self._rows, across = _whole_tiles(rows, _TILE_ROWS), _whole_tiles(columns, width)
        self._wanted, self._scale, count = _within(columns, across), np.float32(update.scale), len(across) // width
        self._left = np.zeros((len(self._rows), rank), np.float32)
        self._left[_within(rows, self._rows)] = update.left(rows, range(rank))
        right = np.zeros((rank, len(across)), np.float32)
        right[:, self._wanted] = update.right(range(rank), columns)
        self._right = np.zeros((count, rank, width + 2 * _MARGIN), np.float32)
        self._right[..., _MARGIN:-_MARGIN] = right.reshape(rank, count, width).swapaxes(0, 1)
        self._tiles = np.empty((count, _TILE_ROWS, width + 2 * _MARGIN), np.float32)
        self._joined = np.empty((_TILE_ROWS, count, width), np.float32)

    def rows(self, rows: range) -> Array:
        """Those of one row of tiles. The next call overwrites them."""
        whole = _whole_tiles(rows, _TILE_ROWS)
        left = self._left[_within(whole, self._rows)]
        np.matmul(left[:, :_TILE_TERMS], self._right[:, :_TILE_TERMS], out=self._tiles)
        for first in range(_TILE_TERMS, left.shape[1], _TILE_TERMS):
            self._tiles += left[:, first : first + _TILE_TERMS] @ self._right[:, first : first + _TILE_TERMS]
        np.copyto(self._joined, self._tiles[..., _MARGIN:-_MARGIN].swapaxes(0, 1))
        self._joined *= self._scale
        return self._joined.reshape(_TILE_ROWS, -1)[_within(rows, whole), self._wanted]


def _cast(values: Array, out: Array, engine: Engine) -> Array:
    """The kernel gives NumPy's bits, up to ten times as fast. A server would be slower."""
    if values.dtype == out.dtype or values.size < _LEAST_ENGINE_ELEMENTS or not engine.is_local:
        np.copyto(out, values, casting="unsafe")
        return out
    before, after = (checked_spec(dtypes.as_dtype(own.dtype), (own.size,)) for own in (values, out))
    tensor_map = TensorMap([Input("", before)], [Output("", after, (Part(0, run(0, 0, out.size)),))], "ieee")
    result = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    engine.apply(tensor_map, [values.ravel().view(before.dtype.carrier)], [as_bytes(result)], Cancellation())
    return out if result is out else copied(result, out)


def _check_finite(name: str, values: Array, dtype: DType) -> None:
    extremes = np.array([values.min(), values.max()])
    if not np.isfinite(extremes).all():
        raise InputError(
            Reason.NOT_FINITE,
            f"{sanitize(name)}: with the adapter merged, it holds NaN or infinity. Either the base is damaged, or the "
            "adapter's training diverged. Try an earlier checkpoint.",
        )
    if not np.isfinite(extremes.astype(dtype.numpy)).all():
        raise InputError(
            Reason.CAST_OVERFLOW,
            f"{sanitize(name)}: with the adapter merged, it reaches {np.abs(extremes).max():.5g}, but {dtype.name} "
            f"ends at {casts.largest_value(dtype.name):.5g}. Convert the base to a wider dtype first.",
        )


def _whole_tiles(span: range, step: int) -> range:
    return range(span.start - span.start % step, span.stop + -span.stop % step)


def _cut(span: range, step: int) -> Iterator[range]:
    """At the multiples of `step`."""
    return (range(max(begin, span.start), min(begin + step, span.stop)) for begin in _whole_tiles(span, step)[::step])


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
