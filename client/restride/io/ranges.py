"""One way to hold a source's file, wherever it lies: mapped if it is local, and read by ranges if it is on S3.

A file on S3 has a `Path` too, so its siblings are `path.parent / name` and `path.parent.iterdir()`. Use a path's own
methods and `open_weights`, since `os` knows only the disk.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from restride.io.memory_map import map_read_only, open_weights
from restride.mapping.interfaces import Reader
from restride.mapping.windows import ArrayReader
from restride.tensors.dtypes import Array

Item, Result = TypeVar("Item"), TypeVar("Result")


class RangedFile(Protocol):
    """The caller checks that what it asks for lies inside the file."""

    @property
    def path(self) -> Path: ...

    @property
    def size_bytes(self) -> int: ...

    def read(self, spans: Sequence[tuple[int, int]]) -> list[Array]:
        """The bytes from each begin to its end. Ask for many at once: on S3 they then come in parallel."""

    def tensor(
        self,
        offset_bytes: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides_elements: Sequence[int] | None = None,
    ) -> Reader:
        """The tensor whose first element lies at this offset, aligned or not. No stride is negative."""


class MappedFile(NamedTuple):
    path: Path
    data: Array

    @property
    def size_bytes(self) -> int:
        return len(self.data)

    def read(self, spans: Sequence[tuple[int, int]]) -> list[Array]:
        return [self.data[begin:end] for begin, end in spans]

    def tensor(
        self,
        offset_bytes: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        strides_elements: Sequence[int] | None = None,
    ) -> Reader:
        strides = strides_elements and [stride * dtype.itemsize for stride in strides_elements]
        return ArrayReader(np.ndarray(shape, dtype, self.data, offset_bytes, strides or None))


def open_ranges(path: Path) -> RangedFile:
    """Errors are as in `open_weights`, so an empty file is refused."""
    with open_weights(path) as file:
        return MappedFile(path, map_read_only(file))


def each_read(read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. In a job that reads from S3 several run at once, so that their waits overlap."""
    return [read(item) for item in items]
