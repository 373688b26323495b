"""Tells the system which parts of a mapped file will be read, so that it reads no others.

A page fault reads half a megabyte or more around the page. For a shard of a matrix's columns, that is the whole
matrix. A page that was asked for in advance causes no such read.
"""

import mmap
import sys
from itertools import product

from restride.io import libc
from restride.tensors.dtypes import Array

# Linux cuts a longer request short.
_REQUEST_BYTES = 128 << 10


def request(view: Array) -> None:
    """Starts to read the pages of a view that has no negative stride, unless they seem to be in memory."""
    if sys.platform == "win32":
        return
    address, page = view.ctypes.data, mmap.PAGESIZE
    axes = sorted(zip(view.strides, view.shape, strict=True))
    middle = address + sum(stride * (length // 2) for stride, length in axes)
    if libc.is_resident(middle - middle % page):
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
