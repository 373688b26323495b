"""Turns ONNX's graphs into one Graph, with its functions inlined and its stored tensors named uniquely."""

import dataclasses
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from restride import limits
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.formats.model import TABLE_BYTES, Describer, Model
from restride.formats.onnx.tensors import DTYPES, TensorDecoder, type_name
from restride.formats.schemas.onnx_pb2 import (
    OnnxAttribute,
    OnnxFunction,
    OnnxGraph,
    OnnxModel,
    OnnxNode,
    OnnxSparseTensor,
    OnnxTensor,
    OnnxValue,
)
from restride.formats.source import StoredTensor
from restride.reasons import Reason
from restride.v1.graph_pb2 import GRAPH_FORMAT_ONNX, Attribute, Graph, Value
from restride.v1.tensor_pb2 import Tensor

_DEFAULT_DOMAINS = ("", "ai.onnx")
_FLOAT, _INT, _STRING = 1, 2, 3
_FLOAT32, _INT64 = 1, 7
_FUNCTION_DEPTH = limits.Limit("function_depth", 64, "levels of functions that call each other, or themselves")
_INLINED_BYTES = limits.Limit("inlined_bytes", 256 << 20, "bytes in the nodes of inlined functions")
_AnyTensor = OnnxTensor | OnnxSparseTensor


@dataclass(frozen=True, slots=True)
class _Scope:
    """What the names in one graph, or in one call of a function, stand for."""

    renamed: ChainMap[str, str]
    prefix: str
    """Of a function's own values."""
    arguments: Mapping[str, tuple[OnnxAttribute, "_Scope"]]
    """A function's attributes, each with the scope in which it was written."""
    depth: int
    calls: int

    def name(self, name: str) -> str:
        return name and self.renamed.get(name, self.prefix + name)

    def names(self, names: Iterable[str]) -> Iterable[str]:
        return map(self.name, names) if self.prefix or self.depth else names


def convert(model: OnnxModel, decoder: TensorDecoder) -> Model:
    opset = max((used.version for used in model.operator_sets if used.domain in _DEFAULT_DOMAINS), default=1)
    graph = Graph(format=GRAPH_FORMAT_ONNX, opset=opset)
    converter = _Converter(model, decoder)
    limits.GRAPH_NODES.check(converter.count_nodes(model.graph.nodes, 0))
    converter.graph(model.graph, graph, _Scope(ChainMap(), "", {}, 0, 0))
    return Model(graph, converter.stored, unreadable=converter.unreadable)


