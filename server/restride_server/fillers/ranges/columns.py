"""Carries bounds that differ from column to column across a change of shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

import numpy as np

from restride.tensors.dtypes import Array
from restride_server.fillers.domain.constraints import MOST_COLUMNS, Bound, Interval, Usage, ValueConstraint
from restride_server.fillers.domain.steps import AbstractValue, Unknown

_Change = Callable[[Array, float], Array]
"""Takes a bound with as many axes as its tensor, and the infinity that stands for no bound."""


def rearranged(constraint: ValueConstraint, out: AbstractValue, change: _Change) -> ValueConstraint:
    """Where sizes are unknown or too large, every element is asked for what any one was."""

    def bound(old: Bound, free: float) -> Bound:
        array = np.asarray(old, np.float64)
        new = change(array.reshape((1,) * (len(out.dims) - array.ndim) + array.shape), free)
        return float(new.item()) if new.size == 1 else new

    def interval(old: Interval) -> Interval:
        return replace(old, low=bound(old.low, -math.inf), high=bound(old.high, math.inf))

    try:
        return constraint.mapped(interval)
    except (Unknown, LookupError, ValueError):
        return constraint.flat().loosened() if constraint.by_column else constraint


def tightest(bound: Array, axes: Sequence[int], free: float) -> Array:
    return np.asarray((np.max if free < 0 else np.min)(bound, tuple(axes), keepdims=True))


def unbroadcast(constraint: ValueConstraint, out: AbstractValue, x: AbstractValue) -> ValueConstraint:
    def change(bound: Array, free: float) -> Array:
        extra = bound.ndim - len(x.dims)
        bound = tightest(bound, [axis for axis, size in enumerate((1,) * extra + x.sizes) if size == 1], free)
        return bound.reshape(bound.shape[extra:])

    return rearranged(constraint, out, change) if constraint.by_column else constraint


def reshaped(constraint: ValueConstraint, out: AbstractValue, x: AbstractValue) -> ValueConstraint:
    def change(bound: Array, free: float) -> Array:
        before, after = _places(x.sizes), _places(out.sizes)
        varying = [place for place, size in zip(after, bound.shape, strict=True) if size > 1]
        if all(place in before for place in varying):
            return bound.reshape([place[1] if place in varying else 1 for place in before])
        if x.count > MOST_COLUMNS:
            raise Unknown
        return np.broadcast_to(bound, out.sizes).reshape(x.sizes)

    return rearranged(constraint, out, change) if constraint.by_column else constraint


def _places(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """An axis keeps its identity through a reshape if it keeps these: the elements up to it, and its size."""
    return list(zip(accumulate(sizes, mul), sizes, strict=True))


def selected(
    constraint: ValueConstraint, out: AbstractValue, x: AbstractValue, chosen: dict[int, Sequence[int]]
) -> ValueConstraint:
    """For an output that holds the `chosen` positions of some axes of x. One such axis may be gone."""

    def change(bound: Array, free: float) -> Array:
        if bound.ndim < len(x.dims):
            bound = np.expand_dims(bound, min(chosen))
        sizes = x.sizes
        for axis, positions in chosen.items():
            if len(positions) == sizes[axis] and bound.shape[axis] == 1:
                continue
            if bound.size // bound.shape[axis] * sizes[axis] > MOST_COLUMNS:
                raise Unknown
            if len(set(positions)) < len(positions):
                bound = tightest(bound, [axis], free)
            wider = np.full((*bound.shape[:axis], sizes[axis], *bound.shape[axis + 1 :]), free)
            wider[(slice(None),) * axis + (list(positions),)] = bound
            bound = wider
        return bound

    # Part of a mask or of a weight tells what the rest is.
    whole = constraint.typical if constraint.typical and constraint.typical.usage is not Usage.INDEX else None
    if whole is None:
        return rearranged(constraint, out, change)
    return replace(
        rearranged(replace(constraint, typical=None), out, change),
        typical=ValueConstraint(typical=whole).flat().typical,
    )
