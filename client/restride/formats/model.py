"""A model that has a graph: opening its file or its bytes, and which of its values travel in its Graph."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from restride import limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.source import StoredTensor
from restride.io.memory_map import check_start, map_read_only, open_weights
from restride.io.s3 import source_path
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
_START_BYTES = 4096
# A protobuf message begins with the tag of one of its fields.
_ONNX_TAGS, _CAFFE2_TAGS = (b"\x08", b"\x3a"), (b"\x0a", b"\x12")
_CONTROL_BYTES = frozenset(range(32)).difference(b"\t\n\r")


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
        nodes += sum(len(outer.nodes) for outer in level)
        limits.GRAPH_NODES.check(nodes)
        level = [inner for outer in level for node in outer.nodes for held in node.attributes for inner in held.graphs]
        depth += 1


ModelFile = str | os.PathLike[str] | bytes | bytearray | memoryview


class Syntax(Enum):
    ONNX = auto()
    CAFFE2_BINARY = auto()
    CAFFE2_TEXT = auto()


class Content(NamedTuple):
    data: Array
    folder: Path | None
    """None for bytes."""

    @property
    def syntax(self) -> Syntax | None:
        start = self.data[:_START_BYTES].tobytes()
        if start.startswith(_ONNX_TAGS):
            return Syntax.ONNX
        # The tag of a binary net's operator is a control character, and so is the length of a short name.
        if _CONTROL_BYTES.isdisjoint(start):
            return Syntax.CAFFE2_TEXT
        return Syntax.CAFFE2_BINARY if start.startswith(_CAFFE2_TAGS) else None


def not_a_model(cause: str) -> InputError:
    return InputError(Reason.NOT_A_MODEL, f"{cause}. Expected an ONNX model, or a Caffe2 net in binary or in text.")


@contextmanager
def opened(model: ModelFile) -> Iterator[Content]:
    """The model's content, never empty. A refusal from inside the block gets the file's name."""
    with ExitStack() as stack:
        if isinstance(model, str | os.PathLike):
            path = source_path(model)
            content = Content(map_read_only(stack.enter_context(open_weights(path))), path.parent)
        elif isinstance(model, bytes | bytearray | memoryview):
            stack.enter_context(error_context("the model's bytes"))
            data = bytes(model)
            check_start(data)
            content = Content(np.frombuffer(data, np.uint8), None)
        else:
            raise not_a_model(f"found an object of type {type(model).__name__}, which is neither a path nor bytes")
        try:
            yield content
        except DecodeError:
            raise not_a_model("the content is damaged, or of another format") from None
