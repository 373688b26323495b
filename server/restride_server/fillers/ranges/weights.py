"""What layers ask of their weights, so that a deep net's activations neither vanish nor overflow."""

import math
from collections.abc import Sequence

from restride_server.fillers.domain.constraints import Usage, ValueConstraint, between, typically
from restride_server.fillers.domain.expressions import Dim, product
from restride_server.fillers.domain.steps import Step, Unknown, number, table
from restride_server.fillers.shapes.layers import channels_last, transposes

_RECTIFIERS = frozenset(("Relu", "LeakyRelu", "PRelu", "Gelu"))
_SUMS = frozenset(("Add", "Sum"))
_KEEP_POWER = _SUMS | {"BatchNormalization", "SpatialBN", "AffineChannel", "Dropout", "Identity", "Reshape"}
_SMALL = 0.1


def is_residual(step: Step) -> bool:
    return step.node.op_type in _SUMS and len(step.inputs) == 2 and _branch(step) is not None


def _branch(step: Step) -> int | None:
    """Which term of a sum is the longer way round, if both are activations."""
    deeper = int(step[1].depth > step[0].depth)
    skip = step[1 - deeper]
    # A bias is stored or fed too, but has fewer axes.
    is_activation = not skip.plain or (skip.shape is not None and skip.shape == step.out.shape)
    return deeper if skip.fed and is_activation and not step[deeper].plain else None


def pass_gain(step: Step, joins: int) -> None:
    """A ReLU halves the power, so the layer before it doubles it. All residual branches together may double it."""
    operator = step.node.op_type
    if operator in _RECTIFIERS:
        step[0].gain = 2 * min(step.out.gain, 1)
    elif is_residual(step):
        step[_branch(step) or 0].gain = 1 / joins
    elif operator in _KEEP_POWER:
        step[int(operator in _SUMS and step[0].plain)].gain = step.out.gain


def constrain_weight(step: Step, slot: int, inputs: Sequence[Dim]) -> None:
    if step[slot].fed and step[slot].plain:
        fan_in = max(number(product(inputs)), 1)
        bound = math.sqrt(3 * (2 if step.node.op_type.endswith("Relu") else step.out.gain) / fan_in)
        step.constrain(
            slot, typically(Usage.WEIGHT, -bound, bound, f"a weight of {step}, scaled for a fan-in of {fan_in}")
        )


def _constrain(step: Step, slot: int, low: float, high: float, what: str) -> None:
    if step[slot].fed and step[slot].plain:
        step.constrain(slot, typically(Usage.PARAMETER, low, high, f"{what} of {step}"))


def _constrain_bias(step: Step, slot: int) -> None:
    _constrain(step, slot, -_SMALL, _SMALL, "the bias")


def convolution(step: Step) -> None:
    _constrain_bias(step, 2)
    constrain_weight(step, 1, step[1].dims[1:])


def transposed_convolution(step: Step) -> None:
    _constrain_bias(step, 2)
    inputs, *rest = step[1].dims
    constrain_weight(step, 1, [inputs // step.integer("group", 1), *(rest[:-1] if channels_last(step) else rest[1:])])


def matrix_product(step: Step) -> None:
    _constrain_bias(step, 2)
    if step[1].plain:
        dims = step[1].dims
        constrain_weight(step, 1, [dims[-1 if transposes(step, "b") or len(dims) == 1 else -2]])
    else:
        constrain_weight(step, 0, [step[0].dims[-2 if transposes(step, "a") else -1]])


def fully_connected(step: Step) -> None:
    _constrain_bias(step, 2)
    dims, axis = step[1].dims, step.integer("axis_w", 1)
    constrain_weight(step, 1, dims[:axis] if step.node.op_type == "FCTransposed" else dims[axis:])


def _einsum(step: Step) -> None:
    operands, _, result = step.text("equation").replace(" ", "").partition("->")
    if len(step.inputs) < 2 or "." in (letters := operands.split(",")[1]):
        raise Unknown
    dims = step.ranked(1, len(letters))
    constrain_weight(step, 1, [dim for letter, dim in zip(letters, dims, strict=True) if letter not in result])


def recurrence(step: Step) -> None:
    _constrain_bias(step, 3)
    for slot in (1, 2):
        constrain_weight(step, slot, (step[slot].shape or ())[2:])


def normalization(step: Step) -> None:
    _constrain(step, 1, 1 - _SMALL, 1 + _SMALL, "the scale")
    _constrain_bias(step, 2)
    _constrain(step, 3, -_SMALL, _SMALL, "the mean")
    _constrain(step, 4, 0.5, 1.5, "the variance")
    step.constrain(4, ValueConstraint(between(0, math.inf, f"the variance of {step}")))


def leaky(step: Step) -> None:
    _constrain(step, 1, 0, 0.25, "the slope")


RULES = table(
    {
        "Conv FusedConv": convolution,
        "ConvTranspose": transposed_convolution,
        "MatMul Gemm FusedMatMul FusedGemm": matrix_product,
        "Einsum": _einsum,
        "BatchNormalization InstanceNormalization GroupNormalization": normalization,
        "LayerNormalization SimplifiedLayerNormalization RMSNormalization": normalization,
        "PRelu": leaky,
    }
)
