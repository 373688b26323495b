"""Fills a model's inputs or parameters. The engine gets the graphs alone, and large stored values stay here."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from restride import arguments
from restride.arrays import operands
from restride.errors import InputError, error_context, sanitize
from restride.formats.graphs import read_model, read_net
from restride.formats.locate import locate
from restride.formats.model import Model, ModelFile
from restride.formats.source import within_memory
from restride.reasons import Reason
from restride.remote.protocol.operations import FILL_INPUTS, FILL_PARAMETERS
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array, full_name
from restride.tensors.spec import quantization_in
from restride.tensors.tensor import Quantization, Tensor
from restride.v1 import fill_pb2, tensor_pb2
from restride.v1.fill_pb2 import FillOptions


@dataclass(frozen=True, slots=True)
class Evidence:
    """Where one tensor's values and sizes came from."""

    name: str
    proven: bool
    """Set if the graph or the caller decided the values. If not, they are a guess."""
    range: tuple[float, float] | None
    """The least and the greatest value that it may hold. None for stored values, and for those of a fill operator."""
    reason: str
    """The operator or the option that decided the values."""
    shape_reason: str = ""
    """What decided the sizes. Empty if the model fixes every size."""

    def __str__(self) -> str:
        return f"{self.reason}; {self.shape_reason}" if self.shape_reason else self.reason


@dataclass(frozen=True, slots=True, eq=False)
class Filled:
    """What `fill_inputs` and `fill_parameters` return."""

    tensors: dict[str, Any]
    """NumPy arrays, in the model's order. A blob that Caffe2 stores with a scale and a zero point is a `Tensor`."""
    nbytes: int
    """The size of all the tensors together."""
    evidence: dict[str, Evidence]
    """One for each tensor."""

    @property
    def names(self) -> list[str]:
        """The names of the tensors, in order."""
        return list(self.tensors)


def fill_inputs(
    session: Session,
    model: ModelFile | None = None,
    *,
    data_net: ModelFile | None = None,
    include_parameters: bool = False,
    init_net: ModelFile | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    input_dims: Sequence[Sequence[Sequence[int]]] | None = None,
    input_types: Sequence[Sequence[Any]] | None = None,
    seed: int = 0,
) -> Filled:
    """Makes inputs that an ONNX model or a Caffe2 net runs on, from its graph alone.

    Args:
        model: A path, `hf:owner/name[/file]`, or the model's bytes. It may be None if `data_net` is given.
        data_net: A Caffe2 net of fill operators, whose outputs are the inputs.
        include_parameters: Whether to fill every blob that no operator produces, parameters included.
        init_net: A Caffe2 init net, whose outputs are the parameters. A model's folder brings its own.
        shapes: Shapes, by the tensor's name. A Caffe2 net has none of its own.
        dims: Sizes of symbolic dimensions, such as `{"batch": 4}`.
        dtypes: Dtypes, by the tensor's name.
        ranges: The least and the greatest value, both included, by the tensor's name.
        input_dims: Shapes in Caffe2's form: for each operator, a list with the shape of each input.
        input_types: Dtypes in the same form.
        seed: Decides the random values, together with each tensor's name.

    Returns:
        The tensors, in the model's order, with the evidence for each one's values and sizes.

    Raises:
        restride.InputError: The model cannot be read, a shape is missing (`MISSING_SHAPE`), an option names nothing in
            the model, or no values suit both the graph and the options (`CONTRADICTORY_CONSTRAINTS`).

    Example:
        >>> import restride
        >>> net = b'op { type: "Gather" input: ["table", "ids"] output: "rows" }'
        >>> filled = restride.connect().fill_inputs(net, shapes={"table": [1000, 8], "ids": [5]})
        >>> filled.tensors["ids"].shape, filled.evidence["ids"].range, filled.evidence["ids"].proven
        ((5,), (0, 999), True)
    """
    options = fill_options(shapes, dims, dtypes, ranges, input_dims, input_types, seed)
    predict, init = _read_pair(model, init_net)
    data = _read_net(data_net)
    request = fill_pb2.FillInputsRequest(options=options, include_parameters=bool(include_parameters))
    _attach(request, model=predict, init_net=init, data_net=data)
    filled = _gather(*session.invoke(FILL_INPUTS, request), [data, init, predict])
    return _warning_if_empty(filled, "inputs")


