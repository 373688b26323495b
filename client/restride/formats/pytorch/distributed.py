"""Reads a folder that `torch.distributed.checkpoint` wrote, or Megatron in its format `torch_dist`.

`.metadata` is a pickle that lists each tensor's chunks, and where in the `.distcp` files each lies. Without
collectives, each rank writes its own, as `__RANK.metadata`. A chunk is a whole archive of `torch.save`, whose pickle
has its strides. Only its first kilobyte is needed for that, and is the same for all chunks of one shape.
"""

import io
import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.listing import RANK_METADATA
from restride.formats.pytorch.chunks import Chunk, chunked_tensor, saved_by
from restride.formats.pytorch.loading import (
    MEMBER_HEADER,
    Saved,
    attribute,
    counts,
    dtype_name,
    parsing,
    resolved,
    saved_object,
    strided,
    text,
)
from restride.formats.pytorch.nesting import holds_tensors, is_optimizer, model_tensors
from restride.formats.pytorch.unpickling import Key, Opaque
from restride.formats.safetensors.header import LENGTH_BYTES, Header, parse_header
from restride.formats.source import Opening, Source
from restride.io.atomic import is_inner_name
from restride.io.memory_map import reading
from restride.io.ranges import each_read, open_ranges
from restride.mapping.interfaces import Reader
from restride.mapping.pieces import Region
from restride.reasons import Reason
from restride.tensors.spec import Shape

_METADATA_BYTES = limits.Limit("metadata_bytes", 1 << 30, "bytes in a checkpoint's metadata")
_HEAD_BYTES = (1 << 10, 1 << 16)
_STORAGE_HEADER = re.compile(rb"PK\x03\x04.{26}[^/]{1,255}/data/0", re.DOTALL)
_BIG_ENDIAN = re.compile(rb"/byteorderFB..Z*big", re.DOTALL)
# torchtitan saves these beside the model's own names. Megatron saves no nesting, so it has only their prefixes.
_TRAINING = re.compile(r"optim(izer)?s?|lr_schedulers?|dataloader|train_state")
_MEGATRON_TRAINING = re.compile(r"(chained_\d+\.)*optimizer(?=\.)")


class _Place(NamedTuple):
    file: str
    offset_bytes: int
    size_bytes: int
    transforms: Any


class Table(NamedTuple):
    """What the metadata says, by flat names."""

    entries: dict[str, Saved | None]
    """The `state` of a tensor is its flat name. None stands for any other value."""
    chunks: dict[str, list[tuple[Region, _Place | None]]]
    paths: dict[str, list[str]]
    """Where an entry lay in the nested dicts that were saved."""
    ends_bytes: dict[str, int]
    """By the name of a file."""


def read(path: Path, opening: Opening) -> Source:
    table = Table({}, {}, {}, {})
    for file in each_read(open_ranges, _metadata_files(path)):
        with error_context(file.path):
            _METADATA_BYTES.check(file.size_bytes)
            add_metadata(table, file.read([(0, file.size_bytes)])[0].tobytes())
    with error_context(path.parent):
        found, left_out = _chosen(table, opening.key)
        wanted = {name: table.chunks[saved.state] for name, saved in found}
        for name, chunks in wanted.items():
            with error_context(name):
                _check_places(chunks)
        names = sorted({place.file for chunks in wanted.values() for _, place in chunks if place})
    with saved_by(len({name.rpartition("_")[0] for name in table.ends_bytes})):
        opened = each_read(lambda name: _DataFile(path.parent / name, table.ends_bytes[name]), names)
    data_files, tensors = dict(zip(names, opened, strict=True)), []
    with error_context(path.parent):
        for name, saved in found:
            with error_context(name):
                stored = (data_files[place.file].chunk(saved, at, place) for at, place in wanted[name] if place)
                tensors.append(chunked_tensor(name, saved.dtype, saved.shape, stored))
    for data_file in opened:
        data_file.check_apart()
    return Source(tensors, metadata={"format": "pt"}, left_out=left_out, is_of_ranks=True)


def files(path: Path) -> list[Path]:
    with reading(path.parent):
        return [file for file in path.parent.iterdir() if file.name.endswith((".distcp", ".metadata"))]


def _metadata_files(path: Path) -> list[Path]:
    if not RANK_METADATA.fullmatch(path.name):
        return [path]
    ranks = {int(found[1]) for file in files(path) if (found := re.match(r"__(\d+)[._]", file.name))}
    return [path.parent / f"__{rank}.metadata" for rank in range(len(ranks))]


