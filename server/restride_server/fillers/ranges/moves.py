"""Value constraints through operators that rearrange, join or select elements."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from restride.tensors.dtypes import Array
from restride_server.fillers.domain.constraints import (
    UNCONSTRAINED,
    Pattern,
    PatternKind,
    Usage,
    ValueConstraint,
    safely,
    switched,
    typically,
)
from restride_server.fillers.domain.expressions import value_of
from restride_server.fillers.domain.steps import AbstractValue, Step, Unknown, number, run_rule, table
from restride_server.fillers.domain.symbols import DEFAULTS
from restride_server.fillers.ranges import columns
from restride_server.fillers.shapes.moves import permutation, slices


def constrain_size(step: Step, slot: int) -> None:
    """For an input that serves as a size. The solver has chosen it, if it could follow it here."""
    if step[slot].fed and slot not in step.counted:
        step.constrain(slot, replace(safely(1, math.inf, f"a size for {step}"), doubt=str(step)))
        step[slot].distrust(str(step))


def regroup(step: Step) -> None:
    step.constrain(0, columns.reshaped(step.out.constraint, step.out, step[0]))
    constrain_size(step, 1)


def _expand(step: Step) -> None:
    step.constrain(0, columns.unbroadcast(step.out.constraint, step.out, step[0]))
    constrain_size(step, 1)


def pass_flat(step: Step, *slots: int) -> None:
    """For an output that holds some elements of these inputs, in places unknown."""
    constraint = step.out.constraint
    if constraint.pattern and constraint.pattern.kind is PatternKind.LENGTHS:
        constraint = replace(constraint, pattern=None, conflicting=None, doubt=str(step))
    for slot in slots or (0,):
        step.constrain(slot, constraint.flat().loosened() if constraint.by_column else constraint)


def _pass_all(step: Step) -> None:
    pass_flat(step, *range(len(step.inputs)))


def transpose(step: Step) -> None:
    def change(bound: Array, free: float) -> Array:
        return bound.transpose(np.argsort(permutation(step)))

    constraint = step.out.constraint
    step.constrain(0, columns.rearranged(constraint, step.out, change) if constraint.by_column else constraint)


def concat(step: Step, default_axis: int = 0) -> None:
    constraint = step.out.constraint
    if constraint is UNCONSTRAINED:
        return
    try:
        axis = step.axis(default_axis)
        ends = np.cumsum([0, *(number(operand.dims[axis]) for operand in step.inputs)]).tolist()
    except (Unknown, IndexError):
        _pass_all(step)
        return
    for slot in range(len(step.inputs)):
        part = replace(constraint, pattern=_part_of(constraint.pattern, step, slot, ends), conflicting=None)
        cut = partial(_cut, axis=axis, positions=slice(ends[slot], ends[slot + 1]))
        step.constrain(slot, columns.rearranged(part, step.out, cut) if constraint.by_column else part)


def _cut(bound: Array, free: float, axis: int, positions: slice) -> Array:
    return bound if bound.shape[axis] == 1 else bound[(slice(None),) * axis + (positions,)]


def _part_of(pattern: Pattern | None, step: Step, slot: int, ends: list[int]) -> Pattern | None:
    if pattern is not None and pattern.kind is PatternKind.LENGTHS:
        before, through = (pattern.total * end // max(ends[-1], 1) for end in ends[slot : slot + 2])
        return replace(pattern, total=through - before)
    if pattern is not None and pattern.kind is PatternKind.BOUNDARIES and len(step.inputs) == 2:
        return replace(pattern, kind=PatternKind.ENDS if slot else PatternKind.STARTS)
    return pattern


def pass_selected(step: Step, out: AbstractValue, chosen: dict[int, range] | dict[int, list[int]]) -> None:
    constraint = out.constraint
    if constraint is UNCONSTRAINED:
        return
    if constraint.pattern and constraint.pattern.kind is PatternKind.LENGTHS and out.count != step[0].count:
        # A whole row of lengths is a set of its own.
        is_row = len(step[0].dims) - 1 not in chosen
        constraint = constraint if is_row else replace(constraint, pattern=None, conflicting=None, doubt=str(step))
    step.constrain(0, columns.selected(constraint, out, step[0], dict(chosen)))


def split(step: Step, default_axis: int = 0) -> None:
    def by_part(step: Step) -> None:
        axis, start = step.axis(default_axis), 0
        for output, size in [(part, number(part.dims[axis])) for part in step.outputs]:
            pass_selected(step, output, {axis: range(start, start + size)})
            start += size

    if not run_rule(by_part, step):
        for output in step.outputs:
            step.constrain(0, output.constraint.flat().loosened())
    _constrain_parts(step, default_axis)


def _constrain_parts(step: Step, default_axis: int = 0) -> None:
    if step[1].fed and step[1].dims:
        total = number(step[0].dims[step.axis(default_axis)])
        reason = f"sizes that sum to the {total} elements which {step} splits"
        step.constrain(
            1, ValueConstraint(pattern=Pattern(PatternKind.LENGTHS, total, reason), integral=True, dtype="int32")
        )
    else:
        constrain_size(step, 1)


def _split_to_sequence(step: Step) -> None:
    pass_flat(step)
    _constrain_parts(step)


def _slice(step: Step) -> None:
    def by_position(step: Step) -> None:
        cuts = {axis: slice(number(start), number(end), stride) for axis, start, end, stride in slices(step)}
        pass_selected(step, step.out, {axis: range(number(step[0].dims[axis]))[cut] for axis, cut in cuts.items()})

    if step.out.constraint is not UNCONSTRAINED and not run_rule(by_position, step):
        pass_flat(step)
    step.constrain(4, safely(1, 1, f"the stride of {step}"))
    step.doubt(3)
    if not (step[1].fed or step[2].fed):
        return
    total = min(number(step[0].dims[axis]) for axis, *_ in slices(step))
    reason = f"sorted offsets into the {total} items that {step} cuts"
    step.constrain(
        1, replace(safely(0, total - 1, reason), pattern=Pattern(PatternKind.STARTS, total, reason), integral=True)
    )
    ends = typically(Usage.LENGTH, total, total, f"the end of the {total} items that {step} cuts")
    step.constrain(2, replace(ends, pattern=Pattern(PatternKind.ENDS, total, reason), integral=True))


def pass_gathered(step: Step, axis: int) -> None:
    def by_position(step: Step) -> None:
        if step[1].data is None or len(step[1].dims) > 1 or step[1].fed:
            raise Unknown
        size = number(step[0].dims[axis])
        pass_selected(step, step.out, {range(len(step[0].dims))[axis]: [number(i) % size for i in step.values(1)]})

    if step.out.constraint is not UNCONSTRAINED and not run_rule(by_position, step):
        pass_flat(step)


def pass_with_size(step: Step) -> None:
    """As `pass_flat`, for an operator whose second input is a size."""
    pass_flat(step)
    constrain_size(step, 1)


def _pad(step: Step) -> None:
    pass_flat(step, 0, 2)
    if step[1].fed and not step.counted:
        step.constrain(1, safely(0, 1, f"the padding of {step}"))
        step[1].distrust(str(step))
    step.doubt(3)


def _resize(step: Step) -> None:
    pass_flat(step)
    step.constrain(
        2 if len(step.inputs) > 2 else 1, safely(1, 1, f"the scales of {step}, which must leave N and C alone")
    )
    constrain_size(step, 3)


def _range(step: Step) -> None:
    step.constrain(
        0, step.out.constraint.flat().keeping().loosened() & switched(False, f"the start of {step}", Usage.FLAG)
    )
    step.constrain(2, safely(1, math.inf, f"the step of {step}"))
    if step[1].integer and math.isnan(value_of(step.out.dims[0])):
        constrain_size(step, 1)


def _loop(step: Step) -> None:
    step.constrain(0, typically(Usage.FLAG, DEFAULTS["count"], DEFAULTS["count"], f"the turns of {step}"))
    step.constrain(1, switched(True, f"lets {step} run", Usage.FLAG))


RULES = table(
    {
        "Identity Reshape Flatten Squeeze Unsqueeze": regroup,
        "Expand": _expand,
        "Transpose": transpose,
        "Concat": concat,
        "Split": split,
        "Slice": _slice,
        "Tile": pass_with_size,
        "Pad": _pad,
        "Resize Upsample": _resize,
        "SplitToSequence": _split_to_sequence,
        "Trilu Compress DepthToSpace SpaceToDepth SequenceAt ConcatFromSequence Unique": pass_flat,
        "SequenceConstruct": _pass_all,
        "SequenceInsert": lambda step: pass_flat(step, 0, 1),
        "ConstantOfShape": partial(constrain_size, slot=0),
        "Range": _range,
        "If": lambda step: step.constrain(0, switched(True, f"selects the first branch of {step}", Usage.FLAG)),
        "Loop": _loop,
        "Scan": lambda step: None,
    }
)
