"""Finds masks and lengths by what they do: they hide scores, zero activations, or are compared with positions."""

import math
import operator
from dataclasses import replace

import numpy as np

from restride_server.fillers.domain.constraints import UNCONSTRAINED, Usage, ValueConstraint, switched, typically
from restride_server.fillers.domain.expressions import product, value_of
from restride_server.fillers.domain.steps import AbstractValue, Step, number, table
from restride_server.fillers.ranges import columns

_HIDING = 1e3
"""A score that is lowered by this much vanishes in a softmax."""
_RELATIONS = {
    **dict.fromkeys(("Equal", "EQ"), operator.eq),
    "NE": operator.ne,
    **dict.fromkeys(("Less", "LT"), operator.lt),
    **dict.fromkeys(("LessOrEqual", "LE"), operator.le),
    **dict.fromkeys(("Greater", "GT"), operator.gt),
    **dict.fromkeys(("GreaterOrEqual", "GE"), operator.ge),
}


def hide_nothing(step: Step, slot: int, *, on: bool) -> None:
    """For a mask of scores, which hides nothing when it is all ones, or with `on` false all zeros."""
    step.constrain(slot, switched(on, f"a mask that hides nothing at {step}"))


def _keep_everything(step: Step, slot: int, *, on: bool = True) -> None:
    step.constrain(slot, switched(on, f"a mask that keeps everything at {step}", Usage.FLAG))


def _wanted(abstract: AbstractValue) -> tuple[bool, str, Usage] | None:
    """Whether a boolean should be true, why, and how good the reason is."""
    typical = abstract.constraint.used_as(Usage.FACTOR, Usage.FLAG, Usage.MASK)
    if typical is None:
        return None
    return bool(np.max(typical.interval.low) > 0), typical.interval.reason, max(typical.usage, Usage.FLAG)


def _uniform(abstract: AbstractValue) -> float:
    return math.nan if abstract.fed or abstract.uniform is None else abstract.uniform


def multiplied(step: Step, slot: int) -> None:
    x, other = step[slot], step[1 - slot]
    shifted = (
        x.maker is not None
        and x.maker.node.op_type in ("Add", "Sub")
        and any(abs(_uniform(operand)) == 1 for operand in x.maker.inputs)
    )
    if _uniform(other) <= -_HIDING or (shifted and _uniform(other) >= _HIDING):
        hide_nothing(step, slot, on=False)
    elif not math.isnan(_uniform(other)):
        return
    elif (wanted := _wanted(step.out)) and wanted[2] is Usage.MASK and (wanted[0] or x.top == 1):
        step.constrain(slot, switched(*wanted))
    elif other.fed and x.origin is not None and x.origin.integer and (x.plain or x.top == 1):
        # A whole number that scales activations, unless it is they that scale it.
        if not _elements(x) > _elements(other):
            _keep_everything(step, slot)
    elif x.plain and not (x.origin and x.origin.integer) and (_elements(x) == 1 or _elements(x) < _elements(other)):
        step.constrain(slot, typically(Usage.FACTOR, 0.5, 1, f"a factor of {step}"))


def _elements(abstract: AbstractValue) -> float:
    return math.nan if abstract.shape is None else value_of(product(abstract.shape))


def _where(step: Step) -> None:
    for slot, hides in ((1, True), (2, False)):
        if _uniform(step[slot]) <= -_HIDING:
            hide_nothing(step, 0, on=not hides)
        elif _uniform(step[slot]) == 0 and not _uniform(step[3 - slot]) <= -_HIDING:
            _keep_everything(step, 0, on=not hides)
    constraint = step.out.constraint
    if constraint is UNCONSTRAINED:
        return
    if (wanted := _wanted(step.out)) and {_uniform(step[1]), _uniform(step[2])} == {0, 1}:
        step.constrain(0, switched(wanted[0] == bool(_uniform(step[1])), *wanted[1:]))
    for slot in (1, 2):
        other = step[3 - slot]
        # An index, and the same index mended for the case that it is negative.
        if not (other.source is not None and other.source is step[slot].origin and not step[slot].plain):
            step.constrain(slot, columns.unbroadcast(constraint.loosened(), step.out, step[slot]))


def _logic(step: Step) -> None:
    if wanted := _wanted(step.out):
        for slot in range(len(step.inputs)):
            step.constrain(slot, switched(wanted[0] != (step.node.op_type == "Not"), *wanted[1:]))


def _compare(step: Step) -> None:
    for slot in (0, 1):
        other = step[1 - slot]
        if step[slot].fed and not other.fed:
            step.constrain(slot, _against_positions(step, slot) if other.ramp else _against_number(step, slot))


def _holds(step: Step, slot: int, value: float, other: float) -> bool:
    return bool(_RELATIONS[step.node.op_type](*((other, value) if slot else (value, other))))


def _against_positions(step: Step, slot: int) -> ValueConstraint:
    top = number(step[1 - slot].top)
    if _holds(step, slot, 0, 1) == _holds(step, slot, 1, 0):
        constraint = typically(Usage.INDEX, 0, top, f"one of the {top + 1} positions that {step} compares it with")
    else:
        # The least value that treats the last position like the first.
        length = top if _holds(step, slot, top, top) == _holds(step, slot, top + 1, top) else top + 1
        constraint = typically(Usage.LENGTH, length, length, f"a length that covers the {top + 1} positions of {step}")
    return replace(constraint, integral=True)


def _against_number(step: Step, slot: int) -> ValueConstraint:
    wanted, threshold = _wanted(step.out), _uniform(step[1 - slot])
    if wanted is None or not math.isfinite(threshold):
        return UNCONSTRAINED
    on, reason, usage = wanted
    is_equality = _holds(step, slot, 0, 1) == _holds(step, slot, 1, 0)
    if not (threshold == 0.5 or (is_equality and threshold in (0, 1))):
        usage = Usage.FLAG
    values = (1, 0) if 0 <= threshold <= 1 else (threshold,) if is_equality else ()
    value = next((candidate for candidate in values if _holds(step, slot, candidate, threshold) == on), None)
    return UNCONSTRAINED if value is None else typically(usage, value, value, reason)


def _non_zero(step: Step) -> None:
    if step[0].integer:
        _keep_everything(step, 0)


RULES = table(
    {"Where": _where, "Not And Or BitwiseAnd BitwiseOr": _logic, " ".join(_RELATIONS): _compare, "NonZero": _non_zero}
)
