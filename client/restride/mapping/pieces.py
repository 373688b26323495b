"""A tensor that is stored as pieces, such as the chunks of a checkpoint or the shards on several devices.

Each piece is a rectangle of the tensor, and so a box from the piece's elements to their places. Chaining it with an
output's boxes tells what the output takes from that piece, which is then read where it lies.

To find the pieces that a box meets, they are sorted by their starts and halved again and again, and each half notes
the rectangle around it. Layers that are alike are cut alike, so they share that tree and the chained boxes.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add, lt, mul
from typing import Any, NamedTuple

import numpy as np

from restride import limits
from restride.errors import InputError, sanitize
from restride.mapping.boxes import Box, Boxes, chained, simplified
from restride.mapping.interfaces import Reader, Window
from restride.mapping.validate import tile
from restride.mapping.windows import gather, windows
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides


class Region(NamedTuple):
    """Where a piece lies: the index of its first element in the whole tensor, and its own shape."""

    start: Shape
    shape: Shape


class _Node(NamedTuple):
    start: Shape
    stop: Shape
    inside: "int | tuple[_Node, _Node]"
    """The index of a piece, or two halves."""


class Tiling:
    """Regions that hold each element of a tensor once. `tiling` makes one."""

    def __init__(self, shape: Shape, regions: Sequence[Region]) -> None:
        self.shape, order = shape, contiguous_strides(shape, 1)
        self.boxes = {
            index: simplified(Box(own, 0, contiguous_strides(own, 1), sum(map(mul, start, order)), order))
            for index, (start, own) in enumerate(regions)
            if 0 not in own
        }
        leaves = sorted(_Node(regions[at].start, tuple(map(add, *regions[at])), at) for at in self.boxes)
        self._roots = [_tree(leaves)] if leaves else []

    def meeting(self, start: Shape, stop: Shape) -> Iterator[int]:
        """The pieces that share an element with a rectangle."""
        stack = self._roots.copy()
        while stack:
            node = stack.pop()
            if all(map(lt, start, node.stop)) and all(map(lt, node.start, stop)):
                if isinstance(node.inside, int):
                    yield node.inside
                else:
                    stack += reversed(node.inside)


def tiling(shape: Shape, regions: Sequence[Region], origins: Sequence[object] = ()) -> Tiling:
    """Refuses regions that leave the tensor, overlap or leave a gap. `origins` says where each is stored."""
    if checked := _checked(shape, tuple(regions)):
        return checked

    def described(index: int) -> str:
        origin = f" in {sanitize(origins[index])}" if origins else ""
        return f"the piece of shape {regions[index].shape} at {regions[index].start}{origin}"

    for index, region in enumerate(regions):
        if not lies_in(region, shape):
            raise InputError(Reason.INVALID_FILE, f"{described(index)} does not lie in the tensor's shape, {shape}.")
    unchecked = Tiling(shape, regions)
    for index in unchecked.boxes:
        for other in unchecked.meeting(regions[index].start, tuple(map(add, *regions[index]))):
            if other != index:
                raise InputError(Reason.INVALID_FILE, f"{described(index)} overlaps {described(other)}.")
    held = sum(box.elements for box in unchecked.boxes.values())
    raise InputError(
        Reason.MISSING_SHARD,
        f"a piece is missing: its {len(regions)} pieces hold {held} of the {math.prod(shape)} elements of {shape}.",
    )


class Pieces:
    """The reader of a tensor in pieces. It has a reader for each region of `tiling`, and never uses an empty one's."""

    strides_elements = None

    def __init__(self, tiling: Tiling, readers: Sequence[Reader], carrier: np.dtype[Any]) -> None:
        self.shape, self.tiling, self.readers, self.carrier = tiling.shape, tiling, readers, carrier

    def readers_of(self, indices: Sequence[int]) -> list[Reader]:
        return [self.readers[index] for index in indices]

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        shape, offset, strides = window or Window(self.shape, 0, contiguous_strides(self.shape, 1))
        if 0 in shape:
            return np.empty(shape, self.carrier) if out is None else out
        places = contiguous_strides(shape, 1) if out is None else tuple(step // out.itemsize for step in out.strides)
        reads = located(self, (simplified(Box(shape, offset, strides, 0, places)),))
        if out is None:
            reader, boxes = reads[0]
            if len(reads) == len(boxes) == 1 and reader.strides_elements is None:
                [(own, box)] = windows(reader, boxes)
                if box.strides == box.source_strides:
                    return reader.read(own).reshape(shape)
            out = np.empty(shape, self.carrier)
        for reader, boxes in reads:
            gather(reader, boxes, out)
        return out


def located(reader: Reader, boxes: Boxes) -> list[tuple[Reader, Boxes]]:
    """The readers that hold the boxes' sources, each with boxes from its own elements. Any reader may be given."""
    if not isinstance(reader, Pieces):
        return [(reader, boxes)]
    split = _split(reader.tiling, boxes)
    return list(zip(reader.readers_of(list(split)), split.values(), strict=True))


@lru_cache(maxsize=256)
def _split(tiling: Tiling, boxes: Boxes) -> dict[int, Boxes]:
    near: dict[int, list[Box]] = {}
    for box in boxes:
        for index in tiling.meeting(*_bounds(box, tiling.shape)):
            near.setdefault(index, []).append(box)
    return {index: own for index, seconds in near.items() if (own := chained([tiling.boxes[index]], seconds))}


def _bounds(box: Box, shape: Shape) -> tuple[Shape, Shape]:
    """A rectangle around a box's sources. Offsets add as digits do, and an axis that may carry is taken whole."""
    sizes, _, _, offset, strides = simplified(box.inverse())
    start, stop, carry = list[int](), list[int](), 0
    for length in reversed(shape):
        offset, low = divmod(offset, length)
        high = low + carry + sum((size - 1) * (stride % length) for size, stride in zip(sizes, strides, strict=True))
        carry, strides = high // length, tuple(stride // length for stride in strides)
        start.insert(0, 0 if carry else low)
        stop.insert(0, length if carry else high + 1)
    return tuple(start), tuple(stop)


@lru_cache(maxsize=256)
def _checked(shape: Shape, regions: tuple[Region, ...]) -> Tiling | None:
    limits.TENSOR_PIECES.check(len(regions))
    if not all(lies_in(region, shape) for region in regions):
        return None
    made = Tiling(shape, regions)
    return made if tile([tuple(made.boxes.values())], math.prod(shape)) else None


def lies_in(region: Region, shape: Shape) -> bool:
    """An empty piece may start anywhere."""
    if not len(region.start) == len(region.shape) == len(shape) or min(region.start + region.shape, default=0) < 0:
        return False
    return 0 in region.shape or not any(map(lt, shape, map(add, *region)))


def _tree(leaves: Sequence[_Node]) -> _Node:
    if len(leaves) == 1:
        return leaves[0]
    first, second = _tree(leaves[: len(leaves) // 2]), _tree(leaves[len(leaves) // 2 :])
    return _Node(tuple(map(min, first.start, second.start)), tuple(map(max, first.stop, second.stop)), (first, second))
