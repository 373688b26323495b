"""Shapes and small values through operators that compute element by element, or reduce."""

import math
from collections.abc import Callable, Container
from functools import partial, reduce

import numpy as np

from restride.formats.model import values_of
from restride.tensors.dtypes import Array
from restride.v1.tensor_pb2 import Tensor
from restride_server.fillers.domain.expressions import (
    UNKNOWN,
    Dim,
    Size,
    apply,
    at_most,
    equal,
    greatest,
    least,
    product,
    quotient,
    value_of,
)
from restride_server.fillers.domain.steps import MOST_TRACED, AbstractValue, Step, is_integer, table

_ONNX_BOOL = 9
_ONNX_INTEGERS = {2, 3, 4, 5, 6, 7, _ONNX_BOOL, 12, 13, 21, 22, 25, 26}


def learn_stored(abstract: AbstractValue, tensor: Tensor) -> None:
    abstract.shape, abstract.integer, abstract.plain = tuple(tensor.shape), is_integer(tensor.dtype), True
    values = values_of(tensor) if tensor.data or 0 in tensor.shape else None
    if values is not None and values.dtype.kind != "c":
        abstract.hold(values.astype(np.int64 if abstract.integer else np.float64))


def _equal(a: Dim, b: Dim) -> Dim:
    # Exporters compare a shape with -1 before they expand, and no size is negative.
    return 0 if isinstance(a, Size) and b == -1 else equal(a, b)


def _where(condition: Dim, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, Size):
        return apply("where", condition, a, b)
    return a if condition else b


def _whole_quotient(a: Dim, b: Dim) -> Dim:
    return quotient(a, b) if isinstance(a, Size) else apply("trunc", apply("divide", a, b))


_FOLDS: dict[str, Callable[..., Dim]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: product((a, b)),
    "Div": partial(apply, "divide"),
    "Mod": lambda a, b: a - b * quotient(a, b),
    "Pow": partial(apply, "power"),
    "Min": lambda *values: reduce(least, values),
    "Max": lambda *values: reduce(greatest, values),
    "Neg": lambda a: -a,
    "Abs": lambda a: greatest(a, -a),
    "Sqrt": lambda a: apply("power", a, 0.5),
    "Reciprocal": partial(apply, "divide", 1),
    "Floor": partial(apply, "floor"),
    "Ceil": lambda a: -apply("floor", -a),
    "Not": lambda a: 1 - a,
    "And": least,
    "Or": greatest,
    "Xor": lambda a, b: 1 - equal(a, b),
    "Equal": _equal,
    "LessOrEqual": at_most,
    "GreaterOrEqual": lambda a, b: at_most(b, a),
    "Less": lambda a, b: 1 - at_most(b, a),
    "Greater": lambda a, b: 1 - at_most(a, b),
    "Where": _where,
}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_ARITIES = {"Neg": 1, "Abs": 1, "Sqrt": 1, "Reciprocal": 1, "Floor": 1, "Ceil": 1, "Not": 1, "Where": 3}


def _each(function: Callable[..., Dim], *operands: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)


def elementwise(step: Step) -> None:
    out, operator = step.out, step.node.op_type
    out.integer = operator in _COMPARISONS or step[1 if operator == "Where" else 0].integer
    fold: Callable[..., Dim] | None
    fold = _whole_quotient if operator == "Div" and out.integer else _FOLDS.get(operator)
    if len(step.inputs) != _ARITIES.get(operator, 2):
        fold = None
    uniform = [operand.uniform for operand in step.inputs if operand.uniform is not None]
    if fold and len(uniform) == len(step.inputs):
        value = fold(*uniform)
        out.uniform = None if isinstance(value, Size) else value
    if fold and out.origin is not None:
        alike = [value for value in map(_alike, step.inputs) if value is not None]
        out.alike = fold(*alike) if len(alike) == len(step.inputs) else None
    _follow_top(step)
    out.shape = step.broadcast(*(operand.dims for operand in step.inputs))
    operands = [operand.data for operand in step.inputs if operand.data is not None]
    if fold and len(operands) == len(step.inputs) and out.count <= MOST_TRACED:
        out.hold(_each(fold, *operands))


