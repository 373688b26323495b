"""Decides which tensors are inputs and which are parameters, and where each one's values come from."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from restride import limits
from restride.errors import InputError, abridged, error_context, sanitize
from restride.formats.model import SMALL_BYTES, Model, checked_shape
from restride.formats.source import StoredTensor
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.v1.fill_pb2 import FillOptions
from restride.v1.graph_pb2 import GRAPH_FORMAT_CAFFE2, Graph
from restride.v1.tensor_pb2 import NamedTensor
from restride_server.fillers import overrides
from restride_server.fillers.analysis import Problem, analyse
from restride_server.fillers.blob import Blob, Write
from restride_server.fillers.caffe2.fill_operators import copying
from restride_server.fillers.caffe2.nets import plan_net
from restride_server.fillers.cancellation import checkpoint
from restride_server.fillers.domain.blocks import Block, block_of
from restride_server.fillers.domain.steps import AbstractValue, is_integer
from restride_server.fillers.model_inputs import ModelInput, declared_axes, given_sizes
from restride_server.fillers.overrides import Overrides, check_names, invalid
from restride_server.fillers.random_blobs import random_blob
from restride_server.fillers.ranges import hints
from restride_server.fillers.shapes.walk import Walker

_MOST_LISTED = 8


@dataclass(slots=True)
class _Tensors:
    """All that no operator of the model produces."""

    block: Block
    given: Overrides
    inputs: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    everything: list[str] = field(default_factory=list)
    """In the model's order."""
    settled: dict[str, Blob] = field(default_factory=dict)
    """Stored, or written by a net."""
    model_inputs: dict[str, ModelInput] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    """The types of those that are no tensors of numbers."""


def plan_inputs(
    model: Model | None, init_net: Model | None, data_net: Model | None, options: FillOptions, *, everything: bool
) -> list[Blob]:
    if model is None and data_net is None and not (everything and init_net):
        raise InputError(Reason.NO_INPUTS, "found neither a model nor a data_net. Expected one of them.")
    tensors = _tensors(model, init_net, data_net, options)
    names = tensors.everything if everything else tensors.inputs
    if not names:
        cause = "the data_net has no operators." if data_net else "the model has no inputs."
        if tensors.parameters and not data_net:
            cause += (
                " All that it reads are parameters. If one is an input's placeholder, give its shape, "
                f"as in --shape {sanitize(tensors.everything[0])}=1,3,224,224."
            )
        raise InputError(Reason.NO_INPUTS, cause)
    return _blobs(names, tensors, options.seed)


def plan_parameters(model: Model | None, init_net: Model | None, options: FillOptions) -> list[Blob]:
    if model is None and init_net is None:
        raise InputError(Reason.NO_INPUTS, "found neither a model nor an init_net. Expected one of them.")
    tensors = _tensors(model, init_net, None, options)
    return _blobs(tensors.parameters, tensors, options.seed)


def _tensors(model: Model | None, init_net: Model | None, data_net: Model | None, options: FillOptions) -> _Tensors:
    model = model or Model(Graph(format=GRAPH_FORMAT_CAFFE2), {})
    is_caffe2 = model.graph.format == GRAPH_FORMAT_CAFFE2
    block = block_of(model.graph, in_order=is_caffe2)
    tensors = _Tensors(block, overrides.gather(options, block))
    initial = []
    if init_net is not None:
        if not is_caffe2:
            raise invalid("an init_net goes with a Caffe2 net, but the model is ONNX, which stores its parameters.")
        with error_context("init_net"):
            initial = plan_net(init_net.graph, options.seed, only_fills=False, stored=init_net.stored)
    if is_caffe2:
        _find_blobs(tensors, {blob.name: blob for blob in initial}, options.shapes)
    else:
        _find_values(tensors, model)
    if data_net is not None:
        with error_context("data_net"):
            fed = plan_net(data_net.graph, options.seed, known=initial, stored=data_net.stored)
        tensors.inputs = [blob.name for blob in fed]
        tensors.everything = list(dict.fromkeys([*tensors.inputs, *tensors.everything]))
        for blob in fed:
            tensors.settled[blob.name] = blob
            tensors.model_inputs.pop(blob.name, None)
    _check_overrides(tensors, options)
    return tensors


def _find_blobs(tensors: _Tensors, initial: Mapping[str, Blob], named: Collection[str]) -> None:
    """Caffe2's. Its list of external inputs is often incomplete, and may name blobs that nothing reads."""
    block, given = tensors.block, tensors.given
    listed = next((attribute for attribute in block.graph.attributes if attribute.name == "PredictorParameters"), None)
    if listed is None:
        parameters = [name for name in initial if name not in named or not block.nodes]
    else:
        parameters = [name.decode(errors="replace") for name in listed.strings]
    external = [
        value.name for value in block.graph.inputs if value.name not in block.writes or value.name in block.reads
    ]
    tensors.everything = [
        name
        for name in dict.fromkeys([*external, *block.reads, *parameters])
        if name in block.reads or name in initial or name in given.shapes
    ]
    present = set(tensors.everything)
    tensors.parameters = [name for name in dict.fromkeys(parameters) if name in present]
    tensors.settled = {name: initial[name] for name in tensors.parameters if name in initial}
    present.difference_update(parameters)
    tensors.inputs = [name for name in tensors.everything if name in present]
    for name in tensors.everything:
        if name not in tensors.settled:
            shape = given.shapes.get(name, initial[name].shape if name in initial else None)
            tensors.model_inputs[name] = ModelInput(name, given.dtypes.get(name), shape, given.ranges.get(name))


