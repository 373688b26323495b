"""Puts a version's tensors together: each piece from a whole copy and its differences, and each tensor from its pieces.

The cache often has an earlier version of the same line. Only the differences since that one are then read.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.boxes import run
from restride.mapping.pieces import Region, tiling
from restride.mapping.windows import ArrayReader, gather
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape, TensorSpec
from restride.tensors.views import as_bytes
from restride.values import differences
from restride_server.store.bundles import PagedBundle, open_bundle
from restride_server.store.cache import Cache
from restride_server.store.catalog import Version
from restride_server.store.index import Generation, Index, Indexes, PieceKey, StoredPiece, inflated
from restride_server.store.objects import Tick
from restride_server.store.transfers import Downloads, ObjectRange, ReadRange

LISTING_LENGTH_BYTES = 8
_MOST_LISTING_BYTES = 1 << 30
_SLAB_BYTES = 4 << 20

Segments = Iterator[Array]
"""The bytes of a piece in C order, as they are cut for its differences. They never change once they are given."""


class ByteStream:
    """Bytes that come in parts, to be read by count."""

    def __init__(self, parts: Iterable[Array | memoryview], cut_short: Callable[[], Exception] = EOFError) -> None:
        self._parts, self._rest, self._cut_short = iter(parts), memoryview(b""), cut_short

    def has_more(self) -> bool:
        while not self._rest and (part := next(self._parts, None)) is not None:
            self._rest = memoryview(part)  # type: ignore[arg-type]
        return bool(self._rest)

    def parts(self, size_bytes: int) -> Iterator[memoryview]:
        while size_bytes:
            if not self.has_more():
                raise self._cut_short()
            part, self._rest = self._rest[:size_bytes], self._rest[size_bytes:]
            size_bytes -= len(part)
            yield part

    def read(self, size_bytes: int) -> bytes:
        data = bytearray()
        for part in self.parts(size_bytes):
            data += part
        return bytes(data)


class _Ancestor(NamedTuple):
    generation: int
    name: str
    """Its name in the cache."""
    bundle: PagedBundle
    indices: dict[str, int]


class Assembly:
    """Gives the pieces of an index, unchecked. Always call `close`."""

    def __init__(
        self, indexes: Indexes, cache: Cache, version: Version, index: Index, tick: Tick, *, is_remote: bool
    ) -> None:
        self._indexes, self._cache, self._version, self._index, self._tick = indexes, cache, version, index, tick
        self._is_remote = is_remote
        self._ancestor: _Ancestor | None = None
        self._downloads: Downloads | None = None
        self._rows: dict[PieceKey, int] = {}
        self._listings: dict[int, tuple[list[str], Array]] = {}
        """Each generation's objects, and a table with the object, begin and end of each piece in `_rows`."""

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()
        self._downloads = None

    def distrust_cache(self) -> bool:
        """Drops the cached ancestor, so that all is read from the store. False if there was none."""
        if (ancestor := self._ancestor) is None:
            return False
        self._cache.discard(ancestor.name)
        self._ancestor = None
        self.close()
        return True

    def segments(self, name: str, piece: StoredPiece) -> Segments:
        listed = ((own, self._listed(own, name, piece)) for own in self._generations(piece))
        patches = [(own, _RangeReader(self._read, found).read) for own, found in listed if found]
        if ancestor := self._ancestor_of(piece):
            olds = segments_of(ancestor.bundle, ancestor.indices[name], piece.region)
        else:
            whole, cuts = _RangeReader(self._read, _range_of(piece)), differences.segments(piece.size_bytes)
            olds = (np.frombuffer(whole.read(cut.stop - cut.start), np.uint8) for cut in cuts)
        for data in olds:
            self._tick()
            data = data.copy() if patches else data
            for generation, read in patches:
                try:
                    differences.apply(read, data)
                except InputError as error:
                    # A generation has no digest while it is being published, and then the fault is its sender's.
                    if error.reason != Reason.DAMAGED_TENSOR or not generation.bundle_digest:
                        raise
                    raise self._indexes.damaged(self._version, f"{sanitize(name)}: {error}", error.reason) from None
            yield data

    def last_difference(self, name: str, piece: StoredPiece) -> Iterator[bytes] | None:
        """The difference that the last generation stored for a piece, if it did."""
        if (found := self._listed(self._index.history[-1], name, piece)) is None:
            return None
        return iter(partial(_RangeReader(self._read, found).read, differences.SEGMENT_BYTES), b"")

    def find_ancestor(self) -> None:
        """Opens the latest earlier copy in the cache. Call it before making room there, which may evict that."""
        for number, digest, _ in reversed(self._index.history):
            if digest and (entry := self._cache.find_copy(digest, self._tick)):
                with entry.file, suppress(InputError):
                    bundle = open_bundle(entry.file, entry.name, self._tick)
                    indices = {own.name: index for index, own in enumerate(bundle.manifest.tensors)}
                    self._ancestor = _Ancestor(number, entry.name, bundle, indices)
                    return

    def _ancestor_of(self, piece: StoredPiece) -> _Ancestor | None:
        """The ancestor, if the piece starts from it. Reading a whole copy in a folder is as quick, and checks it."""
        is_older = self._ancestor and min(piece.stored, piece.changed) <= self._ancestor.generation
        return self._ancestor if is_older and (self._is_remote or piece.has_differences) else None

    def _generations(self, piece: StoredPiece) -> list[Generation]:
        """The generations that may have a difference to apply to a piece."""
        after = ancestor.generation if (ancestor := self._ancestor_of(piece)) else piece.stored
        return [own for own in self._index.history if after < own.number <= piece.changed]

    def _read(self, object_name: str, begin: int, end: int) -> bytes:
        read = partial(self._indexes.read, self._version)
        if not self._is_remote:
            return read(object_name, begin, end)
        self._downloads = self._downloads or Downloads(read, self._ranges(), self._cache, self._tick)
        return self._downloads.read(object_name, begin, end)

    def _ranges(self) -> Iterator[ObjectRange]:
        seen = set[int]()
        for pieces in self._index.tensors.values():
            for piece in pieces:
                for own in self._generations(piece):
                    if own.number not in seen:
                        seen.add(own.number)
                        yield from (ObjectRange(found, 0, size_bytes) for found, size_bytes in own.differences.items())
                if not self._ancestor_of(piece):
                    yield _range_of(piece)
        for own in self._index.history[-1:]:
            yield from (ObjectRange(found, 0, size_bytes) for found, size_bytes in own.differences.items())

    def _listed(self, generation: Generation, name: str, piece: StoredPiece) -> ObjectRange | None:
        if generation.number not in self._listings:
            self._listings[generation.number] = list(generation.differences), self._table(generation)
        names, table = self._listings[generation.number]
        if (row := self._rows.get((name, piece.start), len(table))) >= len(table) or table[row, 0] < 0:
            return None
        number, begin, end = table[row].tolist()
        return ObjectRange(names[number], begin, end)

    def _table(self, generation: Generation) -> Array:
        rows: dict[int, tuple[int, ...]] = {}
        for number, (object_name, size_bytes) in enumerate(generation.differences.items()):
            try:
                listing = _parse_listing(partial(self._read, object_name), object_name, size_bytes)
            except InputError:
                raise
            except ValueError:
                cause = f"the list of differences in {object_name} cannot be read."
                raise self._indexes.damaged(self._version, cause) from None
            rows |= {self._rows.setdefault(key, len(self._rows)): (number, *own[1:]) for key, own in listing.items()}
        table = np.full((len(self._rows), 3), -1, np.int64)
        table[list(rows)] = np.reshape(list(rows.values()), (-1, 3))
        return table


