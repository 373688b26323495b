"""Parses and packs the start of a GGUF file: its metadata, and the list of its tensors.

The `gguf` package's reader trusts every count, and makes an array of each token, which takes seconds. Here a value
stays the bytes that the file has, so a vocabulary costs one quick pass and is copied exactly.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.tensors.spec import Shape
from restride.tensors.views import round_up
from restride.values import ggml

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
PLAIN_TYPES = {
    "float32": 0,
    "float16": 1,
    "int8": 24,
    "int16": 25,
    "int32": 26,
    "int64": 27,
    "float64": 28,
    "bfloat16": 30,
}
"""ggml's numbers for the types that have no blocks."""

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64 = range(4, 12)
_NUMBERS = {code: struct.Struct(f"<{letter}") for code, letter in enumerate("BbHhIif?..Qqd") if letter != "."}
_DTYPE_NAMES = {code: name for name, code in PLAIN_TYPES.items()}
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT_BYTES = 32
_LEAST_ENTRY_BYTES = 13
_MOST_NESTING = 8

Metadata = Mapping[str, bytes]
"""Each value as a file holds it, beginning with its type."""


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    """In NumPy's order. With a format, a row is counted in bytes."""
    format: str
    offset_bytes: int
    """From the start of the data."""

    @property
    def size_bytes(self) -> int:
        return self.dtype.size_bytes(math.prod(self.shape))

    @property
    def value_shape(self) -> Shape:
        return ggml.value_shape(self.format, self.shape) if self.format else self.shape


class Header(NamedTuple):
    metadata: Metadata
    entries: Sequence[Entry]
    data_start: int


def parse_header(data: memoryview) -> Header:
    """Takes the whole file, and checks that each tensor has a place of its own in it."""
    cursor = _Cursor(data)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise InputError(Reason.INVALID_FILE, "expected a GGUF file, but it does not begin with the letters GGUF.")
    _check_version(cursor.number(UINT32))
    tensor_count, key_count = cursor.count("tensors", _LEAST_ENTRY_BYTES), cursor.count("keys", _LEAST_ENTRY_BYTES)
    limits.TENSORS.check(tensor_count)
    limits.TENSORS._replace(counts="keys").check(key_count)
    metadata: dict[str, bytes] = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise _damaged(f"it has the key {sanitize(key)} twice")
        start = cursor.position
        with error_context(key):
            cursor.skip_values(cursor.number(UINT32), 1)
        metadata[key] = bytes(data[start : cursor.position])
    entries = [_entry(cursor) for _ in range(tensor_count)]
    alignment_bytes = alignment_of(metadata)
    data_start = round_up(cursor.position, alignment_bytes)
    _check_places(entries, alignment_bytes, max(len(data) - data_start, 0))
    return Header(metadata, entries, data_start)


def pack_header(metadata: Metadata, entries: Sequence[Entry] = ()) -> bytes:
    """Without the padding that follows it."""
    parts = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(entries), len(metadata))]
    for key, value in metadata.items():
        parts += [_packed_text(key), value]
    for entry in entries:
        code = ggml.ggml_type(entry.format) if entry.format else PLAIN_TYPES[entry.dtype.name]
        sizes = entry.value_shape[::-1]
        parts += [
            _packed_text(entry.name),
            struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, code, entry.offset_bytes),
        ]
    return b"".join(parts)


def packed(type: int, value: Any) -> bytes:
    """A value of the metadata. A list is an array of that type."""
    pack = _packed_text if type == STRING else _NUMBERS[type].pack
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, type, len(value)) + b"".join(map(pack, value))
    return struct.pack("<I", type) + pack(value)


def scalar(metadata: Metadata, key: str) -> Any:
    """A number or a text. None if the key is missing or holds an array."""
    if key not in metadata:
        return None
    cursor = _Cursor(memoryview(metadata[key]))
    if (type := cursor.number(UINT32)) == STRING:
        return str(cursor.take(cursor.number(UINT64)), "utf-8", "replace")
    return None if type == ARRAY else cursor.number(type)


def alignment_of(metadata: Metadata) -> int:
    alignment = scalar(metadata, ALIGNMENT_KEY) if ALIGNMENT_KEY in metadata else _DEFAULT_ALIGNMENT_BYTES
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise InputError(Reason.INVALID_ALIGNMENT, f"{ALIGNMENT_KEY} is {sanitize(alignment)}. Expected a power of 2.")
    limits.ALIGNMENT_BYTES.check(alignment)
    return alignment


