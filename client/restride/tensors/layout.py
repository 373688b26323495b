"""Layouts: from text such as `NCHW16c` or `O(CHW)` to the axes of an array, and the sizes of their letters."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.spec import Shape
from restride.v1.recipe_pb2 import Transform

_ALIASES = {"NCHW4": "NCHW4c", "NCHW44": "NCHW4c", "NCHW88": "NCHW8c", "NCHW32": "NCHW32c", "CHWN4": "CHWN4c"}
_AXIS = re.compile(r"\((?P<merged>[A-Z]+)\)|(?P<block>[0-9]*)(?P<letter>[A-Z])", re.ASCII | re.IGNORECASE)
_HINTS = {3: "For a 1-D convolution, use NCW or OIW.", 5: "For a 3-D convolution, use NCDHW or OIDHW."}


class Axis(NamedTuple):
    """One axis of the array."""

    letters: str
    """In upper case. Several if the axis is merged."""
    block: int = 0
    """The size of an inner block, or 0."""

    def __str__(self) -> str:
        if self.block:
            return f"{self.block}{self.letters.lower()}"
        return self.letters if len(self.letters) == 1 else f"({self.letters})"


@dataclass(frozen=True, slots=True)
class Layout:
    text: str
    """One spelling for all that mean the same."""
    axes: tuple[Axis, ...]
    letters: str
    """The logical axes, in order."""

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def is_plain(self) -> bool:
        """Whether each array axis is one whole logical axis."""
        return self.text == self.letters

    @property
    def has_blocks(self) -> bool:
        return any(axis.block for axis in self.axes)

    @property
    def has_merged_axes(self) -> bool:
        return any(len(axis.letters) > 1 for axis in self.axes)

    def reorders(self, other: "Layout") -> bool:
        """Whether it has the letters of `other` in another arrangement."""
        return self != other and set(self.letters) == set(other.letters)

    def without(self, letter: str) -> "Layout":
        rest = (Axis(axis.letters.replace(letter, ""), axis.block) for axis in self.axes)
        return of_axes(axis for axis in rest if axis.letters)

    def blocks(self, letter: str) -> list[int]:
        """The inner blocks of a logical axis, outermost first."""
        return [axis.block for axis in self.axes if axis.block and axis.letters == letter]


@lru_cache(maxsize=1024)
def parse(text: str) -> Layout:
    limits.LAYOUT_LENGTH.check(len(text))
    if not text:
        raise InputError(Reason.INVALID_LAYOUT, "the layout is empty. Expected a letter for each axis, such as NCHW.")
    axes = _axes(_ALIASES.get(text.upper(), text))
    limits.RANK.check(len(axes))
    letters = "".join(axis.letters for axis in axes if not axis.block)
    for letter in "".join(axis.letters for axis in axes):
        if letters.count(letter) != 1:
            raise _invalid(text, f"{letter} must stand once without a number, but does {letters.count(letter)} times")
    return of_axes(axes)


def of_axes(axes: Iterable[Axis]) -> Layout:
    axes = tuple(axes)
    return Layout("".join(map(str, axes)), axes, "".join(axis.letters for axis in axes if not axis.block))


def _axes(text: str) -> tuple[Axis, ...]:
    axes, position = [], 0
    while position < len(text):
        found = _AXIS.match(text, position)
        if found is None:
            raise _invalid(text, _fault(text[position]))
        if found["block"] and not int(found["block"]):
            raise _invalid(text, "a block has a size of 0")
        axes.append(Axis((found["merged"] or found["letter"]).upper(), int(found["block"] or 0)))
        position = found.end()
    return tuple(axes)


def _fault(character: str) -> str:
    if character in "()":
        return "parentheses come in pairs and hold letters only, as in O(CHW)"
    if character in "0123456789":
        return "a number needs the letter of its axis after it, as in NCHW16c"
    return f"{sanitize(repr(character))} is no letter from A to Z"


def _invalid(text: str, fault: str) -> InputError:
    return InputError(Reason.INVALID_LAYOUT, f"layout {sanitize(text)}: {fault}.")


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
    try:
        sizes = logical_sizes(source, shape, stated)
    except InputError as error:
        if not odd or error.reason == Reason.RANK_MISMATCH:
            raise
        raise InputError(Reason.AXES_MISMATCH, f"{mismatch}, and {error.message}") from None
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