def _parse_listing(read: Callable[[int, int], bytes], object_name: str, size_bytes: int) -> dict[PieceKey, ObjectRange]:
    """Where an object of differences has that of each piece, by its tensor and its start. Raises ValueError."""
    end = size_bytes - LISTING_LENGTH_BYTES
    if end < 0 or (begin := end - int.from_bytes(read(end, size_bytes), "little")) < 0:
        raise ValueError
    listing, offset_bytes = {}, 0
    try:
        for name, start, length_bytes in inflated(read(begin, end), _MOST_LISTING_BYTES):
            if type(length_bytes) is not int or not 0 <= length_bytes <= begin - offset_bytes:
                raise ValueError
            listing[name, tuple(start)] = ObjectRange(object_name, offset_bytes, offset_bytes + length_bytes)
            offset_bytes += length_bytes
    except TypeError:
        raise ValueError from None
    return listing


class _RangeReader:
    def __init__(self, read: ReadRange, source: ObjectRange) -> None:
        self._read, (self._object, self._position, self._end) = read, source

    def read(self, size_bytes: int) -> bytes:
        begin, self._position = self._position, min(self._position + size_bytes, self._end)
        return self._read(self._object, begin, self._position) if begin < self._position else b""


def _slices(region: Region, origin: Shape = ()) -> tuple[slice, ...]:
    starts = [at - base for at, base in zip(region.start, origin, strict=True)] if origin else region.start
    return tuple(slice(at, at + size) for at, size in zip(starts, region.shape, strict=True))


