"""Opens and maps files, so that a model costs no memory until it is read.

Sources are mapped, and not read by ranges. A range costs one more copy, and a slab of a transposition needs a little
of every row, which takes either a call for each row or a pass over the whole tensor. A mapping also holds no
descriptor, and outlives the file's name. Its price is the handler in `watching.py`.

A page fault reads half a megabyte or more around the page. For a shard of a matrix's columns, that is the whole
matrix. A page that was asked for in advance causes no such read.
"""

import mmap
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np

from restride.errors import Error, InputError, error_context, sanitize
from restride.io import libc
from restride.io.watching import watch_file, watch_mapping
from restride.reasons import Reason
from restride.tensors.dtypes import Array

_LFS_POINTER = b"version https://git-lfs"
_FIRST_CHUNK_BYTES, _CHUNK_BYTES = 64 << 10, 8 << 20
_SCRATCH_IN_MEMORY_BYTES = 256 << 10
_HUGE_PAGE_BYTES = 2 << 20
# Without it, Linux refuses a copy-on-write mapping that is larger than memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
# Linux cuts a longer request short.
_REQUEST_BYTES = 128 << 10


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names `path` in any refusal or system error that comes from inside."""
    with error_context(path):
        try:
            yield
        except FileNotFoundError:
            cause = "no such file."
            if os.path.islink(path):
                cause = f"this is a symbolic link to {sanitize(os.readlink(path))}, which does not exist."
            raise InputError(Reason.FILE_NOT_FOUND, cause, "NOT_FOUND") from None
        except OSError as error:
            raise InputError(Reason.READ_FAILED, f"cannot be read: {error.strerror or error}.") from None


@contextmanager
def open_weights(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that should hold weights, as `reading` does, and refuses what stands in for one."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(Reason.INVALID_FILE, "expected a regular file with a model in it.")
        watch_file(path)
        with path.open("rb") as file:
            check_start(file.read(len(_LFS_POINTER)))
            file.seek(0)
            yield file


def read_chunks(path: Path) -> Iterator[bytes]:
    """The bytes of any regular file, even an empty one. Errors are as in `reading`."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(Reason.INVALID_FILE, "expected a regular file.")
        watch_file(path)
        with path.open("rb") as file:
            size_bytes = _FIRST_CHUNK_BYTES  # A caller may want only a header.
            while chunk := file.read(size_bytes):
                yield chunk
                size_bytes = min(4 * size_bytes, _CHUNK_BYTES)


def check_start(start: bytes) -> None:
    """Refuses the first bytes of what stands in for a model."""
    if not start:
        raise InputError(Reason.TRUNCATED_FILE, "the file is empty. Download or copy it again.")
    if start.startswith(_LFS_POINTER):
        raise InputError(Reason.LFS_POINTER, "this is a Git LFS pointer, not the weights. Run: git lfs pull")


def map_read_only(file: BinaryIO, alignment_bytes: int = 1) -> Array:
    """The file's bytes. Inside `watching_sources`, reading them is safe even if the file shrinks."""
    data = _map(file, mmap.ACCESS_READ, alignment_bytes)
    # Every view of the array keeps its base alive, and so the mapping.
    watch_mapping(Path(file.name), data.base, data.ctypes.data, data.nbytes)
    return data


def map_copy_on_write(file: BinaryIO, alignment_bytes: int) -> Array:
    """The file's bytes, writable without changing it, at an address that is a multiple of `alignment_bytes`."""
    return _map(file, mmap.ACCESS_COPY, alignment_bytes)


def scratch(size_bytes: int) -> Array:
    """Bytes to fill, which take no memory of the process: they lie in a temporary file that has no name."""
    if size_bytes <= _SCRATCH_IN_MEMORY_BYTES:
        return np.empty(size_bytes, np.uint8)
    try:
        with tempfile.TemporaryFile() as file:
            file.truncate(size_bytes)
            if hasattr(os, "posix_fallocate"):  # A full disk would otherwise be a bus error.
                os.posix_fallocate(file.fileno(), 0, size_bytes)
            return _map(file, mmap.ACCESS_WRITE, 1)
    except OSError as error:
        message = (
            f"a temporary file of {size_bytes} bytes cannot be made: {error.strerror}. Set TMPDIR to a disk with room."
        )
        raise Error(Reason.DISK_FULL, message, "RESOURCE_EXHAUSTED") from None


def _map(file: BinaryIO, access: int, alignment_bytes: int) -> Array:
    if not hasattr(mmap, "MAP_PRIVATE"):  # Windows
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8)

    # Python's own mapping of a file keeps a descriptor open, and a model may have thousands of files. It is also
    # aligned to a page only. So the file is laid over an aligned part of an anonymous mapping.
    size_bytes = os.fstat(file.fileno()).st_size
    alignment_bytes = max(alignment_bytes, _HUGE_PAGE_BYTES if size_bytes >= _HUGE_PAGE_BYTES else mmap.PAGESIZE)
    is_private = access == mmap.ACCESS_COPY
    protection = mmap.PROT_READ | (0 if access == mmap.ACCESS_READ else mmap.PROT_WRITE)
    private = mmap.MAP_PRIVATE | _MAP_NORESERVE
    room = np.frombuffer(mmap.mmap(-1, size_bytes + alignment_bytes - mmap.PAGESIZE, private, protection), np.uint8)
    data = room[-room.ctypes.data % alignment_bytes :][:size_bytes]
    libc.map_file_at(
        data.ctypes.data, size_bytes, protection, private if is_private else mmap.MAP_SHARED, file.fileno()
    )
    return data


def read_ahead(view: Array, *, is_partly_read: bool = False) -> None:
    """Starts to read the pages of a view that has no negative stride, unless they seem to be in memory.

    One page tells that for all, except in a tensor of which another part has been read.
    """
    if sys.platform == "win32":
        return
    address, page = view.ctypes.data, mmap.PAGESIZE
    axes = sorted(zip(view.strides, view.shape, strict=True))
    middle = address + sum(stride * (length // 2) for stride, length in axes)
    if not is_partly_read and libc.is_resident(middle - middle % page):
        return
    run_bytes = view.itemsize
    while axes and axes[0][0] < run_bytes + page:
        stride, length = axes.pop(0)
        run_bytes += stride * (length - 1)
    for offsets in product(*(range(0, stride * length, stride) for stride, length in reversed(axes))):
        begin = address + sum(offsets)
        end = begin + run_bytes
        for start in range(begin - begin % page, end, _REQUEST_BYTES):
            libc.will_need(start, min(end - start, _REQUEST_BYTES))
