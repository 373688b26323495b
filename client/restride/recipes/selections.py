"""Tensors in the making: which indices of which sources lie where, one letter at a time.

Every step of a rule or a preset acts on one letter, so a selection keeps each source's indices for each letter, as
ranges. Two operations then give all the steps. `take` cuts a run out of a letter, which splits, unstacks and shards.
`concatenate` lays selections end to end, which joins and stacks. A change of layout alone selects every index.

For example, let `q` have H = 4 heads and `k` have 2. Rank 1 of 2 takes heads 2 to 3 of `q` and head 1 of `k`, and
concatenates them. The result has H = 3, and two pieces: `q` with H = [range(2, 4)] at offset 0, and `k` with
H = [range(1, 2)] at offset 2. An index past the end of its source stands for padding.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from restride.mapping.boxes import Box, Boxes, run, simplified
from restride.mapping.layouts import Padding, block_padding, digits_of, fills, moves
from restride.mapping.tensor_map import Part
from restride.tensors.layout import Layout

Indices = Sequence[range]
_UNIT: Indices = (range(1),)


class Piece(NamedTuple):
    """What one source gives to a selection. A letter that it doesn't list has one index, at offset 0."""

    source: int
    source_sizes: Mapping[str, int]
    indices: Mapping[str, Indices]
    offsets: Mapping[str, int]


class Selection(NamedTuple):
    sizes: Mapping[str, int]
    pieces: Sequence[Piece]

    def size(self, letter: str) -> int:
        return self.sizes.get(letter, 1)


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


def take(selection: Selection, letter: str, begin: int, end: int) -> Selection:
    pieces = []
    for piece in selection.pieces:
        offset = at = piece.offsets.get(letter, 0)
        kept: list[range] = []
        for each in piece.indices.get(letter, _UNIT):
            kept += filter(None, [each[max(begin - at, 0) : max(end - at, 0)]])
            at += len(each)
        if kept:
            indices, offsets = {**piece.indices, letter: kept}, {**piece.offsets, letter: max(offset - begin, 0)}
            pieces.append(piece._replace(indices=indices, offsets=offsets))
    return Selection({**selection.sizes, letter: end - begin}, pieces)


def concatenate(selections: Sequence[Selection], letter: str) -> Selection:
    """They agree in the sizes of all other letters."""
    pieces, at = [], 0
    for selection in selections:
        for piece in selection.pieces:
            pieces.append(piece._replace(offsets={**piece.offsets, letter: at + piece.offsets.get(letter, 0)}))
        at += selection.size(letter)
    return Selection({**selections[0].sizes, letter: at}, pieces)


def parts_of(selection: Selection, source: Layout, target: Layout, padding: Padding, zero: bytes) -> Iterator[Part]:
    """The selection in the layout `target`, from sources in the layout `source`."""
    sizes = {letter: selection.size(letter) for letter in target.letters}
    after = digits_of(target, sizes)
    for piece in selection.pieces:
        data, gaps = {}, {}
        for letter in dict.fromkeys(source.letters + target.letters):
            indices, offset = piece.indices.get(letter, _UNIT), piece.offsets.get(letter, 0)
            data[letter], gaps[letter] = _boxes(indices, offset, piece.source_sizes.get(letter, 1))
        yield Part(piece.source, moves(digits_of(source, piece.source_sizes), after, data))
        if any(gaps.values()):
            places = {letter: tuple(place for box in boxes for place in _place(box)) for letter, boxes in data.items()}
            yield from fills(after, places, gaps, padding, zero)
    yield from block_padding(target, sizes, padding, zero)


def _boxes(indices: Indices, offset: int, source_size: int) -> tuple[Boxes, Boxes]:
    """From the source's indices to their places, and from the places of padding to themselves."""
    data, gaps = [], list[Box]()
    for each in indices:
        ascending = each if each.step > 0 else each[::-1]
        count = len(range(ascending.start, min(ascending.stop, source_size), ascending.step))
        first = 0 if each.step > 0 else len(each) - count
        if count:
            data.append(simplified(Box((count,), each[first], (each.step,), offset + first, (1,))))
        gap = offset + count * (each.step > 0)
        gaps += run(gap, gap, len(each) - count)
        offset += len(each)
    return tuple(data), tuple(gaps)


def _place(box: Box) -> Boxes:
    return run(box.offset, box.offset, box.elements)