def _range_of(piece: StoredPiece) -> ObjectRange:
    return ObjectRange(piece.object, piece.offset_bytes, piece.offset_bytes + piece.size_bytes)


def segments_of(bundle: PagedBundle, index: int, region: Region | None = None) -> Segments:
    """The segments of one of a bundle's tensors, or of a rectangle of it."""
    whole = bundle.bits(index)
    array = whole[_slices(region)] if region and whole.ndim else whole
    spread = math.prod(whole.shape[1:]) // math.prod(array.shape[1:])
    for segment in differences.segments(array.nbytes):
        bundle.pages.used((segment.stop - segment.start) * spread)
        if array.flags.c_contiguous:
            yield as_bytes(array)[segment]
        else:
            first, count = segment.start // array.itemsize, (segment.stop - segment.start) // array.itemsize
            yield as_bytes(gather(ArrayReader(array), run(first, 0, count), np.empty(count, array.dtype)))


def joined(spec: TensorSpec, regions: Sequence[Region], pieces: Sequence[Segments]) -> Iterator[Array]:
    """Joins pieces into a tensor's bytes in C order. That order also reads each piece from start to end."""
    if all(region.shape[1:] == spec.shape[1:] for region in regions):
        for number in sorted(range(len(regions)), key=regions.__getitem__):
            yield from pieces[number]
        return
    tiles, streams, carrier = tiling(spec.shape, regions), list(map(ByteStream, pieces)), spec.dtype.carrier
    for slab in _slabs(spec.shape, _SLAB_BYTES // carrier.itemsize):
        values, stop = np.empty(slab.shape, carrier), tuple(map(add, *slab))
        for number in tiles.meeting(slab.start, stop):
            low = tuple(map(max, slab.start, regions[number].start))
            high = map(min, stop, map(add, *regions[number]))
            shared = Region(low, tuple(end - begin for begin, end in zip(low, high, strict=True)))
            data = streams[number].read(math.prod(shared.shape) * carrier.itemsize)
            values[_slices(shared, slab.start)] = np.frombuffer(data, carrier).reshape(shared.shape)
        yield as_bytes(values)
    for stream in streams:  # A piece is checked as it ends.
        stream.has_more()


def _slabs(shape: Shape, most_elements: int) -> Iterator[Region]:
    """Rectangles that follow each other in C order."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most_elements)
    rest = shape[axis + 1 :]
    step = most_elements // math.prod(rest)
    for outer in np.ndindex(shape[:axis]):
        for at in range(0, shape[axis], step):
            yield Region((*outer, at, *[0] * len(rest)), (*[1] * axis, min(step, shape[axis] - at), *rest))
