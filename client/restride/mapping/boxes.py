"""Boxes: strided sets of elements, each paired with a place in another tensor.

A box says that for every index k of its `shape`, element `source_offset + k · source_strides` of one tensor is element
`offset + k · strides` of another. Elements are counted in C order, so a box knows nothing of a tensor's shape or
layout. Each side is *nested*: its axes can be sorted so that each stride steps over everything that the smaller ones
cover, as the digits of a mixed-radix number do.

All the operations of a tensor map come down to one, `intersect`. It takes a box from A to B and a box from B to C, and
gives boxes from A to C for the elements of B that both name. It cuts the side with the larger outer stride into rows.
The first and the last row may stick out of the other side, and are intersected on their own. The rows between them meet
the other side in a pattern that repeats, so one period is intersected and the repetition becomes an axis of the result.

For example, let the first box transpose a 4 x 3 matrix, and the second take elements 2 to 11 of the 3 x 4 result. The
result has rows of stride 4. Row 0 sticks out, and gives a box of its last 2 elements. Rows 1 and 2 lie inside, so row 1
is intersected, and an axis of 2 repeats it. That makes two boxes, of shapes (2,) and (2, 4), however long the rows are.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, product
from typing import NamedTuple

from restride import limits

_Axis = tuple[int, int, int]
"""A size and two strides."""


class Box(NamedTuple):
    shape: tuple[int, ...]
    source_offset: int
    source_strides: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_run(self) -> bool:
        """Whether it takes consecutive elements to consecutive places."""
        return self.strides == self.source_strides and self.strides in ((), (1,))

    def inverse(self) -> "Box":
        return Box(self.shape, self.offset, self.strides, self.source_offset, self.source_strides)

    def moved(self, source_distance: int, distance: int) -> "Box":
        return self._replace(source_offset=self.source_offset + source_distance, offset=self.offset + distance)

    def extent(self) -> range:
        """From the lowest element of the target side to the highest."""
        travels = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        begin = self.offset + sum(travel for travel in travels if travel < 0)
        return range(begin, begin + sum(map(abs, travels)) + 1)


Boxes = tuple[Box, ...]


class _Side(NamedTuple):
    """One side of a box, in ascending order. Each element carries its place on the other side."""

    offset: int
    other_offset: int
    axes: tuple[_Axis, ...]
    """Outermost first: the size, the stride here, which is positive, and the stride on the other side."""
    span: int

    def row(self, index: int) -> "_Side":
        size, stride, other_stride = self.axes[0]
        offset, other_offset = self.offset + index * stride, self.other_offset + index * other_stride
        return _Side(offset, other_offset, self.axes[1:], self.span - (size - 1) * stride)


def run(source_begin: int, begin: int, length: int) -> Boxes:
    """Consecutive elements to consecutive places: one box, or none if there are no elements."""
    if length < 1:
        return ()
    return (Box((length,), source_begin, (1,), begin, (1,)) if length > 1 else Box((), source_begin, (), begin, ()),)


def simplified(box: Box) -> Box:
    """The one spelling of a box: in the target's order, and with as few axes as possible."""
    side = _target_side(box)
    axes: list[_Axis] = []
    for size, stride, source_stride in side.axes:
        if axes and axes[-1][1:] == (size * stride, size * source_stride):
            size *= axes.pop()[0]
        axes.append((size, stride, source_stride))
    shape, strides, source_strides = zip(*axes, strict=True) if axes else ((), (), ())
    return Box(shape, side.other_offset, source_strides, side.offset, strides)


def is_nested(box: Box) -> bool:
    """Of the target side. If so, no two elements of the box have one place."""
    span = 1
    for size, stride, _ in reversed(_target_side(box).axes):
        if stride < span:
            return False
        span += (size - 1) * stride
    return True


def intersect(first: Box, second: Box) -> Iterator[Box]:
    """From `first`'s source to `second`'s target, for the elements between them that both name.

    Only the two sides that meet need be nested, and they alone decide the shapes and the order of the results.
    """
    for source_offset, offset, axes in _meet(_target_side(first), _target_side(second.inverse()), count(1)):
        shape, source_strides, strides = zip(*axes, strict=True) if axes else ((), (), ())
        yield Box(shape, source_offset, source_strides, offset, strides)


def chained(firsts: Iterable[Box], seconds: Sequence[Box]) -> Boxes:
    """`intersect` for each pair, simplified."""
    boxes = []
    for first, second in product(firsts, seconds):
        for box in intersect(first, second):
            boxes.append(simplified(box))
            limits.TENSOR_PIECES.check(len(boxes))
    return tuple(boxes)


def inverses(boxes: Iterable[Box]) -> Boxes:
    return tuple(simplified(box.inverse()) for box in boxes)


def are_same(first: Boxes, second: Boxes) -> bool:
    """Whether both take the same elements to the same places, however they are cut into boxes."""
    if set(first) == set(second):
        return True
    shared = chained(first, inverses(second))
    counts = {sum(box.elements for box in boxes) for boxes in (first, second, shared)}
    return len(counts) == 1 and shared == in_place(shared)


