"""A model as a comparison reads it: one tensor at a time, as flat values or bits."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from restride.cancellation import Cancellation
from restride.compare.names import Name, parsed
from restride.formats.source import Source
from restride.pipeline.run import Progress
from restride.tensors import casts
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import Shape, checked_spec

EXTREMES = 32
CHUNK_ELEMENTS = 1 << 17
_HELD_TENSORS = 2


class Model:
    """Its tensors are known by their indices. It holds the values of the last few that were read."""

    def __init__(self, source: Source, stop: Cancellation, progress: Progress | None = None) -> None:
        self.source, self.stop, self.progress = source, stop, progress
        self.names = [tensor.name for tensor in source.tensors]
        self.indices = {name: index for index, name in enumerate(self.names)}
        self.dtypes = [tensor.dtype for tensor in source.tensors]
        self.shapes = [_shape(tensor.dtype, tensor.shape) for tensor in source.tensors]
        self._held: dict[int, Array] = {}
        self._constants: dict[int, bool] = {}
        self._unexamined_bytes = {
            at: own.dtype.size_bytes(math.prod(own.shape)) for at, own in enumerate(source.tensors)
        }
        self._done_bytes, self._total_bytes = 0, sum(self._unexamined_bytes.values())

    def note_examined(self, index: int) -> None:
        """Reports progress. A tensor that is examined again counts once."""
        self._done_bytes += self._unexamined_bytes.pop(index, 0)
        if self.progress:
            self.progress(self._done_bytes, self._total_bytes)

    @cached_property
    def parsed(self) -> list[Name]:
        return list(map(parsed, self.names))

    @cached_property
    def by_kind(self) -> list[int]:
        """The indices, kind after kind, each in the order of its numbers."""
        return sorted(range(len(self.names)), key=self.parsed.__getitem__)

    def size(self, index: int) -> int:
        return math.prod(self.shapes[index])

    def untied(self, index: int) -> int:
        return self.indices.get(self.source.tensors[index].tied_to or "", index)

    def values(self, index: int) -> Array:
        """In C order, on one axis. A complex128 is two values."""
        self.stop.check()
        if (values := self._held.pop(index, None)) is None:
            tensor = self.source.tensors[index]
            if error := self.source.without_data.get(tensor.name):
                raise error
            while len(self._held) >= _HELD_TENSORS:
                del self._held[next(iter(self._held))]
            values = np.ascontiguousarray(tensor.read()).reshape(-1)
            values = values.view(np.float64) if values.itemsize > 8 else values
        self._held[index] = values
        return values

    def is_constant(self, index: int) -> bool:
        if index not in self._constants:
            self._constants[index] = is_constant(bits_of(self.values(index)))
        return self._constants[index]

    def checksum(self, index: int) -> tuple[int, int, int]:
        """The same in any layout: the size, the sum of the bits and that of their squares."""
        bits, total, squares = bits_of(self.values(index)), 0, 0
        for chunk in chunks(bits.size):
            own = bits[chunk].astype(np.uint64)
            total, squares = total + int(own.sum()), squares + int(own @ own)
        return bits.size, total % (1 << 64), squares % (1 << 64)

    def is_regular(self, index: int) -> bool:
        """Whether another layout would look the same: it is symmetric, or has one float among zeros."""
        bits, shape = bits_of(self.values(index)), self.shapes[index]
        tensor, axes = bits.reshape(shape), [axis for axis, length in enumerate(shape) if length > 1]
        mirrors = [np.flip(tensor, axis) for axis in axes]
        mirrors += [tensor.swapaxes(*pair) for pair in combinations(axes, 2) if shape[pair[0]] == shape[pair[1]]]
        if any(all((bits[run] == own.flat[run]).all() for run in chunks(bits.size, 32)) for own in mirrors):
            return True
        return casts.is_float(self.dtypes[index]) and _has_one_value(bits)


def _has_one_value(bits: Array) -> bool:
    """Apart from zero."""
    value = 0
    for chunk in chunks(bits.size, 32):
        own = bits[chunk]
        value = value or own.max()
        if own[own != value].any():
            return False
    return True


def _shape(dtype: DType, shape: Shape) -> Shape:
    return (*shape, 2) if dtype.width_bytes > 8 else checked_spec(dtype, tuple(shape)).addressable().shape


def bits_of(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def chunks(size: int, first_elements: int = CHUNK_ELEMENTS // 32) -> Iterator[slice]:
    """Runs that fit the cache. The first is short, since it often settles a question."""
    begin, length = 0, first_elements
    while begin < size:
        yield slice(begin, begin + length)
        begin, length = begin + length, CHUNK_ELEMENTS


def are_equal(first: Array, second: Array) -> bool:
    first, second = (
        bits_of(values).view(np.uint64 if values.nbytes % 8 == 0 else np.uint8) for values in (first, second)
    )
    return all((first[chunk] == second[chunk]).all() for chunk in chunks(first.size))


def is_constant(bits: Array) -> bool:
    return all((bits[chunk] == bits[0]).all() for chunk in chunks(bits.size))


def can_become(source: DType, target: DType) -> bool:
    """Whether values of the one dtype may have been cast to the other."""
    is_integer = [dtype.is_builtin and dtype.numpy.kind in "iub" for dtype in (source, target)]
    return source is target or all(is_integer) or (casts.is_float(target) and (is_integer[0] or casts.is_float(source)))


def cast(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype.numpy or dtype.width_bytes > 8:
        return values
    with np.errstate(all="ignore"):
        return values.astype(dtype.numpy)


def has_nan(values: Array, dtype: DType) -> bool:
    if not casts.is_float(dtype) or not values.size:
        return False
    bits, sign = bits_of(values), 1 << (8 * values.itemsize - 1)
    # Of either sign, NaNs have the largest bits.
    largest = np.array([bits.max(), int(bits.view(f"i{values.itemsize}").max()) % (2 * sign)], bits.dtype)
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(largest.view(values.dtype)).any())


def with_one_nan(values: Array) -> Array:
    """Libraries cast a NaN to different bits."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), np.array(np.nan).astype(values.dtype), values)


