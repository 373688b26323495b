"""Opens what Restride wrote, one file or the shards of a folder, and checks that it still agrees with its manifest."""

import heapq
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from restride.bulk import pausing_gc
from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.index import Index, is_index, read_index
from restride.formats.safetensors import bundle
from restride.formats.safetensors.bundle import MANIFEST_KEY
from restride.formats.safetensors.header import Entry, File, Header, MapFile, entry_for, open_file, parse_header
from restride.formats.source import Source, StoredTensor, described_source
from restride.io.memory_map import map_read_only
from restride.io.ranges import Covered, MappedFile, S3File, each_read
from restride.manifest.entries import stored_ties
from restride.manifest.outline import Outline, outline_of
from restride.manifest.read import read_manifest
from restride.manifest.text import damaged, from_text, graph_of
from restride.mapping.interfaces import Reader
from restride.mapping.tensor_map import TensorMap
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import Shape, quantization_in
from restride.v1.pack_pb2 import Manifest

INDEX_FORMATS = ("safetensors",)
"""What the manifest in an index may say of its files. A bundle is one file."""

_HASHED_BYTES, _EARLY_BYTES = 32 << 20, 80 << 20


class _RunningDigest:
    """Of a tensor on S3, from the reads that a job makes anyway. It is known once they have covered the tensor."""

    def __init__(self, file: S3File, offset_bytes: int, size_bytes: int) -> None:
        self._file, self._offset_bytes, self._size_bytes = file, offset_bytes, size_bytes
        self._lock, self._covered, self._hash, self._hashed_bytes = threading.RLock(), Covered(), xxhash.xxh3_64(), 0

    def add(self, early: list[tuple[int, int, Array]], begin: int, data: Array) -> str | None:
        """Threads read a little out of order. `early` is a reader's heap of the bytes that wait for their turn."""
        with self._lock:
            self._covered.add(begin, begin + len(data))
            if begin < self._hashed_bytes + _EARLY_BYTES:
                heapq.heappush(early, (begin, id(own := data[:]), own))
            while early and early[0][0] <= self._hashed_bytes:
                begin, _, data = heapq.heappop(early)
                self._update(data[self._hashed_bytes - begin :])
            return self.finish() if self._covered.edges == [0, self._size_bytes] else None

    def finish(self) -> str:
        """Fetches whatever has not been hashed."""
        with self._lock:
            end = self._offset_bytes + self._size_bytes
            for begin in range(self._offset_bytes + self._hashed_bytes, end, _HASHED_BYTES):
                self._update(*self._file.read([(begin, min(begin + _HASHED_BYTES, end))]))
            return self._hash.hexdigest()

    def _update(self, data: Array) -> None:
        self._hash.update(data.data)
        self._hashed_bytes += len(data)


@dataclass(frozen=True, slots=True)
class Prepared:
    """Its files are open. Their headers are checked, and their data not yet."""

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
    running: dict[int, _RunningDigest] = field(default_factory=dict, kw_only=True)

    def source(self) -> Source:
        entries, outputs = self.manifest.tensors, self.tensor_map.outputs
        tensors = [
            StoredTensor(
                name,
                spec.dtype,
                spec.shape,
                partial(self.open, index),
                quantization_in(entry),
                None if tied_to == index else outputs[tied_to].name,
            )
            for index, (entry, (name, spec, _), tied_to) in enumerate(
                zip(entries, outputs, stored_ties(self.manifest), strict=True)
            )
        ]
        return described_source(tensors, self.manifest, self.tensor_map)

    def open(self, index: int) -> Reader:
        """A tensor, if it matches its digest. On S3, the read that completes the tensor checks it."""
        spec, file = self.tensor_map.outputs[index].spec.addressable(), self.files[self.homes[index]]
        if file.on_s3 is None:
            self.check(index)
            return ArrayReader(np.ndarray(spec.shape, spec.dtype.carrier, file.data[self.offsets_bytes[index] :]))
        offset_bytes = file.header.data_start + self.offsets_bytes[index]
        reader = file.on_s3.tensor(offset_bytes, spec.dtype.carrier, spec.shape)
        if index not in self.checked:
            add = partial(
                self.running.setdefault(index, _RunningDigest(file.on_s3, offset_bytes, spec.size_bytes)).add, []
            )
            reader.seen = lambda begin, data: self._compare(index, add(begin, data))
        return reader

    def check(self, index: int) -> None:
        """Refuses a tensor that does not match its digest."""
        if index not in self.checked:
            _, header, data, on_s3 = self.files[self.homes[index]]
            begin, size_bytes = self.offsets_bytes[index], self.manifest.tensors[index].size_bytes
            running = on_s3 and _RunningDigest(on_s3, header.data_start + begin, size_bytes)
            self._compare(index, running.finish() if running else self.digest_of(data[begin : begin + size_bytes]))

    def _compare(self, index: int, found: str | None) -> None:
        if found is None:
            return
        entry, path = self.manifest.tensors[index], self.files[self.homes[index]].path
        if found != entry.digest:
            raise InputError(
                Reason.DAMAGED_TENSOR,
                f"{sanitize(path)}: the tensor {sanitize(entry.name)} is damaged: its digest is {found}, "
                f"but the manifest says {sanitize(entry.digest)}.",
                "DATA_LOSS",
            )
        self.checked.add(index)
        self.running.pop(index, None)

    def digest_of(self, stored: Array) -> str:
        return xxhash.xxh3_64_hexdigest(stored.data)

    def check_padding(self) -> None:
        if self.manifest.file.format != "bundle":  # Only buckets have gaps.
            return
        [(path, header, data, on_s3)] = self.files
        gaps, start = list(self._gaps(header.data_bytes)), header.data_start if on_s3 else 0
        held = (on_s3 or MappedFile(path, data)).read([(start + begin, start + end) for begin, end in gaps])
        for (begin, end), padding in zip(gaps, held, strict=True):
            if padding.any():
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


