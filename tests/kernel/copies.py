"""Random strided copies, and NumPy's answer to them."""

import math
import os
from typing import NamedTuple

import numpy as np

from restride_server.kernel import Copy, Input, Output, View
from restride_server.kernel._native import NONTEMPORAL_BYTES

ROUNDS = int(os.environ.get("RESTRIDE_TEST_ROUNDS", "1"))


class Case(NamedTuple):
    """One copy from Input(0) to Output(0), which are no larger than it needs."""

    copy: Copy
    source: np.ndarray
    before: np.ndarray

    def expected(self):
        after = self.before.copy()
        elements(after, self.copy, self.copy.destination)[...] = elements(self.source, self.copy, self.copy.source)
        return after

    def matches(self, result):
        return np.array_equal(result, self.expected())


def elements(memory, copy, view):
    return np.ndarray(copy.shape, f"V{copy.width_bytes}", memory, view.offset_bytes, view.strides_bytes)


def lay_out(rng, shape, width, order, *, irregular):
    """Strides for the axes, outermost first in `order`. Irregular ones have gaps, and some run backwards."""
    strides, step = [0] * len(shape), width
    for axis in reversed(order):
        if irregular and rng.random() < 0.3:
            step += int(rng.choice([1, width, 3 * width, -step % 64, step if step < 64 else -step % 4096]))
        strides[axis] = -step if irregular and rng.random() < 0.2 else step
        step *= shape[axis]
    return strides


def place(rng, buffer, width, shape, strides):
    """A view with these strides, and random bytes that just hold it."""
    travels = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    # The lead moves the tensor off the start of a cache line.
    lead = int(rng.choice([0, 0, 16, 48, width, rng.integers(64)]))
    view = View(buffer, lead - sum(travel for travel in travels if travel < 0), tuple(strides))
    return view, np.frombuffer(rng.bytes(lead + sum(map(abs, travels)) + width), np.uint8)


def case_of(rng, width, shape, source_strides, destination_strides):
    source_view, source = place(rng, Input(0), width, shape, source_strides)
    destination_view, before = place(rng, Output(0), width, shape, destination_strides)
    return Case(Copy(width, tuple(shape), source_view, destination_view), source, before)


def permutation(rng, width, shape, source_order=None, *, irregular=False):
    shape = [int(size) for size in shape]
    source_order = rng.permutation(len(shape)) if source_order is None else source_order
    source = lay_out(rng, shape, width, source_order, irregular=irregular)
    return case_of(rng, width, shape, source, lay_out(rng, shape, width, range(len(shape)), irregular=irregular))


def random_shape(rng, count):
    return [max(1, round(count**share)) for share in rng.dirichlet(np.ones(rng.integers(1, 7)))]


def simd_width(rng):
    return int(rng.choice([1, 2, 4, 8]))


def small(rng):
    shape = rng.integers(1, rng.choice([4, 9, 20]), rng.integers(0, 5))
    return permutation(rng, simd_width(rng), shape, irregular=rng.random() < 0.3)


def dense(rng):
    width = simd_width(rng)
    return permutation(rng, width, random_shape(rng, 2 ** rng.uniform(10, 20) / width))


def irregular(rng):
    width = simd_width(rng)
    return permutation(rng, width, random_shape(rng, 2 ** rng.uniform(8, 18) / width), irregular=True)


def round_sizes(rng):
    """Strides that are whole cache lines, and that crowd the sets of a cache."""
    width = simd_width(rng)
    while True:
        shape = rng.choice([2, 4, 9, 16, 64, 192, 256, 1024, 4096], rng.integers(2, 5))
        if 1 << 15 <= math.prod(shape) * width <= 1 << 20:
            return permutation(rng, width, shape)


def pixels(rng):
    """A short axis beside a long one, in both directions."""
    shape = [rng.integers(1, 4), rng.integers(2, 28), 2 ** rng.uniform(1, 12)]
    shape = shape if rng.random() < 0.5 else [shape[0], shape[2], shape[1]]
    return permutation(rng, simd_width(rng), shape, (0, 2, 1), irregular=rng.random() < 0.2)


def any_width(rng):
    width = int(2 ** rng.uniform(0, rng.choice([6, 16])))
    shape = random_shape(rng, max(4, 2 ** rng.uniform(8, 19) / width))
    return permutation(rng, width, shape, irregular=rng.random() < 0.5)


