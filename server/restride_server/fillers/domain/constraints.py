"""What consumers ask of a tensor's values, and how two such constraints become one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from restride.tensors.dtypes import Array

Bound: TypeAlias = float | Array
"""One number, or an array that broadcasts against the tensor: its columns may index different tables."""

MOST_COLUMNS = 4096


@dataclass(frozen=True, slots=True)
class Interval:
    low: Bound
    high: Bound
    low_reason: str
    high_reason: str

    @property
    def empty(self) -> bool:
        return bool(np.any(self.low > self.high))

    @property
    def reason(self) -> str:
        ends = [(self.low, self.low_reason), (self.high, self.high_reason)]
        return " and ".join(dict.fromkeys(reason for bound, reason in ends if reason and np.isfinite(bound).any()))

    def flat(self) -> "Interval":
        """What holds for every column."""
        return replace(self, low=float(np.max(self.low)), high=float(np.min(self.high)))

    def __and__(self, other: "Interval | None") -> "Interval":
        if other is None or other is self:
            return self
        if not _align(self, other):
            return self.flat() & other.flat()
        return Interval(
            np.maximum(self.low, other.low),
            np.minimum(self.high, other.high),
            other.low_reason if np.any(other.low > self.low) else self.low_reason,
            other.high_reason if np.any(other.high < self.high) else self.high_reason,
        )


def between(low: Bound, high: Bound, reason: str) -> Interval:
    # NumPy takes an int beyond 64 bits for an object.
    low, high = (float(end) if isinstance(end, int) else end for end in (low, high))
    return Interval(low, high, reason, reason)


def _align(a: Interval, b: Interval) -> bool:
    shapes = [bound.shape for bound in (a.low, a.high, b.low, b.high) if isinstance(bound, np.ndarray)]
    try:
        return not shapes or math.prod(np.broadcast_shapes(*shapes)) <= MOST_COLUMNS
    except ValueError:
        return False


class Usage(IntEnum):
    """What a tensor is used as. Where consumers differ, the later one in this list wins."""

    FACTOR = 1
    FLAG = 2
    """Switches something on. Too weak a sign to go by, for a tensor of floats."""
    PARAMETER = 3
    WEIGHT = 4
    MASK = 5
    INDEX = 6
    LENGTH = 7


@dataclass(frozen=True, slots=True)
class TypicalRange:
    """Values that make the model do its ordinary work, though others would run."""

    usage: Usage
    interval: Interval


class PatternKind(IntEnum):
    """A relation among elements. Where consumers differ, the later one in this list wins."""

    ENDS = 1
    """Where slices of `total` items end."""
    STARTS = 2
    """Sorted offsets into `total` items, from 0."""
    BOUNDARIES = 3
    """As STARTS, with `total` as the last."""
    SEGMENTS = 4
    """Sorted ids with no gap, for `total` items."""
    LENGTHS = 5
    """They sum to `total`."""
    FUSED_SINGLE = 6
    """Rows of `total`-bit values that end in a float32 scale and bias."""
    FUSED_HALF = 7
    """The same, with float16."""


@dataclass(frozen=True, slots=True)
class Pattern:
    kind: PatternKind
    total: int
    reason: str


@dataclass(frozen=True, slots=True)
class ValueConstraint:
    needed: Interval | None = None
    """Outside it, the model fails."""
    safe: Interval | None = None
    """Well clear of failure."""
    typical: TypicalRange | None = None
    pattern: Pattern | None = None
    conflicting: Pattern | None = None
    """A pattern that contradicts the other."""
    integral: bool = False
    dtype: str = ""
    """For a graph that declares none."""
    unsized: str = ""
    """The name of a tensor whose missing shape would bound the values."""
    doubt: str = ""
    """An operator that the values reach, and whose needs could not be worked out."""

    def __and__(self, other: "ValueConstraint") -> "ValueConstraint":
        if self is UNCONSTRAINED or self is other:
            return other
        if other is UNCONSTRAINED:
            return self
        typical = self.typical
        if typical is None or (other.typical and other.typical.usage > typical.usage):
            typical = other.typical
        elif other.typical and other.typical.usage is typical.usage:
            both = typical.interval & other.typical.interval
            higher = max(typical, other.typical, key=lambda option: float(np.max(option.interval.low)))
            typical = higher if both.empty else TypicalRange(typical.usage, both)
        pattern, conflicting = _joined(self.pattern, other.pattern)
        return ValueConstraint(
            self.needed & other.needed if self.needed else other.needed,
            self.safe & other.safe if self.safe else other.safe,
            typical,
            pattern,
            self.conflicting or other.conflicting or conflicting,
            self.integral or other.integral,
            min(self.dtype or other.dtype, other.dtype or self.dtype),  # Prefers int32 to int64: both index.
            self.unsized or other.unsized,
            self.doubt or other.doubt,
        )

    @property
    def intervals(self) -> list[Interval]:
        return list(filter(None, (self.needed, self.safe, self.typical.interval if self.typical else None)))

    @property
    def by_column(self) -> bool:
        return any(np.ndim(interval.low) or np.ndim(interval.high) for interval in self.intervals)

    @property
    def bounded(self) -> bool:
        return bool(self.needed or self.safe)

    def mapped(self, change: Callable[[Interval], Interval]) -> "ValueConstraint":
        return replace(
            self,
            needed=self.needed and change(self.needed),
            safe=self.safe and change(self.safe),
            typical=self.typical and TypicalRange(self.typical.usage, change(self.typical.interval)),
        )

    def moved(self, change: Callable[[Any], Any]) -> "ValueConstraint":
        """With each bound changed, in a way that keeps their order."""
        return self.mapped(lambda old: replace(old, low=change(old.low), high=change(old.high)))

    def flat(self) -> "ValueConstraint":
        return self.mapped(Interval.flat) if self.by_column else self

    def used_as(self, *usages: Usage) -> TypicalRange | None:
        return self.typical if self.typical and self.typical.usage in usages else None

    def keeping(self, *usages: Usage) -> "ValueConstraint":
        """What is left across an operator that changes the values: bounds, and these usages."""
        typical = self.used_as(*usages)
        if not (typical or self.bounded or self.doubt or self.unsized):
            return UNCONSTRAINED
        return replace(self, typical=typical, pattern=None, conflicting=None)

    def loosened(self) -> "ValueConstraint":
        """For bounds that are enough to keep the model running, but may be more than it needs."""
        return replace(self, needed=None, safe=self.needed & self.safe, conflicting=None) if self.needed else self


UNCONSTRAINED = ValueConstraint()


def _joined(a: Pattern | None, b: Pattern | None) -> tuple[Pattern | None, Pattern | None]:
    if a is None or b is None:
        return a or b, None
    if {a.kind, b.kind} == {PatternKind.STARTS, PatternKind.ENDS}:
        return Pattern(PatternKind.BOUNDARIES, min(a.total, b.total), a.reason), None
    if a.kind is not b.kind:
        return max(a, b, key=lambda pattern: pattern.kind), None
    if a.kind is PatternKind.LENGTHS and a.total != b.total:
        return a, b
    return min(a, b, key=lambda pattern: pattern.total), None


def typically(usage: Usage, low: Bound, high: Bound, reason: str) -> ValueConstraint:
    return ValueConstraint(typical=TypicalRange(usage, between(low, high, reason)))


def safely(low: Bound, high: Bound, reason: str) -> ValueConstraint:
    return ValueConstraint(safe=between(low, high, reason))


def index_into(rows: Bound, reason: str, *, from_end: bool = False) -> ValueConstraint:
    """Indices that spread over all of `rows`. With `from_end`, negative ones are valid too."""
    inside = between(0 * rows, rows - 1, reason)
    needed = replace(inside, low=-rows) if from_end else inside
    return ValueConstraint(needed, inside, TypicalRange(Usage.INDEX, inside), integral=True, dtype="int64")


def length_of(size: float, reason: str) -> ValueConstraint:
    """Lengths that may be up to `size`, and leave nothing out."""
    whole = TypicalRange(Usage.LENGTH, between(size, size, reason))
    return ValueConstraint(between(0, size, reason), typical=whole, integral=True, dtype="int32")


def switched(on: bool, reason: str, usage: Usage = Usage.MASK) -> ValueConstraint:
    return typically(usage, float(on), float(on), reason)
