"""Caffe2's fill operators, with its meaning and its refusals. Each gives a Blob, and allocates nothing."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride import limits
from restride.errors import sanitize
from restride.formats.caffe2 import graph as arguments
from restride.formats.caffe2.graph import DTYPES, FLOAT32, INT32, INT64, argument, invalid, number
from restride.formats.model import checked_shape, values_of
from restride.reasons import Reason
from restride.tensors.dtypes import Array, DType
from restride.v1.graph_pb2 import Node
from restride_server.fillers.blob import Blob, Write
from restride_server.fillers.random_values import draws
from restride_server.fillers.random_values.draws import distinct, generator

_Draw = Callable[[np.random.Generator, Array, Any, Any], None]
_FLOAT16, _BOOL = DTYPES[12], DTYPES[5]
_CONSTANT_DTYPES = [dtype.name for dtype in DTYPES.values() if dtype is not _FLOAT16]


@dataclass(frozen=True, slots=True)
class Operator:
    """A node, with the blobs that it reads."""

    node: Node
    inputs: Sequence[Blob]
    seed: int
    values: Callable[[Blob], Array]

    def expect_inputs(self, *counts: int) -> None:
        if len(self.inputs) not in counts:
            raise invalid(f"it has {len(self.inputs)} inputs. Expected {' or '.join(map(str, counts))}.")

    def input_values(self, index: int, dtype: DType, *, rank: int | None = None) -> Array:
        blob = self.inputs[index]
        if blob.dtype is not dtype:
            raise invalid(f"its input {sanitize(blob.name)} is {blob.dtype.name}. Expected {dtype.name}.")
        if rank not in (None, len(blob.shape)):
            raise invalid(f"its input {sanitize(blob.name)} has the shape {blob.shape}. Expected {rank} axis.")
        return self.values(blob)

    def input_number(self, index: int, dtype: DType) -> float:
        blob = self.inputs[index]
        if math.prod(blob.shape) != 1:
            raise invalid(f"its input {sanitize(blob.name)} has the shape {blob.shape}. Expected one element.")
        value: float = self.input_values(index, dtype).item()
        return value

    def shape(self, dtype: DType) -> tuple[int, ...]:
        """The argument `shape`, or else the first input's shape or values, followed by `extra_shape`."""
        sizes, extra = arguments.sizes(self.node, "shape"), arguments.sizes(self.node, "extra_shape")
        input_as_shape = number(self.node, "input_as_shape", _BOOL, 0)
        if self.inputs and sizes:
            raise invalid("it has both the argument shape and an input, which gives a shape too.")
        if not self.inputs and (extra or input_as_shape):
            raise invalid(f"it has the argument {'extra_shape' if extra else 'input_as_shape'}, but no input.")
        if input_as_shape:
            limits.RANK.check(math.prod(self.inputs[0].shape))
            sizes = self.input_values(0, INT64, rank=1).tolist()
        elif self.inputs:
            sizes = list(self.inputs[0].shape)
        return checked_shape(sizes + extra, dtype, Reason.INVALID_OPERATOR)

    def blob(
        self, dtype: DType, shape: tuple[int, ...], write: Write | None, what: str, scratch_bytes: int = 0
    ) -> Blob:
        return Blob(self.node.outputs[0], dtype, shape, write, f"{self.node.op_type}: {what}", scratch_bytes)

    def random(self, dtype: DType, shape: tuple[int, ...], draw: _Draw, a: float, b: float, what: str) -> Blob:
        if not (math.isfinite(a) and math.isfinite(b)):
            raise invalid(f"it would be {what}. Expected finite numbers.")
        seed, name = self.seed, self.node.outputs[0]
        return self.blob(dtype, shape, lambda out: draw(generator(seed, name), out, a, b), what, draws.SCRATCH_BYTES)


def copying(values: Array) -> Write:
    def write(out: Array) -> None:
        for part, source in zip(draws.chunks(out), draws.chunks(values.reshape(-1)), strict=True):
            np.copyto(part, source)

    return write


