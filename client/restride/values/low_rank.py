"""W + s·BA in float32, for any rectangle of W, rounded once to W's dtype.

The order in which BLAS adds an element's terms depends on the shape of the call, on the element's place in it, and on
the number of threads. So the product is made of tiles of one shape, on a grid that is fixed to the whole matrix, and an
element has the same bits in every slab and shard. A tile is too small for BLAS to start threads of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.interfaces import Reader
from restride.reasons import Reason
from restride.tensors import casts
from restride.tensors.dtypes import Array, DType
from restride.values.rectangles import ComputedReader, rectangle

# OpenBLAS adds the terms of a call's first and last 8 columns in another order than the rest, and than torch does.
_MARGIN, _TILE_COLUMNS = 8, 256
_TILE_ROWS = (48, 24, 12)
_ONE_THREAD_PRODUCTS = 1 << 19
# The factors are read once for each band. A band is summed in pieces, which stay in the cache.
_PIECE_ROWS = _TILE_ROWS[0]
_BAND_ROWS, _BAND_COLUMNS = 16 * _PIECE_ROWS, 8 * _TILE_COLUMNS

Values = Callable[[range, range], Array]
"""Gives these rows and columns of a matrix, as numbers."""


class Update(NamedTuple):
    """scale · left @ right."""

    left: Values
    right: Values
    rank: int
    scale: float


def values_of(reader: Reader, dtype: DType, width: int) -> Values:
    return lambda rows, columns: rectangle(reader, dtype, rows, columns, width).view(dtype.numpy)


def transposed(values: Values) -> Values:
    return lambda rows, columns: values(columns, rows).T


def updated(name: str, shape: tuple[int, ...], width: int, dtype: DType, base: Values, updates: Sequence[Update]) -> Reader:
    """`base`, a matrix with rows of `width`, plus each update, as a tensor of this shape and dtype."""
    height = int(np.prod(shape)) // max(width, 1)

    def compute(rows: range, columns: range, out: Array) -> None:
        with np.errstate(all="ignore"):
            for down in _cut(rows, _BAND_ROWS):
                for across in _cut(columns, _BAND_COLUMNS):
                    band = out[_within(down, rows), _within(across, columns)].view(dtype.numpy)
                    before, products = base(down, across), [_Product(update, down, across) for update in updates]
                    sums = np.empty((_PIECE_ROWS, len(across)), np.float64 if before.itemsize == 8 else np.float32)
                    for piece in _cut(down, _PIECE_ROWS):
                        total = _widened(before[_within(piece, down)], sums[: len(piece)])
                        for product in products:
                            total += product.rows(piece)
                        _check_finite(name, total, dtype)
                        np.copyto(band[_within(piece, down)], total, casting="unsafe")

    reader = ComputedReader((height, width), dtype, compute)
    reader.shape = shape
    return reader


class _Product:
    """One band of an update."""

    def __init__(self, update: Update, rows: range, columns: range) -> None:
        rank, width = update.rank, _TILE_COLUMNS + 2 * _MARGIN
        self._rows, across = _whole_tiles(rows, _PIECE_ROWS), _whole_tiles(columns, _TILE_COLUMNS)
        self._wanted, self._scale = _within(columns, across), np.float32(update.scale)
        self._left = np.zeros((len(self._rows), rank), np.float32)
        self._left[_within(rows, self._rows)] = update.left(rows, range(rank))
        right = np.zeros((rank, len(across)), np.float32)
        right[:, self._wanted] = update.right(range(rank), columns)
        self._right = np.zeros((len(across) // _TILE_COLUMNS, rank, width), np.float32)
        self._right[..., _MARGIN:-_MARGIN] = right.reshape(rank, -1, _TILE_COLUMNS).swapaxes(0, 1)
        height = next((own for own in _TILE_ROWS if own * width * rank < _ONE_THREAD_PRODUCTS), _TILE_ROWS[-1])
        self._piece = np.empty((_PIECE_ROWS, len(self._right), width), np.float32)
        self._tiles = self._piece.reshape(-1, height, len(self._right), width).swapaxes(1, 2)
        self._scaled = np.empty((_PIECE_ROWS, len(self._right), _TILE_COLUMNS), np.float32)

    def rows(self, rows: range) -> Array:
        """Those of one piece. The next call overwrites them."""
        whole = _whole_tiles(rows, _PIECE_ROWS)
        left = self._left[_within(whole, self._rows)].reshape(len(self._tiles), 1, -1, self._left.shape[1])
        np.matmul(left, self._right, out=self._tiles)
        np.multiply(self._piece[..., _MARGIN:-_MARGIN], self._scale, out=self._scaled)
        return self._scaled.reshape(_PIECE_ROWS, -1)[_within(rows, whole), self._wanted]


def _widened(values: Array, out: Array) -> Array:
    if values.dtype.name == "bfloat16":  # Twice as fast as ml_dtypes' cast.
        np.left_shift(values.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        np.copyto(out, values)
    return out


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
            f"{sanitize(name)}: with the adapter merged, it reaches {np.abs(extremes).max():.5g}, but {dtype.name} ends "
            f"at {casts.largest_value(dtype.name):.5g}. Convert the base to a wider dtype first.",
        )


def _whole_tiles(span: range, step: int) -> range:
    return range(span.start - span.start % step, span.stop + -span.stop % step)


def _cut(span: range, step: int) -> Iterator[range]:
    """At the multiples of `step`."""
    return (range(max(begin, span.start), min(begin + step, span.stop)) for begin in _whole_tiles(span, step)[::step])


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
