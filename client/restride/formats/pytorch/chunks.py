"""Makes a tensor of the chunks that several ranks stored of it."""

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from restride import limits
from restride.errors import InputError, prefixed, sanitize
from restride.formats.source import StoredTensor
from restride.io.ranges import each_read
from restride.mapping.interfaces import Reader
from restride.mapping.pieces import Pieces, Region, Tiling, tiling
from restride.mapping.windows import read_slabs
from restride.reasons import Reason
from restride.tensors.dtypes import DType
from restride.tensors.spec import Shape

# Each rank's BatchNorm sees other data. DistributedDataParallel also keeps the first rank's statistics.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

Result = TypeVar("Result")


class Chunk(NamedTuple):
    region: Region
    path: Path
    open: Callable[[], Reader]
    checksum: Callable[[], int]
    """Of its elements in C order, as its archive states it. 0 if it states none."""


@contextmanager
def saved_by(ranks: int) -> Iterator[None]:
    """Adds the number of ranks to the refusal of a missing file."""
    try:
        yield
    except InputError as error:
        if error.reason != Reason.FILE_NOT_FOUND or ranks < 2:
            raise
        advice = f"The checkpoint has the files of {ranks} ranks. If they ran on several machines, gather them all."
        raise InputError(error.reason, f"{error.message} {advice}", error.status) from None


def chunked_tensor(name: str, dtype: DType, shape: Shape, chunks: Iterable[Chunk]) -> StoredTensor:
    """Chunks of one region in different files are replicas, of which only the first is read."""
    limits.checked_count(shape, dtype.width_bytes)
    groups: dict[object, list[Chunk]] = {}
    for chunk in chunks:
        replicas = groups.setdefault(chunk.region, [])
        if replicas and replicas[-1].path == chunk.path:
            replicas = groups.setdefault(len(groups), [])
        replicas.append(chunk)
    stored = sorted(groups.values(), key=lambda replicas: replicas[0].region)
    cut = tiling(shape, [first.region for first, *_ in stored], [first.path.name for first, *_ in stored])
    return StoredTensor(name, dtype, shape, partial(_Chunks, name, dtype, cut, stored))


class _Chunks(Pieces):
    """Opens a chunk when it is first needed, since on S3 that takes a request."""

    def __init__(self, name: str, dtype: DType, cut: Tiling, stored: Sequence[Sequence[Chunk]]) -> None:
        super().__init__(cut, (), dtype.carrier)
        self._name, self._stored, self._lock, self._opened = name, stored, threading.Lock(), dict[int, Reader]()

    def readers_of(self, indices: Sequence[int]) -> list[Reader]:
        with self._lock:
            if new := [index for index in indices if index not in self._opened]:
                self._opened.update(zip(new, each_read(self._open, new), strict=True))
            return [self._opened[index] for index in indices]

    def _open(self, index: int) -> Reader:
        first, *others = self._stored[index]
        if self._name.rpartition(".")[2] in STATISTICS:
            others = []
        expected = self._checksum(first) if others else None
        for other in others:
            if self._checksum(other) != expected:
                raise InputError(
                    Reason.REPLICAS_DIFFER,
                    f"{sanitize(first.path)}: {sanitize(self._name)} has other values in {sanitize(other.path.name)}, "
                    "although both claim the same part of it. Save the whole tensor, or leave it out with `drop`.",
                )
        return self._named(first, first.open)

    def _checksum(self, chunk: Chunk) -> int:
        if not (checksum := self._named(chunk, chunk.checksum)):
            for values in read_slabs(self._named(chunk, chunk.open), self.carrier):
                checksum = zlib.crc32(values.data, checksum)
        return checksum

    def _named(self, chunk: Chunk, read: Callable[[], Result]) -> Result:
        try:
            return read()
        except InputError as error:
            raise prefixed(chunk.path, prefixed(self._name, error)) from None