def _given(operator: Operator) -> Blob:
    node = operator.node
    operator.expect_inputs(*((0,) if arguments.GIVEN_FILLS[node.op_type].quantized else (0, 1)))
    dtype = arguments.given_dtype(node)
    shape, held = operator.shape(dtype), argument(node, "values")
    if held is None or not held.HasField("tensor"):
        values: Array | None = arguments.given_tensor(node, shape, arguments.values_in(held)).read()
    elif (held.tensor.dtype, tuple(held.tensor.shape)) == (dtype.code, shape):
        values = values_of(held.tensor)
    else:
        raise invalid(f"its values are not {dtype.name} of shape {shape}.")
    blob = operator.blob(dtype, shape, None if values is None else copying(values), "stored values")
    return dataclasses.replace(blob, quantization=arguments.given_quantization(node))


def _strings(operator: Operator) -> Blob:
    raise arguments.strings_refused()


def _value_dtype(node: Node) -> DType:
    """The argument `dtype`, or else the type that `value` is written in."""
    value = argument(node, "value")
    if value is not None and value.HasField("s"):
        raise arguments.strings_refused()
    is_integer = value is not None and value.HasField("i") and not value.HasField("f")
    return arguments.chosen_dtype(node, INT64 if is_integer else FLOAT32, _CONSTANT_DTYPES)


def _constant(operator: Operator) -> Blob:
    operator.expect_inputs(0, 1, 2)
    dtype = _value_dtype(operator.node)
    value = number(operator.node, "value", dtype, 0)
    if len(operator.inputs) == 2:
        value = operator.input_number(1, dtype)
    return operator.blob(dtype, operator.shape(dtype), lambda out: draws.constant(out, value), f"all {value:g}")


def _half_constant(operator: Operator) -> Blob:
    operator.expect_inputs(0)
    with np.errstate(over="ignore"):
        value = np.float16(number(operator.node, "value", FLOAT32, 0))
    return operator.blob(_FLOAT16, operator.shape(_FLOAT16), lambda out: draws.constant(out, value), f"all {value:g}")


