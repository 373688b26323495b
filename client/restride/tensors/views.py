"""Where the elements of a strided array lie in memory."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from restride.errors import InputError, out_of_memory
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.tensor_pb2 import Tensor

# Whether strides collide is NP-hard in general. This keeps NumPy's search to a fraction of a second.
_OVERLAP_STEPS = 200_000


def contiguous_strides(shape: Sequence[int], width: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(width)
        width *= size
    return tuple(reversed(strides))


def byte_extent(shape: Sequence[int], strides: Sequence[int], width: int) -> tuple[int, int]:
    """Where the memory of a view that has elements begins and ends, counted from element (0, ..., 0)."""
    begin, end = 0, width
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            begin += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return begin, end


def describe(array: Array, message: Tensor, dtype: DType | None = None) -> None:
    """Writes into `message` how the array views the memory that it spans."""
    strides_bytes = None if array.flags.c_contiguous else array.strides
    describe_view(dtype or dtypes.from_numpy(array.dtype), array.shape, strides_bytes, message)


def describe_view(dtype: DType, shape: Sequence[int], strides_bytes: Sequence[int] | None, message: Tensor) -> None:
    """As `describe`, with None for the strides of a C-contiguous array."""
    message.dtype = dtype.code
    message.shape[:] = shape
    if strides_bytes is None:
        message.size_bytes = math.prod(shape) * dtype.width_bytes
        return
    begin, end = byte_extent(shape, strides_bytes, dtype.width_bytes)
    message.strides_elements[:] = [stride // dtype.width_bytes for stride in strides_bytes]
    message.offset_bytes, message.size_bytes = -begin, end - begin


def round_up(size_bytes: int, alignment_bytes: int) -> int:
    return size_bytes + -size_bytes % alignment_bytes


def aligned(room: Array, size_bytes: int, alignment_bytes: int) -> Array:
    """The first bytes of `room` that start on a multiple of the alignment. It must be large enough."""
    return np.ndarray(size_bytes, np.uint8, room, -room.ctypes.data % alignment_bytes)


def as_bytes(array: Array) -> Array:
    """A view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def span(array: Array) -> Array:
    """The bytes from the array's lowest address to its highest, as a view."""
    if array.flags.c_contiguous:
        return as_bytes(array)
    begin, end = byte_extent(array.shape, array.strides, array.itemsize)
    lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
    return as_strided(lowest.reshape(1).view(np.uint8), (end - begin,), (1,))


def has_whole_strides(array: Array) -> bool:
    """Whether each stride is a number of elements. Those of a field in an array of records may not be."""
    width = array.itemsize
    return array.flags.c_contiguous or not any(stride % width for stride in array.strides)


def is_dense(array: Array) -> bool:
    """Whether the elements fill the memory that they span, in any order, broadcast or not."""
    if array.flags.c_contiguous:
        return True
    filled = array.itemsize
    for stride, size in _steps(array.shape, array.strides):
        if stride not in (0, filled):
            return False
        filled *= size if stride else 1
    return has_whole_strides(array)


def dense(array: Array) -> Array:
    """The array, or a copy without the bytes between its elements. A broadcast stays one."""
    return array if is_dense(array) else compacted(array)


def compacted(array: Array) -> Array:
    """A dense copy in native byte order. A broadcast stays one."""
    once = array[*(slice(None) if stride else slice(1) for stride in array.strides), ...]
    try:
        return np.broadcast_to(once.astype(dtypes.from_numpy(array.dtype).numpy, order="K"), array.shape)
    except MemoryError:
        raise out_of_memory(once.nbytes, "a copy of an input") from None


def check_no_overlap(shape: Sequence[int], strides_bytes: Sequence[int], width_bytes: int) -> None:
    """Refuses a destination in which two elements share a byte."""
    if 0 not in shape and (fault := _overlap(_steps(shape, strides_bytes), width_bytes)):
        raise InputError(
            Reason.DESTINATION_OVERLAPS,
            f"the destination, with shape {tuple(shape)} and strides of {tuple(strides_bytes)} bytes, {fault}. "
            "Each element needs a place of its own.",
        )


def _steps(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1)


def _overlap(steps: Sequence[tuple[int, int]], width: int) -> str | None:
    covered = width
    for count, (stride, size) in enumerate(steps):
        if stride < covered:
            # The axis steps into the span of the shorter ones, where it may still fall between their elements.
            strides, shape = zip(*steps[count::-1], strict=True)
            view = as_strided(np.empty(1, f"V{width}"), shape, strides, writeable=False)
            try:
                if np.shares_memory(view[:1], view[1:], _OVERLAP_STEPS):  # type: ignore[arg-type]
                    return "overlaps itself"
            except np.exceptions.TooHardError:
                return "is too interleaved to prove that it does not overlap itself"
        covered += (size - 1) * stride
    return None