@pausing_gc()
def of_file(file: File) -> Prepared:
    header = file.header
    with error_context(file.path):
        manifest, tensor_map = _read(header.metadata, "safetensors file", bundle.FORMATS)
        placement = bundle.place(manifest)
        _check_header(header, manifest, placement.entries)
    if placement.entries != header.entries:
        placement = bundle.placed(manifest, header.entries)
    return Prepared(file.path, manifest, tensor_map, [file], [0] * len(manifest.tensors), placement.offsets_bytes)


def of_index(index: Index, map_file: MapFile = map_read_only) -> Prepared:
    with error_context(index.path):
        manifest, tensor_map = _read(index.metadata, "index", INDEX_FORMATS)
        expected = bundle.named_entries(manifest.tensors)
        if unshared := expected.keys() ^ index.homes.keys():
            raise damaged(f"it and the manifest disagree on {sanitize(min(unshared))}.", "index")
    wanted: dict[str, dict[str, Entry]] = {name: {} for name in index.files}
    for name, home in index.homes.items():
        wanted[home][name] = expected[name]
    files, places = each_read(lambda home: open_file(index.shard(home), map_file), index.files), {}
    for number, (home, file) in enumerate(zip(index.files, files, strict=True)):
        with error_context(file.path):
            _check_header(file.header, manifest, wanted[home])
        places.update({name: (number, entry.begin) for name, entry in file.header.entries.items()})
    homes, offsets_bytes = zip(*(places[entry.name] for entry in manifest.tensors), strict=True)
    return Prepared(index.path, manifest, tensor_map, files, homes, offsets_bytes)


@pausing_gc()
def checked_map(manifest: Manifest, formats: Sequence[str] = bundle.FORMATS) -> TensorMap:
    """The digest finds accidents. This finds the faults of another writer, before they become wild views."""
    file = manifest.file
    if file.format not in formats:
        raise damaged("it has no valid format.")
    try:
        tensor_map = read_manifest(manifest).tensor_map
    except InputError as error:
        if error.reason == Reason.LIMIT_EXCEEDED:
            raise
        raise damaged(f"it contradicts itself. {error.message}") from None
    graph_of(manifest)
    if file.HasField("source_header"):
        entries = parse_header(file.source_header.encode()).entries
        listed = {name: (entry.dtype, entry.shape) for name, entry in entries.items()}
        inputs = tensor_map.inputs[: len(manifest.sources)]
        if listed != {source.name: (source.spec.dtype, source.spec.shape) for source in inputs}:
            raise damaged("its tensors are not those of the source's header in it.")
    return tensor_map


@pausing_gc()
def checked_outline(text: str, headers: Sequence[Header], formats: Sequence[str]) -> Outline | None:
    """A shortcut for `of_file` and `of_index`, where only the tensors are wanted. If it gives None, ask them why."""
    if (outline := outline_of(text)) is None or outline.sample.file.format not in formats:
        return None
    with suppress(ValueError):
        graph_of(sample := outline.sample)
        for header in headers:
            _check_header(header, sample, header.entries)
        if outline.source_header is not None:
            entries = parse_header(outline.source_header.encode()).entries
            if not _lists(entries, outline.source_names, [spec[:2] for spec in outline.source_specs]):
                return None
        if sample.file.format == "bundle":
            return outline if [bundle.place(sample).entries] == [header.entries for header in headers] else None
        held = {spec: entry_for(spec.dtype, spec.shape, 0)[:2] for spec in set(outline.specs)}
        entries = headers[0].entries if len(headers) == 1 else dict(chain(*(own.entries.items() for own in headers)))
        return outline if _lists(entries, outline.names, list(map(held.__getitem__, outline.specs))) else None
    return None


def _lists(entries: Mapping[str, Entry], names: Sequence[str], kinds: list[tuple[DType, Shape]]) -> bool:
    """Whether a header has just these tensors, with these dtypes and shapes."""
    if len(entries) != len(names):
        return False
    found = entries.values() if list(entries) == names else filter(None, map(entries.get, names))
    return [entry[:2] for entry in found] == kinds


def _read(metadata: Mapping[str, str], holder: str, formats: Sequence[str]) -> tuple[Manifest, TensorMap]:
    if not has_manifest(metadata):
        raise InputError(Reason.NOT_PREPARED, f"this {holder} has no manifest. Make one with `restride prepare`.")
    manifest = from_text(metadata[MANIFEST_KEY])
    return manifest, checked_map(manifest, formats)


def _check_header(header: Header, manifest: Manifest, expected: Mapping[str, Entry]) -> None:
    """The order of the entries does not count: the safetensors library saves them again in an order of its own."""
    for name in sorted(expected.keys() | header.entries.keys()) if expected != header.entries else ():
        if name not in expected or name not in header.entries or not expected[name].describes(header.entries[name]):
            raise damaged(f"it and the manifest disagree on {sanitize(name)}.", "header")
    if any(header.metadata.get(key) != value for key, value in manifest.file.metadata.items()):
        raise damaged("it and the manifest disagree on the metadata.", "header")
    if not header.text.rstrip(" ").endswith("}"):
        raise InputError(Reason.DAMAGED_PADDING, "the header is damaged: only spaces should follow it.", "DATA_LOSS")
