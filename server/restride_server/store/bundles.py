"""Writes and reads the store's bundles, which may be far larger than memory."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import BinaryIO

import xxhash

from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import read_file
from restride.formats.safetensors.prepared import Prepared, of_file
from restride.io.appending import Appender, write_at_start
from restride.mapping.interfaces import Reader
from restride.remote.protocol.models import joined_digest
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest
from restride_server.store.objects import Step
from restride_server.store.pages import Pages

_HASHED_BYTES = 8 << 20


class BundleWriter:
    """Takes the bytes of a manifest's untied tensors in order, cut anywhere, and puts each where the bundle has it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._frame = bundle.frame(manifest)
        self.size_bytes = self._frame.data_start + self._frame.placement.data_bytes
        self.buffer_sizes_bytes = [0 if entry.HasField("tied_to") else entry.size_bytes for entry in manifest.tensors]
        self._indices = (index for index, size_bytes in enumerate(self.buffer_sizes_bytes) if size_bytes)
        self._appenders: dict[int, Appender] = {}
        self._appender: Appender | None = None
        self._digests: dict[int, str] = {}
        self._index = self._left_bytes = 0
        self._hash = xxhash.xxh3_64()

    def write(self, file: BinaryIO, data: memoryview) -> None:
        """`data` must not change before `finish`."""
        while data:
            appender = self._appender if self._appender and self._left_bytes else self._begin_tensor(file)
            part, data = data[: self._left_bytes], data[self._left_bytes :]
            appender.append(part, self._hash.update)
            self._left_bytes -= len(part)
            if not self._left_bytes:
                self._digests[self._index] = self._hash.hexdigest()

    def _begin_tensor(self, file: BinaryIO) -> Appender:
        """Each bucket fills from its start, and tensors of different buckets may come in turns."""
        self._index = next(self._indices)
        self._left_bytes, self._hash = self.buffer_sizes_bytes[self._index], xxhash.xxh3_64()
        position = self._frame.data_start + self._frame.placement.offsets_bytes[self._index]
        bucket = self._manifest.tensors[self._index].bucket
        if bucket not in self._appenders:
            self._appenders[bucket] = Appender(file.fileno(), position)
        if self._appender and self._appender is not self._appenders[bucket]:
            self._appender.flush()
        self._appender = self._appenders[bucket]
        self._appender.pad_to(position)
        return self._appender

    @property
    def data_digest(self) -> str:
        return joined_digest(self._digests.values())

    def finish(self, file: BinaryIO) -> str:
        """Writes the header, and returns the manifest's digest."""
        if self._appender:
            self._appender.flush()
        os.ftruncate(file.fileno(), self.size_bytes)
        by_name: dict[str, str] = {}
        for index, entry in enumerate(self._manifest.tensors):
            own = self._digests.get(index) or xxhash.xxh3_64_hexdigest(b"")
            entry.digest = by_name[entry.name] = by_name[entry.tied_to] if entry.HasField("tied_to") else own
        write_at_start(file.fileno(), self._frame.header(self._manifest))
        return self._manifest.file.digest


@dataclass(frozen=True, slots=True)
class PagedBundle(Prepared):
    """A prepared file of which little is resident at a time, however large its tensors are."""

    pages: Pages

    def digest_of(self, stored: Array) -> str:
        digest = xxhash.xxh3_64()
        for begin in range(0, len(stored), _HASHED_BYTES):
            digest.update((part := stored[begin : begin + _HASHED_BYTES]).data)
            self.pages.used(len(part))
        return digest.hexdigest()

    def open(self, index: int) -> Reader:
        return self.pages.counted(Prepared.open(self, index))

    def check_all(self) -> None:
        for index, entry in enumerate(self.manifest.tensors):
            if not entry.HasField("tied_to"):
                self.checked_bytes(index)
        self.check_padding()


def open_bundle(file: BinaryIO, label: str, step: Step) -> PagedBundle:
    """Checks the header. `label` stands for the file in messages."""
    file.seek(0)
    pages = Pages(step)
    prepared = of_file(read_file(file, Path(label), pages.map))
    return PagedBundle(**{each.name: getattr(prepared, each.name) for each in fields(prepared)}, pages=pages)
