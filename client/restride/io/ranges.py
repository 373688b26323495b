"""One way to hold a source's file, wherever it lies: mapped if it is local, and read by ranges if it is on S3.

A file on S3 has a `Path` too, so its siblings are `path.parent / name` and `path.parent.iterdir()`. Use a path's own
methods and `open_weights`, since `os` knows only the disk.

On S3 a request costs far more than a byte. So a batch names all its windows first, and those that lie close together
share a request. A window of columns, or a slab of a transposition, has a little of every row. All the rows around it
are then fetched, and kept in a temporary file for as long as the tensor's reader lives, because the next slab needs
them too.
"""

import math
import mmap
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from operator import itemgetter, mul
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from restride.io.memory_map import map_read_only, open_weights, scratch
from restride.io.s3 import S3Object, S3Stream, download, in_parallel, reads_s3
from restride.mapping.boxes import Boxes
from restride.mapping.interfaces import Reader, Window
from restride.mapping.pieces import located
from restride.mapping.windows import ArrayReader, copied, windows
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

# Spans share a request if the gap between them costs no more than a request's headers, or than this share of them.
_FREE_GAP_BYTES, _GAP_SHARE = 512, 1 / 32
# The runs of a window are fetched apart only if they are far apart, and are long or few.
_FAR_BYTES, _LONG_RUN_BYTES, _FEW_RUNS, _FEW_BANDS = 4 << 10, 256 << 10, 8, 128
_SMALL_TENSOR_BYTES, _OWN_PAGES_BYTES = 2 << 20, 1 << 20

Span = tuple[int, int]
"""A begin and an end, in bytes."""

_Fetched = Mapping[S3Object, list[tuple[int, Array]]]
"""Bytes of each object, with their offsets, in order."""

_fetched: ContextVar[_Fetched | None] = ContextVar("fetched", default=None)

Item = TypeVar("Item")
Result = TypeVar("Result")


class MappedFile(NamedTuple):
    path: Path
    data: Array

    @property
    def size_bytes(self) -> int:
        return len(self.data)

    def read(self, spans: Sequence[Span]) -> list[Array]:
        return [self.data[begin:end] for begin, end in spans]

    def tensor(self, offset_bytes: int, dtype: np.dtype[Any], shape: Shape, strides_elements: Shape = ()) -> Reader:
        """The tensor whose first element lies at this offset, aligned or not. No stride is negative."""
        strides = [stride * dtype.itemsize for stride in strides_elements]
        return ArrayReader(np.ndarray(shape, dtype, self.data, offset_bytes, strides or None))


class S3File:
    def __init__(self, stored: S3Object) -> None:
        self.stored, self.path, self.size_bytes = stored, stored.path, stored.size_bytes

    def read(self, spans: Sequence[Span]) -> list[Array]:
        """Ask for many at once, since they come in parallel."""
        fetched = _fetch({self.stored: spans})[self.stored]
        return [_within(fetched, span) for span in spans]

    def tensor(self, offset_bytes: int, dtype: np.dtype[Any], shape: Shape, strides_elements: Shape = ()) -> "S3Reader":
        return S3Reader(self, offset_bytes, dtype, shape, strides_elements)


RangedFile = MappedFile | S3File
"""The caller checks that what it asks for lies inside the file."""


def open_ranges(path: Path) -> RangedFile:
    """Errors are as in `open_weights`, so an empty file is refused."""
    with open_weights(path) as file:
        return S3File(file.stored) if isinstance(file, S3Stream) else MappedFile(path, map_read_only(file))


def each_read(read: Callable[[Item], Result], items: Iterable[Item], *, is_small: bool = False) -> list[Result]:
    """The results in order. In a job that reads from S3 several run at once, so that their waits overlap."""
    return in_parallel(read, list(items), is_small=is_small) if reads_s3() else [read(item) for item in items]


