"""Tensors in the making: which indices of which sources lie where, one letter at a time.

Every step of a rule or a preset acts on one letter, so a selection keeps each source's indices for each letter, as
ranges. Two operations then give all the steps. `cut` takes runs out of a letter, which splits, unstacks and shards.
`concatenate` lays selections end to end, which joins and stacks. A change of layout alone selects every index.

For example, let `q` have H = 4 heads and `k` have 2. Rank 1 of 2 takes heads 2 to 3 of `q` and head 1 of `k`, and
concatenates them. The result has H = 3, and two shares: `q` with H = [range(2, 4)] at offset 0, and `k` with
H = [range(1, 2)] at offset 2. An index past the end of its source stands for padding.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from restride.mapping.boxes import Box, Boxes, run, simplified
from restride.mapping.layouts import LONE_INDEX, Padding, block_padding, digits_of, fills, moves
from restride.mapping.tensor_map import Part
from restride.tensors.layout import Layout

Indices = Sequence[range]
_UNIT: Indices = (range(1),)


class Share(NamedTuple):
    """What one source gives to a selection. A letter that it doesn't list has one index, at offset 0."""

    source: int
    source_sizes: Mapping[str, int]
    indices: Mapping[str, Indices]
    offsets: Mapping[str, int]


class Selection(NamedTuple):
    sizes: Mapping[str, int]
    shares: Sequence[Share]

    def size(self, letter: str) -> int:
        return self.sizes.get(letter, 1)

    @property
    def spare_boxes(self) -> int:
        """How many boxes it will need at least, beyond the 16 for each part that any model may have."""
        return sum(math.prod(map(len, share.indices.values())) - 16 for share in self.shares)


def as_ranges(indices: Sequence[int]) -> Indices:
    """Different indices, as the longest ranges from left to right."""
    ranges, begin = [], 0
    while begin < len(indices):
        end = min(begin + 2, len(indices))
        step = indices[end - 1] - indices[begin] or 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        ranges.append(range(indices[begin], indices[end - 1] + step, step))
        begin = end
    return ranges


def cut(selection: Selection, letter: str, edges: Sequence[int]) -> list[Selection]:
    """The runs of a letter between each two neighbouring edges, which ascend. It passes over the indices only once."""
    runs: list[list[Share]] = [[] for _ in edges[1:]]
    for share in selection.shares:
        offset = at = share.offsets.get(letter, 0)
        kept: dict[int, list[range]] = {}
        for indices in share.indices.get(letter, _UNIT):
            first, stop = max(bisect_right(edges, at) - 1, 0), min(bisect_left(edges, at + len(indices)), len(runs))
            for number in range(first, stop):
                if inside := indices[max(edges[number] - at, 0) : edges[number + 1] - at]:
                    kept.setdefault(number, []).append(inside)
            at += len(indices)
        for number, own in kept.items():
            offsets = {**share.offsets, letter: max(offset - edges[number], 0)}
            runs[number].append(share._replace(indices={**share.indices, letter: own}, offsets=offsets))
    lengths = (end - begin for begin, end in pairwise(edges))
    return [Selection({**selection.sizes, letter: length}, own) for length, own in zip(lengths, runs, strict=True)]


def concatenate(selections: Sequence[Selection], letter: str) -> Selection:
    """They agree in the sizes of all other letters."""
    shares, at = [], 0
    for selection in selections:
        for share in selection.shares:
            shares.append(share._replace(offsets={**share.offsets, letter: at + share.offsets.get(letter, 0)}))
        at += selection.size(letter)
    return Selection({**selections[0].sizes, letter: at}, shares)


def parts_of(selection: Selection, source: Layout, target: Layout, padding: Padding, zero: bytes) -> Iterator[Part]:
    """The selection in the layout `target`, from sources in the layout `source`."""
    sizes = {letter: selection.size(letter) for letter in target.letters}
    after = digits_of(target, sizes)
    for share in selection.shares:
        data, gaps = {}, {}
        for letter in dict.fromkeys(source.letters + target.letters):
            indices, offset = share.indices.get(letter, _UNIT), share.offsets.get(letter, 0)
            data[letter], gaps[letter] = _boxes(indices, offset, share.source_sizes.get(letter, 1))
        yield Part(share.source, moves(digits_of(source, share.source_sizes), after, data))
        if any(gaps.values()):
            places = {letter: tuple(place for box in boxes for place in _place(box)) for letter, boxes in data.items()}
            # A letter that the target lacks has one index, which may be padding too.
            yield from fills({**dict.fromkeys(places, LONE_INDEX), **after}, places, gaps, padding, zero)
    yield from block_padding(target, sizes, padding, zero)


def _boxes(indices: Indices, offset: int, source_size: int) -> tuple[Boxes, Boxes]:
    """From the source's indices to their places, and from the places of padding to themselves."""
    data, gaps = [], list[Box]()
    for stretch in indices:
        ascending = stretch if stretch.step > 0 else stretch[::-1]
        count = len(range(ascending.start, min(ascending.stop, source_size), ascending.step))
        first = 0 if stretch.step > 0 else len(stretch) - count
        if count:
            data.append(simplified(Box((count,), stretch[first], (stretch.step,), offset + first, (1,))))
        gap = offset + count if stretch.step > 0 else offset
        gaps += run(gap, gap, len(stretch) - count)
        offset += len(stretch)
    return tuple(data), tuple(gaps)


def _place(box: Box) -> Boxes:
    return run(box.offset, box.offset, box.elements)
