"""The calls of the C library that Python does not offer. None is for Windows."""

import ctypes
import mmap
import os
from functools import cache

_MAP_FIXED = 0x10
_SYNC_FILE_RANGE_WRITE = 2


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return library


def map_file_at(address: int, size_bytes: int, protection: int, flags: int, descriptor: int) -> None:
    """Maps the start of a file in place of memory that the caller owns."""
    if _library().mmap(address, size_bytes, protection, flags | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_zeros_at(address: int, size_bytes: int) -> bool:
    """Maps read-only zeros in place of memory that the caller owns, and says whether that worked."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    return bool(_library().mmap(address, size_bytes, mmap.PROT_READ, flags, -1, 0) == address)


def sigaction(number: int, action: ctypes.Structure, previous: ctypes.Structure | None) -> None:
    _library().sigaction(int(number), ctypes.byref(action), None if previous is None else ctypes.byref(previous))


def start_writeback(descriptor: int, offset_bytes: int, size_bytes: int) -> None:
    """Sends part of a file to the disk without waiting for it. A size of 0 is all the rest. Linux only."""
    span = ctypes.c_int64(offset_bytes), ctypes.c_int64(size_bytes)
    _library().sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def is_resident(page_address: int) -> bool:
    flags = ctypes.c_ubyte()
    _library().mincore(ctypes.c_void_p(page_address), ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)


def unmap_pages(page_address: int, size_bytes: int) -> None:
    """Of a shared mapping of a file. They stay in the system's cache, and the next read maps them again."""
    _library().madvise(ctypes.c_void_p(page_address), ctypes.c_size_t(size_bytes), mmap.MADV_DONTNEED)


def will_need(page_address: int, size_bytes: int) -> None:
    """Starts to read mapped pages from their file, without waiting for them."""
    _library().madvise(ctypes.c_void_p(page_address), ctypes.c_size_t(size_bytes), mmap.MADV_WILLNEED)
