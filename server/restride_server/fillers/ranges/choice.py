"""Chooses the range of a tensor's values from all that is asked of it, and says why."""

import math
from dataclasses import dataclass, replace

import numpy as np

from restride.errors import sanitize
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride_server.fillers.domain.constraints import Bound, Interval, Usage, ValueConstraint, between
from restride_server.fillers.domain.steps import is_integer
from restride_server.fillers.overrides import contradiction, invalid
from restride_server.fillers.ranges.arithmetic import TINY

_ANYTHING = between(-math.inf, math.inf, "")


@dataclass(frozen=True, slots=True)
class Choice:
    low: Bound
    high: Bound
    whole: "bool | Array"
    """Where the values are integers."""
    proven: bool
    reason: str


def type_range(dtype: DType) -> Interval:
    reason = f"its type, {dtype.name}"
    if dtype.name == "bool":
        return between(0.0, 1.0, reason)
    limits = dtypes.iinfo(dtype) if is_integer(dtype.code) else dtypes.finfo(dtype)
    return between(float(limits.min), float(limits.max), reason)


def _inward(interval: Interval, whole: "bool | Array") -> Interval:
    # Arithmetic on the way may have left a whole number a hair off.
    low, high = np.ceil(interval.low - 1e-6), np.floor(interval.high + 1e-6)
    return replace(interval, low=np.where(whole, low, interval.low)[()], high=np.where(whole, high, interval.high)[()])


def _needed(constraint: ValueConstraint, dtype: DType) -> Interval:
    needed = _inward(type_range(dtype) & constraint.needed, is_integer(dtype.code))
    if needed.empty:
        flat = needed.flat()
        least, most = f"{flat.low:.10g} ({flat.low_reason})", f"{flat.high:.10g} ({flat.high_reason})"
        raise contradiction(f"it must be at least {least}, and at most {most}.")
    return needed


def given(bounds: tuple[float, float], constraint: ValueConstraint, dtype: DType) -> Choice:
    """The caller's range, unless the model would fail on it."""
    whole = is_integer(dtype.code) or (
        constraint.integral and not constraint.by_column and not np.any(np.mod(bounds, 1))
    )
    wanted, limits = _inward(between(*bounds, "as given"), whole), type_range(dtype)
    text = f"{bounds[0]:.10g} to {bounds[1]:.10g}"
    if wanted.empty:
        raise invalid(f"its range, {text}, holds no integer, but its type is {dtype.name}.")
    if wanted.low < limits.low or wanted.high > limits.high:
        raise invalid(f"its range is {text}, but {dtype.name} goes from {limits.low:.10g} to {limits.high:.10g}.")
    needed = _needed(constraint, dtype).flat()
    if wanted.low + TINY < needed.low:
        raise contradiction(f"its range is {text}, but it must be at least {needed.low:.10g} ({needed.low_reason}).")
    if wanted.high - TINY > needed.high:
        raise contradiction(f"its range is {text}, but it must be at most {needed.high:.10g} ({needed.high_reason}).")
    return Choice(wanted.low, wanted.high, whole, True, "as given")


def counted(values: Bound, constraint: ValueConstraint, dtype: DType, reason: str) -> Choice:
    """The sizes that the solver chose, which other consumers may not accept."""
    allowed = type_range(dtype) & constraint.needed & constraint.safe
    problem = ""
    if constraint.doubt:
        problem = f"no rule covers its use by {sanitize(constraint.doubt)}"
    elif (allowed & between(values, values, "")).empty:
        problem = f"it must also suit {allowed.reason}"
    return Choice(values, values, True, not problem, f"unproven: {problem}; {reason}" if problem else reason)