def in_place(boxes: Iterable[Box]) -> Boxes:
    """Boxes that take each element of the target side to itself."""
    return tuple(Box(box.shape, box.offset, box.strides, box.offset, box.strides) for box in boxes)


def without(boxes: Boxes, removed: Iterable[Box], length: int) -> Boxes:
    """The parts of `boxes` whose places, in a tensor of `length` elements, none of `removed` has.

    It sweeps the tensor from its start, so that only boxes whose extents overlap are compared.
    """
    waiting, passed = sorted((box.extent().start, box) for box in boxes), list[Box]()
    for other in sorted(removed, key=lambda box: box.extent().start):
        extent, rest, kept = other.extent(), in_place(_complement(other, length)), list[Box]()
        while waiting and waiting[0][0] < extent.stop:
            _, box = heapq.heappop(waiting)
            if box.extent().stop <= extent.start:
                passed.append(box)
            else:
                meets = next(intersect(box, other.inverse()), None) is not None
                kept += chained([box], rest) if meets else [box]
        for box in kept:
            heapq.heappush(waiting, (box.extent().start, box))
        limits.TENSOR_PIECES.check(len(waiting))
    return (*passed, *(box for _, box in waiting))


def cartesian_product(factors: Sequence[Sequence[Box]]) -> Boxes:
    """A box for each choice of one box from each factor. Their axes stand side by side, and their offsets add."""
    limits.TENSOR_PIECES.check(math.prod(map(len, factors)))
    return tuple(
        simplified(
            Box(
                tuple(size for box in choice for size in box.shape),
                sum(box.source_offset for box in choice),
                tuple(stride for box in choice for stride in box.source_strides),
                sum(box.offset for box in choice),
                tuple(stride for box in choice for stride in box.strides),
            )
        )
        for choice in product(*factors)
    )


def _target_side(box: Box) -> _Side:
    offset, other_offset, axes, span = box.offset, box.source_offset, [], 1
    for size, stride, other_stride in zip(box.shape, box.strides, box.source_strides, strict=True):
        if size > 1:
            if stride < 0:
                offset, other_offset = offset + (size - 1) * stride, other_offset + (size - 1) * other_stride
                stride, other_stride = -stride, -other_stride
            axes.append((size, stride, other_stride))
            span += (size - 1) * stride
    axes.sort(key=lambda axis: -axis[1])
    return _Side(offset, other_offset, tuple(axes), span)


def _meet(a: _Side, b: _Side, steps: Iterator[int]) -> Iterator[tuple[int, int, tuple[_Axis, ...]]]:
    """The elements of both, as offsets and axes on `a`'s other side and on `b`'s."""
    limits.TENSOR_PIECES.check(next(steps) // 8)
    if a.offset >= b.offset + b.span or b.offset >= a.offset + a.span:
        return
    if not a.axes and not b.axes:
        yield a.other_offset, b.other_offset, ()
        return
    if not a.axes or (b.axes and b.axes[0][1] > a.axes[0][1]):
        for b_offset, a_offset, axes in _meet(b, a, steps):
            yield a_offset, b_offset, tuple((size, a_stride, b_stride) for size, b_stride, a_stride in axes)
        return
    rows, stride, other_stride = a.axes[0]
    row_span = a.row(0).span
    first = max(0, (b.offset - a.offset - row_span) // stride + 1)
    stop = min(rows, -((a.offset - b.offset - b.span) // stride))
    inner = range(stop, stop)
    if b.axes:
        # These rows would meet nothing more if `b` went on for ever in both directions.
        b_rows, b_stride, b_other_stride = b.axes[0]
        inner_first = max(first, -((a.offset - (b.offset - b_stride + b.row(0).span)) // stride))
        inner_stop = min(stop, (b.offset + b_rows * b_stride - a.offset - row_span) // stride + 1)
        if inner_first < inner_stop:
            inner = range(inner_first, inner_stop)
    for index in range(first, inner.start):
        yield from _meet(a.row(index), b, steps)
    if inner:
        period = b_stride // math.gcd(stride, b_stride)
        period_strides = period * other_stride, period * stride // b_stride * b_other_stride
        for index in inner[:period]:
            times = len(range(index, inner.stop, period))
            repeat = ((times, *period_strides),) if times > 1 else ()
            for a_offset, b_offset, axes in _meet(a.row(index), b, steps):
                yield a_offset, b_offset, repeat + axes
    for index in range(inner.stop, stop):
        yield from _meet(a.row(index), b, steps)


def _complement(box: Box, length: int) -> Iterator[Box]:
    """The places before the box, after it, and between the rows of each of its axes."""
    side = _target_side(box)
    yield from run(0, 0, side.offset)
    yield from run(0, side.offset + side.span, length - side.offset - side.span)
    row = side
    for depth, (size, stride, _) in enumerate(side.axes):
        row = row.row(0)
        if stride > row.span:
            shape = (*(axis[0] for axis in side.axes[:depth]), size - 1, stride - row.span)
            strides = (*(axis[1] for axis in side.axes[:depth]), stride, 1)
            yield Box(shape, 0, strides, side.offset + row.span, strides)
