"""The safetensors format: a little-endian u64 length, a JSON header of that length, then the data."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from restride import limits
from restride.bulk import pausing_gc, records
from restride.errors import InputError, prefixed, sanitize
from restride.io.memory_map import map_read_only, open_weights
from restride.io.ranges import S3File
from restride.io.s3 import S3Stream
from restride.mapping.interfaces import Reader
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import checked_spec

LENGTH_BYTES = 8
METADATA = "__metadata__"

_WHOLE = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PACKED = {"F4": ("float4_e2m1fn", 4), "F6_E2M3": ("float6_e2m3fn", 6), "F6_E3M2": ("float6_e3m2fn", 6)}
_TYPES = {spelling: dtypes.from_name(name) for spelling, name in _WHOLE.items()} | {
    spelling: dtypes.packed(dtypes.from_name(name), bits) for spelling, (name, bits) in _PACKED.items()
}
_SPELLINGS = {dtype: spelling for spelling, dtype in _TYPES.items()}
_USUAL_ENTRY = re.compile(
    r'"([^"]*)": ?(\{"dtype": ?"[^"]*", ?"shape": ?\[[0-9, ]*\]), ?"data_offsets": ?\[([0-9]+), ?([0-9]+)\]\}'
)


class Entry(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    begin: int
    """In bytes from the start of the data."""
    end: int

    def describes(self, found: "Entry") -> bool:
        """Whether both are the same tensor, wherever it lies. Restride 0.1 wrote torch's pairs of float4 as U8."""
        if self.dtype is _TYPES["F4"] and found.dtype is dtypes.UINT8 and self.shape:
            return (*self.shape[:-1], self.shape[-1] / 2) == (found.shape or (1,))
        return (self.dtype, self.shape) == (found.dtype, found.shape)


@dataclass(frozen=True, slots=True)
class Header:
    text: str
    entries: Mapping[str, Entry]
    """In the order of their data."""
    metadata: Mapping[str, str]
    data_start: int
    data_bytes: int


class File(NamedTuple):
    path: Path
    header: Header
    data: Array
    """All that follows the header, mapped. Empty if the file is on S3."""
    on_s3: S3File | None = None

    def open(self, entry: Entry) -> Reader:
        if self.on_s3 is None:
            return ArrayReader(self.bits(entry))
        spec = checked_spec(entry.dtype, entry.shape).addressable()
        return self.on_s3.tensor(self.header.data_start + entry.begin, spec.dtype.carrier, spec.shape)

    def bits(self, entry: Entry) -> Array:
        """A tensor in its dtype's carrier, which needs no import of ml_dtypes. For a dtype with blocks, its bytes."""
        stored = self.data[entry.begin : entry.end]
        return stored if entry.dtype.has_blocks else stored.view(entry.dtype.carrier).reshape(entry.shape)


MapFile = Callable[[BinaryIO, int], Array]
"""Maps a whole file, at an address that is a multiple of so many bytes."""


def open_file(path: Path, map_file: MapFile = map_read_only) -> File:
    with open_weights(path) as file:
        return read_file(file, path, map_file)


def read_file(file: BinaryIO, path: Path, map_file: MapFile) -> File:
    """The one way to open a safetensors file. Its data is as well aligned in memory as it is in the file."""
    header = _read_header(file)
    if isinstance(file, S3Stream):
        return File(path, header, np.empty(0, np.uint8), S3File(file.stored))
    return File(path, header, map_file(file, header.data_start & -header.data_start)[header.data_start :])


def entry_for(dtype: DType, shape: tuple[int, ...], begin: int) -> Entry:
    """How the format holds a tensor: as it is, or as U8 if it has no name for the type."""
    count = math.prod(shape)
    end = begin + dtype.size_bytes(count)
    if dtype in _SPELLINGS and count % dtype.block_elements == 0:
        return Entry(dtype, shape, begin, end)
    if dtype is dtypes.FLOAT4_PAIR:  # The format counts the values, and torch the pairs.
        return Entry(_TYPES["F4"], (*shape[:-1], 2 * math.prod(shape[-1:])), begin, end)
    if dtype.has_blocks:
        shape = (end - begin,)
    elif dtype.width_bytes > 1:
        shape = (*shape, dtype.width_bytes)
    return Entry(dtypes.UINT8, shape, begin, end)


def check_names(names: Container[str]) -> None:
    if METADATA in names:
        raise InputError(Reason.RESERVED_NAME, f"safetensors allows no tensor named {METADATA}. Rename it with a rule.")


