"""What every reader gives: the tensors of a model, unread until they are asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from restride.dtypes import Array, DType
from restride.v1.graph_pb2 import Graph
from restride.v1.tensor_pb2 import Quantization


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[], Array]
    """The values, in native byte order, mapped from the file where it allows. With `packed_bits`, their bytes."""
    packed_bits: int = 0
    quantization: Quantization | None = None
    tied_to: str | None = None
    """The name of an earlier, untied tensor with the same storage."""


@dataclass(frozen=True, slots=True)
class Source:
    tensors: Sequence[StoredTensor]
    graph: Graph | None = None
    config_json: str = ""
    safetensors_header: str | None = None
    """Verbatim, if the source is one safetensors file."""
