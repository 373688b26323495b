"""Reads a mapped file so that little of it is resident at a time, however large its tensors are."""

import mmap
from typing import BinaryIO

import numpy as np

from restride.mapping.interfaces import Reader, Window
from restride.tensors.dtypes import Array
from restride.tensors.views import byte_extent
from restride_server.store.objects import Step

_RESIDENT_BYTES = 16 << 20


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