def _alike(operand: AbstractValue) -> Dim | None:
    if operand.fed:
        return operand.alike
    return operand.top if operand.data is not None and operand.data.size == 1 else None


def _follow_top(step: Step) -> None:
    """Follows positions on their way to a table: counted, masked and shifted."""
    out, operator, (a, b) = step.out, step.node.op_type, (step[0], step[1])
    if operator in ("Add", "Sub") and b.data is not None and b.data.size == 1:
        out.top, out.ramp = a.top + b.top if operator == "Add" else a.top - b.top, a.ramp
    elif operator == "Add" and a.data is not None and a.data.size == 1:
        out.top, out.ramp = a.top + b.top, b.ramp
    elif operator == "Add" and not out.fed:
        out.top = a.top + b.top
    elif operator == "Mul" and (1 in (a.top, b.top) or (a.ramp and value_of(b.top) > 0)):
        out.top = a.top * b.top
    elif operator in ("Not", "And", "Or", "Xor", *_COMPARISONS):
        out.top = 1


def same_shape(step: Step) -> None:
    step.out.shape = step[0].shape


def cast(step: Step, integers: Container[int] = _ONNX_INTEGERS, boolean: int = _ONNX_BOOL) -> None:
    x, out, to = step[0], step.out, step.integer("to")
    out.take_elements(x)
    out.shape = x.shape
    out.integer = step[1].integer if step.has(1) else to in integers
    if to == boolean:
        out.alike = None
        out.top, out.ramp, out.uniform = 1, False, None if x.uniform is None else float(x.uniform != 0)
        if x.data is not None and x.data.size <= MOST_TRACED:
            out.hold(_each(lambda value: 1 - equal(value, 0), x.data))
    elif x.integer or not out.integer:
        out.data = x.data
    else:
        out.alike = None if x.alike is None else apply("trunc", x.alike)
        out.uniform = None if x.uniform is None else float(np.trunc(x.uniform))
        if x.data is not None and x.data.size <= MOST_TRACED:
            out.hold(_each(partial(apply, "trunc"), x.data))


def _constant(step: Step) -> None:
    if step.attribute("value").HasField("tensor"):
        learn_stored(step.out, step.attribute("value").tensor)


def _constant_of_shape(step: Step) -> None:
    value, out = AbstractValue(uniform=0.0, top=0), step.out
    if step.attribute("value").HasField("tensor"):
        value = AbstractValue()
        learn_stored(value, step.attribute("value").tensor)
    out.integer, out.uniform, out.top = value.integer, value.uniform, value.top
    out.shape = tuple(step.counts(0))
    if out.uniform is not None and not any(isinstance(dim, Size) for dim in out.shape) and out.count <= MOST_TRACED:
        out.hold(np.full(out.sizes, out.uniform, np.int64 if out.integer else np.float64))


def shape_of(step: Step) -> None:
    dims = step[0].dims
    step.out.integer = True
    step.out.hold(np.array(dims[step.integer("start") : step.integer("end", len(dims))], object))


def _size(step: Step) -> None:
    step.out.integer, step.out.shape = True, ()
    step.out.hold(np.array(product(step[0].dims), object))


def _range(step: Step) -> None:
    out = step.out
    out.shape = (UNKNOWN,)
    (start,), (limit,), (delta,) = step.values(0), step.counts(1, role="sequence"), step.values(2)
    count = limit - start if delta == 1 and out.integer else -quotient(start - limit, delta)
    out.shape = (count,)
    if count is not UNKNOWN and not step[0].fed:
        out.fed, out.origin = False, None
    if delta == 1:
        out.top, out.ramp = limit - 1, True
    if not any(isinstance(dim, Size) for dim in (start, count, delta)) and value_of(count) <= MOST_TRACED:
        values = np.arange(value_of(count)) * value_of(delta) + value_of(start)
        out.hold(values.astype(np.int64) if out.integer else values)


def _cumulative_sum(step: Step) -> None:
    x, out = step[0], step.out
    out.shape = x.shape
    if x.top == 1:
        out.top = x.dims[step.integers(1)[0]] - step.integer("exclusive")


