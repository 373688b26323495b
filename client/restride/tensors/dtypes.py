"""The element types, with their names on the wire, in NumPy and in torch.

NumPy gets bfloat16 and the narrower types from ml_dtypes, which takes longer to import than everything else together.
So it is imported only when `DType.numpy` is read for one of those types.
"""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride import arguments
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.v1.tensor_pb2 import DataType

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class DType:
    """Elements are stored in blocks of a fixed size. For most types, a block is one element."""

    name: str
    """As NumPy, ml_dtypes and torch all spell it, if they have it."""
    code: DataType
    block_elements: int
    block_bytes: int
    carrier: np.dtype[Any]
    """The type itself if NumPy has it built in, and else the unsigned integers that hold its bits."""
    in_numpy: bool = False
    """If not, `numpy` is the carrier."""

    @cached_property
    def width_bytes(self) -> int:
        """Of the least part that can be moved alone: an element, or a byte where elements share their blocks."""
        return self.carrier.itemsize

    @cached_property
    def has_blocks(self) -> bool:
        """Whether elements share their blocks. Such a tensor has no strides, and moves as its bytes."""
        return self.block_elements > 1

    @property
    def holds_several(self) -> bool:
        """Whether an item of the carrier may hold more than one value."""
        return self.has_blocks or self is FLOAT4_PAIR

    @cached_property
    def fields(self) -> dict[str, Any]:
        """How a message states it."""
        return {
            "dtype": self.code,
            "packed_bits": 8 * self.block_bytes // self.block_elements if self.has_blocks else 0,
        }

    def size_bytes(self, count: int) -> int:
        """Of `count` elements, side by side. A last block that is not full ends with the byte of its last element."""
        return -(-count * self.block_bytes // self.block_elements)

    @property
    def is_builtin(self) -> bool:
        """Whether NumPy has the type without ml_dtypes."""
        return self.name in _BUILTIN

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_builtin or not self.in_numpy:
            return self.carrier
        scalar_type: type[np.generic] = getattr(_defining_module(self), self.name)
        return np.dtype(scalar_type)


_BUILTIN = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_TORCH_ONLY = {"complex32", "float4_e2m1fn_x2"}


def _dtype(wire_name: str, code: Any) -> DType:
    name = wire_name.removeprefix("DATA_TYPE_").lower()
    # The first number in a name is the type's bits. Narrower types than a byte take a whole one.
    carrier = np.dtype(name if name in _BUILTIN else f"uint{max(8, int(re.findall('[0-9]+', name)[0]))}")
    return DType(name, code, 1, carrier.itemsize, carrier, name not in _TORCH_ONLY)


ALL = tuple(_dtype(name, code) for name, code in DataType.items() if code)
_BY_CODE: dict[int, DType] = {dtype.code: dtype for dtype in ALL}
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype.is_builtin}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

UINT8 = _BY_NAME["uint8"]
FLOAT4_PAIR = _BY_NAME["float4_e2m1fn_x2"]


def from_code(code: int) -> DType:
    if code not in _BY_CODE:
        raise InputError(
            Reason.UNSUPPORTED_DTYPE, f"dtype {code} is no element type. Set one such as DATA_TYPE_FLOAT32."
        )
    return _BY_CODE[code]


@cache
def packed(element: DType, bits: int) -> DType:
    """The type whose elements take `bits` each, with no gaps. 0 gives `element` itself."""
    if not bits:
        return element
    if not (0 < bits < 8 and element.width_bytes == 1):
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"{element.name} cannot be packed in {bits} bits an element.")
    block_bits = math.lcm(bits, 8)
    return DType(f"packed {element.name}", element.code, block_bits // bits, block_bits // 8, UINT8.carrier)


def of_message(message: Any) -> DType:
    """The inverse of `DType.fields`."""
    return packed(from_code(message.dtype), message.packed_bits)


def full_name(name: str) -> str:
    """Spells out a short name that a user gave, such as bf16. Messages and files hold only full names."""
    return _SHORT_NAMES.get(name, name)


def from_name(name: str) -> DType:
    if name not in _BY_NAME:
        spelled = re.sub(r"^fp?(?=\d)", "float", str(name).lower().removeprefix("torch.").replace("bf16", "bfloat16"))
        hint = f" Did you mean {spelled}?" if spelled in _BY_NAME else ""
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"dtype {sanitize(name)} is not one of {', '.join(_BY_NAME)}.{hint}")
    return _BY_NAME[name]


def from_numpy(numpy: np.dtype[Any]) -> DType:
    """The element type of a NumPy dtype in either byte order."""
    if dtype := _BY_NUMPY.get(numpy):
        return dtype
    native = numpy if numpy.isnative else numpy.newbyteorder("=")
    dtype = _BY_NAME.get(native.name)
    if dtype is None or dtype.numpy != native:
        raise InputError(
            Reason.UNSUPPORTED_DTYPE,
            f"dtype {sanitize(numpy)} is not supported. Expected booleans or fixed-width numbers.",
        )
    _BY_NUMPY[numpy] = dtype
    return dtype


def as_numpy_dtype(value: Any) -> np.dtype[Any]:
    """As `np.dtype(value)`, which knows a name such as "bfloat16" only once ml_dtypes is imported."""
    named = _BY_NAME.get(full_name(value)) if isinstance(value, str) else None
    return named.numpy if named and named.in_numpy else np.dtype(value)


def as_dtype(value: Any) -> DType:
    """The element type that a caller means by a name, or by a dtype of NumPy, torch, JAX or MLX."""
    if isinstance(value, str):
        return from_name(full_name(value))
    if type(value).__module__ in ("torch", "mlx.core"):
        return from_name(str(value).rpartition(".")[2])
    try:
        numpy = np.dtype(value)
    except (TypeError, ValueError):
        raise arguments.wrong_type("dtype", value, 'a dtype, or a name such as "bfloat16"') from None
    return from_numpy(numpy)


def finfo(dtype: DType) -> Any:
    """As `np.finfo`, for any float."""
    return _defining_module(dtype).finfo(dtype.numpy)


def iinfo(dtype: DType) -> Any:
    """As `np.iinfo`, for any integer."""
    return _defining_module(dtype).iinfo(dtype.numpy)


def _defining_module(dtype: DType) -> ModuleType:
    return np if dtype.is_builtin else import_module("ml_dtypes")
