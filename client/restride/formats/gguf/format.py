"""Reads a GGUF file, or the parts of a split one, and writes one."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.listing import GGUF_PART
from restride.formats.gguf import header
from restride.formats.gguf.header import Entry, Header
from restride.formats.gguf.metadata import carried
from restride.formats.safetensors.format import write_entries
from restride.formats.source import Contents, Opening, Source, StoredTensor, loading
from restride.io.appending import write_at_start
from restride.io.atomic import replacing
from restride.io.memory_map import map_read_only, open_weights
from restride.mapping.interfaces import Fill
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.views import round_up
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.values import ggml, table

_MOST_NAME_BYTES = 63
_MOST_AXES = 4


def read(path: Path, opening: Opening) -> Source:
    parts = list(_open_parts(path))
    tensors = [
        StoredTensor(entry.name, entry.dtype, entry.shape, loading(partial(_bits, entry, data)), format=entry.format)
        for parsed, data in parts
        for entry in parsed.entries
    ]
    metadata = parts[0][0].metadata
    if len(parts) > 1 and (stated := header.scalar(metadata, "split.tensors.count")) != len(tensors):
        raise InputError(
            Reason.SHARDS_MISMATCH,
            f"{sanitize(path)}: the model has {sanitize(stated)} tensors, but its parts hold {len(tensors)}. Get all "
            "the parts again.",
        )
    if not tensors:
        raise InputError(Reason.NOT_A_MODEL, f"{sanitize(path)}: the GGUF file holds no tensors.")
    return Source(tensors, metadata=carried(metadata))


def files(path: Path) -> list[Path]:
    return _part_paths(path, _open(path)[0])


def whole_header(path: Path) -> Header:
    """The first part's, with the entries of all."""
    headers = [parsed for parsed, _ in _open_parts(path)]
    return headers[0]._replace(entries=[entry for parsed in headers for entry in parsed.entries])


def _open_parts(path: Path) -> Iterator[tuple[Header, Array]]:
    """The header and the data of each file of a model. The first has the metadata."""
    first = _open(path)
    paths = _part_paths(path, first[0])
    yield first
    for number, other in enumerate(paths[1:], 1):
        if not os.path.lexists(other):
            raise InputError(
                Reason.MISSING_SHARD,
                f"{sanitize(path)}: the model has {len(paths)} parts, but {sanitize(other.name)} is missing.",
                "NOT_FOUND",
            )
        part = _open(other)
        if _place(part[0]) != (number, len(paths)):
            raise InputError(
                Reason.SHARDS_MISMATCH, f"{sanitize(other)}: it is not part {number + 1} of {len(paths)} as named."
            )
        yield part


def _open(path: Path) -> tuple[Header, Array]:
    with open_weights(path) as file:
        data = map_read_only(file)
        parsed = header.parse_header(data.data)
    return parsed, data[parsed.data_start :]


def _bits(entry: Entry, data: Array) -> Array:
    return np.ndarray(entry.shape, entry.dtype.carrier, data[entry.offset_bytes :])


def _place(parsed: Header) -> tuple[object, object]:
    """Which part a file is, from 0, and of how many. A file that was merged from parts counts 0."""
    return header.scalar(parsed.metadata, "split.no") or 0, header.scalar(parsed.metadata, "split.count") or 1


def _part_paths(path: Path, parsed: Header) -> list[Path]:
    number, count = _place(parsed)
    if count == 1:
        return [path]
    named = GGUF_PART.fullmatch(path.name)
    if named and (number, count) == (0, int(named["count"])) and int(named["number"]) == 1:
        others = range(2, int(named["count"]) + 1)
        return [path, *(path.with_name(f"{named['stem']}-{other:05}-of-{named['count']}.gguf") for other in others)]
    raise InputError(
        Reason.PARTIAL_CHECKPOINT,
        f"{sanitize(path)}: this is one of the {sanitize(count)} parts of a split model. Keep all in one folder under "
        "their own names, and name the first, which has -00001-of- in its name.",
    )


def check(manifest: Manifest, contents: Contents) -> None:
    for entry in manifest.tensors:
        with error_context(entry.name):
            _check_entry(entry)


def _check_entry(entry: ManifestEntry) -> None:
    dtype = dtypes.of_message(entry)
    if table.is_gguf_type(entry.format):
        ggml.value_shape(entry.format, tuple(entry.shape))
    elif entry.format or entry.HasField("quantization"):
        raise InputError(
            Reason.INVALID_QUANTIZATION,
            f"it is quantized as {sanitize(entry.format) or 'integers with a scale'}, which a GGUF file cannot hold. "
            "Quantize to q8_0 or q4_0, or dequantize.",
        )
    elif dtype.name not in header.PLAIN_TYPES:
        raise InputError(
            Reason.UNSUPPORTED_DTYPE,
            f"its dtype is {dtype.name}, but GGUF has only {', '.join(header.PLAIN_TYPES)}. If the model is quantized, "
            "dequantize it. Otherwise cast or drop this tensor with a rule.",
        )
    if len(entry.shape) > _MOST_AXES:
        raise InputError(
            Reason.LIMIT_EXCEEDED,
            f"it has {len(entry.shape)} axes, but ggml takes at most {_MOST_AXES}. Merge some with a rule.",
        )
    if len(entry.name.encode()) > _MOST_NAME_BYTES or "\0" in entry.name:
        raise InputError(
            Reason.LIMIT_EXCEEDED,
            f"ggml takes a name of at most {_MOST_NAME_BYTES} bytes, none of them 0. Rename it in the recipe.",
        )


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(header.MAGIC)) == header.MAGIC


def write(path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
    alignment_bytes = header.alignment_of(contents.gguf_metadata)
    entries, data_bytes = [], 0
    for tensor in manifest.tensors:
        entries.append(Entry(tensor.name, dtypes.of_message(tensor), tuple(tensor.shape), tensor.format, data_bytes))
        data_bytes += round_up(tensor.size_bytes, alignment_bytes)
    start = header.pack_header(contents.gguf_metadata, entries)
    start = start.ljust(round_up(len(start), alignment_bytes), b"\0")
    offsets_bytes = {index: entry.offset_bytes for index, entry in enumerate(entries)}
    with replacing(path) as file:
        write_at_start(file.fileno(), start)
        write_entries(file, len(start), manifest, offsets_bytes, data_bytes, fill)
