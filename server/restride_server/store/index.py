"""A version's index, which says where its tensors and files lie in the store. docs/store-format.md specifies it.

A tensor is stored as pieces, one from each rank that held some of it. A piece is a whole copy, and the differences of
the versions since. Those versions are numbered as generations, since a version's base need not be the one before it.
"""

import base64
import gzip
import json
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import xxhash

from restride import limits
from restride.errors import Error, InputError
from restride.formats.safetensors.header import LENGTH_BYTES, parse_header
from restride.formats.safetensors.prepared import Prepared
from restride.mapping.pieces import Region
from restride.reasons import Reason
from restride.tensors.spec import Shape, TensorSpec
from restride.v1.model_pb2 import ModelFiles
from restride_server.store import records
from restride_server.store.bundles import described
from restride_server.store.cache import Remembered
from restride_server.store.catalog import Catalog, Version
from restride_server.store.objects import Objects
from restride_server.store.planner import Planner
from restride_server.store.records import Record

MOST_GENERATIONS = 50
"""A piece is stored whole again once its whole copy is this old, unless it has not changed."""

_REMEMBERED_BYTES, _REMEMBERED_NAMES = 16 << 20, 50_000
# About what a byte of a header and a piece take once they are parsed.
_HEADER_FACTOR, _PIECE_BYTES = 12, 600
# Calls wait for each other only to save parsing a larger index.
_QUICK_BYTES = 256 << 10
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, EOFError, OSError, zlib.error)

PieceKey = tuple[str, Shape]
"""The name of a piece's tensor, and where the piece starts."""


class StoredPiece(NamedTuple):
    start: Shape
    shape: Shape
    digest: str
    """The XXH3-128 of its bytes in this version."""
    object: str
    offset_bytes: int
    """Where its whole copy lies."""
    size_bytes: int
    stored: int
    """The generation of the whole copy."""
    changed: int
    """The last generation that changed it."""
    changes_bytes: int = 0
    """The size of its differences since the whole copy."""

    @property
    def region(self) -> Region:
        return Region(self.start, self.shape)

    @property
    def has_differences(self) -> bool:
        return self.changed > self.stored


class Generation(NamedTuple):
    number: int
    bundle_digest: str
    differences: dict[str, int]
    """The objects that lead to it from the generation before, with their sizes. Empty once no piece needs them."""


class StoredFile(NamedTuple):
    digest: str
    object: str
    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Index:
    header: str
    """The header of the bundle that the tensors make, which holds their manifest."""
    tensors: dict[str, list[StoredPiece]]
    """It leaves out those that are tied or empty."""
    files: dict[str, StoredFile]
    evidence: bytes
    """A serialized `RoleEvidence`."""
    history: list[Generation]
    """The latest generations, oldest first. The last is this version's."""

    @cached_property
    def bundle(self) -> Prepared:
        return described(parse_header(self.header.encode()), "its bundle")

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {output.name: output.spec for output in self.bundle.tensor_map.outputs}

    @cached_property
    def pieces(self) -> dict[PieceKey, StoredPiece]:
        return {(name, piece.start): piece for name, own in self.tensors.items() for piece in own}

    @property
    def memory_bytes(self) -> int:
        return _HEADER_FACTOR * len(self.header) + _PIECE_BYTES * sum(map(len, self.tensors.values()))

    @property
    def objects(self) -> set[str]:
        whole = {piece.object for pieces in self.tensors.values() for piece in pieces}
        differences = (generation.differences for generation in self.history)
        return whole.union((file.object for file in self.files.values()), *differences)

    def text(self) -> bytes:
        values = {
            "header": self.header,
            "tensors": {name: [piece._asdict() for piece in pieces] for name, pieces in self.tensors.items()},
            "files": {name: file._asdict() for name, file in self.files.items()},
            "evidence": base64.b64encode(self.evidence).decode(),
            "history": [generation._asdict() for generation in self.history],
        }
        return json.dumps(values, separators=(",", ":")).encode()


def compressed(text: bytes) -> bytes:
    return gzip.compress(text, 3, mtime=0)


