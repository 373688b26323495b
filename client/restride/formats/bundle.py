"""Prepared files in both formats: where a manifest puts each tensor, and whether a file still agrees with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from restride import limits
from restride.errors import InputError, sanitize
from restride.formats import safetensors
from restride.formats.safetensors import Entry, Header
from restride.manifest import text as manifest_text
from restride.manifest.maps import from_manifest, stored_spec
from restride.mapping.tensor_map import TensorMap
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest, ManifestEntry

FORMATS = ("bundle", "safetensors")
MANIFEST_KEY = "restride"

_WIDEST_ELEMENT_BYTES = max(dtype.width_bytes for dtype in dtypes.ALL)
# Real digests compress less well than blank ones, by less than this for each.
_COMPRESSED_DIGEST_BYTES = 48


@dataclass(frozen=True, slots=True)
class Placement:
    entries: Mapping[str, Entry]
    """What the safetensors header lists."""
    offsets_bytes: Sequence[int]
    """Where each tensor of the manifest starts in the data."""
    data_bytes: int


@dataclass(frozen=True, slots=True)
class Frame:
    """The room for a header, which is set aside before the digests in it are known."""

    placement: Placement
    data_start: int
    compressed: bool

    def header(self, manifest: Manifest) -> bytes:
        """Also sets the manifest's own digest."""
        text = manifest_text.seal(manifest)
        text = manifest_text.to_compressed_text(manifest) if self.compressed else text
        return safetensors.framed(_header_json(manifest, self.placement, text), self.data_start)


class DataFile(NamedTuple):
    path: Path
    data: Array
    """All that follows its header."""


@dataclass(frozen=True, slots=True)
class Prepared:
    """A prepared file, or the shards of a model folder, mapped. The headers are checked, and the data not yet."""

    path: Path
    manifest: Manifest
    tensor_map: TensorMap
    files: Sequence[DataFile]
    homes: Sequence[int]
    """Which of the files holds each tensor of the manifest."""
    offsets_bytes: Sequence[int]
    """Where each tensor starts in its file's data."""

    def read(self, index: int) -> Array:
        """A tensor as the file holds it, if it matches its digest."""
        spec = self.tensor_map.outputs[index].spec.addressable()
        return np.ndarray(spec.shape, spec.dtype.numpy, self.checked_bytes(index))

    def checked_bytes(self, index: int) -> Array:
        """The bytes of one tensor, if they match its digest."""
        entry = self.manifest.tensors[index]
        path, data = self.files[self.homes[index]]
        stored = data[self.offsets_bytes[index] :][: entry.size_bytes]
        found = self.digest_of(stored)
        if found != entry.digest:
            raise InputError(
                Reason.DAMAGED_TENSOR,
                f"{sanitize(path)}: the tensor {sanitize(entry.name)} is damaged: its digest is {found}, "
                f"but the manifest says {sanitize(entry.digest)}.",
                "DATA_LOSS",
            )
        return stored

    def digest_of(self, stored: Array) -> str:
        return xxhash.xxh3_64_hexdigest(stored.data)

    def check_padding(self) -> None:
        if self.manifest.file.format != "bundle":  # Only buckets have gaps.
            return
        [(_, data)] = self.files
        for begin, end in self._gaps(len(data)):
            if data[begin:end].any():
                raise InputError(
                    Reason.DAMAGED_PADDING,
                    f"{sanitize(self.path)}: the file is damaged: bytes {begin} to {end} of its data should be zeros.",
                    "DATA_LOSS",
                )

    def _gaps(self, data_bytes: int) -> Iterator[tuple[int, int]]:
        spans = sorted(zip(self.offsets_bytes, (entry.size_bytes for entry in self.manifest.tensors), strict=True))
        end = 0
        for begin, size_bytes in [*spans, (data_bytes, 0)]:
            if begin > end:
                yield end, begin
            end = max(end, begin + size_bytes)


def bucket_name(index: int) -> str:
    return f"bucket.{index}"


def file_alignment_bytes(manifest: Manifest) -> int:
    """What the data, and each bucket in it, starts on a multiple of."""
    return max(manifest.alignment_bytes if manifest.file.format == "bundle" else 0, _WIDEST_ELEMENT_BYTES)


def place(manifest: Manifest) -> Placement:
    if manifest.file.format == "bundle":
        return _place_buckets(manifest)
    return _placed(manifest, named_entries(manifest.tensors))


def frame(manifest: Manifest) -> Frame:
    """Lays out the file, and blanks the manifest's digests."""
    manifest.file.digest = manifest_text.BLANK_DIGEST
    for entry in manifest.tensors:
        entry.digest = manifest_text.BLANK_DIGEST
    placement = place(manifest)
    alignment_bytes = file_alignment_bytes(manifest)
    for compressed in (False, True):
        text = manifest_text.to_compressed_text(manifest) if compressed else manifest_text.to_text(manifest)
        size_bytes = len(_header_json(manifest, placement, text))
        size_bytes += compressed * _COMPRESSED_DIGEST_BYTES * (len(manifest.tensors) + 1)
        data_start = round_up(safetensors.LENGTH_BYTES + size_bytes, alignment_bytes)
        if data_start - safetensors.LENGTH_BYTES <= limits.HEADER_BYTES.most:
            return Frame(placement, data_start, compressed)
    raise InputError(
        Reason.LIMIT_EXCEEDED,
        f"{len(manifest.tensors)} tensors at an alignment of {alignment_bytes} need a header of {data_start} bytes, "
        f"but safetensors allows {limits.HEADER_BYTES.most}.",
    )


