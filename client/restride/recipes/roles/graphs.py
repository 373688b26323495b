"""Finds roles in a graph, by following each stored tensor to the operators that read it."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes import data
from restride.recipes.roles.candidates import (
    RANKS,
    WINDOW_LETTERS,
    CandidateRole,
    InferenceResult,
    Role,
    pytorch_order,
    single,
    unknown,
)
from restride.tensors.spec import Shape
from restride.v1.graph_pb2 import Attribute, Graph, GraphFormat, Node

_SWAPPED = {Role.DENSE: Role.DENSE_IO, Role.DENSE_IO: Role.DENSE}
_WEIGHT_WORDS = ("conv", "gemm", "matmul", "linear", "dense")
_DENSE = {"OI": Role.DENSE, "IO": Role.DENSE_IO}


@dataclass(frozen=True, slots=True)
class OperatorSet:
    keep_axes: list[str]
    ignore: list[str]
    weights: dict[str, dict[str, Any]]

    def takes_weight(self, node: Node, position: int) -> bool:
        entry = self.weights.get(node.op_type)
        if entry is None:
            return position > 0 and any(word in node.op_type.lower() for word in _WEIGHT_WORDS)
        return position in entry["inputs"] or position == entry.get("left")

    def expects_weight(self, node: Node, position: int) -> bool:
        """Whether a constant in this position can hardly be anything but a convolution's or a dense layer's weight."""
        entry = self.weights.get(node.op_type, {})
        return self.takes_weight(node, position) and entry.get("role") != "embedding" and position != entry.get("left")

    def read(self, node: Node, position: int, shape: Shape) -> InferenceResult:
        """The result for an input, with its shape as the operator sees it."""
        reason = f"input {position} of {sanitize(node.op_type)}"
        if not self.takes_weight(node, position):
            return single(Role.OTHER, reason)
        entry = self.weights.get(node.op_type, {"role": "unknown"})
        if entry["role"] == "unknown" or node.domain == "com.microsoft.nchwc":
            return unknown(shape, f"{reason}, which does not tell the order of its axes")
        role = Role(entry["role"])
        if role in _SWAPPED:
            return _matrix(node, entry, position, shape, reason)
        if len(shape) not in RANKS.get(role, (2,)):
            return single(Role.OTHER, reason)
        return single(role, reason) if role == Role.EMBEDDING else _convolution(node, entry, shape, reason)


_SETS = {name: OperatorSet(**table) for name, table in data.read("operators").items()}


def operator_set(graph_format: int) -> OperatorSet:
    if graph_format not in (GraphFormat.GRAPH_FORMAT_ONNX, GraphFormat.GRAPH_FORMAT_CAFFE2):
        raise InputError(Reason.INVALID_GRAPH, "the graph has no format. Set GRAPH_FORMAT_ONNX or GRAPH_FORMAT_CAFFE2.")
    return _SETS["onnx" if graph_format == GraphFormat.GRAPH_FORMAT_ONNX else "caffe2"]


def attribute(node: Node, name: str) -> Attribute:
    """An empty one if the node has none of this name."""
    return next((own for own in node.attributes if own.name == name), Attribute())


def _matrix(node: Node, entry: dict[str, Any], position: int, shape: Shape, reason: str) -> InferenceResult:
    role, is_left = Role(entry["role"]), position == entry.get("left")
    if is_left:
        role = _SWAPPED[role]
    if "transposed_by" in entry and attribute(node, flag := entry["transposed_by"][0 if is_left else 1]).i:
        role, reason = _SWAPPED[role], f"{reason} with {flag}"
    if len(shape) == 2:
        return single(role, reason)
    if entry.get("flattens"):
        return InferenceResult(
            (CandidateRole(Role.OTHER), CandidateRole(role)), f"{reason}, which flattens it. Give from and to"
        )
    return single(Role.OTHER, f"{reason}, as a stack of matrices")


def _convolution(node: Node, entry: dict[str, Any], shape: Shape, reason: str) -> InferenceResult:
    role, groups = Role(entry["role"]), max(attribute(node, "group").i, 1)
    order = attribute(node, "order").s.upper()
    channels_last = order == b"NHWC" or (entry.get("channels_last", False) and order != b"NCHW")
    letters = pytorch_order(role, len(shape))
    if groups > 1:
        reason += f" with group {groups}"
    if role == Role.CONV and groups > 1 and shape[-1 if channels_last else 1] == 1:
        role = Role.DEPTHWISE
    if channels_last:
        return InferenceResult(
            (CandidateRole(role, groups, letters[0] + letters[2:] + letters[1]),), f"{reason}, in NHWC order"
        )
    return InferenceResult((CandidateRole(role, groups),), reason)


@dataclass(frozen=True, slots=True)
class _View:
    """A stored tensor, or the same elements with the axes in another order."""

    stored: str
    axes: tuple[int, ...]


@dataclass(eq=False, slots=True)
class _Computed:
    """A value that is computed from constants alone."""

    op_type: str
    operands: list["_View | _Computed"]


_Scope = ChainMap[str, _View | _Computed | None]
"""None stands for a value that depends on the model's inputs."""


