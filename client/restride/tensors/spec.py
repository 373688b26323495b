"""What a tensor is, wherever it lies."""

import math
from functools import lru_cache
from typing import NamedTuple

from restride import limits
from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.v1.pack_pb2 import ManifestEntry
from restride.v1.tensor_pb2 import Quantization, Tensor

Shape = tuple[int, ...]


class TensorSpec(NamedTuple):
    dtype: DType
    shape: Shape
    length: int
    """How many items can be addressed: the elements, or the bytes of a dtype with blocks."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.length * self.dtype.width_bytes

    def addressable(self) -> "TensorSpec":
        """A tensor of a dtype with blocks is seen as its bytes."""
        return TensorSpec(dtypes.UINT8, (self.length,), self.length) if self.dtype.has_blocks else self

    def reshaped(self, shape: Shape) -> "TensorSpec":
        return checked_spec(self.dtype, shape)

    def as_dtype(self, dtype: DType) -> "TensorSpec":
        return self if dtype is self.dtype else checked_spec(dtype, self.shape)

    def message(self) -> Tensor:
        return Tensor(shape=self.shape, size_bytes=self.size_bytes, **self.dtype.fields)

    def check_unpacked(self, action: str) -> None:
        if self.dtype.has_blocks:
            raise packed_data(action)


@lru_cache(1024)
def checked_spec(dtype: DType, shape: Shape) -> TensorSpec:
    count = limits.checked_count(shape, dtype.width_bytes)
    return TensorSpec(dtype, shape, dtype.size_bytes(count) if dtype.has_blocks else count)


def spec_of(tensor: Tensor | ManifestEntry) -> TensorSpec:
    return checked_spec(dtypes.of_message(tensor), tuple(tensor.shape[:]))


def quantization_in(tensor: Tensor | ManifestEntry) -> Quantization | None:
    return tensor.quantization if tensor.HasField("quantization") else None


def copy_description(source: Tensor, into: Tensor) -> None:
    """Copies all but where the tensor lies."""
    into.CopyFrom(source)
    into.size_bytes = into.offset_bytes = 0
    into.ClearField("strides_elements")
    into.ClearField("data")


def packed_data(action: str) -> InputError:
    return InputError(
        Reason.PACKED_DATA,
        f"the data has several elements to a byte, so it cannot {action}. Unpack it to a byte each.",
    )