def _diagonal(operator: Operator) -> Blob:
    operator.expect_inputs(0, 1)
    dtype = _value_dtype(operator.node)
    value, shape = number(operator.node, "value", dtype, 0), operator.shape(dtype)
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise invalid(f"its shape is {shape}. Expected two axes, or more of one size.")
    step = sum(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def write(out: Array) -> None:
        draws.constant(out, 0)
        out[::step] = value

    return operator.blob(dtype, shape, write, f"{value:g} on the diagonal")


def _argument_bounds(node: Node, dtype: DType) -> tuple[float, float]:
    low, high = number(node, "min", dtype, 0), number(node, "max", dtype, 1)
    if not low < high:
        raise invalid(f"its min is {low:g} and its max {high:g}. Expected min below max.")
    return low, high


def _uniform(dtype: DType, draw: _Draw) -> Callable[[Operator], Blob]:
    def plan(operator: Operator) -> Blob:
        operator.expect_inputs(0, 1, 3)
        shape = operator.shape(dtype)
        if len(operator.inputs) < 3:
            low, high = _argument_bounds(operator.node, dtype)
        elif argument(operator.node, "min") or argument(operator.node, "max"):
            raise invalid("it has bounds both as arguments and as inputs.")
        else:
            low, high = operator.input_number(1, dtype), operator.input_number(2, dtype)
            if low > high:
                return operator.blob(dtype, (0, *shape[1:]), lambda out: None, "no rows, as min is above max")
        return operator.random(dtype, shape, draw, low, high, f"uniform from {low:.7g} to {high:.7g}")

    return plan


def _half_uniform(operator: Operator) -> Blob:
    operator.expect_inputs(0)
    low, high = _argument_bounds(operator.node, FLOAT32)
    what = f"uniform from {low:g} to {high:g}"
    return operator.random(_FLOAT16, operator.shape(_FLOAT16), draws.uniform, low, high, what)


def _unique(operator: Operator) -> Blob:
    node, seed, name = operator.node, operator.seed, operator.node.outputs[0]
    operator.expect_inputs(0, 1, 2)
    dtype = arguments.chosen_dtype(node, INT32, ("int32", "int64"))
    if argument(node, "min") is None or argument(node, "max") is None:
        raise invalid("it needs both of the arguments min and max.")
    low, high = map(int, _argument_bounds(node, dtype))
    shape = operator.shape(dtype)
    avoided = np.unique(operator.input_values(1, dtype) if len(operator.inputs) == 2 else np.empty(0, dtype.numpy))
    avoided = avoided[(low <= avoided) & (avoided <= high)]
    free = high - low + 1 - len(avoided)
    if math.prod(shape) > free:
        raise invalid(f"its shape {shape} needs more distinct values than the {free} from {low} to {high}.")

    def write(out: Array) -> None:
        distinct(generator(seed, name), out, low, high, avoided)

    return operator.blob(dtype, shape, write, f"distinct, from {low} to {high}", draws.SCRATCH_BYTES)


def _normal(operator: Operator, shape: tuple[int, ...], mean: float, std: float) -> Blob:
    return operator.random(FLOAT32, shape, draws.normal, mean, std, f"normal with mean {mean:g} and std {std:g}")


def _gaussian(operator: Operator) -> Blob:
    operator.expect_inputs(0, 1)
    mean, std = number(operator.node, "mean", FLOAT32, 0), number(operator.node, "std", FLOAT32, 1)
    return _normal(operator, operator.shape(FLOAT32), mean, std)


def _fan(operator: Operator, axis: int) -> tuple[tuple[int, ...], int]:
    """The shape, and the number of elements for each index of one axis."""
    operator.expect_inputs(0, 1)
    shape = operator.shape(FLOAT32)
    if len(shape) <= axis:
        raise invalid(f"its shape is {shape}. Expected at least {axis + 1} axes.")
    return shape, math.prod(shape[:axis] + shape[axis + 1 :]) or 1


def _xavier(operator: Operator) -> Blob:
    shape, fan_in = _fan(operator, 0)
    bound = math.sqrt(3 / fan_in)
    return operator.random(FLOAT32, shape, draws.uniform, -bound, bound, f"uniform from {-bound:g} to {bound:g}")


def _msra(operator: Operator) -> Blob:
    shape, fan_out = _fan(operator, 1)
    return _normal(operator, shape, 0, math.sqrt(2 / fan_out))


def _range(operator: Operator) -> Blob:
    operator.expect_inputs(0, 1)

    def write(out: Array) -> None:
        for index, part in enumerate(draws.chunks(out)):
            part[:] = np.arange(index * draws.CHUNK, index * draws.CHUNK + len(part))

    return operator.blob(FLOAT32, operator.shape(FLOAT32), write, "0, 1, 2 and so on", draws.SCRATCH_BYTES)


def _lengths_range(operator: Operator) -> Blob:
    operator.expect_inputs(1)
    lengths = operator.input_values(0, INT32, rank=1)
    if lengths.min(initial=0) < 0:
        raise invalid(f"its input holds the length {lengths.min()}. Expected none below 0.")
    shape = checked_shape([int(lengths.sum(dtype=np.int64))], INT32)

    def write(out: Array) -> None:
        # A running sum of ones, which steps back to 0 where each range begins.
        filled = lengths[lengths > 0]
        draws.constant(out, 1)
        out[:1] = 0
        out[np.cumsum(filled[:-1], dtype=np.int64)] = 1 - filled[:-1]
        carried = 0
        for part in draws.chunks(out):
            part[0] += carried
            carried = np.cumsum(part, dtype=out.dtype, out=part)[-1]

    what = f"a range for each length in {sanitize(operator.inputs[0].name)}"
    return operator.blob(INT32, shape, write, what, 6 * lengths.nbytes)


FILL_OPERATORS: dict[str, Callable[[Operator], Blob]] = {
    "ConstantFill": _constant,
    "DiagonalFill": _diagonal,
    "UniformFill": _uniform(FLOAT32, draws.uniform),
    "UniformIntFill": _uniform(INT32, draws.integers),
    "UniqueUniformFill": _unique,
    "GaussianFill": _gaussian,
    "XavierFill": _xavier,
    "MSRAFill": _msra,
    "RangeFill": _range,
    "LengthsRangeFill": _lengths_range,
    "Float16ConstantFill": _half_constant,
    "Float16UniformFill": _half_uniform,
    "GivenTensorStringFill": _strings,
    **dict.fromkeys(arguments.GIVEN_FILLS, _given),
}
