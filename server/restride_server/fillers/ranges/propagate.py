"""Rules that carry what is asked of an operator's output back to its inputs, and add what it asks itself."""

from collections.abc import Sequence

from restride_server.fillers.cancellation import checkpoint
from restride_server.fillers.domain.steps import Step, run_rule
from restride_server.fillers.ranges import arithmetic, caffe2, indices, masks, moves, weights
from restride_server.fillers.shapes.walk import Walker

_ONNX_RULES = moves.RULES | arithmetic.RULES | masks.RULES | indices.RULES | weights.RULES
# Whatever their input holds, these give values that are valid where an exporter uses them.
_HARMLESS = frozenset(("ArgMax", "ArgMin", "Shape", "Size", "IndexHash", "Unique", "IsNaN", "IsInf"))


def propagate(steps: Sequence[Step], walker: Walker) -> None:
    """Leaves each AbstractValue with the constraints of all its consumers."""
    rules = caffe2.RULES if walker.is_caffe2 else _ONNX_RULES
    joins = sum(map(weights.is_residual, steps))
    for step in reversed(steps):
        checkpoint()
        operator = step.operator
        weights.pass_gain(step, joins)
        if operator in rules:
            understood = run_rule(rules[operator], step)
            doubted = [] if understood else [slot for slot, operand in enumerate(step.inputs) if operand.integer]
        elif operator in _HARMLESS:
            doubted = []
        elif operator in walker.rules and not step.out.constraint.integral:
            # An integer beside the data is a setting, such as an axis.
            doubted = [slot for slot, operand in enumerate(step.inputs) if slot and operand.integer]
        else:
            doubted = list(range(len(step.inputs)))
            for operand in step.inputs:
                if operand.plain:
                    operand.distrust(str(step))
        for slot in doubted:
            step.doubt(slot)
