"""Finds the elements of a box in a strided tensor, and reads or writes them there."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from restride.mapping.boxes import Box, Boxes, chained, run, simplified
from restride.mapping.interfaces import Conversion, Reader, Window
from restride.mapping.tensor_map import Output, Part, TensorMap, slabs
from restride.tensors.dtypes import Array
from restride.tensors.views import compacted, contiguous_strides, has_whole_strides

SLAB_ELEMENTS = 1 << 20


class ArrayReader:
    """A tensor in the host's memory, or in a mapped file. Its windows are views."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = readable(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def strides_elements(self) -> tuple[int, ...] | None:
        array = self.array
        return None if array.flags.c_contiguous else tuple(stride // array.itemsize for stride in array.strides)

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        return copied(self.array if window is None else view(self.array, *window), out)


def readable(array: Array) -> Array:
    """The array, or a copy if its byte order or its strides allow no windows."""
    is_plain = array.dtype.isnative and (array.flags.c_contiguous or has_whole_strides(array))
    return array if is_plain else compacted(array)


def from_arrays(tensor_map: TensorMap, arrays: Sequence[Array]) -> Conversion:
    """Each array is `readable`."""
    return Conversion(tensor_map, lambda index: ArrayReader(arrays[index]), arrays)


def copied(values: Array, out: Array | None) -> Array:
    """What `Reader.read` returns, once it has the values."""
    if out is None:
        return values
    np.copyto(out.view(values.dtype), values)
    return out


def from_memory(shape: Sequence[int], strides: Sequence[int] | None, boxes: Boxes) -> Boxes:
    """The boxes, with their sources counted in the memory of a strided array in place of C order."""
    if not boxes or strides is None or tuple(strides) == (order := contiguous_strides(shape, 1)):
        return boxes
    return chained([simplified(Box(tuple(shape), 0, tuple(strides), 0, order))], boxes)


def in_memory_order(output: Output, destination: Array) -> tuple[Output, Array]:
    """The same work with the destination's axes in the order of their strides, which often makes it contiguous."""
    axes = sorted(range(destination.ndim), key=lambda axis: -destination.strides[axis])
    permuted, order = destination.transpose(axes), contiguous_strides(destination.shape, 1)
    to_memory = Box(permuted.shape, 0, tuple(order[axis] for axis in axes), 0, contiguous_strides(permuted.shape, 1))
    parts = tuple(Part(source, chained(boxes, [to_memory])) for source, boxes in output.parts)
    return Output(output.name, output.spec.reshaped(permuted.shape), parts), permuted


def windows(tensor: Reader, boxes: Boxes) -> Iterator[tuple[Window, Box]]:
    """Where the boxes' sources lie, with no negative stride. Each comes with a box from its elements in C order."""
    for box in from_memory(tensor.shape, tensor.strides_elements, boxes):
        shape, offset, strides, source_offset, source_strides = simplified(box.inverse())
        yield Window(shape, source_offset, source_strides), Box(shape, 0, contiguous_strides(shape, 1), offset, strides)


def view(array: Array, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Array:
    """Elements of the array's memory, counted from its element (0, ..., 0). The caller knows that they lie in it."""
    width = array.itemsize
    strides_bytes = [stride * width for stride in strides]
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array.reshape(-1).view(np.uint8), offset * width, strides_bytes)
    # NumPy's stride tricks know only its own dtypes.
    opaque = array.view(f"V{width}")
    start = as_strided(opaque, (2,), (offset * width,))[1:]
    return as_strided(start, shape, strides_bytes).view(array.dtype)


def gather(tensor: Reader, boxes: Boxes, out: Array) -> Array:
    """Reads the boxes' sources into their places in `out`, which has one axis."""
    for window, box in windows(tensor, boxes):
        tensor.read(window, view(out, box.shape, box.offset, box.strides))
    return out


def read_run(tensor: Reader, elements: range, dtype: DTypeLike) -> Array:
    """A copy of consecutive elements, counted in C order."""
    return gather(tensor, run(elements.start, 0, len(elements)), np.empty(len(elements), dtype))


def read_slabs(tensor: Reader, dtype: DTypeLike) -> Iterator[Array]:
    """All the elements in C order, a few megabytes at a time."""
    return (read_run(tensor, elements, dtype) for elements in slabs(tensor.shape, SLAB_ELEMENTS))


def scattered(tensor: Reader, begin: int, values: Array) -> Iterator[tuple[Window, Array]]:
    """Where the tensor has its elements from `begin` on, in C order. Each window comes with its share of `values`."""
    for window, box in windows(tensor, run(begin, 0, len(values))):
        yield window, view(values, box.shape, box.offset, box.strides)
