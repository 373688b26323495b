"""A `Reader` of a tensor whose values are computed when they are read, one rectangle at a time.

The tensor is seen as a matrix, with its last axis as the columns. A window is computed as the rectangle around it. If
that would be much larger than the window, as for a few runs from all over, the window is halved first.
"""

import math
from collections.abc import Callable

import numpy as np

from restride.mapping.boxes import Box
from restride.mapping.interfaces import Reader, Window
from restride.mapping.windows import copied, gather, view
from restride.tensors.dtypes import Array, DType
from restride.tensors.views import contiguous_strides

_MOST_WASTED_ELEMENTS = 1 << 16

Compute = Callable[[range, range, Array], None]
"""Fills an array in C order with the values of these rows and columns. Several threads may call it at once."""


class ComputedReader:
    strides_elements = None

    def __init__(self, shape: tuple[int, ...], dtype: DType, compute: Compute) -> None:
        """`compute` gets arrays of the dtype's carrier."""
        self.shape, self._carrier, self._compute = shape, dtype.carrier, compute
        self._width = shape[-1] if shape else 1

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        window = window or Window(self.shape, 0, contiguous_strides(self.shape, 1))
        out = np.empty(window.shape, self._carrier) if out is None else out
        if out.size:
            self._fill(window, out.view(self._carrier))
        return out

    def _fill(self, window: Window, out: Array) -> None:
        shape, offset, strides = window
        rows, columns, inside = self._around(window)
        size = len(rows) * len(columns)
        if size == out.size and out.flags.c_contiguous and _is_in_order(inside):
            self._compute(rows, columns, out.reshape(len(rows), len(columns)))
        elif size <= 2 * out.size + _MOST_WASTED_ELEMENTS:
            self._compute(rows, columns, values := np.empty((len(rows), len(columns)), self._carrier))
            copied(view(values, *inside), out)
        else:
            axis = max(range(len(shape)), key=lambda axis: strides[axis] if shape[axis] > 1 else -1)
            half = shape[axis] // 2
            for part, begin in zip(np.split(out, [half], axis), (0, half), strict=True):
                self._fill(Window(part.shape, offset + begin * strides[axis], strides), part)

    def _around(self, window: Window) -> tuple[range, range, Window]:
        """The rows and columns around a window with no negative stride, and the window within them."""
        shape, offset, strides = window
        row, column = divmod(offset, self._width)
        steps = [divmod(stride, self._width) for stride in strides]
        down, across = (
            sum((size - 1) * step[side] for size, step in zip(shape, steps, strict=True)) for side in (0, 1)
        )
        if column + across >= self._width:  # It runs on from one row into the next.
            rows = range(row, row + down + (column + across) // self._width + 1)
            return rows, range(self._width), Window(shape, column, strides)
        inside = Window(shape, 0, tuple(rows * (across + 1) + columns for rows, columns in steps))
        return range(row, row + down + 1), range(column, column + across + 1), inside


def _is_in_order(window: Window) -> bool:
    axes = zip(window.shape, window.strides, contiguous_strides(window.shape, 1), strict=True)
    return not window.offset and all(size == 1 or stride == wanted for size, stride, wanted in axes)


def rectangle(reader: Reader, dtype: DType, rows: range, columns: range, width: int | None = None) -> Array:
    """Those rows and columns of any tensor, in the dtype's carrier: a view if it can be. Its columns are side by side.

    `width` is the length of a row, if not that of the last axis.
    """
    width = math.prod(reader.shape[-1:]) if width is None else width
    shape, offset = (len(rows), len(columns)), rows.start * width + columns.start
    if reader.strides_elements is None:
        return reader.read(Window(shape, offset, (width, 1))).view(dtype.carrier)
    box = Box(shape, offset, (width, 1), 0, (shape[1], 1))
    return gather(reader, (box,), np.empty(math.prod(shape), dtype.carrier)).reshape(shape)