def fill_parameters(
    session: Session,
    model: ModelFile | None = None,
    *,
    init_net: ModelFile | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    input_dims: Sequence[Sequence[Sequence[int]]] | None = None,
    input_types: Sequence[Sequence[Any]] | None = None,
    seed: int = 0,
) -> Filled:
    """Gives a model's parameters: stored values as they are, and the rest at random, scaled by fan-in.

    Args:
        model: A path, `hf:owner/name[/file]`, or the model's bytes. It may be None if `init_net` is given.
        init_net: A Caffe2 init net, whose outputs are the parameters. A model's folder brings its own.
        shapes: As in `fill_inputs`.
        dims: As in `fill_inputs`.
        dtypes: As in `fill_inputs`.
        ranges: As in `fill_inputs`.
        input_dims: As in `fill_inputs`.
        input_types: As in `fill_inputs`.
        seed: Decides the random values, together with each tensor's name.

    Returns:
        The tensors, in the model's order, with the evidence for each one's values and sizes.

    Raises:
        restride.InputError: The model cannot be read, the init net has an operator that is not a fill, or an option
            would change a stored value.

    Example:
        >>> import restride
        >>> net = b'op { type: "ConstantFill" output: "bias" arg { name: "shape" ints: 2 } arg { name: "value" f: 3 } }'
        >>> restride.connect().fill_parameters(init_net=net).tensors
        {'bias': array([3., 3.], dtype=float32)}
    """
    options = fill_options(shapes, dims, dtypes, ranges, input_dims, input_types, seed)
    predict, init = _read_pair(model, init_net)
    request = fill_pb2.FillParametersRequest(options=options)
    _attach(request, model=predict, init_net=init)
    return _warning_if_empty(_gather(*session.invoke(FILL_PARAMETERS, request), [init, predict]), "parameters")


def _located(file: ModelFile) -> ModelFile:
    return locate(file, prefer_graph=True) if isinstance(file, str | os.PathLike) else file


def _read_net(net: ModelFile | None) -> Model | None:
    return None if net is None else read_net(_located(net))


def _read_pair(model: ModelFile | None, init_net: ModelFile | None) -> tuple[Model | None, Model | None]:
    """The model, and the init net that was given or else lies in its folder."""
    predict = None if model is None else read_model(_located(model))
    return predict, _read_net(init_net) or (predict and predict.init_net)


def _attach(request: Any, **nets: Model | None) -> None:
    for field, net in nets.items():
        if net is not None:
            getattr(request, field).graph.CopyFrom(net.graph)


def _gather(
    response: fill_pb2.FillInputsResponse | fill_pb2.FillParametersResponse,
    buffers: Sequence[Array],
    nets: Sequence[Model | None],
) -> Filled:
    sent = {named.name: (named.tensor, buffer) for named, buffer in zip(response.tensors, buffers, strict=True)}
    tensors: dict[str, Any] = {}
    evidence, size_bytes = {}, 0
    for record in response.evidence:
        array, quantization = _stored(record, nets) if record.withheld else _received(*sent[record.name])
        size_bytes += array.nbytes
        tensors[record.name] = array if quantization is None else Tensor(array, quantization=_scalars(quantization))
        bounds = (_plain(record.range.low), _plain(record.range.high)) if record.HasField("range") else None
        evidence[record.name] = Evidence(record.name, record.proven, bounds, record.reason, record.shape_reason)
    return Filled(tensors, size_bytes, evidence)


def _received(tensor: tensor_pb2.Tensor, buffer: Array) -> tuple[Array, tensor_pb2.Quantization | None]:
    return operands.typed(buffer, tensor), quantization_in(tensor)


def _stored(evidence: fill_pb2.Evidence, nets: Sequence[Model | None]) -> tuple[Array, tensor_pb2.Quantization | None]:
    for net in nets:
        if net is not None and (stored := net.stored.get(evidence.name)):
            with error_context(evidence.name), within_memory(evidence.name):
                return np.array(stored.read(), order="C"), stored.quantization
    raise InputError(Reason.INVALID_FILE, f"{sanitize(evidence.name)}: its values are not in the model's file.")