def add_metadata(table: Table, content: bytes) -> None:
    with parsing():
        metadata, places = saved_object(io.BytesIO(content)).state, {}
        for index, stored in metadata["storage_data"].items():
            span, name = counts((stored.state["offset"], stored.state["length"])), text(stored.state["relative_path"])
            table.ends_bytes[name] = max(table.ends_bytes.get(name, 0), sum(span))
            place = _Place(name, span[0], span[1], stored.state.get("transform_descriptors"))
            places[text(index.state["fqn"]), counts(index.state.get("offset") or ())] = place
        paths, listed = metadata.get("planner_data") or {}, 0
        for name, entry in metadata["state_dict_metadata"].items():
            if keys := paths.get(text(name)):
                limits.RANK.check(len(keys))
                table.paths[name] = [text(str(Key(key))) for key in keys]
            if entry.name.endswith(".BytesStorageMetadata"):
                table.entries.setdefault(name, None)
                continue
            properties = attribute(entry, "properties").state
            dtype = dtype_name(properties["dtype"] if isinstance(properties, dict) else properties[0])
            own = Saved(dtype, counts(attribute(entry, "size")), state=name)
            first = table.entries.setdefault(name, own)
            if first is None or (first.dtype_name, first.shape) != (dtype, own.shape):
                raise InputError(
                    Reason.SHARDS_MISMATCH, f"{sanitize(name)} has another shape or dtype on an earlier rank."
                )
            if (listed := listed + len(attribute(entry, "chunks"))) > len(content):
                raise ValueError("it repeats its lists of chunks")
            chunks = table.chunks.setdefault(name, [])
            for chunk in attribute(entry, "chunks"):
                region = Region(counts(chunk.state["offsets"]), counts(chunk.state["sizes"]))
                if 0 not in region.shape:
                    chunks.append((region, places.get((name, region.start))))


def _chosen(table: Table, key: str | None) -> tuple[list[tuple[str, Saved]], list[str]]:
    """Searches the nested dicts that were saved, as in a PyTorch file."""
    root: dict[str, Any] = {}
    for name, entry in table.entries.items():
        prefix = None if table.paths else _MEGATRON_TRAINING.match(name)
        *outer, last = table.paths.get(name) or (["optimizer", name.removeprefix("optimizer.")] if prefix else [name])
        holder = root
        for step in outer:
            holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder
        if not isinstance(holder, dict) or last in holder:
            raise InputError(Reason.DUPLICATE_NAME, f"{sanitize(name)} has the same place as another entry.")
        holder[last] = entry
    if key is not None:
        return model_tensors(root, key)
    # torch's tutorials save one object, "app", which holds the model and its optimizer.
    beside = [name for name in root if name != "app"]
    is_app = isinstance(root.get("app"), dict) and not holds_tensors([root[name] for name in beside])
    root, beside = (root["app"], beside) if is_app else (root, [])
    kept = {name: value for name, value in root.items() if not _is_training(name, value)}
    found, left_out = model_tensors(kept, None)
    return found, beside + [name for name in root if name not in kept] + left_out


def _is_training(name: str, value: object) -> bool:
    return isinstance(value, dict) and (is_optimizer(value) or _TRAINING.fullmatch(name) is not None)


def _check_places(chunks: list[tuple[Region, _Place | None]]) -> None:
    for region, place in chunks:
        if place is None:
            raise InputError(Reason.MISSING_SHARD, f"the metadata names no file for its chunk at {region.start}.")
        if not _is_inner_name(place.file):
            raise InputError(Reason.INVALID_FILE, f"its chunk is in {sanitize(place.file)}, outside this folder.")
        if place.transforms:
            with parsing():
                transform = sanitize(text(place.transforms[0]))
            raise InputError(
                Reason.INVALID_FILE,
                f"its chunk in {sanitize(place.file)} went through the transform {transform}, which Restride cannot "
                "undo. Save the checkpoint without extensions.",
            )


_is_inner_name = lru_cache(maxsize=4096)(is_inner_name)


