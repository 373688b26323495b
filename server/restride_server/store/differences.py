"""Computes the differences between two versions' forms, once for all who ask alike.

The cache keeps them as a bundle of two tensors of bytes: a serialized `Differences`, and the differences end to end.
So they are checked, evicted and sent as a form is.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from restride.formats.safetensors import bundle
from restride.manifest.entries import stored_ties
from restride.pipeline.describe import Description, plan_model
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import UINT8, Array
from restride.tensors.spec import spec_of
from restride.tensors.views import as_bytes
from restride.v1.model_pb2 import Differences
from restride.v1.pack_pb2 import ManifestEntry, PackOptions, PreparedFile
from restride.v1.tensor_pb2 import NamedTensor
from restride.values import differences
from restride_server.store.assembly import segments_of
from restride_server.store.bundles import BundleWriter, PagedBundle, header_bytes, open_bundle
from restride_server.store.cache import CacheEntry, Remembered, entry_name
from restride_server.store.catalog import Version
from restride_server.store.copies import LocalCopies
from restride_server.store.forms import Forms, request_key
from restride_server.store.objects import Tick
from restride_server.store.planner import Planner

_REMEMBERED_BYTES = 4 << 20
# Larger stored differences may take longer to download than to compute.
_STORED_SHARE = 1 / 16
# Each run of a sample may map a huge page.
_SAMPLED_BYTES = 32 << 20

_Stored = Callable[[ManifestEntry, ManifestEntry], Iterable[bytes] | None]
"""Gives the difference between two tensors, if the store has it."""

Wanted = tuple[Version, PackOptions]
"""One form of a version."""


class DifferenceFile(NamedTuple):
    entry: CacheEntry
    listing: bytes
    """A serialized `Differences`."""


def pair_key(old: Wanted, new: Wanted) -> str:
    return request_key(*old) + request_key(*new)


class DifferenceFiles:
    def __init__(self, forms: Forms, copies: LocalCopies) -> None:
        self._forms, self._copies, self._cache = forms, copies, copies.cache
        self._known = Remembered[tuple[str, bytes]](_REMEMBERED_BYTES, lambda known: len(known[1]) + 512)

    def cached(self, old: Wanted, new: Wanted) -> DifferenceFile | None:
        """The file, if this process has given it out before and it is still there. This is quick."""
        name, listing = self._known.get(pair_key(old, new)) or ("", b"")
        return DifferenceFile(entry, listing) if (entry := self._cache.lookup(name)) else None

    def obtain(self, session: Session, old: Wanted, new: Wanted, planner: Planner, *, recheck: bool) -> DifferenceFile:
        """Finds or builds the file. With `recheck`, neither it nor the forms are trusted for having been sound."""
        form = self._forms.obtain(session, *new, planner, recheck=recheck).entry
        with form.file:
            base = self._forms.obtain(session, *old, planner, recheck=recheck).entry
            with base.file:
                variant = hashlib.sha256(f"differences {base.name} {form.name}".encode()).hexdigest()[:32]
                name = entry_name(new[0].record.bundle_digest, variant)
                build = partial(self._build, base, form, None if recheck else (old[0], new[0]), planner)
                obtain = partial(self._cache.obtain, name, 0, build, session.check)
                entry = obtain()
                if recheck:  # It may be sound in itself, and made from a form that was not.
                    entry.file.close()
                    self._cache.discard(entry.name)
                    entry = obtain()
        try:
            stored = open_bundle(entry.file, entry.name, session.check)
            listing = Differences.FromString(stored.open(0).read().tobytes())
        except BaseException:
            entry.file.close()
            self._cache.discard(entry.name)
            raise
        listing.start_bytes = stored.files[0].header.data_start + stored.offsets_bytes[1]
        found = DifferenceFile(entry, listing.SerializeToString())
        self._known.put(pair_key(old, new), (entry.name, found.listing))
        return found

    @contextmanager
    def _stored(self, versions: tuple[Version, Version] | None, tick: Tick, planner: Planner) -> Iterator[_Stored]:
        """Finds the publisher's own differences, which serve each tensor that a form holds as it was published."""
        if versions is None or not versions[1].record.index_digest:
            yield lambda *_: None
            return
        before, after = (self._copies.indexes.of(version, planner) for version in versions)
        follows = [own.bundle_digest for own in after.history[-2:-1]] == [versions[0].record.bundle_digest]
        is_small = sum(after.history[-1].differences.values()) < _STORED_SHARE * versions[1].record.size_bytes
        digests = {entry.name: entry.digest for entry in before.bundle.manifest.tensors}
        names = {
            (digests.get(entry.name), entry.digest, entry.size_bytes): entry.name
            for entry in (after.bundle.manifest.tensors if follows and is_small else ())
            if len(after.tensors.get(entry.name, ())) == 1
        }

        def stored(base: ManifestEntry, entry: ManifestEntry) -> Iterable[bytes] | None:
            name = names.get((base.digest, entry.digest, entry.size_bytes))
            return None if name is None else assembly.last_difference(name, after.tensors[name][0])

        with self._copies.assembly(versions[1], replace(after, tensors={}), tick) as assembly:
            yield stored

    def _build(
        self,
        base: CacheEntry,
        form: CacheEntry,
        versions: tuple[Version, Version] | None,
        planner: Planner,
        file: BinaryIO,
        tick: Tick,
    ) -> str:
        planner.reserve(header_bytes(base.file) + header_bytes(form.file))
        old, new = (open_bundle(entry.file, entry.name, tick) for entry in (base, form))
        # A bundle's header comes first and states its sizes, which are known only at the end.
        with self._cache.scratch() as scratch, open(scratch.fileno(), "r+b", closefd=False) as data:
            with self._stored(versions, tick, planner) as stored:
                listing = _write_differences(old, new, stored, data).SerializeToString()
            sizes_bytes = {"listing": len(listing), "differences": data.tell()}
            tensors = [
                NamedTensor(name=name, tensor={"shape": [size_bytes], **UINT8.fields})
                for name, size_bytes in sizes_bytes.items()
            ]
            manifest = plan_model(Description(tensors, PreparedFile()), PackOptions()).manifest
            writer = BundleWriter(file, manifest, bundle.frame(manifest))
            data.seek(0)
            for index, parts in enumerate([[listing], iter(partial(data.read, differences.SEGMENT_BYTES), b"")]):
                tick()
                writer.write_whole(index, (np.frombuffer(part, np.uint8) for part in parts if part))
        writer.finish()
        return manifest.file.digest


