"""Writes and reads the store's bundles, which may be far larger than memory."""

import mmap
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import read_file
from restride.formats.safetensors.prepared import Prepared, of_file
from restride.io.appending import Appender, write_at_start
from restride.mapping.interfaces import Reader, Window
from restride.mapping.windows import ArrayReader
from restride.remote.protocol.models import joined_digest
from restride.tensors.dtypes import Array
from restride.tensors.views import byte_extent
from restride.v1.pack_pb2 import Manifest
from restride_server.store.objects import Step

_RESIDENT_BYTES = 16 << 20
_HASHED_BYTES = 8 << 20


class Pages:
    """A file's mapping, which gives up its pages as they are used. They stay in the system's cache."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._used_bytes = 0

    def map(self, file: BinaryIO, alignment_bytes: int) -> Array:
        """The file is only read, so its alignment does not matter."""
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapping, np.uint8)

    def used(self, size_bytes: int) -> None:
        self.step()
        self._used_bytes += size_bytes
        if self._used_bytes >= _RESIDENT_BYTES:
            self._used_bytes = 0
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def counted(self, tensor: Reader) -> Reader:
        """A tensor in this mapping, whose reads are counted as uses."""
        return _LargeTensor(tensor, self) if tensor.read().nbytes > _RESIDENT_BYTES else tensor


class _LargeTensor:
    """A slab of a transposition needs a little of every row. It is gathered one band of rows at a time."""

    def __init__(self, tensor: Reader, pages: Pages) -> None:
        self._tensor, self._pages = tensor, pages
        self.shape, self.strides_elements = tensor.shape, tensor.strides_elements

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        view = self._tensor.read(window)
        if out is None and (extent_bytes := _extent_bytes(view)) <= 2 * _RESIDENT_BYTES:
            self._pages.used(extent_bytes)
            return view
        out = np.empty_like(view, order="K") if out is None else out
        self._gather(view, out.view(view.dtype))
        return out

    def _gather(self, view: Array, into: Array) -> None:
        if (extent_bytes := _extent_bytes(view)) <= _RESIDENT_BYTES:
            np.copyto(into, view)
            self._pages.used(extent_bytes)
            return
        axis = max(range(view.ndim), key=lambda axis: view.strides[axis] * (view.shape[axis] - 1))
        for halves in zip(np.array_split(view, 2, axis), np.array_split(into, 2, axis), strict=True):
            self._gather(*halves)


def _extent_bytes(view: Array) -> int:
    begin, end = byte_extent(view.shape, view.strides, view.itemsize)
    return end - begin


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

    def open_unchecked(self, index: int) -> Reader:
        """For a few samples, which are not worth a pass over the tensor."""
        spec = self.tensor_map.outputs[index].spec.addressable()
        self.pages.used(spec.size_bytes)
        data = self.files[0].data[self.offsets_bytes[index] :]
        return self.pages.counted(ArrayReader(np.ndarray(spec.shape, spec.dtype.carrier, data)))

    def check_all(self) -> None:
        for index, entry in enumerate(self.manifest.tensors):
            if not entry.HasField("tied_to"):
                self.check(index)
        self.check_padding()


def open_bundle(file: BinaryIO, label: str, step: Step) -> PagedBundle:
    """Checks the header. `label` stands for the file in messages."""
    file.seek(0)
    pages = Pages(step)
    prepared = of_file(read_file(file, Path(label), pages.map))
    return PagedBundle(**{each.name: getattr(prepared, each.name) for each in fields(prepared)}, pages=pages)