class GraphInference:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self._operators = operator_set(graph.format)
        self._overwrites = graph.format == GraphFormat.GRAPH_FORMAT_CAFFE2
        self._shapes = shapes
        self._uses: dict[str, dict[tuple[CandidateRole, ...], str]] = defaultdict(dict)
        self._indirect: dict[str, str] = {}
        self._nodes = 0
        self._walk(graph, ChainMap({name: _View(name, tuple(range(len(s)))) for name, s in shapes.items()}), 0)

    def infer(self, name: str, shape: Shape) -> InferenceResult | None:
        """For a tensor of 2 to 5 axes. None if no operator reads it."""
        if name in self._indirect:
            return unknown(shape, self._indirect[name])
        uses = self._uses.get(name)
        if not uses:
            return None
        candidates = sorted(dict.fromkeys(chain(*uses)), key=lambda candidate: candidate.role not in RANKS)
        return InferenceResult(tuple(candidates), ", and also ".join(list(uses.values())[:3]))

    def _walk(self, graph: Graph, scope: _Scope, depth: int) -> None:
        self._nodes += len(graph.nodes)
        limits.GRAPH_NODES.check(self._nodes)
        limits.GRAPH_DEPTH.check(depth)
        for named in graph.initializers:
            scope.setdefault(named.name, _Computed("", []))
        for node in graph.nodes:
            branches = []
            for subgraph in (inner for holder in node.attributes for inner in holder.graphs):
                formal = () if self._overwrites else (value.name for value in subgraph.inputs)
                inner = scope.new_child(dict.fromkeys(formal))
                self._walk(subgraph, inner, depth + 1)
                branches.append([inner.get(value.name) for value in subgraph.outputs])
            result = self._visit(node, [scope.get(name) if name else _Computed("", []) for name in node.inputs])
            for position, name in enumerate(node.outputs):
                if node.inputs or name not in self._shapes:
                    scope[name] = _Computed("", []) if position and isinstance(result, _View) else result
            if node.op_type == "If" and not self._overwrites:
                # Which branch runs is open, so a weight that comes out of one is only known to be some weight.
                for name, *choices in zip(node.outputs, *branches, strict=False):
                    constants = [choice for choice in choices if choice]
                    scope[name] = _Computed(node.op_type, constants) if len(constants) == len(choices) else None

    def _visit(self, node: Node, operands: list[_View | _Computed | None]) -> _View | _Computed | None:
        """Notes how the node uses stored tensors, and gives what is known of its output."""
        first = operands[0] if operands else None
        if node.op_type in self._operators.ignore:
            return None if first is None else _Computed("", [])
        if isinstance(first, _View) and (view := self._moved(node, first)):
            for operand in operands[1:]:
                # Blockwise scales have the weight's axes, and would have to move with them.
                if isinstance(operand, _View) and len(operand.axes) > 1 and node.op_type.endswith("Linear"):
                    self._indirect[first.stored] = self._indirect[operand.stored] = "it is quantized in blocks"
            return view
        constants = [operand for operand in operands if operand]
        is_constant = len(constants) == len(operands)
        for position, operand in enumerate(operands):
            if isinstance(operand, _View):
                self._note(node, position, operand)
            elif operand and self._operators.expects_weight(node, position):
                self._note_indirect(node, operand)
        # A layer's output is an activation, even where its input is a constant.
        is_layer = node.op_type in self._operators.weights
        return _Computed(node.op_type, constants) if is_constant and not is_layer else None

    def _moved(self, node: Node, view: _View) -> _View | None:
        if node.op_type in self._operators.keep_axes:
            return view
        if node.op_type != "Transpose":
            return None
        order = list(attribute(node, "perm").ints or attribute(node, "axes").ints or reversed(range(len(view.axes))))
        if sorted(order) != list(range(len(view.axes))):
            return None
        return _View(view.stored, tuple(view.axes[axis] for axis in order))

    def _note(self, node: Node, position: int, view: _View) -> None:
        if len(view.axes) not in WINDOW_LETTERS:
            return
        stored = self._shapes[view.stored]
        result = self._operators.read(node, position, tuple(stored[axis] for axis in view.axes))
        candidates, reason = result.candidates, result.reason
        if list(view.axes) != sorted(view.axes):
            candidates = tuple(_as_stored(candidate, view.axes) for candidate in candidates)
            reason += ", after Transpose"
        self._uses[view.stored].setdefault(candidates, reason)

    def _note_indirect(self, node: Node, weight: _Computed) -> None:
        reason = f"{sanitize(node.op_type)} reads it only after {sanitize(weight.op_type)}"
        pending: list[_View | _Computed] = [weight]
        while pending:
            value = pending.pop()
            if isinstance(value, _View):
                self._indirect.setdefault(value.stored, reason)
            else:
                pending += value.operands
                value.operands = []  # Each value is followed once, however many weights come from it.


def _as_stored(candidate: CandidateRole, axes: tuple[int, ...]) -> CandidateRole:
    """The candidate of a stored tensor, from that of its transposed view."""
    if candidate.role not in RANKS or len(axes) not in RANKS[candidate.role]:
        return candidate
    seen = candidate.layout or pytorch_order(candidate.role, len(axes))
    layout = "".join(letter for _, letter in sorted(zip(axes, seen, strict=True)))
    return CandidateRole(_DENSE[layout]) if layout in _DENSE else candidate._replace(layout=layout)
