"""Opens what Restride wrote, one file or the shards of a folder, and checks that it still agrees with its manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.index import Index, is_index, read_index
from restride.formats.safetensors import bundle
from restride.formats.safetensors.bundle import MANIFEST_KEY
from restride.formats.safetensors.header import Entry, File, Header, MapFile, open_file, parse_header
from restride.formats.source import Source, StoredTensor, described_source
from restride.io.memory_map import map_read_only
from restride.manifest import text as manifest_text
from restride.manifest.entries import stored_ties
from restride.manifest.read import read_manifest
from restride.mapping.interfaces import Reader
from restride.mapping.tensor_map import TensorMap
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest


@dataclass(frozen=True, slots=True)
class Prepared:
    """Its files are mapped. Their headers are checked, and their data not yet."""

    path: Path
    manifest: Manifest
    tensor_map: TensorMap
    files: Sequence[File]
    homes: Sequence[int]
    """Which of the files holds each tensor of the manifest."""
    offsets_bytes: Sequence[int]
    """Where each tensor starts in its file's data."""
    checked: set[int] = field(default_factory=set, kw_only=True)
    """The tensors whose digests were right. A stack is opened again for each of its members."""

    def source(self) -> Source:
        entries, outputs = self.manifest.tensors, self.tensor_map.outputs
        tensors = [
            StoredTensor(
                name,
                spec.dtype,
                spec.shape,
                partial(self.open, index),
                entry.quantization if entry.HasField("quantization") else None,
                None if tied_to == index else outputs[tied_to].name,
            )
            for index, (entry, (name, spec, _), tied_to) in enumerate(
                zip(entries, outputs, stored_ties(self.manifest), strict=True)
            )
        ]
        return described_source(tensors, self.manifest, self.tensor_map)

    def open(self, index: int) -> Reader:
        """A tensor, if it matches its digest."""
        spec = self.tensor_map.outputs[index].spec.addressable()
        return ArrayReader(np.ndarray(spec.shape, spec.dtype.carrier, self.checked_bytes(index)))

    def checked_bytes(self, index: int) -> Array:
        """The bytes of one tensor, if they match its digest."""
        entry = self.manifest.tensors[index]
        path, _, data = self.files[self.homes[index]]
        stored = data[self.offsets_bytes[index] :][: entry.size_bytes]
        if index not in self.checked and (found := self.digest_of(stored)) != entry.digest:
            raise InputError(
                Reason.DAMAGED_TENSOR,
                f"{sanitize(path)}: the tensor {sanitize(entry.name)} is damaged: its digest is {found}, "
                f"but the manifest says {sanitize(entry.digest)}.",
                "DATA_LOSS",
            )
        self.checked.add(index)
        return stored

    def digest_of(self, stored: Array) -> str:
        return xxhash.xxh3_64_hexdigest(stored.data)

    def check_padding(self) -> None:
        if self.manifest.file.format != "bundle":  # Only buckets have gaps.
            return
        [(_, _, data)] = self.files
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


def open_prepared(path: Path) -> Prepared:
    """The prepared model at a path that `locate` gave."""
    return of_index(read_index(path)) if is_index(path) else of_file(open_file(path))


def has_manifest(metadata: Mapping[str, object]) -> bool:
    """Takes the metadata of a file or of an index."""
    return isinstance(metadata.get(MANIFEST_KEY), str)


def of_file(file: File) -> Prepared:
    header = file.header
    with error_context(file.path):
        manifest, tensor_map = _read(header.metadata, "safetensors file")
        placement = bundle.place(manifest)
        _check_header(header, manifest, placement.entries)
    if placement.entries != header.entries:
        placement = bundle.placed(manifest, header.entries)
    return Prepared(file.path, manifest, tensor_map, [file], [0] * len(manifest.tensors), placement.offsets_bytes)


def of_index(index: Index, map_file: MapFile = map_read_only) -> Prepared:
    with error_context(index.path):
        manifest, tensor_map = _read(index.metadata, "index")
        expected = bundle.named_entries(manifest.tensors)
        for name in sorted(expected.keys() ^ index.homes.keys()):
            raise InputError(
                Reason.DAMAGED_MANIFEST, f"the index is damaged: it and the manifest disagree on {sanitize(name)}."
            )
    wanted: dict[str, dict[str, Entry]] = {name: {} for name in index.files}
    for name, home in index.homes.items():
        wanted[home][name] = expected[name]
    files, places = list[File](), {}
    for home in index.files:
        file = open_file(index.shard(home), map_file)
        with error_context(file.path):
            _check_header(file.header, manifest, wanted[home])
        places.update({name: (len(files), entry.begin) for name, entry in file.header.entries.items()})
        files.append(file)
    homes, offsets_bytes = zip(*(places[entry.name] for entry in manifest.tensors), strict=True)
    return Prepared(index.path, manifest, tensor_map, files, homes, offsets_bytes)


def checked_map(manifest: Manifest) -> TensorMap:
    """The digest finds accidents. This finds the faults of another writer, before they become wild views."""
    file = manifest.file
    if file.format not in bundle.FORMATS:
        raise InputError(Reason.DAMAGED_MANIFEST, "the manifest has no valid format.")
    try:
        tensor_map = read_manifest(manifest).tensor_map
    except InputError as error:
        if error.reason == Reason.LIMIT_EXCEEDED:
            raise
        raise InputError(Reason.DAMAGED_MANIFEST, f"the manifest contradicts itself. {error.message}") from None
    manifest_text.graph_of(manifest)
    if file.HasField("source_header"):
        entries = parse_header(file.source_header.encode()).entries
        listed = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
        inputs = tensor_map.inputs[: len(manifest.sources)]
        if listed != {source.name: (source.spec.dtype, source.spec.shape) for source in inputs}:
            raise InputError(
                Reason.DAMAGED_MANIFEST, "the manifest's tensors are not those of the source's header in it."
            )
    return tensor_map


def _read(metadata: Mapping[str, str], holder: str) -> tuple[Manifest, TensorMap]:
    if not has_manifest(metadata):
        raise InputError(Reason.NOT_PREPARED, f"this {holder} has no manifest. Make one with `restride prepare`.")
    manifest = manifest_text.from_text(metadata[MANIFEST_KEY])
    return manifest, checked_map(manifest)


def _check_header(header: Header, manifest: Manifest, expected: Mapping[str, Entry]) -> None:
    """The order of the entries does not count: the safetensors library saves them again in an order of its own."""
    for name in sorted(expected.keys() | header.entries.keys()) if expected != header.entries else ():
        if name not in expected or name not in header.entries or not expected[name].describes(header.entries[name]):
            raise InputError(
                Reason.DAMAGED_MANIFEST, f"the header is damaged: it and the manifest disagree on {sanitize(name)}."
            )
    if any(header.metadata.get(key) != value for key, value in manifest.file.metadata.items()):
        raise InputError(
            Reason.DAMAGED_MANIFEST, "the header is damaged: it and the manifest disagree on the metadata."
        )
    if not header.text.rstrip(" ").endswith("}"):
        raise InputError(Reason.DAMAGED_PADDING, "the header is damaged: only spaces should follow it.", "DATA_LOSS")
