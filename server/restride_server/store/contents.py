"""The tensors of a version that is being published: puts them together, checks them, and makes their index.

Each tensor comes from the items of the call, from the base version, or from the parts that ranks have stored. It is
written to the version's local copy as it comes. That checks every piece against its digest, and gives the manifest its
own digests.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import BinaryIO, cast

import xxhash

from restride import limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import LENGTH_BYTES
from restride.mapping.pieces import Region, tiling
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import Item
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec, spec_of
from restride.v1.pack_pb2 import Manifest
from restride_server.store import records
from restride_server.store.assembly import joined, segments_of
from restride_server.store.bundles import BundleWriter, open_bundle, size_of
from restride_server.store.catalog import Version
from restride_server.store.index import (
    MOST_GENERATIONS,
    Generation,
    Index,
    PieceKey,
    StoredFile,
    StoredPiece,
)
from restride_server.store.models import ModelStore
from restride_server.store.objects import Tick, disk_errors
from restride_server.store.receiving import Base, NewObjects, Receiver, Sent, Slot, is_due, mismatch, slot_for
from restride_server.store.retention import StoredPart


class NewContents:
    """Refuses parts that do not fit the manifest. Call `open`, and then `receive`."""

    def __init__(
        self,
        store: ModelStore,
        name: str,
        manifest: Manifest,
        base: Base | None,
        parts: Sequence[StoredPart],
        tick: Tick,
    ) -> None:
        self._store, self._name, self.manifest, self._base, self._tick = store, name, manifest, base, tick
        self._frame = bundle.frame(manifest)
        limits.MODEL_BYTES.check(size_of(self._frame))
        self._generation = base.index.history[-1].number + 1 if base else 1
        self._has_parts = bool(parts)
        self._sent: dict[PieceKey, Sent] = {}
        self._differences: dict[str, int] = {}
        self._tensors = self._slots_of_tensors(parts)
        self.slots = [slot for slots in self._tensors.values() for slot in slots]
        self.size_bytes = sum(slot.size_bytes for slot in self.slots)

    def _slots_of_tensors(self, parts: Sequence[StoredPart]) -> dict[int, list[Slot]]:
        """The slots of each tensor that has bytes of its own, by its index."""
        regions: dict[str, list[Region]] = {}
        specs = {entry.name: spec_of(entry) for entry in self.manifest.tensors} if parts else {}
        for part in parts:
            for name, text in part["tensors"].items():
                if name in specs and text != spec_text(specs[name]):
                    raise _described_otherwise(name)
            self._differences |= part["differences"]
            for name, start, shape, *sent in part["pieces"]:
                regions.setdefault(name, []).append(Region(tuple(start), tuple(shape)))
                self._sent[name, tuple(start)] = Sent(*sent)
        tensors = {}
        for index, entry in enumerate(self.manifest.tensors):
            if entry.size_bytes and not entry.HasField("tied_to"):
                shape = (spec := spec_of(entry)).addressable().shape
                own = sorted(regions.pop(entry.name, [])) if parts else [Region((0,) * len(shape), shape)]
                with error_context(entry.name):
                    tiling(shape, own)
                tensors[index] = [slot_for(entry.name, spec, region, self._base) for region in own]
                if parts and not all(slot.base or self._sent[slot.key].object for slot in tensors[index]):
                    raise _described_otherwise(entry.name)
        if regions:
            stray = sanitize(next(iter(regions)))
            raise frames.malformed(f"a part has a piece of {stray}, to which the header gives no bytes.")
        return tensors

    def open(self, stack: ExitStack, record: records.Record) -> None:
        """Gets ready to read what the store has already, and to write the local copy. `stack` closes both."""
        stored: dict[str, list[StoredPiece]] = {}
        for slot in self.slots:
            if piece := self._piece(slot) if self._has_parts else slot.base:
                stored.setdefault(slot.name, []).append(piece)
        version = self._base.version if self._base else Version(0, record)
        index = Index("", stored, {}, b"", self._history(""))
        self._assembly = stack.enter_context(self._store.copies.assembly(version, index, self._tick))
        self._file, self._disk_errors = self._new_copy(stack)

    def _new_copy(self, stack: ExitStack) -> tuple[BinaryIO, Callable[[], AbstractContextManager[None]]]:
        """The file for the local copy, and what names its disk's errors. A folder can do without the cache."""
        cache, root = self._store.cache, self._store.objects.path_of("")
        try:
            self._assembly.find_ancestor()
            return stack.enter_context(cache.new_file(size_of(self._frame), is_spare=root is not None)), cache.errors
        except Error as error:
            if root is None or error.reason not in (Reason.DISK_FULL, Reason.STORE_UNAVAILABLE):
                raise
        errors = partial(disk_errors, "the store", root)
        with errors():
            return cast(BinaryIO, stack.enter_context(TemporaryFile(buffering=0, dir=root))), errors

    def receive(self, receiver: Receiver, new: NewObjects, files: dict[str, StoredFile], evidence: bytes) -> None:
        """Takes the rest of the data, starts the last uploads of tensors, and sets `index` and `data_digest`."""
        if self._has_parts:
            receiver.finish()
        else:
            self._sent = receiver.sent
        with self._disk_errors():
            writer = BundleWriter(self._file, self.manifest, self._frame)
        for index, slots in self._tensors.items():
            pieces = [self._checked(slot, self._bytes_of(slot, receiver)) for slot in slots]
            parts = joined(slots[0].spec.addressable(), [slot.region for slot in slots], pieces)
            writer.write_whole(index, parts, self._disk_errors)
        receiver.finish()
        with self._disk_errors():
            header = writer.finish()[LENGTH_BYTES:].decode()
        self.data_digest = xxhash.xxh3_64_hexdigest("".join(map(writer.digest_of, self._tensors)).encode())
        self._store_due_pieces(new)
        self._differences |= new.finish()
        tensors = {
            slots[0].name: [new.placed(slot, self._sent[slot.key]).piece(slot, self._generation) for slot in slots]
            for slots in self._tensors.values()
        }
        self.index = Index(header, tensors, dict(sorted(files.items())), evidence, self._needed_history(tensors))

    def read_back(self, record: records.Record) -> None:
        """Checks the pieces that have just been stored whole against their digests."""
        with self._store.copies.assembly(Version(0, record), self.index, self._tick) as written:
            for name, pieces in self.index.tensors.items():
                for piece in (own for own in pieces if own.stored == self._generation):
                    if (found := _digest_of(written.segments(name, piece))) != piece.digest:
                        raise mismatch(name, piece.digest, found)

    def keep_copy(self) -> None:
        """Leaves the local copy to the cache, if it was written there and is still open."""
        if isinstance(self._file.name, os.PathLike | str) and not self._file.closed:
            self._store.copies.keep(self._file, self.manifest.file.digest, self.index)

    def unused_objects(self) -> set[str]:
        """Those that were uploaded for this version, and that it does not need after all."""
        return {*self._differences, *(sent.object for sent in self._sent.values() if sent.object)} - self.index.objects

    def _piece(self, slot: Slot) -> StoredPiece:
        return self._sent[slot.key].piece(slot, self._generation)

    def _history(self, bundle_digest: str) -> list[Generation]:
        earlier = self._base.index.history if self._base else []
        return [*earlier, Generation(self._generation, bundle_digest, self._differences)]

    def _needed_history(self, tensors: dict[str, list[StoredPiece]]) -> list[Generation]:
        """The latest generations, without the differences that no piece needs any more."""
        spans = {(piece.stored, piece.changed) for pieces in tensors.values() for piece in pieces}
        return [
            own if any(stored < own.number <= changed for stored, changed in spans) else own._replace(differences={})
            for own in self._history(self.manifest.file.digest)[-MOST_GENERATIONS:]
        ]

    def _bytes_of(self, slot: Slot, receiver: Receiver) -> Iterator[Array]:
        if self._has_parts:
            return self._stored(slot.name, self._piece(slot))
        return receiver.piece(slot, self._generation, partial(self._stored, slot.name, slot.base))

    def _stored(self, name: str, piece: StoredPiece | None) -> Iterator[Array]:
        assert piece
        try:
            yield from self._assembly.segments(name, piece)
        except Error as error:
            if isinstance(error, InputError) and error.reason == Reason.DAMAGED_TENSOR:  # A rank sent it so.
                raise
            if self._base and error.reason.startswith(("DAMAGED_", Reason.MODEL_NOT_FOUND)):
                raise _damaged(self._base) from None
            raise

    def _checked(self, slot: Slot, parts: Iterable[Array]) -> Iterator[Array]:
        """Passes a piece's bytes on. If they do not match their digest, it finds out whether the base is to blame."""
        digest = xxhash.xxh3_128()
        for part in parts:
            digest.update(part.data)
            yield part
        sent = self._sent[slot.key]
        if sent.digest not in ("", digest.hexdigest()):
            old = None if sent.kind == Item.WHOLE else slot.base
            if self._base and old and _digest_of(self._stored(slot.name, old)) != old.digest:
                if not self._assembly.distrust_cache():
                    self._store.indexes.note_damage(self._name)
                raise _damaged(self._base)
            raise mismatch(slot.name, sent.digest, digest.hexdigest())
        self._sent[slot.key] = sent._replace(digest=digest.hexdigest())

    def _store_due_pieces(self, new: NewObjects) -> None:
        """Stores the pieces that are due to be whole again. They come from the local copy, so nobody sends them."""
        copy = None
        for index, slots in self._tensors.items():
            for slot in slots:
                if is_due(slot, self._sent[slot.key].kind, self._generation):
                    copy = copy or open_bundle(self._file, self._name, self._tick)
                    for _ in new.whole(slot, (part.copy() for part in segments_of(copy, index, slot.region))):
                        pass


def spec_text(spec: TensorSpec) -> str:
    """A tensor's dtype and shape, as a part states them."""
    return f"{spec.dtype.name}{list(spec.shape)}"


def base_changed(cause: str) -> Error:
    return Error(Reason.BASE_CHANGED, f"{cause}. Publish again, with shares_nothing.", "ABORTED")


def _damaged(base: Base) -> Error:
    return base_changed(f"{base.version}, to which this publish refers, is damaged")


def _described_otherwise(name: str) -> InputError:
    return frames.malformed(f"a part describes {sanitize(name)} otherwise than the header does.")


def _digest_of(parts: Iterable[Array]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part.data)
    return digest.hexdigest()