def broadcasts(rng):
    """Sources that repeat their elements: fills, broadcasts and sliding windows."""
    width = int(rng.choice([1, 2, 3, 4, 8, 16]))
    shape = random_shape(rng, 2 ** rng.uniform(2, 18) / width + 1)
    strides = lay_out(rng, shape, width, rng.permutation(len(shape)), irregular=False)
    odds = [1, 0, 0] if rng.random() < 0.3 else [0.4, 0.2, 0.4]
    source = [int(rng.choice([0, width, stride], p=odds)) for stride in strides]
    destination = lay_out(rng, shape, width, range(len(shape)), irregular=rng.random() < 0.5)
    return case_of(rng, width, shape, source, destination)


def matrices(rng):
    """Long columns, as in a banded schedule. Each side is one axis or two, and may be whole lines."""
    width = int(rng.choice([1, 2, 4, 8, 16, 64, rng.integers(65, 400)]))
    step = max(1, 64 // width) if rng.random() < 0.5 else 1
    rows = [rng.choice([1, 1, 3]), step * math.ceil(2 ** rng.uniform(7, 11.5) / width / step)]
    columns = [math.ceil(2 ** rng.uniform(4, 12.5) / width), rng.choice([1, 1, 2, 9])]
    columns[0] = min(columns[0], math.ceil((1 << 19) / width / math.prod(rows) / columns[1]))
    order = [(0, 3, 4, 1, 2), (0, 4, 3, 2, 1), (3, 0, 4, 1, 2)][rng.integers(3)]
    return permutation(rng, width, [rng.integers(1, 3), *columns, *rows], order, irregular=rng.random() < 0.15)


def strips(rng):
    """Matrices of several bands and strips, whose pitches crowd the caches and the memory, or are odd."""
    width = int(rng.choice([1, 2, 2, 4, 4, 8, 16]))

    def side(most_bytes):
        step = max(1, int(rng.choice([1, 16, 64, 512, 2048])) // width)
        return step * math.ceil(2 ** rng.uniform(7, math.log2(most_bytes)) / width / step)

    rows, window = side(2048), int(rng.choice([1, 1, 1, 9]))
    columns = min(side(8192), math.ceil((1 << 20) / width / rows / window))
    order = (2, 1, 0) if rng.random() < 0.7 else (1, 2, 0)
    return permutation(rng, width, [window, columns, rows], order, irregular=rng.random() < 0.1)


def few_columns(rng):
    """Short rows that adjoin, as a convolution's window, to columns that crowd the memory's banks, or are odd."""
    width = int(rng.choice([1, 2, 4, 4, 8, 16]))
    step = max(1, int(rng.choice([1, 64, 512, 1024])) // width)
    rows = step * math.ceil(2 ** rng.uniform(7, 13) / width / step)
    shape = [rng.integers(1, 4), 2 ** rng.uniform(1, 6.2), rows]
    return permutation(rng, width, shape, (0, 2, 1), irregular=rng.random() < 0.15)


def long_pixels(rng):
    """Runs of pixels that take several tiles of a walked schedule: to planes, from planes, or as they are."""
    width = int(rng.choice([1, 1, 2, 3, 4, 8]))
    images, channels, count = rng.integers(1, 4), rng.integers(1, 7), 2 ** rng.uniform(10, 16) / width
    shape = [images, channels, count] if rng.random() < 0.5 else [images, count, channels]
    return permutation(rng, width, shape, (0, 2, 1) if rng.random() < 0.8 else (0, 1, 2), irregular=rng.random() < 0.3)


def scattered_pixels(rng):
    """A short side whose pixels do not lie together, which takes two passes."""
    shape = [rng.integers(2, 5), rng.integers(20, 300), rng.integers(2, 5), rng.integers(2, 12)]
    return permutation(rng, int(rng.choice([1, 2, 4])), shape if rng.random() < 0.5 else shape[::-1], (3, 2, 1, 0))


def large(rng):
    """Enough for several threads, and to bypass the cache unasked."""
    width = int(rng.choice([2, 4, 8]))
    while math.prod(shape := random_shape(rng, 1.1 * NONTEMPORAL_BYTES / width)) * width < NONTEMPORAL_BYTES:
        pass
    return permutation(rng, width, shape)


# How many cases of each kind make a quick test.
KINDS = {
    small: 150,
    dense: 50,
    irregular: 60,
    round_sizes: 30,
    pixels: 100,
    any_width: 50,
    broadcasts: 60,
    matrices: 60,
    strips: 40,
    few_columns: 60,
    long_pixels: 60,
    scattered_pixels: 20,
    large: 1,
}