def choose(constraint: ValueConstraint, dtype: DType, guess: Interval | None, length: float | None) -> Choice:
    """The typical values, or else a guess, or else a default, moved to where the model is safe."""
    integer = is_integer(dtype.code)
    allowed = _needed(constraint, dtype)
    safe = _inward(allowed & constraint.safe, integer)
    allowed = allowed if safe.empty else safe
    ignored = (Usage.PARAMETER, Usage.WEIGHT) if integer else (Usage.FLAG,)
    typical = (
        None if constraint.used_as(*ignored) or (guess and constraint.used_as(Usage.FACTOR)) else constraint.typical
    )
    window = typical.interval if typical else guess or _ANYTHING
    if typical and typical.usage is Usage.LENGTH:
        window = _one_length(_inward(window, integer), length)
    if integer and not (typical or guess) and not constraint.doubt:
        window = _where_finite(allowed if safe.empty else constraint.safe or constraint.needed or _ANYTHING)
    is_open = np.isinf(window.low) | np.isinf(window.high)
    whole = integer or (constraint.integral and ~is_open)
    low, high = _default(constraint, dtype)
    if integer and np.any(is_open) and not np.all(is_open) and not window.flat().empty:
        # Integers that nothing reads are like those beside them.
        low, high, is_open = window.flat().low, window.flat().high, np.zeros_like(is_open)
        window = _with_default(window, low, high)
    window = _inward(_with_default(window, low, high), whole)
    if not integer:
        # Past this, not every integer is a number of the type.
        exact = 2.0 ** (dtypes.finfo(dtype).nmant + 1)
        most = np.where(whole, exact, math.inf)[()]
        allowed = _inward(allowed & between(-most, most, ""), whole)
    chosen = _moved_into(window, allowed)
    moved = (chosen.low != window.low) | (chosen.high != window.high)
    needed = constraint.needed or _ANYTHING
    constrained = moved | np.isfinite(needed.low) | np.isfinite(needed.high)
    decided = constrained | (~is_open & (guess is None or typical is not None))
    reasons = [window.reason] if not np.all(is_open) else []
    if np.any(moved):
        ends = [(chosen.low, window.low, allowed.low_reason), (-chosen.high, -window.high, allowed.high_reason)]
        reasons += [reason for new, old, reason in ends if np.any(new > old)]
    elif not reasons and np.any(constrained):
        reasons.append(needed.reason)
    problem = _problem(constraint, decided, bool(reasons), safe.empty)
    if typical and typical.usage is Usage.FACTOR and not np.all(moved):
        problem = "any value may run"
    elif guess and not typical:
        problem = "the graph doesn't say"
    reason = ", and ".join(dict.fromkeys(filter(None, reasons)))
    if np.ndim(chosen.low) + np.ndim(chosen.high) and typical:
        reason = f"by column, as the one that {reason}" if typical.usage is Usage.INDEX else reason
    if problem:
        reason = f"unproven: {problem}; {reason}" if reason else f"unproven: {problem}"
    return Choice(chosen.low, chosen.high, whole, not problem, reason)


def _problem(constraint: ValueConstraint, decided: "bool | Array", has_reason: bool, unsafe: bool) -> str:
    if constraint.doubt and not constraint.used_as(Usage.MASK, Usage.FLAG, Usage.LENGTH):
        return f"no rule covers its use by {sanitize(constraint.doubt)}"
    if unsafe and constraint.safe:
        return f"it cannot be both {constraint.safe.low_reason} and {constraint.safe.high_reason} with room to spare"
    if not np.all(decided):
        return "no operator bounds some of its columns" if has_reason else "no operator bounds its values"
    return ""


def _one_length(window: Interval, length: float | None) -> Interval:
    """Several lengths may cover the positions that are left after striding. The sequence's own is the best."""
    value = (
        window.low
        if length is None
        else np.where((window.low <= length) & (length <= window.high), length, window.low)[()]
    )
    return replace(window, low=value, high=value)


def _where_finite(interval: Interval) -> Interval:
    return interval if np.all(np.isfinite(interval.low) & np.isfinite(interval.high)) else _ANYTHING


def _default(constraint: ValueConstraint, dtype: DType) -> tuple[Bound, Bound]:
    if not is_integer(dtype.code):
        return -1.0, 1.0
    if constraint.doubt and (dtype.width_bytes > 1 or constraint.integral):
        return 0.0, 1.0
    limits = type_range(dtype)
    return (limits.low, limits.high) if dtype.width_bytes == 1 else (0.0, 9.0)


def _with_default(window: Interval, low: Bound, high: Bound) -> Interval:
    is_open = np.isinf(window.low) | np.isinf(window.high)
    return replace(window, low=np.where(is_open, low, window.low)[()], high=np.where(is_open, high, window.high)[()])


def _moved_into(window: Interval, allowed: Interval) -> Interval:
    """The part of the window that is allowed. With no such part, the window slides until it has one."""
    inside, width = window & allowed, np.maximum(window.high - window.low, 0)
    outside = (inside.low > inside.high) | ((inside.low == inside.high) & (width > 1))
    below = np.less_equal(window.high, allowed.low)
    start = np.where(
        below, allowed.low, np.clip(window.low, allowed.low, np.maximum(allowed.high - width, allowed.low))
    )
    low = np.where(outside, start, inside.low)[()]
    return replace(window, low=low, high=np.where(outside, np.minimum(low + width, allowed.high), inside.high)[()])
