"""Reads the items of a publish, and writes what is new in them to the store as they come."""

import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.safetensors.header import LENGTH_BYTES, METADATA, Entry, entry_for, framed, header_json
from restride.mapping.pieces import Region
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import DIGEST_BYTES, Item
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape, TensorSpec
from restride.tensors.views import round_up
from restride.values import differences
from restride_server.store import records
from restride_server.store.assembly import LISTING_LENGTH_BYTES, ByteStream, Segments
from restride_server.store.catalog import Version
from restride_server.store.index import MOST_GENERATIONS, Index, PieceKey, StoredFile, StoredPiece, compressed
from restride_server.store.transfers import Upload, Uploads

# An object is freed only with the last piece in it, so pieces share one only if they are small beside their model.
_FILES, _LEAST_FILE_BYTES, _MOST_FILE_BYTES = 256, 64 << 10, 4 << 20
_MOST_ENTRIES = 4096
_DATA_ALIGNMENT_BYTES = 16


class Slot(NamedTuple):
    """The place of a piece in the new version."""

    name: str
    spec: TensorSpec
    """Of the whole tensor."""
    region: Region
    base: StoredPiece | None
    """What the base version has there."""

    @property
    def key(self) -> PieceKey:
        return self.name, self.region.start

    @property
    def size_bytes(self) -> int:
        return math.prod(self.region.shape) * self.spec.addressable().dtype.width_bytes


@dataclass(frozen=True)
class Base:
    """The version with which a new one shares what has not changed."""

    version: Version
    index: Index


def slot_for(name: str, spec: TensorSpec, region: Region, base: Base | None) -> Slot:
    piece = base.index.pieces.get((name, region.start)) if base else None
    fits = base and piece and piece.shape == region.shape and base.index.specs[name] == spec
    return Slot(name, spec, region, piece if fits else None)


class Sent(NamedTuple):
    """What an item made of a slot."""

    kind: int
    digest: str
    changes_bytes: int = 0
    object: str = ""
    offset_bytes: int = 0

    def piece(self, slot: Slot, generation: int) -> StoredPiece:
        base = slot.base
        if self.object:
            changed = base.changed if base and self.kind == Item.KEPT else generation
            return StoredPiece(
                *slot.region, self.digest, self.object, self.offset_bytes, slot.size_bytes, generation, changed
            )
        assert base
        if self.kind == Item.KEPT:
            return base
        return base._replace(
            digest=self.digest, changed=generation, changes_bytes=base.changes_bytes + self.changes_bytes
        )


def is_due(slot: Slot, kind: int, generation: int) -> bool:
    """Whether the piece is to be stored whole again, which bounds the differences that a reader must apply."""
    if kind == Item.WHOLE or (base := slot.base) is None:
        return False
    has_differences = kind == Item.DIFFERENCE or base.has_differences
    return has_differences and (generation - base.stored >= MOST_GENERATIONS or base.changes_bytes >= slot.size_bytes)


