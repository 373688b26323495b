"""Finds the size operands, such as Reshape's `shape`, whose values cannot be proven to suit all that follows.

Each value carries the filled operands that decide its shape. They stay proven only while every operator that reads the
value has all of its requirements stated. A Relu takes any shape. A MatMul is checked if its inner sizes are known, and
an operator with no rule never is.
"""

from collections.abc import Iterable

from restride_server.fillers.domain.expressions import Strength
from restride_server.fillers.domain.steps import AbstractValue, Step
from restride_server.fillers.shapes import arithmetic

_SLOTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "SplitToSequence", "TopK", "OneHot"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Upsample": (1,),
}
# The operators whose shape rules state all that the runtime asks of a shape.
_FULLY_CHECKED = frozenset(
    f"""{arithmetic.UNARY} {arithmetic.ELEMENTWISE} {arithmetic.REDUCTIONS} {" ".join(_SLOTS.keys() - {"Loop"})}
    Identity Flatten Squeeze Unsqueeze Transpose Concat Gather Cast CastLike Clip Shape Size CumSum If MatMul Gemm Conv
    MaxPool AveragePool GlobalMaxPool GlobalAveragePool BatchNormalization""".split()
)
_MOST_FOLLOWED = 16


def inherit(step: Step) -> None:
    """Before the step's rule runs."""
    own = [step[slot] for slot in _SLOTS.get(step.node.op_type, ()) if step[slot].fed]
    if operands := frozenset(own).union(*(operand.sized_by for operand in step.inputs)):
        for output in step.outputs:
            output.sized_by = operands


def check(step: Step) -> None:
    """After it."""
    if not step.out.sized_by:
        return
    is_checked = step.checked and step.strength >= Strength.NEEDED and step.node.op_type in _FULLY_CHECKED
    if len(step.out.sized_by) > _MOST_FOLLOWED:
        _give_up(step, step.out.sized_by)
    elif not is_checked or any(operand.sized_by and operand.declared for operand in step.inputs):
        counted = frozenset(step[slot] for slot in step.counted)
        _give_up(step, counted.union(*(operand.sized_by for operand in step.inputs)))


def _give_up(step: Step, operands: Iterable[AbstractValue]) -> None:
    for operand in operands:
        operand.distrust(str(step))
    for output in step.outputs:
        output.sized_by = output.sized_by.difference(operands)
