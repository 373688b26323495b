"""Decodes ONNX's tensors: raw, typed, external and sparse."""

import functools
import math
import os
from collections.abc import Callable
from contextvars import copy_context
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from restride.errors import InputError, sanitize
from restride.formats.model import checked_shape
from restride.formats.schemas.onnx_pb2 import OnnxSparseTensor, OnnxTensor
from restride.formats.source import StoredTensor, loading
from restride.formats.wire import Parsed
from restride.io.memory_map import map_read_only, open_weights
from restride.io.watching import watch_file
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


class Place(NamedTuple):
    location: str
    offset_bytes: int
    size_bytes: int


def place_of(tensor: OnnxTensor, size_bytes: int) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length")
    if not location or "\0" in location:
        raise InputError(Reason.INVALID_FILE, "its data is external, but it names no file.")
    # Windows' rules know both separators, so a file is refused alike everywhere.
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(os.path.normpath(location)).parts:
        raise _outside(location)
    if not (offset.isdecimal() and len(offset) < 20):
        raise InputError(
            Reason.INVALID_FILE, f"its external data has the offset {sanitize(offset)}. Expected a number."
        )
    if length not in (None, "0", str(size_bytes)):
        raise InputError(
            Reason.INVALID_FILE,
            f"its external data has the length {sanitize(length)}, but its shape needs {size_bytes} bytes.",
        )
    return Place(str(PurePosixPath(location)), int(offset), size_bytes)


def _outside(location: str) -> InputError:
    return InputError(
        Reason.EXTERNAL_DATA_OUTSIDE_FOLDER,
        f"its external data {sanitize(location)} leads out of the model's folder. Copy that file into the folder.",
    )


def _roots(folder: Path) -> list[Path]:
    """The folder, and for a snapshot in Hugging Face's cache the stores that its files are links into."""
    roots = [folder]
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            roots += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return roots


def _map(path: Path) -> Array:
    with open_weights(path) as file:
        return map_read_only(file)


class ExternalFiles:
    """The files beside one model. With no folder, as for a model's bytes, none is ever opened."""

    def __init__(self, folder: Path | None) -> None:
        self._roots = [] if folder is None else _roots(folder.resolve())
        self._found: dict[str, tuple[Path, int | None]] = {}
        # A process can have only so many mappings, and a model may have a file for each tensor. Other threads do the
        # reading, and the context lets them map files under this thread's watch.
        context = copy_context()
        self._map: Callable[[Path], Array] = functools.lru_cache(8)(lambda path: context.copy().run(_map, path))

    def obstacle(self, place: Place) -> InputError | None:
        """Why the values cannot be read, which need not stop a caller that wants the graph alone."""
        location, stop = sanitize(place.location), place.offset_bytes + place.size_bytes
        if not self._roots:
            return InputError(
                Reason.EXTERNAL_DATA_MISSING, f"its values are in {location}. Give the model's path, not its bytes."
            )
        _, size_bytes = self._find(place.location)
        if size_bytes is None:
            return InputError(
                Reason.EXTERNAL_DATA_MISSING, f"its values are in {location}, but the model's folder has no such file."
            )
        if size_bytes < stop:
            return InputError(
                Reason.TRUNCATED_FILE,
                f"its values end at byte {stop} of {location}, which has only {size_bytes} bytes.",
            )
        return None

    def read(self, place: Place) -> Array:
        if error := self.obstacle(place):
            raise error
        if not place.size_bytes:
            return np.empty(0, np.uint8)
        path, _ = self._find(place.location)
        return self._map(path)[place.offset_bytes : place.offset_bytes + place.size_bytes]

    def _find(self, location: str) -> tuple[Path, int | None]:
        if location not in self._found:
            path = Path(os.path.realpath(self._roots[0] / location))
            if not any(path.is_relative_to(root) for root in self._roots):
                raise _outside(location)
            self._found[location] = path, None
            if os.path.isfile(path):
                watch_file(path)
                self._found[location] = path, os.path.getsize(path)
        return self._found[location]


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
