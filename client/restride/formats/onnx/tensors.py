"""Decodes ONNX's tensors: raw, typed, external and sparse."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from restride.errors import InputError
from restride.formats.model import checked_shape
from restride.formats.onnx.external import ExternalFiles, Place, place_of
from restride.formats.schemas.onnx_pb2 import OnnxSparseTensor, OnnxTensor
from restride.formats.source import StoredTensor, loading
from restride.formats.wire import Parsed
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType

STRING = 8
_EXTERNAL = 1
# ONNX's number for a type: its name, the field that holds it outside raw_data, and its bits if it is packed.
_TYPES = {
    1: ("float32", "float_data", 0),
    2: ("uint8", "int32_data", 0),
    3: ("int8", "int32_data", 0),
    4: ("uint16", "int32_data", 0),
    5: ("int16", "int32_data", 0),
    6: ("int32", "int32_data", 0),
    7: ("int64", "int64_data", 0),
    9: ("bool", "int32_data", 0),
    10: ("float16", "int32_data", 0),
    11: ("float64", "double_data", 0),
    12: ("uint32", "uint64_data", 0),
    13: ("uint64", "uint64_data", 0),
    14: ("complex64", "float_data", 0),
    15: ("complex128", "double_data", 0),
    16: ("bfloat16", "int32_data", 0),
    17: ("float8_e4m3fn", "int32_data", 0),
    18: ("float8_e4m3fnuz", "int32_data", 0),
    19: ("float8_e5m2", "int32_data", 0),
    20: ("float8_e5m2fnuz", "int32_data", 0),
    21: ("uint4", "int32_data", 4),
    22: ("int4", "int32_data", 4),
    23: ("float4_e2m1fn", "int32_data", 4),
    24: ("float8_e8m0fnu", "int32_data", 0),
    25: ("uint2", "int32_data", 2),
    26: ("int2", "int32_data", 2),
    27: ("float6_e2m3fn", "int32_data", 6),
    28: ("float6_e3m2fn", "int32_data", 6),
}
_TYPED_FIELDS = {"float_data": "u4", "double_data": "u8", "int32_data": "i4", "int64_data": "i8", "uint64_data": "u8"}

DTYPES = {number: dtypes.from_name(name) for number, (name, _, _) in _TYPES.items()}
BULK_FIELDS = frozenset(("raw_data", *_TYPED_FIELDS))


def type_name(number: int) -> str:
    """What to call a type that is not in DTYPES."""
    return "string" if number == STRING else f"ONNX type {number}"


class TensorDecoder:
    """Checks each tensor of one file at once, and reads it only on demand."""

    def __init__(self, parsed: Parsed, folder: Path | None) -> None:
        self._parsed = parsed
        self._files = ExternalFiles(folder)
        self._firsts: dict[tuple[Place, DType, tuple[int, ...]], str] = {}
        self.locations: dict[str, None] = {}
        """The external files that were named so far, in order."""

    def decode(self, tensor: OnnxTensor | OnnxSparseTensor, name: str) -> tuple[StoredTensor, InputError | None]:
        """The tensor, and why its `read` would fail."""
        return self._dense(tensor, name) if isinstance(tensor, OnnxTensor) else self._sparse(tensor, name)

    def tied_to(self, tensor: OnnxTensor | OnnxSparseTensor, stored: StoredTensor) -> str | None:
        """The name of an earlier tensor that was given to this method and has the same external bytes."""
        size_bytes = stored.dtype.size_bytes(math.prod(stored.shape))
        if not (isinstance(tensor, OnnxTensor) and tensor.data_location == _EXTERNAL and size_bytes):
            return None
        first = self._firsts.setdefault((place_of(tensor, size_bytes), stored.dtype, stored.shape), stored.name)
        return None if first == stored.name else first

    def _dense(self, tensor: OnnxTensor, name: str) -> tuple[StoredTensor, InputError | None]:
        dtype, (_, field, bits) = DTYPES[tensor.data_type], _TYPES[tensor.data_type]
        shape = checked_shape(tensor.dims, dtype)
        count = math.prod(shape)
        runs = self._parsed.runs(tensor, "raw_data")
        raw_bytes = runs[-1].elements if runs else len(tensor.raw_data)
        obstacle = None
        read: Callable[[], Array]
        if tensor.data_location == _EXTERNAL:
            place = place_of(tensor, dtypes.packed(dtype, bits).size_bytes(count))
            self.locations[place.location] = None
            obstacle, read = self._files.obstacle(place), functools.partial(self._files.read, place)
        elif raw_bytes:
            _check_count(raw_bytes, dtypes.packed(dtype, bits).size_bytes(count), "bytes of data", dtype, shape)
            read = functools.partial(self._raw, tensor)
        else:
            bits = 0 if 8 % (bits or 8) else bits  # A typed field packs only what divides a byte.
            entry_bytes = min(dtype.width_bytes, np.dtype(_TYPED_FIELDS[field]).itemsize)
            entries = dtypes.packed(dtype, bits).size_bytes(count) // entry_bytes
            _check_count(self._parsed.count(tensor, field), entries, "values", dtype, shape)
            read = functools.partial(self._typed, tensor, field, entry_bytes)
        values = read if bits else _viewed(read, dtype, shape)
        return StoredTensor(name, dtypes.packed(dtype, bits), shape, loading(values)), obstacle

    def _raw(self, tensor: OnnxTensor) -> Array:
        runs = self._parsed.runs(tensor, "raw_data")
        return runs[-1].payload() if runs else np.frombuffer(tensor.raw_data, np.uint8)

    def _typed(self, tensor: OnnxTensor, field: str, entry_bytes: int) -> Array:
        try:
            numbers = self._parsed.numbers(tensor, field, _TYPED_FIELDS[field])
        except DecodeError:
            raise InputError(Reason.INVALID_FILE, f"a tensor's {field} is damaged.") from None
        return np.ascontiguousarray(numbers, f"u{entry_bytes}").view(np.uint8)

    def _sparse(self, tensor: OnnxSparseTensor, name: str) -> tuple[StoredTensor, InputError | None]:
        if DTYPES.get(tensor.indices.data_type) is not dtypes.from_name("int64"):
            raise InputError(Reason.INVALID_FILE, "its sparse indices are not int64.")
        values, obstacle = self._dense(tensor.values, name)
        indices, other_obstacle = self._dense(tensor.indices, name)
        shape = checked_shape(tensor.dims, values.dtype)
        if (
            values.dtype.has_blocks
            or len(values.shape) != 1
            or indices.shape not in (values.shape, (*values.shape, len(shape)))
        ):
            raise InputError(
                Reason.INVALID_FILE,
                f"its sparse {values.dtype.name} values of shape {values.shape} don't go with indices of shape "
                f"{indices.shape}.",
            )

        def read() -> Array:
            where = indices.read()
            if ((where < 0) | (where >= (math.prod(shape) if where.ndim == 1 else shape))).any():
                raise InputError(Reason.INVALID_FILE, f"a sparse tensor has an index outside its shape {shape}.")
            dense = np.zeros(shape, values.dtype.numpy)
            dense.reshape(-1)[where if where.ndim == 1 else np.ravel_multi_index(tuple(where.T), shape)] = values.read()
            return dense

        return StoredTensor(name, values.dtype, shape, loading(read)), obstacle or other_obstacle


def _viewed(read: Callable[[], Array], dtype: DType, shape: tuple[int, ...]) -> Callable[[], Array]:
    return lambda: read().view(dtype.numpy).reshape(shape)


def _check_count(found: int, expected: int, counts: str, dtype: DType, shape: tuple[int, ...]) -> None:
    if found != expected:
        raise InputError(
            Reason.INVALID_FILE, f"found {found} {counts}, but {dtype.name} of shape {shape} needs {expected}."
        )
