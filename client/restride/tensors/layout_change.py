"""Works out what a layout change means for one shape: the logical sizes, and the shape after."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.layout import Axis, Layout
from restride.tensors.spec import Shape
from restride.v1.recipe_pb2 import Transform

_HINTS = {3: "For a 1-D convolution, use NCW or OIW.", 5: "For a 3-D convolution, use NCDHW or OIDHW."}


class LayoutChange(NamedTuple):
    source: Layout
    target: Layout
    sizes: Mapping[str, int]
    """Of every letter in either layout, without padding."""
    flip: str = ""
    """The letters that are reversed."""

    def message(self) -> Transform:
        return Transform(
            source_layout=self.source.text, target_layout=self.target.text, sizes=self.sizes, flip=list(self.flip)
        )

    @property
    def target_sizes(self) -> dict[str, int]:
        return {letter: self.sizes[letter] for letter in self.target.letters}


def check_axes(source: Layout, target: Layout, shape: Shape, stated: Mapping[str, int]) -> None:
    """A letter that only one layout has must have length 1, which adds or removes its axis."""
    odd = sorted(set(source.letters) ^ set(target.letters))
    mismatch = f"of the layouts {source.text} and {target.text}, only one has {', '.join(odd)}"
    sizes = logical_sizes(source, shape, stated)
    for letter in odd:
        if sizes.get(letter, 1) != 1:
            raise InputError(
                Reason.AXES_MISMATCH,
                f"{mismatch}. Only an axis of length 1 can be removed, and {letter} has length {sizes[letter]}.",
            )


def letters_in(layout: Layout, names: Iterable[str], what: str) -> str:
    """The names in upper case, if each is a different letter of the layout."""
    letters = ""
    for name in names:
        letter = name.upper()
        if not name.isascii() or len(letter) != 1 or letter not in layout.letters or letter in letters:
            raise InputError(
                Reason.UNKNOWN_AXIS,
                f"{what} names '{sanitize(name)}', but must name letters of {layout.text}, each once.",
            )
        letters += letter
    return letters


def check_rank(layout: Layout, shape: Shape) -> None:
    if layout.rank != len(shape):
        hint = _HINTS.get(len(shape), "") if layout.is_plain and set("HW") < set(layout.letters) else ""
        raise InputError(
            Reason.RANK_MISMATCH,
            f"layout {layout.text} has {layout.rank} axes, but the shape {shape} has {len(shape)}. {hint}".strip(),
        )


def logical_sizes(layout: Layout, shape: Shape, stated: Mapping[str, int]) -> dict[str, int]:
    """The size of every letter. Padding counts as data unless `stated` says where the data ends."""
    check_rank(layout, shape)
    sizes = dict(zip(letters_in(layout, stated, "sizes"), stated.values(), strict=True))
    for axis, length in zip(layout.axes, shape, strict=True):
        hidden = [] if axis.block else [letter for letter in axis.letters if letter not in sizes]
        if hidden:
            others = math.prod(_outer(layout, letter, sizes) for letter in axis.letters if letter not in hidden)
            if len(hidden) > 1 or not others:
                raise InputError(
                    Reason.SIZES_NEEDED,
                    f"the merged axis {axis} of {layout.text} has {length} elements, which doesn't tell the size of "
                    f"{' and '.join(hidden)}. Give them in sizes.",
                )
            sizes[hidden[0]] = length // others * math.prod(layout.blocks(hidden[0]))
    if min(sizes.values()) < 0 or shape_of(layout, sizes) != shape:
        given = f" with sizes {dict(sorted(stated.items()))}" if stated else ""
        raise InputError(
            Reason.SHAPE_MISMATCH,
            f"the shape is {shape}, but layout {layout.text}{given} would have {shape_of(layout, sizes)}.",
        )
    return sizes


def shape_of(layout: Layout, sizes: Mapping[str, int]) -> Shape:
    return tuple(math.prod(extents(layout, axis, sizes)) for axis in layout.axes)


def extents(layout: Layout, axis: Axis, sizes: Mapping[str, int]) -> list[int]:
    """The length that each letter of an array axis has there."""
    return [axis.block] if axis.block else [_outer(layout, letter, sizes) for letter in axis.letters]


def _outer(layout: Layout, letter: str, sizes: Mapping[str, int]) -> int:
    return -(-sizes[letter] // math.prod(layout.blocks(letter)))
