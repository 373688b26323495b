"""What Caffe2's operators ask of their inputs."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from restride.errors import sanitize
from restride_server.fillers.domain.constraints import (
    UNCONSTRAINED,
    Pattern,
    PatternKind,
    Usage,
    ValueConstraint,
    between,
    index_into,
    safely,
    typically,
)
from restride_server.fillers.domain.sparse_operators import SPARSE_OPERATORS
from restride_server.fillers.domain.steps import Step, Unknown, number, run_rule, table
from restride_server.fillers.ranges import arithmetic, masks, moves, weights
from restride_server.fillers.ranges.indices import constrain_index, constrain_label
from restride_server.fillers.shapes.caffe2 import COPIES, concat_axis, slice_bounds


def _constrain_lengths(step: Step, slot: int, items_slot: int | None) -> None:
    constraint = ValueConstraint(between(0, math.inf, f"lengths for {step}"), integral=True, dtype="int32")
    step.constrain(slot, constraint)
    if items_slot is None:
        return
    items = step[items_slot]
    if items.shape is None and items.source is not None:
        step.constrain(slot, ValueConstraint(unsized=items.source.name))
    total = number(items.dims[0])
    reason = f"lengths that sum to the {total} items of {sanitize(items.name)}, at {step}"
    step.constrain(slot, ValueConstraint(pattern=Pattern(PatternKind.LENGTHS, total, reason)))


def _constrain_segments(step: Step, slot: int) -> None:
    pattern = Pattern(PatternKind.SEGMENTS, number(step[slot].dims[0]), f"sorted segment ids with no gap, for {step}")
    most = step.integer("num_segments") - 1 if step.integer("num_segments") > 0 else math.inf
    step.constrain(
        slot, ValueConstraint(between(0, most, f"a segment of {step}"), pattern=pattern, integral=True, dtype="int32")
    )


def _constrain_fused(step: Step, bits: int) -> None:
    reason = f"rows of {bits}-bit values that end in a sound scale and bias, for {step}"
    step.constrain(
        0,
        ValueConstraint(
            pattern=Pattern(PatternKind.FUSED_SINGLE if bits == 8 else PatternKind.FUSED_HALF, bits, reason),
            dtype="uint8",
        ),
    )


def _sparse(step: Step) -> None:
    slots = SPARSE_OPERATORS[step.node.op_type]
    if slots.fused_bits:
        _constrain_fused(step, slots.fused_bits)
    if slots.scale_bias:
        step.constrain(0, replace(typically(Usage.INDEX, 0, 255, f"the 8-bit values of {step}"), dtype="uint8"))
        scale_bias = np.array([0.004, -1]), np.array([0.008, -0.5])
        step.constrain(
            slots.scale_bias, typically(Usage.PARAMETER, *scale_bias, f"each row's scale and bias, for {step}")
        )
    if slots.indices:
        constrain_index(step, slots.indices, 0)
    if slots.weights:
        step.constrain(slots.weights, typically(Usage.PARAMETER, 0, 1, f"the weights of {step}"))
        run_rule(partial(_cap_lengths, slot=slots.groups), step)
    if slots.by_lengths:
        _constrain_lengths(step, slots.groups, slots.indices or 0)
    else:
        _constrain_segments(step, slots.groups)


def _cap_lengths(step: Step, slot: int) -> None:
    """Weights by position come from a table, which has one for each position in a segment."""
    maker = step[1].maker
    if "Positional" in step.node.op_type:
        rows = number(step[1].dims[0])
        step.constrain(slot, ValueConstraint(between(0, rows, f"at most the {rows} position weights of {step}")))
    elif maker is not None and maker.node.op_type == "Gather" and "Lengths" in step.node.op_type:
        rows = number(maker[0].dims[0])
        step.constrain(slot, safely(0, rows, f"at most the {rows} rows that {maker} reads"))


def _lengths_range(step: Step) -> None:
    _constrain_lengths(step, 0, None)
    if needed := step.out.constraint.flat().needed:
        step.constrain(
            0, ValueConstraint(between(0, needed.high + 1, f"short enough that each position {needed.reason}"))
        )


def _lengths_to_segments(step: Step) -> None:
    _constrain_lengths(step, 0, None)
    step.constrain(0, safely(1, math.inf, f"lengths for {step}"))
    if consumer := step.out.constraint.pattern:
        reason = f"lengths that sum to {consumer.total}, at {step}"
        step.constrain(0, ValueConstraint(pattern=Pattern(PatternKind.LENGTHS, consumer.total, reason)))


def _gather(step: Step, default_axis: int = 0) -> None:
    axis = step.integer("axis", default_axis)
    if step.node.op_type == "GatherFused8BitRowwise":
        _constrain_fused(step, 8)
    else:
        moves.pass_gathered(step, axis)
    constrain_index(step, 1, 0, axis, from_end=bool(step.integer("wrap_indices")))


def _gather_ranges(step: Step) -> None:
    moves.pass_flat(step)
    step.constrain(1, ValueConstraint(integral=True, dtype="int32"))
    total = number(step[0].dims[0])
    low, high = np.array([0, min(total, 1)]), np.array([total // 2, total - total // 2])
    step.constrain(1, safely(low, high, f"starts and lengths within the {total} items of {step}"))


def _lengths_gather(step: Step) -> None:
    moves.pass_flat(step)
    constrain_index(step, 2, 1)
    _constrain_lengths(step, 1, 0)


def _slice(step: Step) -> None:
    def by_position(step: Step) -> None:
        bounds = enumerate(slice_bounds(step))
        moves.pass_selected(step, step.out, {axis: range(*map(number, ends)) for axis, ends in bounds})

    if step.out.constraint is not UNCONSTRAINED and not run_rule(by_position, step):
        moves.pass_flat(step)
    for slot, bound in ((1, 0), (2, -1)):
        step.constrain(slot, replace(safely(bound, bound, f"takes all of each axis at {step}"), dtype="int32"))


def _one_hot(step: Step) -> None:
    step.constrain(1, ValueConstraint(dtype="int64"))
    size = step[1]
    if size.plain and size.origin is not None and size.data is None:
        classes = len(step[0].dims) and max(number(step[0].dims[0]), 2)
        step.constrain(1, safely(classes, classes, f"the classes of {step}"))
    else:
        classes = number(step.values(1)[0])
    step.constrain(0, index_into(classes, f"one of the {classes} classes of {step}"))


def _sparse_to_dense(step: Step) -> None:
    if step.has(2):
        constrain_index(step, 0, 2)
        return
    rows = step.integer("output_first_dim") or number(step[0].dims[0])
    step.constrain(0, index_into(rows, f"indexes the {rows} rows that {step} makes").loosened())


def _sparse_to_dense_mask(step: Step) -> None:
    ids = step.attribute("mask").ints
    step.constrain(0, ValueConstraint(between(0, math.inf, f"ids for {step}"), integral=True, dtype="int64"))
    step.constrain(
        0, typically(Usage.INDEX, min(ids), max(ids), f"from the least id to the greatest that {step} keeps")
    )
    _constrain_lengths(step, 3, 0)


def _image_info(step: Step) -> None:
    """Height, width and scale, for a feature map at `spatial_scale` of the image."""
    if not step[2].fed:
        return
    sizes = np.array([224.0, 224.0, 1.0])
    step.constrain(2, typically(Usage.FACTOR, sizes, sizes, f"an image's height, width and scale, for {step}"))


def _typed(dtype: str) -> partial[None]:
    return partial(Step.constrain, slot=0, constraint=ValueConstraint(dtype=dtype))


def _scale(step: Step) -> None:
    given = step.attribute("scale")
    step.constrain(0, arithmetic.affine(step.out.constraint, given.f if given.HasField("f") else 1, 0))


def _elementwise(step: Step) -> None:
    if step.integer("broadcast") and step.attribute("axis").HasField("i") and step[1].uniform is None:
        # The second input lines up with some axis other than the last.
        if step.node.op_type == "Div":
            step.constrain(1, safely(0.5, math.inf, f"the divisor of {step}"))
        if step.out.constraint.integral:
            raise Unknown
    else:
        arithmetic.RULES[step.node.op_type](step)


_SHARED = "Log Sqrt Rsqrt Reciprocal Exp Asin Acos Logit Pow Cast Floor Ceil Clip Min Max Relu Abs Sum"

RULES = (
    {name: arithmetic.RULES[name] for name in _SHARED.split()}
    | masks.RULES
    | table(
        {
            " ".join(SPARSE_OPERATORS): _sparse,
            "Gather GatherFused8BitRowwise": _gather,
            "BatchGather": partial(_gather, default_axis=1),
            "GatherRanges": _gather_ranges,
            "LengthsGather": _lengths_gather,
            "ScatterAssign": lambda step: constrain_index(step, 1, 0),
            "ScatterWeightedSum": lambda step: constrain_index(step, 2, 0),
            "OneHot": _one_hot,
            "SparseToDense": _sparse_to_dense,
            "SparseToDenseMask": _sparse_to_dense_mask,
            "LabelCrossEntropy SoftmaxWithLoss Accuracy": constrain_label,
            "LengthsRangeFill": _lengths_range,
            "LengthsToSegmentIds": _lengths_to_segments,
            "LengthsToRanges LengthsToWeights LengthsToOffsets LengthsTile": lambda step: _constrain_lengths(
                step, len(step.inputs) - 1, None
            ),
            "LengthsTopK LengthsPad SplitByLengths": partial(_constrain_lengths, slot=1, items_slot=0),
            "PackSegments": partial(_constrain_lengths, slot=0, items_slot=1),
            "Fused8BitRowwiseQuantizedToFloat": partial(_constrain_fused, bits=8),
            "PackedInt8BGRANHWCToNCHWCStylizerPreprocess": _typed("uint8"),
            "HalfToFloat": lambda step: step.constrain(0, replace(step.out.constraint, dtype="float16")),
            "GenerateProposals BBoxTransform": _image_info,
            COPIES + " Reshape Flatten FlattenToVec Squeeze ExpandDims": moves.regroup,
            "NCHW2NHWC NHWC2NCHW Tile FloatToHalf": moves.pass_flat,
            "Transpose": moves.transpose,
            "Concat": lambda step: moves.concat(step, concat_axis(step)),
            "Split": lambda step: moves.split(step, concat_axis(step)),
            "Slice": _slice,
            "Add Sub Mul Div": _elementwise,
            "Negative": arithmetic.RULES["Neg"],
            "Scale": _scale,
            "Mod": lambda step: arithmetic.remainder(step, step.integer("divisor")),
            "Conv Conv1D Conv2D Conv3D ConvRelu": weights.convolution,
            "ConvTranspose": weights.transposed_convolution,
            "FC FCTransposed": weights.fully_connected,
            "MatMul BatchMatMul": weights.matrix_product,
            "SpatialBN InstanceNorm LayerNorm GroupNorm AffineChannel ElementwiseLinear": weights.normalization,
            "PRelu": weights.leaky,
            "If While": lambda step: step.constrain(0, ValueConstraint(dtype="bool")),
        }
    )
)
