"""Plain copies into and out of shared memory. One core alone cannot keep the memory busy."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from restride.tensors.dtypes import Array

# Starting a thread takes as long as copying a megabyte.
_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4


def copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies the first 1-D array of each pair to the second."""
    large = [pair for pair in pairs if len(pair[0]) >= _BYTES_PER_THREAD // 4]
    worth = sum(len(source) for source, _ in large) // _BYTES_PER_THREAD
    threads = min(worth, _MOST_THREADS, len(os.sched_getaffinity(0)))
    if threads < 2:
        return _copy_share(pairs, 0, 1)
    with ThreadPoolExecutor(threads - 1) as helpers:
        shares = [helpers.submit(_copy_share, large, share, threads) for share in range(1, threads)]
        _copy_share(large, 0, threads)
        _copy_share([pair for pair in pairs if len(pair[0]) < _BYTES_PER_THREAD // 4], 0, 1)
        for share in shares:
            share.result()
    return None


def _copy_share(pairs: Sequence[tuple[Array, Array]], share: int, shares: int) -> None:
    for source, destination in pairs:
        part = slice(len(source) * share // shares, len(source) * (share + 1) // shares)
        destination[part] = source[part]
