"""The layout grammar: from text such as `NCHW16c` or `O(CHW)` to the axes of an array."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason

_ALIASES = {"NCHW4": "NCHW4c", "NCHW44": "NCHW4c", "NCHW88": "NCHW8c", "NCHW32": "NCHW32c", "CHWN4": "CHWN4c"}
_AXIS = re.compile(r"\((?P<merged>[A-Z]+)\)|(?P<block>[0-9]*)(?P<letter>[A-Z])", re.ASCII | re.IGNORECASE)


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