class _Converter:
    def __init__(self, model: OnnxModel, decoder: TensorDecoder) -> None:
        self.stored: dict[str, StoredTensor] = {}
        self.unreadable: Error | None = None
        self._decoder = decoder
        self._describer = Describer()
        self._functions = {(callee.domain, callee.name, callee.overload): callee for callee in model.functions}
        self._function_nodes: dict[int, int] = {}
        self._taken = {name for node in model.graph.nodes for name in node.outputs}
        self._nodes = self._inlined_bytes = 0

    def count_nodes(self, nodes: Iterable[OnnxNode], calls: int) -> int:
        """The nodes after inlining, found without it: a few functions that call each other can make billions."""
        _FUNCTION_DEPTH.check(calls)
        count = 0
        for node in nodes:
            count += 1
            if function := self._callee(node):
                if id(function) not in self._function_nodes:
                    self._function_nodes[id(function)] = self.count_nodes(function.nodes, calls + 1)
                count += self._function_nodes[id(function)]
        return count

    def graph(self, source: OnnxGraph, into: Graph, scope: _Scope) -> None:
        limits.GRAPH_DEPTH.check(scope.depth)
        into.name = source.name
        skipped = set()
        tensors: list[_AnyTensor] = [*source.initializers, *source.sparse_initializers]
        for tensor in tensors:
            own_name = _header(tensor).name
            name = self._claim(own_name, scope)
            if _header(tensor).data_type in DTYPES:
                self._store(tensor, name, into.initializers.add(name=name).tensor)
                continue
            kind = type_name(_header(tensor).data_type)
            into.values.add(name=name, unsupported_type=kind)
            skipped.add(own_name)
            self._note(name, InputError(Reason.UNSUPPORTED_DTYPE, f"its type is {kind}. Expected booleans or numbers."))
        for node in source.nodes:
            self._node(node, into, scope)
        inputs = [value for value in source.inputs if value.name not in skipped]
        for values, declared in ((inputs, into.inputs), (source.outputs, into.outputs), (source.values, into.values)):
            for value in values:
                _declare(value, declared.add(name=scope.name(value.name)))

    def _callee(self, node: OnnxNode) -> OnnxFunction | None:
        return self._functions.get((node.domain, node.op_type, node.overload)) if self._functions else None

    def _node(self, node: OnnxNode, graph: Graph, scope: _Scope) -> None:
        self._nodes += 1
        limits.GRAPH_NODES.check(self._nodes)
        if function := self._callee(node):
            self._inline(node, function, graph, scope)
            return
        domain = "" if node.domain in _DEFAULT_DOMAINS else node.domain
        into = graph.nodes.add(op_type=node.op_type, domain=domain, name=node.name and scope.prefix + node.name)
        is_constant = node.op_type == "Constant" and not domain and len(node.outputs) == 1
        for name, attribute, home in _attributes(node, scope):
            if scope.calls:
                self._count_inlined(attribute.ByteSize())
            tensor = _constant(name, attribute) if is_constant else None
            if tensor is None:
                inner = dataclasses.replace(home, depth=scope.depth, calls=scope.calls) if home is not scope else scope
                self._attribute(attribute, into.attributes.add(name=name), inner)
            elif _is_weight(tensor):
                self._store(tensor, self._claim(node.outputs[0], scope), into.attributes.add(name="value").tensor)
            else:
                self._describe(tensor, node.outputs[0], into.attributes.add(name="value").tensor)
        into.inputs.extend(scope.names(node.inputs))
        into.outputs.extend(scope.names(node.outputs))
        if scope.calls:
            self._count_inlined(sum(map(len, (into.op_type, into.domain, into.name, *into.inputs, *into.outputs))))

    def _count_inlined(self, size_bytes: int) -> None:
        self._inlined_bytes += size_bytes
        _INLINED_BYTES.check(self._inlined_bytes)

    def _inline(self, call: OnnxNode, function: OnnxFunction, graph: Graph, scope: _Scope) -> None:
        _FUNCTION_DEPTH.check(scope.calls + 1)
        self._count_inlined(call.ByteSize() + len(function.inputs) + len(function.defaults))
        renamed = dict.fromkeys(function.inputs, "")
        renamed.update(zip(function.inputs, scope.names(call.inputs), strict=False))
        outputs = zip(function.outputs, scope.names(call.outputs), strict=False)
        renamed.update((own, name) for own, name in outputs if name and own not in renamed)
        arguments: dict[str, tuple[OnnxAttribute, _Scope]] = {}
        inner = _Scope(ChainMap(renamed), f"{function.name}#{self._nodes}/", arguments, scope.depth, scope.calls + 1)
        arguments.update((default.name, (default, inner)) for default in function.defaults)
        arguments.update((name, (attribute, home)) for name, attribute, home in _attributes(call, scope))
        for node in function.nodes:
            self._node(node, graph, inner)
        # An output that is one of the inputs, or that had to be renamed, is not yet where the caller expects it.
        for own, name in zip(function.outputs, scope.names(call.outputs), strict=False):
            if name and inner.name(own) != name:
                graph.nodes.add(op_type="Identity", inputs=[inner.name(own)], outputs=[name])

    def _attribute(self, source: OnnxAttribute, into: Attribute, scope: _Scope) -> None:
        if source.type == _INT or source.HasField("i"):
            into.i = source.i
        elif source.ints:
            into.ints.extend(source.ints)
        elif source.type == _FLOAT or source.HasField("f"):
            into.f = source.f
        elif source.type == _STRING or source.HasField("s"):
            into.s = source.s
        elif source.tensor.data_type in DTYPES:
            self._describe(source.tensor, source.name, into.tensor)
        else:
            into.floats.extend(source.floats)
            into.strings.extend(source.strings)
            for graph in [source.graph] if source.HasField("graph") else source.graphs:
                inner = dataclasses.replace(scope, renamed=scope.renamed.new_child(), depth=scope.depth + 1)
                self.graph(graph, into.graphs.add(), inner)

    def _claim(self, own_name: str, scope: _Scope) -> str:
        """A name for a stored tensor. Two subgraphs may each have one of the same name, and the later is renamed."""
        name = scope.name(own_name)
        limits.NAME_LENGTH.check(len(name))
        if scope.depth and (name in self.stored or name in self._taken):
            name = scope.renamed[own_name] = f"{name}#{len(self.stored)}"
        if name in self.stored:
            raise InputError(Reason.INVALID_FILE, f"found two tensors with the name {sanitize(name)}.")
        return name

    def _store(self, tensor: _AnyTensor, name: str, into: Tensor) -> None:
        stored = self._describe(tensor, name, into)
        tied_to = self._decoder.tied_to(tensor, stored)
        self.stored[name] = stored._replace(tied_to=tied_to)
        limits.TENSORS.check(len(self.stored))

    def _describe(self, tensor: _AnyTensor, name: str, into: Tensor) -> StoredTensor:
        with error_context(name):
            stored, obstacle = self._decoder.decode(tensor, name)
            self._describer.describe(stored, into, readable=obstacle is None)
        if obstacle:
            self._note(name, obstacle)
        return stored

    def _note(self, name: str, error: InputError) -> None:
        self.unreadable = self.unreadable or prefixed(name, error)