def _packed_text(text: str) -> bytes:
    raw = text.encode()
    return len(raw).to_bytes(8, "little") + raw


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._data, self._file_bytes = data[: limits.HEADER_BYTES.most], len(data)
        self.position = 0

    def take(self, size_bytes: int) -> memoryview:
        start, self.position = self.position, self.position + size_bytes
        if self.position > self._file_bytes:
            raise _cut(f"its header needs {self.position} bytes or more, but the file has {self._file_bytes}")
        limits.HEADER_BYTES.check(self.position)
        return self._data[start : self.position]

    def number(self, type: int) -> Any:
        return _NUMBERS[type].unpack(self.take(_NUMBERS[type].size))[0]

    def count(self, things: str, least_bytes: int) -> int:
        count: int = self.number(UINT64)
        if count * least_bytes > self._file_bytes - self.position:
            raise _cut(f"it counts {count} {things}, which a file of {self._file_bytes} bytes cannot hold")
        limits.HEADER_BYTES.check(count * least_bytes)
        return count

    def name(self) -> str:
        limits.NAME_LENGTH.check(length := self.count("bytes in a name", 1))
        try:
            return str(self.take(length), "utf-8")
        except UnicodeDecodeError:
            raise _damaged(f"the name that ends at byte {self.position} is not UTF-8") from None

    def skip_values(self, type: int, count: int, depth: int = 0) -> None:
        if type in _NUMBERS:
            self.take(count * _NUMBERS[type].size)
        elif type == STRING:
            data, position, unpack = self._data, self.position, _NUMBERS[UINT64].unpack_from
            try:
                for _ in range(count):
                    position += 8 + unpack(data, position)[0]
            except (struct.error, OverflowError):
                position += 8
            self.take(position - self.position)
        elif type != ARRAY:
            raise _damaged(f"a value has the unknown type {type}")
        elif depth == _MOST_NESTING:
            raise _damaged(f"its arrays are nested more than {_MOST_NESTING} deep")
        else:
            for _ in range(count):
                self.skip_values(self.number(UINT32), self.count("items in an array", 1), depth + 1)


def _check_version(version: int) -> None:
    if version in (known << 24 for known in _VERSIONS):
        raise InputError(
            Reason.INVALID_FILE,
            "this GGUF file is big-endian, and Restride reads only little-endian ones. Convert it with the gguf "
            "package's gguf-convert-endian.",
        )
    if version not in _VERSIONS:
        reason = Reason.NEWER_FORMAT if version > _VERSIONS[-1] else Reason.INVALID_FILE
        raise InputError(reason, f"the file has GGUF version {version}, but Restride reads versions 2 and 3.")


def _entry(cursor: _Cursor) -> Entry:
    with error_context(name := cursor.name()):
        limits.RANK.check(rank := cursor.number(UINT32))
        *sizes, code, offset_bytes = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
        if format := ggml.format_of(code):
            _, block_values, block_bytes = ggml.block_type(format)
            if not sizes or sizes[0] % block_values:
                raise _damaged(f"the shape is {tuple(sizes[::-1])}, but a row of {format} is blocks of {block_values}")
            sizes[0] = sizes[0] // block_values * block_bytes
        elif code not in _DTYPE_NAMES:
            raise InputError(Reason.UNSUPPORTED_DTYPE, f"it has ggml's type {code}, which Restride does not know.")
        dtype = dtypes.from_name(_DTYPE_NAMES.get(code, "uint8"))
        limits.checked_count(sizes, dtype.width_bytes)
    return Entry(name, dtype, tuple(sizes[::-1]), format, offset_bytes)


def _check_places(entries: Sequence[Entry], alignment_bytes: int, data_bytes: int) -> None:
    for entry in entries:
        if entry.offset_bytes % alignment_bytes:
            raise _damaged(f"{sanitize(entry.name)} does not start on a multiple of {alignment_bytes} bytes")
        if (end := entry.offset_bytes + entry.size_bytes) > data_bytes:
            raise _cut(f"{sanitize(entry.name)} ends at byte {end} of its data, which has only {data_bytes}")
    in_order = sorted((entry for entry in entries if entry.size_bytes), key=lambda entry: entry.offset_bytes)
    for first, second in pairwise(in_order):
        if first.offset_bytes + first.size_bytes > second.offset_bytes:
            raise _damaged(f"{sanitize(first.name)} and {sanitize(second.name)} overlap")


def _damaged(cause: str) -> InputError:
    return InputError(Reason.INVALID_FILE, f"the GGUF file is damaged: {cause}.")


def _cut(cause: str) -> InputError:
    return InputError(
        Reason.TRUNCATED_FILE, f"the GGUF file is truncated or damaged: {cause}. Download or copy it again."
    )
