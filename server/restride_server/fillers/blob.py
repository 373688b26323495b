"""What every filler gives: a tensor that is described in full and not yet written."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.width_bytes

    def values(self) -> Array:
        """A new flat array of them. The blob must have a `write`."""
        assert self.write is not None
        values = np.empty(math.prod(self.shape), self.dtype.numpy)
        self.write(values)
        return values
