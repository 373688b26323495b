"""What one operator of a graph says of a weight that it reads."""

from dataclasses import dataclass
from typing import Any

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes import data
from restride.recipes.roles.candidates import (
    RANKS,
    CandidateRole,
    InferenceResult,
    Role,
    Shape,
    pytorch_order,
    single,
    unknown,
)
from restride.v1.graph_pb2 import Attribute, GraphFormat, Node

_SWAPPED = {Role.DENSE: Role.DENSE_IO, Role.DENSE_IO: Role.DENSE}
_WEIGHT_WORDS = ("conv", "gemm", "matmul", "linear", "dense")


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
    return next((each for each in node.attributes if each.name == name), Attribute())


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