def _find_values(tensors: _Tensors, model: Model) -> None:
    """ONNX's. An input that has an initializer needs no feed, unless the caller says something of it."""
    given = tensors.given
    stored = {named.name: named for named in _initializers(tensors.block)}
    for value in model.graph.inputs:
        name = value.name
        if name in stored and name not in given.shapes and name not in given.ranges:
            continue
        stored.pop(name, None)
        if value.unsupported_type:
            tensors.unsupported[name] = value.unsupported_type
        with error_context(name):
            dtype = given.dtypes.get(name) or (dtypes.from_code(value.dtype) if value.dtype else None)
            axes = declared_axes(value)
        tensors.model_inputs[name] = ModelInput(
            name, dtype, given.shapes.get(name) if axes is None else axes, given.ranges.get(name)
        )
    tensors.inputs, tensors.parameters = list(tensors.model_inputs), list(stored)
    tensors.everything = tensors.inputs + tensors.parameters
    for name, named in stored.items():
        with error_context(name):
            tensors.settled[name] = _stored_blob(named, model.stored.get(name))


def _initializers(block: Block) -> Iterator[NamedTensor]:
    yield from block.graph.initializers
    for node in block.nodes:
        for inner in node.blocks.values():
            yield from _initializers(inner)


def _stored_blob(named: NamedTensor, stored: StoredTensor | None) -> Blob:
    tensor, dtype = named.tensor, dtypes.of_message(named.tensor)
    shape, data = checked_shape(tensor.shape, dtype), tensor.data
    write = copying(np.frombuffer(data, dtype.numpy)) if len(data) == dtype.size_bytes(math.prod(shape)) else None
    if write is None and stored is not None:
        write = _reading(stored)
    return Blob(named.name, dtype, shape, write, "stored in the model")


def _reading(stored: StoredTensor) -> Write:
    return lambda out: copying(stored.read())(out)


def _check_overrides(tensors: _Tensors, options: FillOptions) -> None:
    # A shape or a type may be given for what an operator produces, as in the form by operator.
    known = dict.fromkeys([*tensors.everything, *(value.name for value in tensors.block.graph.inputs)])
    check_names([*options.ranges], known, "input or parameter")
    check_names({*options.shapes, *options.dtypes} - tensors.block.writes, known, "input or parameter")
    for name, blob in tensors.settled.items():
        shape, dtype = tensors.given.shapes.get(name), tensors.given.dtypes.get(name)
        differs = (name in options.shapes and shape != blob.shape) or (name in options.dtypes and dtype != blob.dtype)
        if differs or name in options.ranges:
            raise invalid(
                f"{sanitize(name)} is not drawn at random, so it cannot be changed. "
                f"It is {blob.dtype.name} of shape {blob.shape}: {blob.reason}."
            )


def _blobs(names: Sequence[str], tensors: _Tensors, seed: int) -> list[Blob]:
    limits.TENSORS.check(len(names))
    model_inputs, given = list(tensors.model_inputs.values()), tensors.given
    wanted = [tensors.model_inputs[name] for name in names if name in tensors.model_inputs]
    for model_input in wanted:
        if model_input.name in tensors.unsupported:
            kind = sanitize(tensors.unsupported[model_input.name])
            raise InputError(
                Reason.UNSUPPORTED_DTYPE,
                f"{sanitize(model_input.name)}: its type is {kind}. Expected a tensor of numbers.",
            )
    _refuse_unsized([model_input.name for model_input in wanted if model_input.axes is None])
    sizes = given_sizes(model_inputs, given.shapes, given.dims)
    blobs = dict(tensors.settled)
    if wanted:
        is_caffe2 = tensors.block.graph.format == GRAPH_FORMAT_CAFFE2
        known = {name: _abstract_value(blobs[name]) for name in tensors.block.reads if name in blobs}
        if not is_caffe2:
            known |= {name: _abstract_value(blobs[name]) for name in tensors.inputs if name in blobs}
        produced = {name: shape for name, shape in given.shapes.items() if name not in tensors.model_inputs}
        analysis = analyse(
            Problem(Walker(tensors.block, is_caffe2=is_caffe2, shapes=produced), model_inputs, known, sizes)
        )
        _refuse_unsized(
            [name for model_input in wanted if (name := analysis.abstract_values[model_input.name].constraint.unsized)]
        )
        around = hints.neighbours(model_inputs, analysis.abstract_values, analysis.symbols)
        for model_input in wanted:
            checkpoint()
            with error_context(model_input.name), np.errstate(all="ignore"):
                blobs[model_input.name] = random_blob(model_input, analysis, around, seed)
    return [blobs[name] for name in names]


def _refuse_unsized(names: Sequence[str]) -> None:
    if names := list(dict.fromkeys(names)):
        raise InputError(
            Reason.MISSING_SHAPE,
            f"the model gives no shape for {', '.join(map(sanitize, abridged(names, _MOST_LISTED)))}. Give each as "
            f"in --shape {sanitize(names[0])}=SIZE,SIZE,..., or in Python with shapes=. A Caffe2 net's parameters "
            "can come from --init-net instead.",
        )


def _abstract_value(blob: Blob) -> AbstractValue:
    abstract = AbstractValue(blob.name, blob.shape, integer=is_integer(blob.dtype.code), plain=True)
    if blob.write and blob.dtype.numpy.kind in "biuf" and blob.size_bytes <= SMALL_BYTES:
        abstract.hold(blob.values().astype(np.int64 if abstract.integer else np.float64).reshape(blob.shape))
    return abstract
