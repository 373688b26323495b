"""What every filler gives: a tensor that is described in full and not yet written."""

from collections.abc import Callable
from dataclasses import dataclass

from restride.tensors.dtypes import Array, DType
from restride.v1.tensor_pb2 import Quantization

Write = Callable[[Array], None]


@dataclass(frozen=True, slots=True)
class Blob:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    write: Write | None
    """Sets every element of a flat array of this dtype and count, the same way each time, and cannot fail.

    None if the values are stored in the model's file and the graph left them out.
    """
    reason: str
    """Where the values come from, for people."""
    scratch_bytes: int = 0
    """The most that `write` allocates."""
    quantization: Quantization | None = None
    proven: bool = True
    bounds: tuple[float, float] | None = None
    shape_reason: str = ""
