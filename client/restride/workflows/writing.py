"""Moves a model's tensors into a file, batch by batch."""

import os
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from restride.dtypes import Array
from restride.transport.interface import Session
from restride.workflows.batches import Progress, run_batches

_CHUNK_BYTES = 4 << 20


def write_tensors(
    session: Session,
    descriptor: int,
    spans: Sequence[tuple[int, int]],
    produce: Callable[[range], Sequence[Array]],
    progress: Progress | None,
) -> list[str]:
    """Writes what `produce` gives for each (offset, size) of `spans`, which ascend, and returns the digests."""
    digests = [""] * len(spans)

    def write_batch(batch: range) -> None:
        flushed = spans[batch[0]][0]
        for index, array in zip(batch, produce(batch), strict=True):
            position, size_bytes = spans[index]
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            digest = xxhash.xxh3_64()
            for begin in range(0, size_bytes, _CHUNK_BYTES):
                if session.cancellation:
                    session.cancellation.check()
                chunk = data[begin : begin + _CHUNK_BYTES]
                digest.update(chunk)
                position = write_at(descriptor, chunk, position)
                if position - flushed >= _CHUNK_BYTES:
                    _start_writeback(descriptor, flushed, position)
                    flushed = position
            digests[index] = digest.hexdigest()
        _start_writeback(descriptor, flushed, position)

    run_batches(session, [size_bytes for _, size_bytes in spans], write_batch, progress)
    return digests


def write_at(descriptor: int, data: memoryview, position: int) -> int:
    """Returns the position after the data."""
    while data:
        written = os.pwrite(descriptor, data, position)
        data, position = data[written:], position + written
    return position


def _start_writeback(descriptor: int, begin: int, end: int) -> None:
    """Lets the disk work while we do, where otherwise it would idle until the final sync.

    Linux answers this advice by starting to write dirty pages, and keeps them cached.
    """
    if hasattr(os, "posix_fadvise") and end > begin:
        os.posix_fadvise(descriptor, begin, end - begin, os.POSIX_FADV_DONTNEED)
