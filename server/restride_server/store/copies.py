"""The local copy of a version: one bundle in the cache, from which all its forms are made.

It is mapped, so it must be on a local disk: a network's file can vanish from under a mapping. A new copy is filled as
its tensors are asked for, so a conversion goes on while the rest is downloaded.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import BinaryIO

from restride.errors import Error, InputError, sanitize
from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import framed
from restride.io.appending import write_at_start
from restride.mapping.pieces import tiling
from restride.reasons import Reason
from restride_server.store.assembly import Assembly, joined
from restride_server.store.bundles import BundleWriter, PagedBundle, open_bundle, size_of
from restride_server.store.cache import Cache, CacheEntry, copy_names
from restride_server.store.catalog import Version
from restride_server.store.index import Index, Indexes
from restride_server.store.objects import Tick


class LocalCopy:
    """A copy that the cache has already."""

    writer: BundleWriter | None = None
    """Set while it is being filled."""
    is_begun = False
    """Whether it is being filled, and some tensor has been asked for."""

    def __init__(self, cache: Cache, entry: CacheEntry, tick: Tick) -> None:
        self._cache, self._entry, self.file = cache, entry, entry.file
        self.bundle: PagedBundle = open_bundle(entry.file, entry.name, tick)

    def complete(self) -> None:
        """Keeps it as a source of forms."""

    def as_form(self) -> CacheEntry:
        """Keeps it as the form that is the version itself. The caller closes the file."""
        entry = self._cache.renamed(self._entry, copy_names(self._entry.digest)[1])
        return entry._replace(file=open(os.dup(self.file.fileno()), "rb", 0))


class _NewCopy(LocalCopy):
    """A copy whose tensors are written as they are first read."""

    writer: BundleWriter

    def __init__(
        self, copies: "LocalCopies", version: Version, index: Index, assembly: Assembly, file: BinaryIO, tick: Tick
    ) -> None:
        self._copies, self._version, self._index, self._assembly, self.file = copies, version, index, assembly, file
        frame = frame_of(index)
        with copies.cache.errors():
            write_at_start(file.fileno(), framed(index.header.encode(), frame.data_start))
            self.writer = BundleWriter(file, index.bundle.manifest, frame)
        self.bundle = open_bundle(file, str(version), tick, self._prepare)
        self._missing = {self.bundle.offsets_bytes[at]: at for at in self.writer.order}
        self._lock = threading.Lock()

    def complete(self) -> None:
        self._fill_all()
        self._copies.keep(self.file, self._version.record.bundle_digest, self._index)

    def as_form(self) -> CacheEntry:
        self._fill_all()
        digest = self._version.record.bundle_digest
        return self._copies.cache.keep(self.file, copy_names(digest)[1], digest)

    def _fill_all(self) -> None:
        with self._lock, self._copies.cache.errors():
            for offset_bytes in list(self._missing):
                self._fill(offset_bytes)
            self.writer.flush()

    def _prepare(self, index: int) -> None:
        with self._lock, self._copies.cache.errors():
            if (offset_bytes := self.bundle.offsets_bytes[index]) in self._missing:
                self._fill(offset_bytes)
                self.writer.flush()

    def _fill(self, offset_bytes: int) -> None:
        if not self.is_begun:  # A plan alone, or a form that is cached, needs no room.
            self._assembly.find_ancestor()
            self._copies.cache.make_room(size_bytes := size_of(frame_of(self._index)), size_bytes)
            self.is_begun = True
        index = self._missing[offset_bytes]
        entry, indexes = self.bundle.manifest.tensors[index], self._copies.indexes
        spec, pieces = self._index.specs[entry.name].addressable(), self._index.tensors.get(entry.name, [])
        regions = [piece.region for piece in pieces]
        try:
            tiling(spec.shape, regions)
            if any(piece.size_bytes != math.prod(piece.shape) * spec.dtype.width_bytes for piece in pieces):
                raise InputError(Reason.DAMAGED_STORE, "a piece's size is not that of its shape.")
        except InputError as error:
            raise indexes.damaged(self._version, f"{sanitize(entry.name)}: {error.message}") from None
        while True:
            segments = [self._assembly.segments(entry.name, piece) for piece in pieces]
            self.writer.write_whole(index, joined(spec, regions, segments))
            if self.writer.digest_of(index) == entry.digest:
                break
            if not self._assembly.distrust_cache():
                cause = f"the tensor {sanitize(entry.name)} does not match its digest."
                raise indexes.damaged(self._version, cause, Reason.DAMAGED_TENSOR)
        del self._missing[offset_bytes]
        self.bundle.checked.add(index)


class LocalCopies:
    def __init__(self, indexes: Indexes, cache: Cache, *, is_remote: bool) -> None:
        self.indexes, self.cache, self._is_remote = indexes, cache, is_remote

    def is_spare(self, index: Index) -> bool:
        """Whether the copy is cheap to make again, because its tensors all lie whole in a folder."""
        return not (self._is_remote or any(generation.differences for generation in index.history))

    def keep(self, file: BinaryIO, digest: str, index: Index) -> None:
        """Takes in a complete copy, unless readers may be sharing one already."""
        name, as_form = copy_names(digest)
        entry = self.cache.lookup(as_form) or self.cache.keep(file, name, digest, is_spare=self.is_spare(index))
        entry.file.close()

    def assembly(self, version: Version, index: Index, tick: Tick) -> closing[Assembly]:
        return closing(Assembly(self.indexes, self.cache, version, index, tick, is_remote=self._is_remote))

    @contextmanager
    def opened(self, version: Version, index: Index, tick: Tick) -> Iterator[LocalCopy]:
        """The cached copy, or a new one. That is kept only if the block completes it, and others wait meanwhile."""
        digest = version.record.bundle_digest
        names, is_spare = copy_names(digest), self.is_spare(index)
        with ExitStack() as stack:
            if (entry := self.cache.lookup(names[0], is_spare=is_spare) or self.cache.lookup(names[1])) is None:
                progress = stack.enter_context(self.cache.turn(names[0], tick))
                if (entry := self.cache.find_copy(digest, progress)) is None:
                    assembly = stack.enter_context(self.assembly(version, index, progress))
                    file = stack.enter_context(self.cache.new_file(0, is_spare=is_spare))
                    yield _NewCopy(self, version, index, assembly, file, progress)
                    return
        with entry.file:
            try:
                found = LocalCopy(self.cache, entry, tick)
            except Error:
                self.cache.discard(entry.name)
                raise
            yield found


def frame_of(index: Index) -> bundle.Frame:
    header = index.bundle.files[0].header
    return bundle.Frame(
        bundle.Placement(header.entries, index.bundle.offsets_bytes, header.data_bytes), header.data_start, ""
    )