def header_json(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    check_names(entries)
    fields: dict[str, object] = {METADATA: metadata}
    for name, (dtype, shape, begin, end) in entries.items():
        fields[name] = {"dtype": _SPELLINGS[dtype], "shape": shape, "data_offsets": (begin, end)}
    return json.dumps(fields, ensure_ascii=False, check_circular=False, separators=(",", ":")).encode()


def framed(header: bytes, data_start: int) -> bytes:
    """All that comes before the data: the length, the header, and spaces up to `data_start`."""
    length = data_start - LENGTH_BYTES
    return length.to_bytes(LENGTH_BYTES, "little") + header.ljust(length)


def _read_header(file: BinaryIO) -> Header:
    """The header of a file, checked against the file's size."""
    file_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(LENGTH_BYTES)
    if (length := int.from_bytes(start, "little")) >> 32:
        cause = "it does not start with a header's length"
        if start.startswith(b"PK"):
            cause = "it is a zip archive. For a PyTorch file, use convert or prepare, with reverse to go back"
        elif start.startswith(b"GGUF"):
            cause = (
                "it is a GGUF file, which has no manifest and no digests. Read it with convert or prepare, or compare "
                "it with another model by `restride diff`"
            )
        raise InputError(Reason.INVALID_FILE, f"this is not a safetensors file: {cause}.")
    limits.HEADER_BYTES.check(length)
    if file_bytes < LENGTH_BYTES + length:
        raise _truncated(file_bytes, f"its header alone needs {LENGTH_BYTES + length}")
    header = parse_header(file.read(length))
    expected_bytes = header.data_start + header.data_bytes
    if file_bytes < expected_bytes:
        raise _truncated(file_bytes, f"its header describes {expected_bytes}")
    if file_bytes > expected_bytes:
        raise InputError(
            Reason.INVALID_FILE, f"the file has {file_bytes} bytes, but its header describes {expected_bytes}."
        )
    return header


@pausing_gc()
def parse_header(raw: bytes) -> Header:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        if usual := _parse_usual(raw):
            return usual
    return _parse_any(raw)


def _parse_usual(raw: bytes) -> Header | None:
    """A shortcut for a sound header as writers lay it out: any metadata, and then the entries in their data's order.

    It parses each distinct dtype and shape once. Whatever makes it fail is left to `_parse_any` to explain.
    """
    text, metadata, start, at = raw.decode(), dict[str, str](), ["{"], 0
    if found := re.match(rf'\{{"{METADATA}": ?', text):
        metadata, at = json.JSONDecoder(object_pairs_hook=_unique_keys).raw_decode(text, found.end())
        metadata, start = metadata or {}, [",", ", "]
        for string in (*metadata, *metadata.values()):
            if not str.isascii(string):
                string.encode()
    cut = _USUAL_ENTRY.split(text[at:])
    names, descriptions, begins, ends = (cut[first::5] for first in range(1, 5))
    joined = "".join(names)
    is_listed = names and cut[0] in start and {*cut[5:-1:5]} <= {",", ", "} and cut[-1].rstrip(" ") == "}"
    if not is_listed or "\\" in joined or not joined.isprintable() or len(names) > limits.TENSORS.most:
        return None
    kinds = {}
    for description in set(descriptions):
        fields = json.loads(description + "}")
        if fields["dtype"] not in _TYPES:
            return None
        spec = checked_spec(_TYPES[fields["dtype"]], tuple(fields["shape"]))
        kinds[description] = spec.dtype, spec.shape, spec.size_bytes
    types, shapes, sizes_bytes = zip(*map(kinds.__getitem__, descriptions), strict=True)
    edges = [0, *accumulate(sizes_bytes)]
    entries = dict(zip(names, records(Entry, types, shapes, edges, edges[1:]), strict=True))
    is_contiguous = begins == ["0", *ends[:-1]] and ends == list(map(str, edges[1:]))
    if not is_contiguous or len(entries) < len(names) or METADATA in entries:
        return None
    return Header(text, entries, metadata, LENGTH_BYTES + len(raw), edges[-1])


def _parse_any(raw: bytes) -> Header:
    try:
        text = raw.decode()
        fields = json.loads(text, object_pairs_hook=_unique_keys)
        metadata = fields.pop(METADATA, None) or {}
        # Also refuses values that are no strings, and escapes that are no characters.
        "".join([*fields, *metadata, *metadata.values()]).encode()
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(Reason.INVALID_FILE, f"the safetensors header is malformed: {sanitize(error)}.") from None
    limits.TENSORS.check(len(fields))

    entries = []
    for name, description in fields.items():
        try:
            entries.append((name, _parse_entry(description)))
        except InputError as error:
            raise prefixed(name, error) from None
    entries.sort(key=lambda item: (item[1].begin, item[1].end))
    end = 0
    for name, entry in entries:
        if entry.begin != end:
            raise InputError(
                Reason.INVALID_FILE,
                f"{sanitize(name)}: its data starts at byte {entry.begin}, but the data before it ends at {end}.",
            )
        end = entry.end
    return Header(text, dict(entries), metadata, LENGTH_BYTES + len(raw), end)


def _truncated(file_bytes: int, expectation: str) -> InputError:
    return InputError(
        Reason.TRUNCATED_FILE, f"the file is truncated: it has {file_bytes} bytes, but {expectation}. Get it again."
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(Reason.INVALID_FILE, f"the safetensors header names {sanitize(name)} twice.")
    return fields


def _parse_entry(description: Any) -> Entry:
    try:
        spelling, shape, (begin, end) = description["dtype"], description["shape"], description["data_offsets"]
        counts = [*shape, begin, end]
        are_counts = set(map(type, counts)) == {int} and min(counts) >= 0
        is_valid = are_counts and type(spelling) is str and type(shape) is list
    except (KeyError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError(
            Reason.INVALID_FILE, f"expected a dtype, a shape and data_offsets, found {sanitize(description)}."
        )
    if spelling not in _TYPES:
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"dtype {sanitize(spelling)} is not one of {', '.join(_TYPES)}.")
    dtype = _TYPES[spelling]
    size_bytes = checked_spec(dtype, tuple(shape)).size_bytes
    if end - begin != size_bytes:
        raise InputError(
            Reason.INVALID_FILE,
            f"{spelling} of shape {tuple(shape)} takes {size_bytes} bytes, but it has {end - begin}.",
        )
    return Entry(dtype, tuple(shape), begin, end)
