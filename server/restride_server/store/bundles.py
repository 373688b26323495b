"""Writes and reads the store's bundles, which may be far larger than memory."""

import mmap
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash
from cachetools import LRUCache, cached

from restride import limits
from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import LENGTH_BYTES, File, Header, read_file
from restride.formats.safetensors.prepared import Prepared, of_file
from restride.io.appending import Appender, write_at_start
from restride.io.ranges import Covered
from restride.mapping.interfaces import Reader, Window
from restride.mapping.windows import ArrayReader
from restride.tensors.dtypes import Array
from restride.tensors.views import byte_extent
from restride.v1.pack_pb2 import Manifest
from restride_server.store.objects import Tick

_RESIDENT_BYTES = 16 << 20
_HASHED_BYTES = 8 << 20
# Zeros between two tensors keep the writes whole and aligned. A longer gap is left as a hole.
_MOST_PADDING_BYTES = 64 << 10
_REMEMBERED_HEADER_BYTES = 1 << 20


class Pages:
    """A file's mapping, which gives up its pages as they are used. They stay in the system's cache."""

    def __init__(self, tick: Tick) -> None:
        self.tick = tick
        self._used_bytes = 0

    def map(self, file: BinaryIO, alignment_bytes: int) -> Array:
        """Maps the file. It is only read, so its alignment does not matter."""
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapping, np.uint8)

    def used(self, size_bytes: int) -> None:
        self.tick()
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
    """A `Sink` that puts each tensor where a bundle has it, and tells how far the file is complete."""

    def __init__(self, file: BinaryIO, manifest: Manifest, frame: bundle.Frame) -> None:
        self._descriptor, self._manifest, self._frame = file.fileno(), manifest, frame
        self._starts = [frame.data_start + offset_bytes for offset_bytes in frame.placement.offsets_bytes]
        self._sizes_bytes = [entry.size_bytes for entry in manifest.tensors]
        firsts = {self._starts[at]: at for at in reversed(range(len(self._starts))) if self._sizes_bytes[at]}
        self.order = [firsts[start] for start in sorted(firsts)]
        self._next_start = dict(pairwise([*sorted(firsts), size_of(frame)]))
        self._hashes: dict[int, xxhash.xxh3_64] = {}
        self._appender, self._begin, self._written = Appender(self._descriptor, 0, will_sync=False), 0, Covered()
        self._written.add(0, min(firsts, default=size_of(frame)))
        self.on_growth: Callable[[int], object] = lambda _: None
        """Gets the position up to which the file holds all its data."""
        os.ftruncate(self._descriptor, size_of(frame))

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> None:
        return None

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        """`data` must not change before `flush`."""
        start = self._starts[index]
        if self._appender.position != start + offset_bytes:
            self._move_to(start + offset_bytes)
        if not offset_bytes:
            self._hashes[start] = xxhash.xxh3_64()
        self._appender.append(data.data, self._hashes[start].update)
        if offset_bytes + len(data) == self._sizes_bytes[index]:
            if (following := self._next_start[start]) - self._appender.position <= _MOST_PADDING_BYTES:
                self._appender.pad_to(following)
            else:
                self._move_to(following, is_gap=True)
        self._note(self._appender.written)

    def write_whole(
        self, index: int, parts: Iterable[Array], errors: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Writes a tensor. `errors` surrounds the writes alone, since a failure to make a part is not this disk's."""
        offset_bytes = 0
        for part in parts:
            with errors():
                self.write(index, offset_bytes, part)
            offset_bytes += len(part)

    def flush(self) -> None:
        self._appender.flush()
        self._note(self._appender.position)

    def _move_to(self, position: int, *, is_gap: bool = False) -> None:
        self.flush()
        self._appender = Appender(self._descriptor, position, will_sync=False)
        self._begin = self._begin if is_gap else position

    def _note(self, position: int) -> None:
        if position > self._begin:
            self._written.add(self._begin, position)
            self._begin = position
            self.on_growth(self._written.edges[1])

    def digest_of(self, index: int) -> str:
        return (self._hashes[self._starts[index]] if self._sizes_bytes[index] else xxhash.xxh3_64()).hexdigest()

    def finish(self) -> bytes:
        """Sets the manifest's digests. Writes all that comes before the data, and returns it."""
        self.flush()
        for index, entry in enumerate(self._manifest.tensors):
            entry.digest = self.digest_of(index)
        write_at_start(self._descriptor, start := self._frame.header(self._manifest))
        return start


def size_of(frame: bundle.Frame) -> int:
    return frame.data_start + frame.placement.data_bytes


@dataclass(frozen=True, slots=True)
class PagedBundle(Prepared):
    """A prepared file of which little is resident at a time, however large its tensors are."""

    pages: Pages
    prepare: Callable[[int], object]
    """Is called with a tensor's index before it is read, for a file that is filled on demand."""

    def check(self, index: int) -> None:
        self.prepare(index)
        Prepared.check(self, index)

    def digest_of(self, stored: Array) -> str:
        digest = xxhash.xxh3_64()
        for begin in range(0, len(stored), _HASHED_BYTES):
            digest.update((part := stored[begin : begin + _HASHED_BYTES]).data)
            self.pages.used(len(part))
        return digest.hexdigest()

    def open(self, index: int) -> Reader:
        return self.pages.counted(Prepared.open(self, index))

    def open_unchecked(self, index: int) -> Reader:
        """As `open`, without the pass over the tensor that checks its digest."""
        self.pages.used(self.manifest.tensors[index].size_bytes)
        return self.pages.counted(ArrayReader(self.bits(index)))

    def bits(self, index: int) -> Array:
        """A tensor in its carrier dtype, unchecked. The caller tells `pages` how much it reads."""
        self.prepare(index)
        spec = self.tensor_map.outputs[index].spec.addressable()
        return np.ndarray(spec.shape, spec.dtype.carrier, self.files[0].data[self.offsets_bytes[index] :])

    def check_all(self) -> None:
        for index, entry in enumerate(self.manifest.tensors):
            if not entry.HasField("tied_to"):
                self.check(index)
        self.check_padding()


def header_bytes(file: BinaryIO) -> int:
    """The length that a bundle states for its header. One that cannot be true counts as 0, and fails to open."""
    stated_bytes = int.from_bytes(os.pread(file.fileno(), LENGTH_BYTES, 0), "little")
    return stated_bytes if stated_bytes <= min(os.fstat(file.fileno()).st_size, limits.HEADER_BYTES.most) else 0


def open_bundle(
    file: BinaryIO, label: str, tick: Tick, prepare: Callable[[int], object] = lambda _: None
) -> PagedBundle:
    """Checks the header. `label` stands for the file in messages."""
    file.seek(0)
    pages = Pages(tick)
    opened = read_file(file, Path(label), pages.map)
    known = described(opened.header, label)
    return PagedBundle(
        opened.path, known.manifest, known.tensor_map, [opened], known.homes, known.offsets_bytes, pages, prepare
    )


@cached(
    LRUCache(_REMEMBERED_HEADER_BYTES, lambda known: len(known.files[0].header.text)),
    lambda header, label: header.text,
    threading.Lock(),
)
def described(header: Header, label: str) -> Prepared:
    """A bundle without its data. A step of training opens a few bundles many times, so callers share the result."""
    return of_file(File(Path(label), header, np.empty(0, np.uint8)))
