"""Shapes through Caffe2's operators. Some share a name with one of ONNX's, but not its arguments."""

from functools import partial

import numpy as np

from restride.formats.caffe2 import graph
from restride_server.fillers.domain.expressions import UNKNOWN, Dim, Strength, product
from restride_server.fillers.domain.sparse_operators import SPARSE_OPERATORS
from restride_server.fillers.domain.steps import Step, fixed, table
from restride_server.fillers.shapes import arithmetic, layers, moves

_BOOL = 5
_INTEGERS = {2, 3, _BOOL, 6, 7, 8, 9, 10}


def _sparse(step: Step) -> None:
    slots = SPARSE_OPERATORS[step.node.op_type]
    step.out.integer = False
    items = step[slots.indices or 0].dims[0]
    row: tuple[Dim, ...] = (UNKNOWN,) if slots.fused_bits or step[0].shape is None else step[0].dims[1:]
    if slots.fused_bits and step[0].shape is not None:
        stored = step[0].dims[1]
        step.fit(9 if slots.fused_bits == 8 else 5, stored, "bytes in a row, with its scale and bias", Strength.CERTAIN)
        row = (stored - 8 if slots.fused_bits == 8 else (stored - 4) * (8 // slots.fused_bits),)
    groups = step[slots.groups].dims[0]
    step.out.shape = (groups if slots.by_lengths else step.integer("num_segments") or UNKNOWN, *row)
    if not slots.by_lengths:
        step.match(groups, items, "segment ids", Strength.CERTAIN)
    if slots.weights and "Positional" not in step.node.op_type:
        step.match(step[slots.weights].dims[0], items, "weights", Strength.CERTAIN)
    if slots.scale_bias:
        step.match(step[slots.scale_bias].dims[0], step[0].dims[0], "rows of scale and bias", Strength.CERTAIN)


def _elementwise(step: Step) -> None:
    if step.integer("broadcast"):
        step.out.shape = step[0].shape
    else:
        arithmetic.elementwise(step)


def _concat(step: Step) -> None:
    if not step.integer("add_axis"):
        moves.concat(step, concat_axis(step))
        return
    dims = list(step[0].dims)
    dims.insert(step.integer("axis", 1), len(step.inputs))
    step.out.shape = tuple(dims)


def concat_axis(step: Step) -> int:
    return 3 if layers.channels_last(step) else 1


def _slice(step: Step) -> None:
    step.out.plain = step[0].plain
    step.out.shape = tuple(stop - start for start, stop in slice_bounds(step))


def slice_bounds(step: Step) -> list[tuple[Dim, Dim]]:
    """For each axis. A negative bound counts from one past the end."""
    starts, ends = step.integers(1, "starts"), step.integers(2, "ends")
    return [
        (start + size + 1 if start < 0 else start, end + size + 1 if end < 0 else end)
        for start, end, size in zip(starts, ends, step[0].dims, strict=True)
    ]


def _reorder(step: Step, to_last: bool) -> None:
    batch, *rest = step[0].dims
    step.out.take_elements(step[0])
    step.out.shape = (batch, *rest[1:], rest[0]) if to_last else (batch, rest[-1], *rest[:-1])


def _flatten_to_vector(step: Step) -> None:
    step.out.take_elements(step[0])
    step.out.shape = (product(step[0].dims),)


def _batch_gather(step: Step) -> None:
    step.out.shape = (step[0].dims[0], *step[1].dims, *step[0].dims[2:])


def _dequantize_rows(step: Step) -> None:
    step.out.integer, step.out.shape = False, (step[0].dims[0], UNKNOWN)


def _vector(step: Step) -> None:
    step.out.shape = (UNKNOWN,)


def _given(step: Step) -> None:
    arithmetic.learn_stored(step.out, step.attribute("values").tensor)


def _fill(step: Step) -> None:
    sizes: list[Dim] = list(step.attribute("shape").ints)
    if step.inputs:
        sizes = step.values(0) if step.integer("input_as_shape") else list(step[0].dims)
    step.out.shape = (*sizes, *step.attribute("extra_shape").ints)
    if step.node.op_type == "ConstantFill" and len(step.inputs) < 2:
        step.out.uniform = step.attribute("value").f or step.attribute("value").i
        if all(fixed(size) == 1 for size in step.out.dims):
            step.out.hold(np.full(step.out.sizes, step.out.uniform))


COPIES = " ".join([*graph.COPIES, "StopGradient", "EnsureDense"])
FILLS = "ConstantFill UniformFill UniformIntFill GaussianFill XavierFill MSRAFill RangeFill"

RULES = table(
    {
        " ".join(SPARSE_OPERATORS): _sparse,
        COPIES + " HalfToFloat FloatToHalf": moves.identity,
        FILLS: _fill,
        "GivenTensorFill GivenTensorIntFill GivenTensorInt64Fill GivenTensorDoubleFill GivenTensorBoolFill": _given,
        "Add Sub Mul Div Min Max Sum Mean And Or Xor Not EQ NE LT LE GT GE Where Int8Add": _elementwise,
        arithmetic.UNARY: arithmetic.same_shape,
        "Abs Negative Sqr Sqrt Rsqrt Reciprocal Floor Ceil Scale Clip Pow Mod Logit PRelu": arithmetic.same_shape,
        "SpatialBN InstanceNorm LayerNorm GroupNorm AffineChannel ElementwiseLinear": arithmetic.same_shape,
        "Normalize NormalizeL1 ChannelShuffle ReplaceNaN IndexHash LengthsToOffsets": arithmetic.same_shape,
        "Int8Quantize Int8Dequantize Int8Relu Int8Sum Int8SumRelu Int8Softmax Int8Sigmoid": arithmetic.same_shape,
        "ScatterAssign ScatterWeightedSum WeightedSum": arithmetic.same_shape,
        "Cast": partial(arithmetic.cast, integers=_INTEGERS, boolean=_BOOL),
        "Shape": arithmetic.shape_of,
        "Reshape": moves.reshape,
        "Flatten": moves.flatten,
        "FlattenToVec": _flatten_to_vector,
        "Squeeze": partial(moves.squeeze, attribute="dims"),
        "ExpandDims": partial(moves.unsqueeze, attribute="dims"),
        "Transpose": moves.transpose,
        "NCHW2NHWC": partial(_reorder, to_last=True),
        "NHWC2NCHW": partial(_reorder, to_last=False),
        "Concat": _concat,
        "Split": lambda step: moves.split(step, concat_axis(step)),
        "Slice": _slice,
        "Gather": moves.gather,
        "BatchGather": _batch_gather,
        "Fused8BitRowwiseQuantizedToFloat FloatToFused8BitRowwiseQuantized": _dequantize_rows,
        "LengthsRangeFill LengthsToSegmentIds": _vector,
        "Conv Conv1D Conv2D Conv3D ConvRelu Int8Conv Int8ConvRelu": layers.convolution,
        "MaxPool AveragePool LpPool MaxPool2D AveragePool2D Int8MaxPool Int8AveragePool": layers.pool,
        "FC FCTransposed Int8FC": layers.fully_connected,
        "MatMul BatchMatMul": layers.matrix_product,
    }
)
