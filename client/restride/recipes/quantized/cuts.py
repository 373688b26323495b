"""Refuses a rule that cuts through a block that shares a scale, or through a packed word."""

import math
from collections.abc import Iterator, Mapping, Sequence

from restride.errors import InputError, sanitize
from restride.mapping.tensor_map import Input
from restride.reasons import Reason
from restride.recipes.quantized.layers import QuantizedLayer
from restride.recipes.selections import Piece, Selection
from restride.tensors.layout import Layout


def check_cuts(
    selection: Selection,
    members: Sequence[int],
    layout: Layout,
    inputs: Sequence[Input],
    layers: Mapping[int, QuantizedLayer],
) -> None:
    """The pieces' sources are indices of `members`."""
    for piece in selection.pieces:
        position = members[piece.source]
        if position not in layers:
            continue
        for number, axis in enumerate(layout.axes):
            block = layers[position].blocks[position][number]
            for cut in () if axis.block else _cuts(selection, piece, axis.letters):
                if cut % block:
                    raise InputError(
                        Reason.QUANTIZED_LAYER_CUT,
                        f"{sanitize(inputs[position].name)}: axis {number} would be cut at index {cut}, but in this "
                        f"quantized layer each {block} indices share a scale or a packed word. Cut at multiples of "
                        f"{block}, or along another axis.",
                    )


def _cuts(selection: Selection, piece: Piece, letters: str) -> Iterator[int]:
    """The indices of an array axis at which neighbours are parted, or get a new neighbour."""
    for at, letter in enumerate(letters):
        size, indices = piece.source_sizes[letter], piece.indices[letter]
        inner = math.prod(piece.source_sizes[each] for each in letters[at + 1 :])
        if list(indices) == [range(size)] and selection.size(letter) == size:
            continue
        if at or piece.offsets.get(letter, 0) + sum(map(len, indices)) < selection.size(letter):
            yield size * inner
        for each in indices:
            borders = (each.start, each.start + len(each)) if each.step == 1 or len(each) == 1 else (1,)
            yield from (border * inner for border in borders if border < size)