class Covered:
    """Which bytes of something have been seen."""

    def __init__(self) -> None:
        self.edges: list[int] = []
        """The begin and the end of each stretch, in order."""

    def gaps(self, begin: int, end: int) -> list[Span]:
        first, last = bisect_right(self.edges, begin), bisect_left(self.edges, end)
        edges = [begin, *self.edges[first:last], end][first % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def add(self, begin: int, end: int) -> None:
        first, last = bisect_left(self.edges, begin), bisect_right(self.edges, end)
        self.edges[first:last] = [edge for edge, index in ((begin, first), (end, last)) if index % 2 == 0]


class S3Reader:
    def __init__(self, file: S3File, offset_bytes: int, dtype: np.dtype[Any], shape: Shape, strides: Shape) -> None:
        order = contiguous_strides(shape, 1)
        self.file, self._offset_bytes, self._dtype, self.shape = file, offset_bytes, dtype, shape
        self.whole = Window(shape, 0, tuple(strides or order))
        axes = [axis for axis, size in enumerate(shape) if size > 1 and 0 not in shape]
        is_in_order = all(self.whole.strides[axis] == order[axis] for axis in axes)
        self.strides_elements = None if is_in_order else self.whole.strides
        self._row_bytes = max((self.whole.strides[axis] for axis in axes), default=1) * dtype.itemsize
        self.size_bytes = (1 + sum((shape[axis] - 1) * self.whole.strides[axis] for axis in axes)) * dtype.itemsize
        self._lock, self._kept, self._covered = threading.Lock(), np.empty(0, np.uint8), Covered()
        self.seen: Callable[[int, Array], object] = lambda *_: None
        """Gets the bytes that each read uses, after their offset in the tensor."""

    def runs(self, window: Window) -> tuple[list[int], list[Span], bool]:
        """The axes that step from run to run, each run's span in the file, and whether the window fills the runs."""
        shape, offset, strides = window
        run_bytes = used_bytes = width = self._dtype.itemsize
        outer = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis])
        while outer:
            gap_bytes, count = strides[outer[-1]] * width - run_bytes, math.prod(shape[axis] for axis in outer)
            is_few = count <= (_FEW_BANDS if gap_bytes >= self._row_bytes else _FEW_RUNS)
            if gap_bytes >= _FAR_BYTES and (is_few or run_bytes >= _LONG_RUN_BYTES):
                break
            axis = outer.pop()
            run_bytes, used_bytes = run_bytes + (shape[axis] - 1) * strides[axis] * width, used_bytes * shape[axis]
        steps = [strides[axis] for axis in outer]
        indices = product(*(range(shape[axis]) for axis in outer))
        begins = (self._offset_bytes + (offset + sum(map(mul, index, steps))) * width for index in indices)
        return outer, [(begin, begin + run_bytes) for begin in begins], run_bytes * (1 - _GAP_SHARE) <= used_bytes

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        shape, _, strides = window = window or self.whole
        if 0 in shape:
            return np.empty(shape, self._dtype) if out is None else out
        outer, spans, is_dense = self.runs(window)
        runs = [_within((_fetched.get() or {}).get(self.file.stored, []), span) for span in spans]
        if any(len(run) < end - begin for run, (begin, end) in zip(runs, spans, strict=True)):
            runs = self.file.read(spans) if is_dense else self._keep(spans)
        for (begin, _), run in zip(spans, runs, strict=True):
            self.seen(begin - self._offset_bytes, run)
        inner = [axis for axis in range(len(shape)) if axis not in outer]
        sizes, steps = [shape[axis] for axis in inner], [strides[axis] * self._dtype.itemsize for axis in inner]
        values = [np.ndarray(sizes, self._dtype, run, 0, steps) for run in runs]
        if not outer and self._dtype.isnative:
            return copied(values[0], out)
        native = self._dtype.newbyteorder("=")
        out = np.empty(shape, native) if out is None else out
        places = out.view(native).transpose(outer + inner)
        for index, own in zip(np.ndindex(places.shape[: len(outer)]), values, strict=True):
            places[index] = own
        return out

    def _keep(self, spans: Sequence[Span]) -> list[Array]:
        own, start = (
            [(begin - self._offset_bytes, end - self._offset_bytes) for begin, end in spans],
            self._offset_bytes,
        )
        with self._lock:
            self._kept = self._kept if len(self._kept) else scratch(self.size_bytes)
            gaps = [gap for span in own for gap in self._covered.gaps(*span)]
            download((self.file.stored, start + begin, self._kept[begin:end]) for begin, end in gaps)
            for gap in gaps:
                self._covered.add(*gap)
        return [self._kept[begin:end] for begin, end in own]


@contextmanager
def fetching(reads: Iterable[tuple[Reader, Boxes]], *, is_slab: bool = False) -> Iterator[None]:
    """Fetches the boxes' sources from S3 all at once, for the block to read. `is_slab` says that more will follow."""
    wanted: dict[S3Object, list[Span]] = {}
    for reader, boxes in (own for read in reads for own in located(*read)):
        if isinstance(reader, S3Reader):
            is_whole = sum(box.elements for box in boxes) == math.prod(reader.shape)
            for window in [reader.whole] if is_whole else (window for window, _ in windows(reader, boxes)):
                _, spans, is_dense = reader.runs(window)
                if is_dense or (reader.size_bytes <= _SMALL_TENSOR_BYTES and not is_slab):
                    wanted.setdefault(reader.file.stored, []).extend(spans)
    token = _fetched.set(_fetch(wanted))
    try:
        yield
    finally:
        _fetched.reset(token)


def _fetch(wanted: Mapping[S3Object, Sequence[Span]]) -> _Fetched:
    fetched = {
        stored: [(begin, _buffer(end - begin)) for begin, end in _joined(spans)] for stored, spans in wanted.items()
    }
    download((stored, *own) for stored, parts in fetched.items() for own in parts)
    return fetched


def _buffer(size_bytes: int) -> Array:
    """malloc keeps large blocks for each thread that has used one, which would double a job's memory."""
    if size_bytes < _OWN_PAGES_BYTES:
        return np.empty(size_bytes, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY), np.uint8)


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for begin, end in sorted(span for span in spans if span[0] < span[1]):
        if joined and begin - joined[-1][1] <= max(_FREE_GAP_BYTES, (end - begin) * _GAP_SHARE):
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((begin, end))
    return joined


def _within(fetched: Sequence[tuple[int, Array]], span: Span) -> Array:
    """As much of a span as was fetched along with its first byte."""
    at = bisect_right(fetched, span[0], key=itemgetter(0))
    begin, data = fetched[at - 1] if at else (0, np.empty(0, np.uint8))
    return data[span[0] - begin : span[1] - begin]