class NewObjects:
    """The objects of one upload: whole pieces in plain safetensors files, one object of differences, and files."""

    def __init__(self, uploads: Uploads, name: str, upload_id: str, model_bytes: int, slots: Iterable[Slot]) -> None:
        self._uploads, self._name, self._upload_id = uploads, name, upload_id
        self._sent_bytes = sum(slot.size_bytes for slot in slots)
        self._file_bytes = min(max(model_bytes // _FILES, _LEAST_FILE_BYTES), _MOST_FILE_BYTES)
        self._numbers = itertools.count()
        self._entries: dict[str, tuple[Slot, Entry]] = {}
        self._data = bytearray()
        self._differences: Upload | None = None
        self._listing: list[tuple[str, Shape, int]] = []
        self._places: dict[PieceKey, tuple[str, int]] = {}

    def placed(self, slot: Slot, sent: Sent) -> Sent:
        """Adds the object and the offset, if the piece was stored whole. Call it after `finish`."""
        place = self._places.get(slot.key)
        return sent._replace(object=place[0], offset_bytes=place[1]) if place else sent

    def whole(self, slot: Slot, parts: Iterable[Array]) -> Iterator[Array]:
        """Stores the parts as it passes them on."""
        if slot.size_bytes >= self._file_bytes:
            object_name, start = self._start_of({_label(slot): (slot, _entry(slot, 0))})
            upload = self._uploads.start(self._key(object_name), len(start) + slot.size_bytes)
            upload.write(memoryview(start))
            for part in parts:
                upload.write(part.data)
                yield part
            upload.end()
            return
        data = bytearray()
        for part in parts:
            data += part.data
            yield part
        # Loaders map each tensor where it lies, so it must start on a multiple of its width.
        if len(self._data) % slot.spec.addressable().dtype.width_bytes or _label(slot) in self._entries:
            self._end_file()
        self._entries[_label(slot)] = slot, _entry(slot, len(self._data))
        self._data += data
        if len(self._data) >= self._file_bytes or len(self._entries) >= _MOST_ENTRIES:
            self._end_file()

    def _start_of(self, entries: dict[str, tuple[Slot, Entry]]) -> tuple[str, bytes]:
        """The name of a new file of these entries, and all that comes before its data."""
        object_name = f"{self._upload_id}-{next(self._numbers)}.safetensors"
        header = header_json({label: entry for label, (_, entry) in entries.items()}, {"format": "pt"})
        data_start = round_up(LENGTH_BYTES + len(header), _DATA_ALIGNMENT_BYTES)
        for slot, entry in entries.values():
            self._places[slot.key] = object_name, data_start + entry.begin
        return object_name, framed(header, data_start)

    def _end_file(self) -> None:
        if self._entries:
            object_name, start = self._start_of(self._entries)
            self._uploads.put(self._key(object_name), start, self._data)
            self._entries, self._data = {}, bytearray()

    def add_difference(self, encoded: bytes) -> None:
        key = self._key(self._differences_name)
        self._differences = self._differences or self._uploads.start(key, 2 * self._sent_bytes, is_slow=True)
        self._differences.write(memoryview(encoded))

    def end_difference(self, slot: Slot, size_bytes: int) -> None:
        self._listing.append((*slot.key, size_bytes))

    def file(self, content: bytes) -> StoredFile:
        object_name = f"{self._upload_id}-{next(self._numbers)}.file"
        self._uploads.put(self._key(object_name), content)
        return StoredFile(xxhash.xxh3_128_hexdigest(content), object_name, 0, len(content))

    def finish(self) -> dict[str, int]:
        """Starts the last uploads. Returns the object of differences, if there is one, with its size."""
        self._end_file()
        if self._differences is None:
            return {}
        listing = compressed(json.dumps(self._listing, separators=(",", ":")).encode())
        self._differences.write(memoryview(listing + len(listing).to_bytes(LISTING_LENGTH_BYTES, "little")))
        self._differences.end()
        return {self._differences_name: self._differences.size_bytes}

    @property
    def _differences_name(self) -> str:
        return f"{self._upload_id}-changes.bin"

    def _key(self, object_name: str) -> str:
        return records.object_key(self._name, object_name)


def _label(slot: Slot) -> str:
    """Such as "fc.weight", or for a part of it "fc.weight[0:4,0:8]"."""
    if slot.region.shape == slot.spec.addressable().shape and slot.name != METADATA:
        return slot.name
    return f"{slot.name}[{','.join(f'{at}:{at + size}' for at, size in zip(*slot.region, strict=True))}]"


def _entry(slot: Slot, begin: int) -> Entry:
    if slot.region.shape == slot.spec.addressable().shape:
        return entry_for(slot.spec.dtype, slot.spec.shape, begin)
    return entry_for(slot.spec.addressable().dtype, slot.region.shape, begin)


class Receiver:
    """Reads one item at a time. Without `has_items`, the data is just the bytes of each tensor."""

    def __init__(self, data: Iterable[memoryview], new: NewObjects, *, has_items: bool) -> None:
        self._stream, self._new, self._has_items = ByteStream(data, _cut_short), new, has_items
        self.sent: dict[PieceKey, Sent] = {}

    def file(self, name: str, size_bytes: int, base: StoredFile | None) -> StoredFile:
        if (kind := self._kind(name, base is not None)) == Item.DIFFERENCE:
            raise frames.malformed(f"the file {sanitize(name)} comes as a difference, as only tensors can.")
        stored = base if base and kind == Item.KEPT else self._new.file(self._stream.read(size_bytes))
        if (digest := self._stream.read(DIGEST_BYTES).hex()) != stored.digest:
            raise mismatch(name, digest, stored.digest)
        return stored

    def piece(self, slot: Slot, generation: int, base: Callable[[], Segments]) -> Iterator[Array]:
        """Gives the piece's new bytes. The caller checks them against the digest in `sent`, if that is not empty."""
        kind, sizes_bytes = self._kind(slot.name, slot.base is not None), list[int]()
        if kind == Item.WHOLE:
            yield from self._whole(slot)
        elif kind == Item.KEPT:
            yield from base()
        else:
            encoded = self._difference(slot, sizes_bytes, stores=not is_due(slot, kind, generation))
            yield from (_patched(slot, old, own) for own, old in zip(encoded, base(), strict=True))
        self._end(slot, kind, sum(sizes_bytes))

    def part(self, slot: Slot) -> None:
        """Only stores the item. The call that joins the parts checks it."""
        kind, sizes_bytes = self._kind(slot.name, slot.base is not None), list[int]()
        if kind != Item.KEPT:
            for _ in self._whole(slot) if kind == Item.WHOLE else self._difference(slot, sizes_bytes):
                pass
        self._end(slot, kind, sum(sizes_bytes))

    def finish(self) -> None:
        if self._stream.has_more():
            raise InputError(Reason.DATA_SIZE_MISMATCH, "the chunks hold more bytes than the header declares.")

    def _kind(self, name: str, has_base: bool) -> int:
        kind = self._stream.read(1)[0] if self._has_items else Item.WHOLE
        if kind > max(Item) or (kind != Item.WHOLE and not has_base):
            raise frames.malformed(f"the item of {sanitize(name)} starts with {kind}, which its base does not allow.")
        return kind

    def _whole(self, slot: Slot) -> Iterator[Array]:
        return self._new.whole(slot, (np.frombuffer(part, np.uint8) for part in self._stream.parts(slot.size_bytes)))

    def _difference(self, slot: Slot, sizes_bytes: list[int], *, stores: bool = True) -> Iterator[bytes]:
        for segment in differences.segments(slot.size_bytes):
            with error_context(slot.name):
                encoded = b"".join(differences.read_encoded(self._stream.read, segment.stop - segment.start))
            if stores:
                self._new.add_difference(encoded)
                sizes_bytes.append(len(encoded))
            yield encoded
        if stores:
            self._new.end_difference(slot, sum(sizes_bytes))

    def _end(self, slot: Slot, kind: int, changes_bytes: int) -> None:
        digest = self._stream.read(DIGEST_BYTES).hex() if self._has_items else ""
        if kind == Item.KEPT and slot.base and digest != slot.base.digest:
            raise mismatch(slot.name, digest, slot.base.digest)
        self.sent[slot.key] = Sent(int(kind), digest, changes_bytes)


def _patched(slot: Slot, old: Array, encoded: bytes) -> Array:
    with error_context(slot.name):
        differences.apply(io.BytesIO(encoded).read, new := old.copy())
    return new


def mismatch(name: str, stated: str, found: str) -> Error:
    message = f"{sanitize(name)} came with the digest {sanitize(stated)}, but its bytes have {found}."
    return Error(Reason.DAMAGED_TENSOR, f"{message} Nothing was stored. Publish again.", "DATA_LOSS")


def _cut_short() -> InputError:
    return InputError(Reason.DATA_SIZE_MISMATCH, "the chunks hold fewer bytes than the header declares.")
