"""The boxes that take a tensor from one layout to another.

A layout writes each logical index as a mixed-radix number. In `OIHW4i16o4i`, the index of I has digits with the place
values 16, 4 and 1, and each digit has a stride in the array. So a layout is one box for each letter, from the letter's
indices to their distances from element 0, and an element's place is the sum of its letters' distances. A change is
planned one letter at a time: back through the source's box, through whatever happens to the indices themselves (a flip,
a shard, an offset in a join), and on through the target's box. Its boxes are the Cartesian product of the letters'
boxes.

For example, take `CW` of shape (7, 2) to `CW4c`, of shape (2, 2, 4). W gives one box, with the strides 1 and 4. C gives
two: indices 0 to 3 fill a block, with the strides 2 and 1, and indices 4 to 6 are a partial block that starts at 8 on
both sides. The product has two boxes of data. Index 7 of C, with all of W, is a third box, of padding.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from restride import limits
from restride.mapping.boxes import Box, Boxes, cartesian_product, chained, inverses, run, simplified
from restride.mapping.tensor_map import Part
from restride.tensors.layout import Layout, extents
from restride.tensors.views import contiguous_strides

Digits = Mapping[str, Box]
"""For each letter, a box from its indices, with those of padding, to their distances in elements."""

LONE_INDEX = Box((), 0, (), 0, ())


class Padding(NamedTuple):
    """What padding holds: one element, or one for each index of `letters`, row-major. Where those are padding, zero."""

    values: bytes
    letters: str = ""


def digits_of(layout: Layout, sizes: Mapping[str, int]) -> Digits:
    axes: dict[str, list[tuple[int, int, int]]] = {letter: [] for letter in layout.letters}
    inner, stride = dict.fromkeys(layout.letters, 1), 1
    for axis in reversed(layout.axes):
        for letter, length in zip(axis.letters[::-1], extents(layout, axis, sizes)[::-1], strict=True):
            place_value = inner[letter] if axis.block else math.prod(layout.blocks(letter))
            inner[letter] *= axis.block or 1
            axes[letter].append((length, place_value, stride))
            stride *= length
    digits = {}
    for letter, own in axes.items():
        shape, place_values, strides = zip(*own, strict=True)
        digits[letter] = simplified(Box(shape, 0, place_values, 0, strides))
    return digits


def moves(source: Digits, target: Digits, indices: Mapping[str, Boxes]) -> Boxes:
    """`indices` takes each letter's indices in the source to those in the target. A side that lacks one has index 0."""
    if not all(indices.values()):
        return ()
    factors, partial_blocks = [], 1
    for letter, boxes in indices.items():
        before, after = source.get(letter, LONE_INDEX), target.get(letter, LONE_INDEX)
        read = chained(inverses([before]), boxes)
        partial_blocks *= -(-max(len(read), len(chained(boxes, [after]))) // len(boxes))
        factors.append(chained(read, [after]))
    limits.RAGGED_PIECES.check(partial_blocks)
    return cartesian_product(factors)


def fills(
    target: Digits, data: Mapping[str, Boxes], gaps: Mapping[str, Boxes], padding: Padding, zero: bytes
) -> Iterator[Part]:
    """The elements that have an index in `gaps` for some letter. Both take a letter's indices to themselves.

    Each letter in turn fills its gaps, within the data of the letters before it.
    """
    lengths = [sum(box.elements for box in data[letter]) for letter in padding.letters]
    value_strides = dict(
        zip(padding.letters, contiguous_strides(lengths, len(padding.values) > len(zero)), strict=True)
    )
    ranges = {letter: _merged(data[letter] + gaps.get(letter, ())) for letter in target}
    for letter in sorted(target, key=lambda letter: letter not in padding.letters):
        if gaps.get(letter):
            values, strides = (zero, {}) if letter in padding.letters else (padding.values, value_strides)
            factors = [
                [_scaled(box, strides.get(other, 0)) for box in chained(boxes, [target[other]])]
                for other, boxes in {**ranges, letter: gaps[letter]}.items()
            ]
            limits.RAGGED_PIECES.check(math.prod(map(len, factors)) // math.prod(len(r) or 1 for r in ranges.values()))
            if boxes := cartesian_product(factors):
                yield Part(values, boxes)
        ranges[letter] = data[letter]


def block_padding(layout: Layout, sizes: Mapping[str, int], padding: Padding, zero: bytes) -> tuple[Part, ...]:
    """The elements that complete a layout's partial blocks."""
    missing = {letter: -sizes[letter] % math.prod(layout.blocks(letter)) for letter in layout.letters}
    if not any(missing.values()) or not all(sizes[letter] for letter in missing):
        return ()
    data = {letter: run(0, 0, sizes[letter]) for letter in missing}
    gaps = {letter: run(sizes[letter], sizes[letter], length) for letter, length in missing.items()}
    return tuple(fills(digits_of(layout, sizes), data, gaps, padding, zero))


def _merged(runs: Boxes) -> Boxes:
    """One run in place of several that meet."""
    begin, length = min((box.offset for box in runs), default=0), sum(box.elements for box in runs)
    return run(begin, begin, length) if all(box.extent().stop <= begin + length for box in runs) else runs


def _scaled(box: Box, factor: int) -> Box:
    strides = tuple(stride * factor for stride in box.source_strides)
    return box._replace(source_offset=box.source_offset * factor, source_strides=strides)
