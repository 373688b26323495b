"""Copies with a cast, and the answer of NumPy and ml_dtypes to them."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from restride_server.kernel import Cast, Constant, Copy, Input, Output, View
from tests.kernel import copies

TARGETS = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
SOURCES = (*TARGETS, "int8", "uint8", "int16", "uint16")
COMMON_PAIRS = [(a, b) for a in ("float32", "bfloat16", "float16", "uint8") for b in TARGETS[1:4] if a != b]


class CastCase(NamedTuple):
    """One cast from Input(0) to Output(0), which are no larger than it needs."""

    copy: Copy
    source: np.ndarray
    before: np.ndarray

    def elements(self, memory, view, dtype):
        return np.ndarray(self.copy.shape, dtype, memory, view.offset_bytes, view.strides_bytes)

    def cast_values(self):
        """The results, and which of them overflow."""
        cast = self.copy.cast
        values = given = self.elements(self.source, self.copy.source, cast.source)
        with np.errstate(all="ignore"):
            for factors, apply in ((cast.scale, np.multiply), (cast.shift, np.add)):
                if factors:
                    values = apply(values.astype(np.float32), self.elements(factors.buffer.data, factors, np.float32))
            result = np.array(values).astype(cast.target)
            overflows = (np.isfinite(given) & ~np.isfinite(result)) | (np.isinf(values) & np.isnan(result))
            if cast.overflow == "saturate":
                largest = np.copysign(float(ml_dtypes.finfo(cast.target).max), values.astype(np.float64))
                np.copyto(result, largest.astype(cast.target), where=overflows & ~np.isnan(values))
        return result, overflows

    def matches(self, result):
        """Whether `result` has the right bits. Any NaN stands for any other."""
        wanted, after = self.cast_values()[0], self.before.copy()
        written = self.elements(result, self.copy.destination, wanted.dtype)
        with np.errstate(invalid="ignore"):
            np.copyto(wanted, written, where=np.isnan(wanted) & np.isnan(written))
        self.elements(after, self.copy.destination, wanted.dtype)[...] = wanted
        return np.array_equal(result, after)


def flat_case(values, target, overflow="ieee"):
    width = np.dtype(target).itemsize
    source, destination = View(Input(0), 0, values.strides), View(Output(0), 0, (width,))
    copy = Copy(values.itemsize, values.shape, source, destination, Cast(values.dtype.name, target, overflow))
    return CastCase(copy, values.view(np.uint8), np.zeros(values.size * width, np.uint8))


def case_of_view(view, target, overflow="ieee", scale=None, shift=None, lead_bytes=16):
    """The cast of a permuted dense array to a dense one. `scale` and `shift` broadcast against `view`."""

    def factors(given):
        table = np.asarray(given, np.float32)
        return None if given is None else View(Constant(table.tobytes()), 0, np.broadcast_to(table, view.shape).strides)

    result = np.empty(view.shape, target)
    cast = Cast(view.dtype.name, target, overflow, factors(scale), factors(shift))
    source, destination = View(Input(0), 0, view.strides), View(Output(0), lead_bytes, result.strides)
    # A few bytes at the end keep a guarded result from ending on a line, and so from starting on one.
    before = np.zeros(lead_bytes + result.nbytes + 48, np.uint8)
    return CastCase(Copy(view.itemsize, view.shape, source, destination, cast), view.ravel("K").view(np.uint8), before)


def in_every_kernel(values):
    """Views that hold all of `values`, one for each vector kernel of a cast."""

    def filled(*shape):
        return np.resize(values, (-(-max(values.size, 1 << 15) // math.prod(shape)), *shape))

    yield filled(1)
    yield filled(128, 96).transpose(0, 2, 1)
    yield filled(131, 77).transpose(0, 2, 1)
    yield filled(9, 7, 70).transpose(0, 2, 1, 3)
    yield filled(1500, 3).transpose(0, 2, 1)


def every_value(dtype):
    width = np.dtype(dtype).itemsize
    return np.arange(256**width).astype(f"u{width}").view(dtype)


def hard_values(source, target):
    """Every value of a narrow source. Of a wide one: the target's values and the ties, with their neighbours."""
    width = np.dtype(source).itemsize
    if width <= 2:
        return every_value(source)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        if np.dtype(target).itemsize <= 2:
            points = every_value(target).astype(np.float64)
            points = np.unique(points[np.isfinite(points)])
            points = np.array([2 * points[0] - points[1], *points, 2 * points[-1] - points[-2]])
            ties = (points[1:] + points[:-1]) / 2
        else:
            codes = np.array([0, 1, 0x7FFFFF, 0x7F7FFFFE, *rng.integers(0x7F7FFFFF, size=5000)], np.uint32)
            points = codes.view(np.float32).astype(np.float64)
            ties = np.array([*(points + (codes + 1).view(np.float32)) / 2, 2.0**128 - 2.0**103])
        edges = np.concatenate([points, ties, [np.inf, -np.inf, np.nan]]).astype(source).view(f"i{width}")
    noise = np.frombuffer(rng.bytes(20_000 * width), edges.dtype)
    return np.concatenate([edges - 1, edges, edges + 1, noise]).view(source)


def _factors(rng, shape):
    """One number, a vector along an axis, or a table over several."""
    varies = rng.random(len(shape)) < rng.choice([0, 0.3, 0.6])
    table = rng.normal(size=np.where(varies, shape, 1).astype(int)).astype(np.float32)
    return View(Constant(table.tobytes()), 0, np.broadcast_to(table, shape).strides)


def with_a_cast(rng, kind):
    """A case of this kind from copies.py, with its strides scaled to the widths of a random cast."""
    while (copy := kind(rng).copy).width_bytes not in (1, 2, 4, 8):
        pass
    is_common = rng.random() < 0.7
    source, target = map(str, rng.choice(COMMON_PAIRS) if is_common else (rng.choice(SOURCES), rng.choice(TARGETS)))
    scale, shift = (_factors(rng, copy.shape) if rng.random() < 0.3 else None for _ in range(2))
    cast = Cast(source, target, str(rng.choice(["ieee", "saturate"])), scale, shift)

    def place(view, dtype):
        width = np.dtype(dtype).itemsize
        strides = _rescaled(copy.shape, view.strides_bytes, copy.width_bytes, width)
        return copies.place(rng, view.buffer, width, copy.shape, strides)

    (source_view, memory), (destination_view, before) = place(copy.source, source), place(copy.destination, target)
    return CastCase(Copy(np.dtype(source).itemsize, copy.shape, source_view, destination_view, cast), memory, before)


def _rescaled(shape, strides, old_width, new_width):
    """Strides for elements of another width. Gaps stay gaps, and elements that lay apart still do."""
    result, old_end, new_end = list(strides), old_width, new_width
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), shape[axis])):
        gap = abs(strides[axis]) - old_end
        if gap < 0:
            result[axis] = strides[axis] // old_width * new_width
        else:
            result[axis] = (new_end + gap) * (1 if strides[axis] > 0 else -1)
            old_end, new_end = abs(strides[axis]) * shape[axis], abs(result[axis]) * shape[axis]
    return result