def inflated(data: bytes, most_bytes: int) -> Any:
    """The JSON in a gzip stream. Raises ValueError if it is malformed, or longer than stated."""
    inflater = zlib.decompressobj(wbits=31)
    with suppress(*_MALFORMED):
        text = inflater.decompress(data, most_bytes + 1)
        if inflater.eof and not inflater.unused_data:
            return json.loads(text)
    raise ValueError("it is no JSON under gzip")


def _parse_index(data: bytes, most_bytes: int) -> Index:
    """Raises ValueError for what another writer got wrong. The record's digest has ruled out accidents."""
    try:
        values = inflated(data, most_bytes)
        index = Index(
            values["header"],
            {name: [_piece(own) for own in pieces] for name, pieces in values["tensors"].items()},
            {name: StoredFile(*map(own.__getitem__, StoredFile._fields)) for name, own in values["files"].items()},
            base64.b64decode(values["evidence"], validate=True),
            [Generation(*map(own.__getitem__, Generation._fields)) for own in values["history"]],
        )
        numbers = [number for file in index.files.values() for number in file[2:]]
        numbers += [number for own in index.history for number in (own.number, *own.differences.values())]
        is_sound = are_counts(numbers) and all(map(records.OBJECT_NAME.fullmatch, index.objects))
        digests = [own.bundle_digest for own in index.history]
        if is_sound and isinstance(index.header, str) and digests and all(map(str.isalnum, digests)):
            return index
    except _MALFORMED as error:
        raise ValueError(f"it is malformed ({type(error).__name__})") from None
    raise ValueError("it has a name or a number that no index has")


def _piece(values: dict[str, Any]) -> StoredPiece:
    piece = StoredPiece(
        tuple(values["start"]), tuple(values["shape"]), *map(values.__getitem__, StoredPiece._fields[2:])
    )
    if not (are_counts([*piece.start, *piece.shape, *piece[4:]]) and len(bytes.fromhex(piece.digest)) == 16):
        raise ValueError
    return piece


def are_counts(numbers: list[Any]) -> bool:
    return all(type(number) is int and 0 <= number <= limits.BUFFER_BYTES.most for number in numbers)


def index_name(upload_id: str) -> str:
    return f"{upload_id}-index.json.gz"