class Extremes(NamedTuple):
    """A tensor's finite values of the least and the greatest magnitude, apart from zero.

    They stay the same in any layout, and the extremes of a whole are among those of its parts. In most weights they
    are also the rarest values, since the floats near zero lie close together, and the tails are thin.
    """

    positions: Array
    """The least in ascending order, then as many of the greatest in descending order."""
    nonzero: int
    """How many of its elements are not zero."""


def extremes(values: Array) -> Extremes:
    positions, magnitudes = np.empty(0, np.intp), np.empty(0, np.uint64)
    nonzero, ends = 0, None
    for chunk in chunks(values.size):
        own, infinity = _magnitudes(values[chunk])
        nonzero += int(np.count_nonzero(own))
        if ends is None:
            found = np.flatnonzero((own > 0) & (own < infinity))
        else:  # What lies below the lower end wraps around.
            found = np.flatnonzero(own - ends[0] > ends[1] - ends[0])
            found = found[(own[found] > 0) & (own[found] < infinity)]
        if found.size:
            positions, magnitudes = np.append(positions, found + chunk.start), np.append(magnitudes, own[found])
            if positions.size > 2 * EXTREMES:
                order = np.argpartition(magnitudes, [EXTREMES - 1, -EXTREMES])
                kept = np.append(order[:EXTREMES], order[-EXTREMES:])
                positions, magnitudes = positions[kept], magnitudes[kept]
                ends = magnitudes[EXTREMES - 1 : EXTREMES + 1].astype(own.dtype)
    positions = positions[np.argsort(magnitudes, kind="stable")]
    return Extremes(np.append(positions[:EXTREMES], positions[::-1][:EXTREMES]), nonzero)


def _magnitudes(values: Array) -> tuple[Array, int]:
    """Integers in the order of the magnitudes, and the least that is not finite."""
    if values.dtype.name not in ("bfloat16", "float16", "float32"):
        values = as_float32(values)
    bits = bits_of(values)
    return bits & np.array(-1).astype(bits.dtype) // 2, int(bits_of(np.array(np.inf, values.dtype)))


def as_float32(values: Array) -> Array:
    """A complex number gives its real part."""
    with np.errstate(all="ignore"):
        return (values.real if values.dtype.kind == "c" else values).astype(np.float32)