def _write_differences(old: PagedBundle, new: PagedBundle, stored: _Stored, data: BinaryIO) -> Differences:
    """Writes and lists those that save bytes. The forms are not checked, since a reader checks each result."""
    listing, indices = Differences(), {entry.name: index for index, entry in enumerate(old.manifest.tensors)}
    for index, (entry, tied_to) in enumerate(zip(new.manifest.tensors, stored_ties(new.manifest), strict=True)):
        if tied_to != index or (base_index := indices.get(entry.name)) is None:
            continue
        base, spec, begin = old.manifest.tensors[base_index], spec_of(entry), data.tell()
        if spec_of(base) != spec:
            continue
        if base.digest != entry.digest:
            if differences.are_unrelated(_sampled(old, base_index), _sampled(new, index), spec.dtype.width_bytes):
                continue
            encode = partial(differences.encode, width_bytes=spec.dtype.width_bytes)
            data.writelines(stored(base, entry) or map(encode, segments_of(old, base_index), segments_of(new, index)))
        if (size_bytes := data.tell() - begin) < entry.size_bytes or not size_bytes:
            listing.tensors.add(tensor=index, base_digest=base.digest, offset_bytes=begin, size_bytes=size_bytes)
            listing.saved_bytes += entry.size_bytes - size_bytes
        else:
            data.truncate(data.seek(begin))
    return listing


def _sampled(form: PagedBundle, index: int) -> Array:
    form.pages.used(min(form.manifest.tensors[index].size_bytes, _SAMPLED_BYTES))
    return as_bytes(form.bits(index))
