"""What the graph readers give, and which of a model's values travel in its Graph."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from restride import limits
from restride.errors import Error, InputError, sanitize
from restride.formats.source import StoredTensor
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.graph_pb2 import Graph
from restride.v1.tensor_pb2 import Tensor

SMALL_BYTES = 1 << 10
"""Any tensor up to this size has its values in the Graph."""
TABLE_BYTES = 128 << 10
"""So has a table of int32 or int64 up to this size, such as position ids, while there is room."""
ALL_TABLES_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Model:
    graph: Graph
    """Without its large values."""
    stored: Mapping[str, StoredTensor]
    """The values in the file, by their names in the graph."""
    init_net: "Model | None" = None
    """Of a Caffe2 model's folder."""
    unreadable: Error | None = None
    """Why some stored tensor cannot be had. The graph is whole all the same."""


class Describer:
    """Puts stored tensors into one Graph, and keeps count of the room that its tables take."""

    def __init__(self) -> None:
        self._room_bytes = ALL_TABLES_BYTES

    def describe(self, stored: StoredTensor, into: Tensor, *, readable: bool = True) -> None:
        size_bytes = stored.dtype.size_bytes(math.prod(stored.shape))
        into.MergeFrom(
            Tensor(shape=stored.shape, size_bytes=size_bytes, quantization=stored.quantization, **stored.dtype.fields)
        )
        if not readable:
            return
        if size_bytes > SMALL_BYTES:
            if stored.dtype.name not in ("int32", "int64") or size_bytes > min(TABLE_BYTES, self._room_bytes):
                return
            self._room_bytes -= size_bytes
        into.data = stored.read().tobytes()


def checked_shape(sizes: Iterable[int], dtype: DType, reason: str = Reason.INVALID_FILE) -> tuple[int, ...]:
    """A shape from a model, which an array can have."""
    shape = tuple(sizes)
    if min(shape, default=0) < 0:
        raise InputError(reason, f"the shape {sanitize(shape)} has a negative size.")
    limits.checked_count(shape, dtype.width_bytes)
    return shape


def values_of(tensor: Tensor) -> Array | None:
    """The values of a tensor in a Graph. None where they were left out, or are packed tighter than a byte each."""
    if not tensor.dtype or tensor.packed_bits:
        return None
    dtype = dtypes.from_code(tensor.dtype)
    shape, data = checked_shape(tensor.shape, dtype), tensor.data
    if len(data) != dtype.size_bytes(math.prod(shape)):
        return None
    return np.frombuffer(data, dtype.numpy).reshape(shape)


def check_graph(graph: Graph) -> None:
    """Refuses a graph that is too deep, or has too many nodes with its subgraphs."""
    level, depth, nodes = [graph], 0, 0
    while level:
        limits.GRAPH_DEPTH.check(depth)
        nodes += sum(len(each.nodes) for each in level)
        limits.GRAPH_NODES.check(nodes)
        level = [inner for each in level for node in each.nodes for held in node.attributes for inner in held.graphs]
        depth += 1