def _scalars(quantization: tensor_pb2.Quantization) -> Quantization:
    return Quantization(quantization.scale[0], quantization.zero_point[0])


def _plain(bound: float) -> float:
    return int(bound) if bound.is_integer() else bound


def _warning_if_empty(filled: Filled, what: str) -> Filled:
    if not filled.nbytes:
        cause = "each has an axis of size 0" if filled.tensors else f"the model has no {what}"
        warnings.warn(f"the filled {what} hold zero bytes: {cause}.", RuntimeWarning, stacklevel=4)
    return filled


def fill_options(
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    dtypes: Mapping[str, Any] | None,
    ranges: Mapping[str, tuple[float, float]] | None,
    input_dims: Sequence[Sequence[Sequence[int]]] | None,
    input_types: Sequence[Sequence[Any]] | None,
    seed: int,
) -> FillOptions:
    options = FillOptions()
    with _expecting("seed", seed, "an integer from 0 to 2**64 - 1"):
        options.seed = arguments.whole_number("seed", seed)
    for name, shape in _items("shapes", shapes):
        with _expecting(f"the shape of {sanitize(name)}", shape, "a list of integers"):
            options.shapes[name].sizes.extend(_sizes(shape))
    for name, size in _items("dims", dims):
        with _expecting(f"the dimension {sanitize(name)}", size, "an integer"):
            options.dims[name] = arguments.whole_number("a size", size)
    for name, dtype in _items("dtypes", dtypes):
        with _expecting(f"the dtype of {sanitize(name)}", dtype, "a NumPy or torch dtype, or its name"):
            options.dtypes[name] = _type_name(dtype)
    for name, bounds in _items("ranges", ranges):
        with _expecting(f"the range of {sanitize(name)}", bounds, "two numbers, (low, high)"):
            low, high = _listed(bounds)
            options.ranges[name].low, options.ranges[name].high = _inward(low, math.inf), _inward(high, -math.inf)
        if options.ranges[name].low > options.ranges[name].high and float(low) <= float(high):
            raise InputError(
                Reason.INVALID_OVERRIDE,
                f"the range of {sanitize(name)} is {sanitize(bounds)}, but no float64 lies in it to bound it. Widen "
                "it.",
            )
    with _expecting("input_dims", input_dims, "a list of shapes for each operator"):
        for listed in () if input_dims is None else input_dims:
            entry = options.input_dims.add()
            for shape in listed:
                entry.inputs.add(sizes=_sizes(shape))
    with _expecting("input_types", input_types, "a list of type names for each operator"):
        for types in () if input_types is None else input_types:
            options.input_types.add(inputs=map(_type_name, _listed(types)))
    return options


@contextmanager
def _expecting(subject: str, found: object, expected: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            Reason.INVALID_OVERRIDE, f"{subject} is {sanitize(repr(found))}. Expected {expected}."
        ) from None


def _items(argument: str, given: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    with _expecting(argument, given, "a dict by name"):
        return [] if given is None else [(str.__str__(name), value) for name, value in dict(given).items()]


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str | bytes):
        raise TypeError
    return list(values)


def _inward(bound: Any, direction: float) -> float:
    """The nearest float64 may lie outside a range of large integers. The engine knows each type's greatest value."""
    rounded = float(bound)
    if not isinstance(bound, Integral) or abs(rounded) > 2**64 or int(bound) in (2**63 - 1, 2**64 - 1):
        return rounded
    is_outside = rounded < int(bound) if direction > 0 else rounded > int(bound)
    return math.nextafter(rounded, direction) if is_outside else rounded


def _sizes(shape: Any) -> list[int]:
    return [arguments.whole_number("a size", size) for size in _listed(shape)]


def _type_name(dtype: Any) -> str:
    if isinstance(dtype, str):
        return full_name(dtype)
    if dtype is None:
        raise TypeError
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else str(np.dtype(dtype).name)
