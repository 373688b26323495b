"""A plan: the list of strided copies that every tensor job comes down to.

A planner promises that the destinations of a plan's copies never overlap, except in `Scratch`, and that
no output overlaps an input. Copies that touch `Scratch` run in order; the rest may run in any order.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Input:
    """A buffer that the caller gives, and that is only read."""

    index: int


@dataclass(frozen=True, slots=True)
class Output:
    """A buffer that the caller gives, and that is only written."""

    index: int


@dataclass(frozen=True, slots=True)
class Scratch:
    """The plan's one temporary. It is as large as the copies need, and lives for one run."""


@dataclass(frozen=True, slots=True)
class Constant:
    """Bytes that belong to the plan. A fill is a copy from these with strides of zero."""

    data: bytes


Buffer = Input | Output | Scratch | Constant


class View(NamedTuple):
    """Where the elements of one side of a copy lie."""

    buffer: Buffer
    offset_bytes: int
    """From the buffer's lowest address to element (0, ..., 0)."""
    strides_bytes: tuple[int, ...]
    """One for each axis. Any sign; zero only in a source."""


class Cast(NamedTuple):
    """A change of dtype on the way. With `scale` or `shift`, the result is `x * scale + shift`, computed in float32."""

    source: str
    target: str
    overflow: str = "refuse"
    """Or "saturate", or "ieee"."""
    scale: View | None = None
    """Float32 values in a `Constant`, with a stride for each axis of the copy."""
    shift: View | None = None
    subject: str = ""
    """The name of the tensor, for the message of an overflow."""


class Copy(NamedTuple):
    """Moves each element of `shape`, `width_bytes` wide, from `source` to `destination`."""

    width_bytes: int
    shape: tuple[int, ...]
    source: View
    destination: View
    cast: Cast | None = None
    """With one, `width_bytes` is the width in the source."""


CopyPlan = tuple[Copy, ...]
