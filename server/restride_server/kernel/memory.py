"""Aligned memory for results."""

import sys

import numpy as np
from numpy.typing import NDArray

from restride_server.kernel._native import bytes_to_boundary

_HUGE_PAGE_BYTES = 2 << 20
_BYTE = np.dtype(np.uint8)


def allocate(size_bytes: int, alignment_bytes: int = 64) -> NDArray[np.uint8]:
    """A writable, uninitialised 1-D array whose address is a multiple of `alignment_bytes`."""
    if size_bytes < 0 or alignment_bytes < 1 or alignment_bytes & (alignment_bytes - 1):
        raise ValueError(f"cannot allocate {size_bytes} bytes on a boundary of {alignment_bytes} bytes")
    reserved_bytes, alignment_bytes = reservation(size_bytes, alignment_bytes)
    if reserved_bytes > sys.maxsize:
        raise MemoryError(f"cannot allocate {size_bytes} bytes on a boundary of {alignment_bytes} bytes")
    block = np.empty(reserved_bytes, _BYTE)
    start = bytes_to_boundary(block, alignment_bytes)
    # NumPy gives an empty slice the address of its base, whatever its start.
    return block[start : start + size_bytes] if size_bytes else np.ndarray(0, _BYTE, block, start)


def reservation(size_bytes: int, alignment_bytes: int = 64) -> tuple[int, int]:
    """The bytes to ask NumPy for, and the boundary inside them at which to start."""
    if size_bytes >= _HUGE_PAGE_BYTES:
        # NumPy asks Linux for huge pages from 4 MiB up, but only whole, aligned ones are granted.
        alignment_bytes = max(alignment_bytes, _HUGE_PAGE_BYTES)
        size_bytes += -size_bytes % _HUGE_PAGE_BYTES
    return size_bytes + alignment_bytes, alignment_bytes
