"""Value constraints through arithmetic, and the domains of functions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from restride_server.fillers.domain.constraints import (
    MOST_COLUMNS,
    UNCONSTRAINED,
    Bound,
    Interval,
    PatternKind,
    TypicalRange,
    Usage,
    ValueConstraint,
    between,
    safely,
    switched,
    typically,
)
from restride_server.fillers.domain.expressions import UNKNOWN, value_of
from restride_server.fillers.domain.steps import AbstractValue, Step, table
from restride_server.fillers.ranges import columns, masks
from restride_server.fillers.ranges.moves import pass_with_size

_INF = math.inf
_CLEAR = 0.5
"""How far a divisor, or the argument of a logarithm, stays from zero."""
TINY = 1e-30
_EXACT = (Usage.FLAG, Usage.MASK, Usage.INDEX, Usage.LENGTH)
"""The usages that hold across arithmetic."""

# For each function: the arguments that it needs, and those that are well clear of trouble.
_DOMAINS = {
    "Log": ((TINY, _INF), (_CLEAR, _INF)),
    "Sqrt": ((0, _INF), (0.01, _INF)),
    "Rsqrt": ((TINY, _INF), (_CLEAR, _INF)),
    "Reciprocal": (None, (_CLEAR, _INF)),
    "Exp": (None, (-_INF, 10)),
    "Asin": ((-1, 1), (-1, 1)),
    "Acos": ((-1, 1), (-1, 1)),
    "Atanh": ((-1, 1), (-0.9, 0.9)),
    "Acosh": ((1, _INF), (1, _INF)),
    "Logit": (None, (0.1, 0.9)),
    "Bernoulli": ((0, 1), (0, 1)),
    "ReduceLogSum": (None, (_CLEAR, _INF)),
}


def _domain(step: Step) -> None:
    (needed, safe), reason = _DOMAINS[step.node.op_type], f"the argument of {step}"
    step.constrain(0, ValueConstraint(needed and between(*needed, reason), between(*safe, reason)))
    constraint = step.out.constraint.keeping().flat()
    if step.node.op_type == "Sqrt" and constraint.bounded:
        step.constrain(0, _real(constraint.loosened().moved(lambda bound: np.copysign(np.square(bound), bound))))
    elif constraint.integral:
        step.doubt(0)


def _real(constraint: ValueConstraint) -> ValueConstraint:
    return replace(constraint, integral=False, dtype="") if constraint.integral else constraint


def _constant(abstract: AbstractValue) -> Bound | None:
    values = abstract.constant
    if values is None or not 0 < values.size <= MOST_COLUMNS or not np.isfinite(values).all():
        return None
    return float(values.item()) if values.size == 1 else values


def affine(constraint: ValueConstraint, scale: Bound, offset: Bound) -> ValueConstraint:
    """What x must be, for scale * x + offset to meet the constraint."""

    def invert(old: Interval) -> Interval:
        low, high = np.divide(old.low - offset, scale), np.divide(old.high - offset, scale)
        if np.all(np.less(scale, 0)):
            return Interval(high, low, old.high_reason, old.low_reason)
        free = np.equal(scale, 0)
        low, high = np.where(np.less(scale, 0), high, low), np.where(np.less(scale, 0), low, high)
        return replace(old, low=np.where(free, -_INF, low)[()], high=np.where(free, _INF, high)[()])

    constraint = constraint.keeping(*_EXACT)
    if constraint is UNCONSTRAINED:
        return constraint
    try:
        constraint = constraint.mapped(invert)
    except ValueError:
        return UNCONSTRAINED
    return constraint if np.all(np.abs(scale) == 1) and not np.any(np.mod(offset, 1)) else _real(constraint)


def _constrain(step: Step, slot: int, constraint: ValueConstraint) -> None:
    if constraint is not UNCONSTRAINED:
        step.constrain(slot, columns.unbroadcast(constraint, step.out, step[slot]))


def _add(step: Step) -> None:
    constraint = step.out.constraint
    if constraint is UNCONSTRAINED:
        return
    signs = [1.0, -1.0 if step.node.op_type == "Sub" else 1.0]
    if len(step.inputs) != 2:
        _share(step, constraint)
        return
    for slot, other in ((0, 1), (1, 0)):
        if not step[slot].fed:
            continue
        if (offset := _constant(step[other])) is not None:
            _constrain(step, slot, affine(constraint, signs[slot], signs[other] * offset))
            return
        top = value_of(step[other].top)
        if top >= 0 and (step[slot].top is UNKNOWN or not step[other].fed):
            # The other lies somewhere from 0 to its top.
            kept = constraint.loosened()
            both = affine(kept, signs[slot], 0) & affine(kept.keeping(Usage.INDEX), signs[slot], signs[other] * top)
            _constrain(step, slot, both)
            return
        if not step[other].fed:
            # A mask plus one that sizes alone decide.
            _constrain(
                step,
                slot,
                ValueConstraint(typical=constraint.used_as(Usage.MASK), doubt=str(step) if constraint.integral else ""),
            )
            return
    if signs[1] > 0:
        _share(step, constraint)
    else:
        _difference(step, constraint)


def _share(step: Step, constraint: ValueConstraint) -> None:
    """Each term takes an equal part of the sum."""
    part = constraint.keeping(Usage.INDEX).loosened()
    if part is not UNCONSTRAINED:
        for slot in range(len(step.inputs)):
            _constrain(step, slot, part.moved(lambda bound: bound / len(step.inputs)))


def _difference(step: Step, constraint: ValueConstraint) -> None:
    maker = step[0].maker
    if constraint.pattern and maker is not None and maker.node.op_type == "CumSum" and maker[0] is step[1]:
        # Where each run starts, from where it ends.
        step.constrain(0, ValueConstraint(pattern=constraint.pattern))
        return
    safe = constraint.flat().loosened().safe
    if safe is None or not math.isfinite(safe.low):
        return
    low, high, reason = float(safe.low), float(safe.high), f"keeps {step} in range: {safe.reason}"
    same = step[0].source is not None and step[0].source is step[1].source and step[0].count < step.out.count
    if same:
        bounds = [(0.0, min(high, -low))] * 2
    elif math.isfinite(high):
        middle = max(low, math.ceil(high / 2))
        bounds = [(middle, high), (0, middle - low)]
    else:
        bounds = [(low + 1, _INF), (-_INF, 1)]
    for slot, (least, most) in enumerate(bounds):
        step.constrain(slot, replace(safely(least, most, reason), integral=constraint.integral))


def _multiply(step: Step) -> None:
    constraint = step.out.constraint
    for slot, other in ((0, 1), (1, 0)):
        x = step[slot]
        if not x.fed or x is step[other]:
            continue
        masks.multiplied(step, slot)
        if constraint is UNCONSTRAINED:
            continue
        if (scale := _constant(step[other])) is not None:
            _constrain(step, slot, affine(constraint, scale, 0))
        elif step[other].top == 1 and x.top != 1:
            _constrain(step, slot, constraint.keeping(Usage.INDEX).loosened())
        elif x.top != 1 and (x.origin is not step[other].origin or not constraint.integral):
            _factor(step, slot, constraint)


def _factor(step: Step, slot: int, constraint: ValueConstraint) -> None:
    """A product of numbers that lie between the roots of its bounds lies between those."""
    safe = constraint.flat().loosened().safe
    if safe is None or not 0 <= safe.low <= safe.high:
        return
    root = safely(math.sqrt(safe.low), math.sqrt(safe.high), safe.reason)
    step.constrain(slot, replace(root, doubt=str(step) if constraint.integral and not step[1 - slot].fed else ""))


def _divide(step: Step) -> None:
    step.constrain(1, safely(_CLEAR, _INF, f"the divisor of {step}"))
    constraint, divisor = step.out.constraint, _constant(step[1])
    if constraint is UNCONSTRAINED:
        return
    if divisor is not None and np.all(divisor):
        if step.out.integer and np.all(np.greater(divisor, 0)):
            constraint = _before_rounding(constraint, 0, 1 - _CLEAR / float(np.max(divisor)))
        _constrain(step, 0, affine(constraint, 1 / divisor, 0))
    elif constraint.integral:
        step.doubt(0)
    else:
        _factor(step, 0, constraint)


def _before_rounding(constraint: ValueConstraint, below: float, above: float) -> ValueConstraint:
    """The whole numbers in each interval, and the fractions that round to them."""
    if not (constraint.bounded or constraint.used_as(Usage.INDEX, Usage.LENGTH)):
        return constraint
    wider = constraint.mapped(lambda old: replace(old, low=np.ceil(old.low) - below, high=np.floor(old.high) + above))
    return replace(wider, typical=constraint.typical) if constraint.used_as(Usage.FLAG, Usage.MASK) else wider


def _rounding(step: Step, below: float, above: float) -> None:
    step.constrain(0, _before_rounding(step.out.constraint.keeping(*_EXACT), below, above))


def _cast(step: Step) -> None:
    constraint = step.out.constraint
    if constraint is UNCONSTRAINED:
        return
    if step.out.top == 1 and step[0].top != 1:
        # To bool: what is asked of it has nothing to do with the size of the number.
        constraint = ValueConstraint(typical=constraint.used_as(Usage.FACTOR, Usage.FLAG, Usage.MASK))
    elif step.out.integer and not step[0].integer:
        constraint = _before_rounding(constraint, 0, _CLEAR)
    step.constrain(0, replace(constraint, dtype=""))


def remainder(step: Step, divisor: float | None = None) -> None:
    step.constrain(1, safely(1, _INF, f"the divisor of {step}"))
    constraint, modulus = step.out.constraint.keeping(Usage.INDEX).flat(), divisor or _constant(step[1])
    if modulus is None or not constraint.bounded:
        step.constrain(0, constraint.loosened())
        return
    # The remainder of a number that is not negative lies from 0 to the modulus, whatever the number.
    highest = float(np.max(modulus)) - 1
    step.constrain(0, _clamped(constraint, -_INF, highest).loosened())


def _clamped(constraint: ValueConstraint, low: float, high: float) -> ValueConstraint:
    """What x must be, if it is held from `low` to `high` first."""

    def release(old: Interval | None) -> Interval | None:
        if old is None:
            return None
        least, most = np.where(low >= old.low, -_INF, old.low)[()], np.where(high <= old.high, _INF, old.high)[()]
        return replace(old, low=least, high=most) if np.isfinite(least).any() or np.isfinite(most).any() else None

    constraint = constraint.keeping(*_EXACT)
    if constraint is UNCONSTRAINED:
        return constraint
    if typical := constraint.used_as(Usage.INDEX):
        inside = replace(typical.interval, low=np.maximum(typical.interval.low, low))
        constraint = replace(
            constraint, typical=TypicalRange(Usage.INDEX, replace(inside, high=np.minimum(inside.high, high)))
        )
    return replace(constraint, needed=release(constraint.needed), safe=release(constraint.safe))


def _bound(step: Step, slot: int, name: str, default: float, pick: Callable[[Bound], float]) -> float:
    if step.attribute(name).HasField("f"):
        return step.attribute(name).f
    value = _constant(step[slot])
    return default if value is None else float(pick(value))


def _clip(step: Step) -> None:
    constraint = _clamped(
        step.out.constraint, _bound(step, 1, "min", -_INF, np.min), _bound(step, 2, "max", _INF, np.max)
    )
    step.constrain(0, constraint.loosened() if step[1].fed or step[2].fed else constraint)


def _extreme(step: Step) -> None:
    for slot in range(len(step.inputs)):
        other = 1 - slot if len(step.inputs) == 2 else len(step.inputs)
        low = _bound(step, other, "", -_INF, np.min) if step.node.op_type == "Max" else -_INF
        high = _bound(step, other, "", _INF, np.max) if step.node.op_type == "Min" else _INF
        constraint = _clamped(step.out.constraint, low, high)
        _constrain(step, slot, constraint if math.isfinite(low) or math.isfinite(high) else constraint.loosened())


def _rectify(step: Step) -> None:
    constraint = _clamped(step.out.constraint, 0, _INF)
    step.constrain(0, constraint.loosened() if step.node.op_type == "Abs" else constraint)


def _power(step: Step) -> None:
    given = step.attribute("exponent")
    exponent, reason = given.f if given.HasField("f") else _constant(step[1]), f"the base of {step}"
    if exponent is None or np.any(np.less(exponent, 0)):
        step.constrain(0, safely(_CLEAR, _INF, reason))
    if exponent is not None and np.all(np.mod(exponent, 1)):
        step.constrain(0, ValueConstraint(between(0, _INF, reason), between(0.01, _INF, reason)))
    if step.out.constraint.integral:
        step.doubt(0)


def _reduce_sum(step: Step) -> None:
    constraint = step.out.constraint.keeping(Usage.INDEX, Usage.LENGTH).flat().loosened()
    if constraint is UNCONSTRAINED:
        return
    if step[0].integer or step[0].source is not None:
        # What is counted, or divided by, is a mask.
        step.constrain(0, switched(True, f"a mask, which {step} counts", Usage.FLAG))
    if constraint.safe is not None and step[0].top != 1:
        terms = max(step[0].count // max(step.out.count, 1), 1)
        low, high = constraint.safe.low, constraint.safe.high
        step.constrain(0, safely(low if 0 < low <= _CLEAR else low / terms, high / terms, constraint.safe.reason))


def _reduce_to_one(step: Step) -> None:
    step.constrain(0, step.out.constraint.keeping(*_EXACT).flat().loosened())


def _cumulative_sum(step: Step) -> None:
    pattern = step.out.constraint.pattern
    if pattern is not None and pattern.kind <= PatternKind.BOUNDARIES:
        reason = f"lengths that sum to {pattern.total}, for {pattern.reason}"
        step.constrain(
            0, ValueConstraint(pattern=replace(pattern, kind=PatternKind.LENGTHS, reason=reason), integral=True)
        )
    elif step[0].integer:
        step.constrain(0, switched(True, f"a mask, which {step} counts", Usage.FLAG))
    step.doubt(1)


def _quantization(step: Step) -> None:
    step.constrain(1, typically(Usage.PARAMETER, 0.004, 0.008, f"the scale of {step}"))


RULES = table(
    {
        " ".join(_DOMAINS): _domain,
        "Add Sub Sum": _add,
        "Mul": _multiply,
        "Div": _divide,
        "Mod": remainder,
        "Pow": _power,
        "Neg": lambda step: step.constrain(0, affine(step.out.constraint, -1, 0)),
        "Cast CastLike": _cast,
        "Floor": partial(_rounding, below=0, above=_CLEAR),
        "Ceil": partial(_rounding, below=_CLEAR, above=0),
        "Round": partial(_rounding, below=0.25, above=0.25),
        "Clip": _clip,
        "Min Max": _extreme,
        "Relu Abs": _rectify,
        "ReduceSum": _reduce_sum,
        "ReduceMean ReduceMax ReduceMin": _reduce_to_one,
        "CumSum": _cumulative_sum,
        "TopK": pass_with_size,
        "QuantizeLinear DequantizeLinear": _quantization,
    }
)