def _attributes(node: OnnxNode, scope: _Scope) -> Iterator[tuple[str, OnnxAttribute, _Scope]]:
    """Each attribute's name, value and home. One that refers to an argument that was not given is absent."""
    for attribute in node.attributes:
        if not attribute.reference:
            yield attribute.name, attribute, scope
        elif attribute.reference in scope.arguments:
            yield attribute.name, *scope.arguments[attribute.reference]


def _header(tensor: _AnyTensor) -> OnnxTensor:
    """The message that has the tensor's name and type."""
    return tensor if isinstance(tensor, OnnxTensor) else tensor.values


def _constant(name: str, attribute: OnnxAttribute) -> _AnyTensor | None:
    """The numbers that a Constant node holds, whichever way it spells them."""
    if name in ("value", "sparse_value"):
        tensor = attribute.tensor if name == "value" else attribute.sparse_tensor
        return tensor if _header(tensor).data_type in DTYPES else None
    if name in ("value_int", "value_ints"):
        data_type, values = _INT64, np.array(attribute.i if name == "value_int" else attribute.ints, np.int64)
    elif name in ("value_float", "value_floats"):
        data_type, values = _FLOAT32, np.array(attribute.f if name == "value_float" else attribute.floats, np.float32)
    else:
        return None
    return OnnxTensor(data_type=data_type, dims=values.shape, raw_data=values.tobytes())


def _is_weight(constant: _AnyTensor) -> bool:
    """Exporters write thousands of scalars and shape vectors as Constant nodes. They are part of the graph."""
    dims = constant.dims
    return len(dims) > 1 or (len(dims) == 1 and (_header(constant).data_type != _INT64 or dims[0] * 8 > TABLE_BYTES))


def _declare(source: OnnxValue, into: Value) -> None:
    kind, tensor = source.type.WhichOneof("kind"), source.type.tensor
    if kind != "tensor":
        into.unsupported_type = kind or ""
        return
    if tensor.data_type in DTYPES:
        into.dtype = DTYPES[tensor.data_type].code
    elif tensor.data_type:
        into.unsupported_type = type_name(tensor.data_type)
    if tensor.HasField("shape"):
        into.shape.SetInParent()
    for dimension in tensor.shape.dimensions:
        if dimension.HasField("size") and dimension.size >= 0:
            into.shape.dimensions.add(size=dimension.size)
        else:
            into.shape.dimensions.add(name=dimension.name or None)