def read_manifest(header: Header) -> tuple[Manifest, TensorMap, Placement]:
    """The manifest in a header and its map, if the rest of the header is what it calls for."""
    if MANIFEST_KEY not in header.metadata:
        raise InputError(
            Reason.NOT_PREPARED, "this safetensors file has no manifest. Make one with `restride prepare`."
        )
    manifest = manifest_text.from_text(header.metadata[MANIFEST_KEY])
    tensor_map = checked_map(manifest)
    placement = place(manifest)
    if placement.entries != header.entries:
        check_entries(placement.entries, header)
        placement = _placed(manifest, header.entries)
    check_metadata(manifest, header)
    return manifest, tensor_map, placement


def as_prepared(path: Path, header: Header, mapped: Array) -> Prepared:
    manifest, tensor_map, placement = read_manifest(header)
    check_header_padding(header)
    files, homes = [DataFile(path, mapped[header.data_start :])], [0] * len(manifest.tensors)
    return Prepared(path, manifest, tensor_map, files, homes, placement.offsets_bytes)


def check_entries(expected: Mapping[str, Entry], header: Header) -> None:
    """Order does not count: the safetensors library saves the same entries in an order of its own."""
    for name in sorted(expected.keys() | header.entries.keys()):
        if name not in expected or name not in header.entries or not expected[name].describes(header.entries[name]):
            raise InputError(
                Reason.DAMAGED_MANIFEST, f"the header is damaged: it and the manifest disagree on {sanitize(name)}."
            )


def check_metadata(manifest: Manifest, header: Header) -> None:
    if any(header.metadata.get(key) != value for key, value in manifest.file.metadata.items()):
        raise InputError(
            Reason.DAMAGED_MANIFEST, "the header is damaged: it and the manifest disagree on the metadata."
        )


def check_header_padding(header: Header) -> None:
    if not header.text.rstrip(" ").endswith("}"):
        raise InputError(Reason.DAMAGED_PADDING, "the header is damaged: only spaces should follow it.", "DATA_LOSS")


def round_up(size_bytes: int, alignment_bytes: int) -> int:
    return -(-size_bytes // alignment_bytes) * alignment_bytes


def _header_json(manifest: Manifest, placement: Placement, text: str) -> bytes:
    metadata = {**dict(sorted(manifest.file.metadata.items())), MANIFEST_KEY: text}
    return safetensors.header_json(placement.entries, metadata)


def _place_buckets(manifest: Manifest) -> Placement:
    alignment_bytes = file_alignment_bytes(manifest)
    buckets, end = [], 0
    for bucket in manifest.buckets:
        buckets.append(safetensors.entry_for(dtypes.UINT8, 0, (round_up(bucket.size_bytes, alignment_bytes),), end))
        end = buckets[-1].end
    return _placed(manifest, {bucket_name(index): bucket for index, bucket in enumerate(buckets)})


def named_entries(tensors: Iterable[ManifestEntry]) -> dict[str, Entry]:
    """One entry per name. Widest elements first, which aligns every element with no gap."""
    specs = [(entry.name, stored_spec(entry)) for entry in tensors]
    entries, end = {}, 0
    for name, spec in sorted(specs, key=lambda item: -item[1].dtype.width_bytes):
        entries[name] = placed = safetensors.entry_for(spec.dtype, spec.packed_bits, spec.shape, end)
        end = placed.end
    return entries


def _placed(manifest: Manifest, entries: Mapping[str, Entry]) -> Placement:
    if manifest.file.format == "bundle":
        starts = [entries[bucket_name(index)].begin for index in range(len(entries))]
        offsets_bytes = [starts[entry.bucket] + entry.offset_bytes for entry in manifest.tensors]
    else:
        offsets_bytes = [entries[entry.name].begin for entry in manifest.tensors]
    return Placement(entries, offsets_bytes, max((entry.end for entry in entries.values()), default=0))


def checked_map(manifest: Manifest) -> TensorMap:
    """The digest finds accidents. This finds the faults of another writer, before they become wild views."""
    file = manifest.file
    if file.format not in FORMATS:
        raise InputError(Reason.DAMAGED_MANIFEST, "the manifest has no valid format.")
    try:
        tensor_map = from_manifest(manifest).tensor_map
    except InputError as error:
        if error.reason == Reason.LIMIT_EXCEEDED:
            raise
        raise InputError(Reason.DAMAGED_MANIFEST, f"the manifest contradicts itself. {error.message}") from None
    manifest_text.graph_of(manifest)
    if file.HasField("source_header"):
        _check_source_header(file.source_header, tensor_map)
    return tensor_map


def _check_source_header(text: str, tensor_map: TensorMap) -> None:
    entries = safetensors.parse_header(text.encode()).entries
    listed = {name: (entry.dtype, entry.packed_bits, entry.shape) for name, entry in entries.items()}
    if listed != {name: (spec.dtype, spec.packed_bits, spec.shape) for name, spec, *_ in tensor_map.inputs}:
        raise InputError(Reason.DAMAGED_MANIFEST, "the manifest's tensors are not those of the source's header in it.")
