"""Reads and writes one safetensors file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

import xxhash

from restride.bulk import pausing_gc, records
from restride.errors import error_context
from restride.formats.safetensors import bundle, header, prepared
from restride.formats.source import Contents, Opening, Source, StoredTensor
from restride.io.appending import Appender, write_at_start
from restride.io.atomic import replacing
from restride.mapping.interfaces import Fill
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest

_MOST_PLACES = 4

Span = tuple[int, int]
"""The offset and the size of a tensor in a file's data, in bytes."""


def read(path: Path, opening: Opening) -> Source:
    file = header.open_file(path)
    if prepared.has_manifest(file.header.metadata):
        stored = prepared.of_file(file)
        is_bundle = stored.manifest.file.format == "bundle"
        return replace(stored.source(), safetensors_header=None if is_bundle else file.header.text)
    entries = file.header.entries.values()
    types, shapes = map(attrgetter("dtype"), entries), map(attrgetter("shape"), entries)
    with pausing_gc():
        tensors = records(StoredTensor, file.header.entries, types, shapes, map(partial, repeat(file.open), entries))
    return Source(tensors, safetensors_header=file.header.text, metadata=file.header.metadata)


def check(manifest: Manifest, contents: Contents) -> None:
    if manifest.file.format != "bundle":
        header.check_names([entry.name for entry in manifest.tensors])


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(header.LENGTH_BYTES + 1)[4:] == b"\0\0\0\0{"


def write(path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
    with error_context(path):
        frame = bundle.frame(manifest)
    with replacing(path) as file:
        write_framed(file, manifest, frame, fill)


def write_framed(file: BinaryIO, manifest: Manifest, frame: bundle.Frame, fill: Fill) -> None:
    """As `write`, into a new file that is open already."""
    placement = frame.placement
    write_entries(
        file, frame.data_start, manifest, dict(enumerate(placement.offsets_bytes)), placement.data_bytes, fill
    )
    write_at_start(file.fileno(), frame.header(manifest))


def write_entries(
    file: BinaryIO, data_start: int, manifest: Manifest, offsets_bytes: Mapping[int, int], data_bytes: int, fill: Fill
) -> None:
    """Writes the tensors with these indices at these offsets in the data, and sets their digests in the manifest."""
    spans = {index: (offset, manifest.tensors[index].size_bytes) for index, offset in offsets_bytes.items()}
    fill(sink := _DataSink(file, data_start, spans))
    sink.finish(data_bytes)
    for index, span in spans.items():
        manifest.tensors[index].digest = sink.digests[span].hexdigest()


def write_verbatim(path: Path, header_text: str, names: Sequence[str], fill: Fill) -> None:
    """Writes the file that had exactly this header. `names` are those of the outputs."""
    raw = header_text.encode()
    parsed = header.parse_header(raw)
    entries = (parsed.entries[name] for name in names)
    spans = {index: (entry.begin, entry.end - entry.begin) for index, entry in enumerate(entries)}
    with replacing(path) as file:
        write_at_start(file.fileno(), header.framed(raw, parsed.data_start))
        fill(sink := _DataSink(file, parsed.data_start, spans))
        sink.finish(parsed.data_bytes)


class _DataSink:
    """Puts each output in its span. Tied outputs may share a span, and the gaps between spans hold zeros.

    A weight's codes and its scales come in turns and lie far apart, so the file may grow in a few places at once.
    """

    def __init__(self, file: BinaryIO, data_start: int, spans: Mapping[int, Span]) -> None:
        self._descriptor, self._data_start, self._spans = file.fileno(), data_start, spans
        indices = {span: index for index, span in spans.items()}
        self.order = [indices[span] for span in sorted(indices)]
        self.digests = {span: xxhash.xxh3_64() for span in indices}
        filled = [span for span in sorted(indices) if span[1]]
        self._before = dict(zip(filled[1:], filled, strict=False))
        self._appenders: dict[Span | None, Appender] = {}
        """By the span that each wrote to last, the latest last."""

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> None:
        return None

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        span = self._spans[index]
        position, last = self._data_start + span[0] + offset_bytes, span if offset_bytes else self._before.get(span)
        is_next = last in self._appenders and (last == span or self._appenders[last].position >= self._end(last))
        appender = self._appenders.pop(last) if is_next else Appender(self._descriptor, position)
        self._appenders[span] = appender
        if len(self._appenders) > _MOST_PLACES:
            self._appenders.pop(next(iter(self._appenders))).flush()
        appender.pad_to(position)
        appender.append(data.data, self.digests[span].update)

    def _end(self, span: Span | None) -> int:
        return self._data_start + sum(span or ())

    def finish(self, data_bytes: int) -> None:
        for appender in self._appenders.values():
            appender.flush()
        os.ftruncate(self._descriptor, self._data_start + data_bytes)