_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "ReduceSum": _FOLDS["Add"],
    "ReduceProd": _FOLDS["Mul"],
    "ReduceMin": least,
    "ReduceMax": greatest,
}


def _reduce(step: Step) -> None:
    x, out, operator = step[0], step.out, step.node.op_type
    out.integer |= operator.startswith("Arg")
    if operator in ("ReduceMax", "ReduceMin"):
        out.alike = x.alike
    axes = [step.integer("axis")] if operator.startswith("Arg") else step.integers(1, "axes")
    if not axes and not step.integer("keepdims", 1) and not step.integer("noop_with_empty_axes"):
        out.shape = ()
    everything = range(0 if step.integer("noop_with_empty_axes") else len(x.dims))
    reduced = {step.position(axis, len(x.dims)) for axis in axes or everything}
    keep = step.integer("keepdims", 1)
    out.shape = tuple(1 if axis in reduced else dim for axis, dim in enumerate(x.dims) if keep or axis not in reduced)
    if x.data is not None and 0 < x.data.size <= MOST_TRACED and operator in _REDUCTIONS and out.count == 1:
        out.hold(np.full(out.sizes, reduce(_REDUCTIONS[operator], x.data.ravel().tolist()), object))


def _top_k(step: Step) -> None:
    dims, axis = list(step[0].dims), step.axis(-1)
    k = step.counts(1)[0] if step.has(1) else step.integer("k")
    step.fit(k, dims[axis], "elements")
    dims[axis] = k
    for output in step.outputs:
        output.shape = tuple(dims)
    step.outputs[1].integer = True


def _one_hot(step: Step) -> None:
    dims = list(step[0].dims)
    dims.insert(step.position(step.integer("axis", -1), len(dims) + 1), step.counts(1)[0])
    step.out.shape = tuple(dims)


def _non_zero(step: Step) -> None:
    x = step[0]
    step.out.integer = True
    step.out.shape = (len(x.dims), product(x.dims) if x.uniform else UNKNOWN)
    if x.uniform and len(x.dims) == 1:
        step.out.top, step.out.ramp = x.dims[0] - 1, True


def _dynamic_quantize(step: Step) -> None:
    for output, shape in zip(step.outputs, (step[0].shape, (), ()), strict=False):
        output.shape = shape


def _clip(step: Step) -> None:
    x = step[0]
    step.out.shape = x.shape
    if x.data is not None and x.data.size <= MOST_TRACED and len(step.inputs) > 1:
        (low,), (high,) = step.values(1) or [-math.inf], step.values(2) or [math.inf]
        step.out.hold(_each(lambda value: least(greatest(value, low), high), x.data))


def _quantized_pair(step: Step) -> None:
    step.out.shape = step.broadcast(step[0].dims, step[3].dims)


UNARY = """Relu LeakyRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Softplus Softsign Shrink Tanh Erf
    ThresholdedRelu Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Round Sign IsNaN IsInf Softmax
    LogSoftmax Hardmax Dropout LRN"""

ELEMENTWISE = " ".join(_FOLDS) + " Sum Mean PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor BiasGelu"
REDUCTIONS = (
    " ".join(_REDUCTIONS) + " ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp ArgMax ArgMin"
)

RULES = table(
    {
        ELEMENTWISE: elementwise,
        UNARY: same_shape,
        "BitwiseNot Trilu EyeLike Bernoulli RandomNormalLike RandomUniformLike ReverseSequence": same_shape,
        "QuantizeLinear DequantizeLinear FastGelu QuickGelu QLinearSigmoid QLinearLeakyRelu QLinearSoftmax": same_shape,
        "GroupNormalization GroupNorm LpNormalization MeanVarianceNormalization": same_shape,
        "QLinearAdd QLinearMul": _quantized_pair,
        "DynamicQuantizeLinear": _dynamic_quantize,
        "Cast CastLike": cast,
        "Clip": _clip,
        "Constant": _constant,
        "ConstantOfShape": _constant_of_shape,
        "Shape": shape_of,
        "Size": _size,
        "Range": _range,
        "CumSum": _cumulative_sum,
        REDUCTIONS: _reduce,
        "TopK": _top_k,
        "OneHot": _one_hot,
        "NonZero": _non_zero,
    }
)