class _DataFile:
    def __init__(self, path: Path, end_bytes: int) -> None:
        self._file = open_ranges(path)
        self._spans: list[tuple[int, int, str]] = []
        self._header = lru_cache(maxsize=1)(self._read_header)
        if self._file.size_bytes < end_bytes:
            message = (
                f"the file is truncated: it has {self._file.size_bytes} bytes, but the metadata needs {end_bytes}."
            )
            raise InputError(Reason.TRUNCATED_FILE, f"{sanitize(path)}: {message}")

    def chunk(self, whole: Saved, region: Region, place: _Place) -> Chunk:
        size_bytes, path = math.prod(region.shape) * whole.dtype.width_bytes, self._file.path
        # An archive is longer than its tensor. With the safetensors serialization, all chunks name one header.
        if place.size_bytes == size_bytes:
            return Chunk(region, path, partial(self._open_safetensors, whole, region, place.offset_bytes), int)
        self._spans.append((place.offset_bytes, place.offset_bytes + place.size_bytes, whole.state))
        arguments = whole, region.shape, place
        return Chunk(region, path, partial(self._open, *arguments), partial(self._checksum, *arguments))

    def check_apart(self) -> None:
        for (_, end, first), (begin, _, second) in pairwise(sorted(self._spans)):
            if begin < end:
                message = f"the metadata gives byte {begin} to chunks of both {sanitize(first)} and {sanitize(second)}."
                raise InputError(Reason.INVALID_FILE, f"{sanitize(self._file.path)}: {message}")

    def _bytes(self, begin: int, size_bytes: int) -> bytes:
        return self._file.read([(begin, min(begin + size_bytes, self._file.size_bytes))])[0].tobytes()

    def _find(self, whole: Saved, shape: Shape, place: _Place) -> tuple[Saved, int]:
        """A chunk's tensor, and where its storage begins."""
        heads = (self._bytes(place.offset_bytes, min(most, place.size_bytes)) for most in _HEAD_BYTES)
        with parsing():
            if not (header := next(filter(None, map(_STORAGE_HEADER.search, heads)), None)):
                raise ValueError(f"no chunk begins at byte {place.offset_bytes}")
            saved, start, end = _parse_head(header.string[: header.end()], header.start())
        _check_agrees(saved.dtype_name, saved.shape, whole, shape)
        if end > place.size_bytes:
            message = f"its chunk is cut: it needs {end} bytes, but the metadata gives it {place.size_bytes}."
            raise InputError(Reason.TRUNCATED_FILE, message)
        return saved, place.offset_bytes + start

    def _open(self, whole: Saved, shape: Shape, place: _Place) -> Reader:
        saved, start = self._find(whole, shape, place)
        carrier = saved.dtype.carrier
        return resolved(saved, self._file.tensor(start + saved.offset * carrier.itemsize, carrier, *strided(saved)))

    def _checksum(self, whole: Saved, shape: Shape, place: _Place) -> int:
        saved, start = self._find(whole, shape, place)
        after = self._bytes(start + saved.end_bytes, 8)
        return int.from_bytes(after[4:], "little") if saved.fills_storage and after[:4] == b"PK\7\x08" else 0

    def _read_header(self, offset_bytes: int) -> tuple[Header, Mapping[str, Any]]:
        limits.HEADER_BYTES.check(length := int.from_bytes(self._bytes(offset_bytes, LENGTH_BYTES), "little"))
        header = parse_header(self._bytes(offset_bytes + LENGTH_BYTES, length))
        if offset_bytes + header.data_start + header.data_bytes > self._file.size_bytes:
            raise InputError(Reason.TRUNCATED_FILE, "the file is truncated: it is shorter than its header says.")
        return header, json.loads(header.metadata["DCP_SHARDING_INFO"])

    def _open_safetensors(self, whole: Saved, region: Region, offset_bytes: int) -> Reader:
        with parsing():
            header, starts = self._header(offset_bytes)
            entry = header.entries[whole.state]
            if tuple(starts[whole.state]["saved_offsets"]) != region.start:
                raise ValueError(f"the file lacks the chunk at {region.start}")
        _check_agrees(entry.dtype.name, entry.shape, whole, region.shape)
        return self._file.tensor(offset_bytes + header.data_start + entry.begin, entry.dtype.carrier, entry.shape)


@lru_cache(maxsize=256)
def _parse_head(head: bytes, header_offset: int) -> tuple[Saved, int, int]:
    """The tensor of an archive that begins so, and where its storage begins and ends."""
    signature, *lengths = MEMBER_HEADER.unpack_from(head)
    saved = saved_object(io.BytesIO(head[MEMBER_HEADER.size + sum(lengths) :]))
    if isinstance(saved, Opaque) or saved.kind or saved.state or saved.storage.key != "0" or _BIG_ENDIAN.search(head):
        raise InputError(Reason.UNSUPPORTED_TENSOR, "its chunk is no plain, dense, little-endian tensor.")
    start = header_offset + MEMBER_HEADER.size + sum(MEMBER_HEADER.unpack_from(head, header_offset)[1:])
    if signature != b"PK\3\4" or saved.end_bytes > saved.storage.size_bytes:
        raise ValueError("a chunk is no archive, or leaves its storage")
    return saved, start, start + saved.storage.size_bytes


def _check_agrees(found_dtype: str, found_shape: Shape, whole: Saved, shape: Shape) -> None:
    if (found_dtype, found_shape) != (whole.dtype_name, shape):
        raise InputError(
            Reason.INVALID_FILE,
            f"its chunk is {sanitize(found_dtype)} of shape {found_shape}, but the metadata says {whole.dtype_name} of "
            f"shape {shape}. The files may come from different saves.",
        )