class Indexes:
    """Reads what the store holds of a version, in either format."""

    def __init__(self, objects: Objects, catalog: Catalog) -> None:
        self._objects, self._catalog, self._lock = objects, catalog, threading.Lock()
        self._known = Remembered[Index](_REMEMBERED_BYTES, lambda index: index.memory_bytes)
        self._names = Remembered[set[str]](_REMEMBERED_NAMES, len)
        # The ranks of a job all want one index at once, and it may be too large to remember.
        self._in_use: WeakValueDictionary[str, Index] = WeakValueDictionary()
        self._turns: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    def of(self, version: Version, planner: Planner) -> Index:
        record = version.record
        with self._lock:
            turn = self._turns.setdefault(record.upload_id, threading.Semaphore())
        with turn if record.index_bytes > _QUICK_BYTES else nullcontext():
            with self._lock:
                index = self._known.get(record.upload_id) or self._in_use.get(record.upload_id)
            planner.reserve(len(index.header) if index else record.index_bytes)
            if index is None:
                index = self._read(version) if record.index_digest else self._of_format_1(version, planner)
                with self._checking(version):
                    if index.bundle.manifest.file.digest != record.bundle_digest:
                        raise self.damaged(version, "its manifest is not the one in its record.")
                self.remember(record, index)
            return index

    def remember(self, record: Record, index: Index) -> None:
        with self._lock:
            self._in_use[record.upload_id] = index
        self._known.put(record.upload_id, index)
        self._names.put(record.upload_id, {index_name(record.upload_id), *index.objects})

    def objects_of(self, version: Version) -> set[str]:
        """The names of all the objects that it needs."""
        upload_id = version.record.upload_id
        if not version.record.index_digest:
            return {f"{upload_id}.safetensors", f"{upload_id}.files"}
        if (names := self._names.get(upload_id)) is None:
            self._names.put(upload_id, names := {index_name(upload_id), *self._read(version).objects})
        return names

    def file(self, version: Version, file: StoredFile) -> bytes:
        content = self.read(version, file.object, file.offset_bytes, file.offset_bytes + file.size_bytes)
        if xxhash.xxh3_128_hexdigest(content) != file.digest:
            raise self._mismatch(version, file.object)
        return content

    def read(self, version: Version, object_name: str, begin: int, end: int) -> bytes:
        key = records.object_key(version.record.name, object_name)
        if (data := self._objects.read_range(key, begin, end) if begin < end else b"") is None:
            raise self.damaged(version, f"{key} is missing.")
        if len(data) < end - begin:
            raise self.damaged(version, f"{key} is cut short, before byte {end}.")
        return data

    def damaged(self, version: Version, cause: str, reason: str = Reason.DAMAGED_STORE) -> Error:
        """The error for a damaged version, or for one that turns out to be deleted.

        Later versions may share the damage, so it leaves a note that has the next publish share nothing.
        """
        name = version.record.name
        if version.number and not self._catalog.has(name, version.number):
            return self._catalog.not_found(name, version.number)
        if version.record.index_digest:
            self.note_damage(name)
        return records.damaged(name, version.number, cause, reason)

    def note_damage(self, name: str) -> None:
        with suppress(Error):  # A reader may not be allowed to write.
            self._objects.replace(records.damage_key(name), b"{}\n")

    def is_damaged(self, name: str) -> bool:
        return self._objects.read(records.damage_key(name)) is not None

    @contextmanager
    def _checking(self, version: Version) -> Iterator[None]:
        """Reports a fault of a stored header as damage, and not as a fault of the caller's input."""
        try:
            yield
        except InputError as error:
            if error.reason in (Reason.NEWER_FORMAT, Reason.MODEL_NOT_FOUND):
                raise
            reason = error.reason if error.reason.startswith("DAMAGED_") else Reason.DAMAGED_STORE
            raise self.damaged(version, error.message, reason) from None

    def _mismatch(self, version: Version, object_name: str) -> Error:
        return self.damaged(
            version, f"{records.object_key(version.record.name, object_name)} does not match its digest."
        )

    def _checked(self, version: Version, object_name: str, digest: str) -> bytes:
        if (data := self._objects.read(key := records.object_key(version.record.name, object_name))) is None:
            raise self.damaged(version, f"{key} is missing.")
        if xxhash.xxh3_64_hexdigest(data) != digest:
            raise self._mismatch(version, object_name)
        return data

    def _read(self, version: Version) -> Index:
        record = version.record
        data = self._checked(version, index_name(record.upload_id), record.index_digest)
        try:
            return _parse_index(data, record.index_bytes)
        except ValueError as error:
            raise self.damaged(version, f"its index cannot be read: {error}.") from None

    def _of_format_1(self, version: Version, planner: Planner) -> Index:
        """Makes an index for a version whose tensors lie in one bundle, and its files in one message."""
        record = version.record
        bundle_name, files_name = f"{record.upload_id}.safetensors", f"{record.upload_id}.files"
        header_bytes = int.from_bytes(self.read(version, bundle_name, 0, LENGTH_BYTES), "little")
        if header_bytes > min(record.size_bytes, limits.HEADER_BYTES.most):
            raise self.damaged(version, "its bundle does not start with a header's length.")
        planner.reserve(header_bytes)
        with self._checking(version):
            header = parse_header(self.read(version, bundle_name, LENGTH_BYTES, LENGTH_BYTES + header_bytes))
            bundle = described(header, "its bundle")
        tensors = {}
        for (name, spec, _), offset_bytes in zip(bundle.tensor_map.outputs, bundle.offsets_bytes, strict=True):
            shape, begin = spec.addressable().shape, header.data_start + offset_bytes
            tensors[name] = [StoredPiece((0,) * len(shape), shape, "", bundle_name, begin, spec.size_bytes, 0, 0)]
        message = self._checked(version, files_name, record.files_digest) if record.files_digest else b""
        held = ModelFiles.FromString(message)
        files = {
            name: StoredFile(xxhash.xxh3_128_hexdigest(content), files_name, message.index(content), len(content))
            for name, content in held.contents.items()
        }
        return Index(header.text, tensors, files, held.evidence.SerializeToString(), [])
