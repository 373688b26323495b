"""One attempt to publish a version: check its header, take its bytes, store them, and make it visible.

The attempt shares what has not changed with its base, the newest version. It also writes the new version's local copy
as the bytes come, which checks every piece against its digest, and gives the manifest its own.

With many ranks, each first stores a part. One more call then joins the parts, reading them back from the store.
"""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from tempfile import TemporaryFile
from typing import Any, BinaryIO, cast

import xxhash

from restride import arguments, limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import LENGTH_BYTES
from restride.formats.safetensors.prepared import checked_map
from restride.mapping.pieces import Region, lies_in, tiling
from restride.pipeline.decode import wants_decoding
from restride.pipeline.describe import Description
from restride.reasons import Reason
from restride.recipes.quantized.layers import QUANTIZED
from restride.remote.protocol import frames
from restride.remote.protocol.models import NO_DIGEST, Item, check_file_name, check_metadata, check_name
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape, TensorSpec, spec_of
from restride.v1.model_pb2 import PublishHeader, PublishResponse, Target
from restride.v1.pack_pb2 import Manifest, PackOptions, PreparedFile
from restride_server.store import records, targets
from restride_server.store.assembly import Assembly, joined, segments_of
from restride_server.store.bundles import BundleWriter, open_bundle, size_of
from restride_server.store.catalog import Version
from restride_server.store.index import MOST_GENERATIONS, Generation, Index, Piece, StoredFile, compressed, index_name
from restride_server.store.models import ModelStore
from restride_server.store.objects import Step, check_room, disk_errors
from restride_server.store.planner import Planner
from restride_server.store.receiving import NewObjects, Receiver, Sent, Slot, is_due, mismatch
from restride_server.store.retention import PUBLISH_SECONDS, Marker
from restride_server.store.succession import NO_CONFIG, Predecessor, check_has_values
from restride_server.store.transfers import Uploads


@dataclass(frozen=True)
class _Base:
    version: Version
    index: Index


def publication(store: ModelStore, header: PublishHeader) -> "Upload":
    return (Upload if header.HasField("part") else Publication)(store, header)


class Upload:
    """A rank's part. Call `begin`, `receive` and `commit`, and always `close`.

    If the planner stops `begin` or `commit`, that step may be called again.
    """

    def __init__(self, store: ModelStore, header: PublishHeader) -> None:
        self._store, self._header, self._name = store, header, check_name(header.name)
        if any(named.tensor.data or named.tensor.strides_elements for named in header.tensors):
            raise frames.malformed("a tensor has data or strides in the header. Send it in chunks, in C order.")
        if (header.sent_files or header.part_ids or header.HasField("part")) and not header.sends_items:
            raise frames.malformed("the header has files to send or parts, which need sends_items.")
        self._step_number = header.step if header.HasField("step") and not header.force else None
        self._upload_id, self._deadline = secrets.token_hex(16), time.time() + PUBLISH_SECONDS
        self._open = ExitStack()
        self._check: Step = lambda: None
        self._uploads = self._open.enter_context(closing(Uploads(store.objects, self._step)))
        self._base: _Base | None = None
        self._slots: list[Slot] = []
        """Those that the data has items for."""
        self._sent: dict[tuple[str, Shape], Sent] = {}
        self._has_marker = self._may_be_committed = False
        self.after_version = 0
        self.warnings: list[str] = []

    def begin(self, session: Session, planner: Planner) -> PublishResponse | None:
        """Refuses all that can be refused without data. Returns the outcome if the call needs none."""
        self._check, header, catalog = session.check, self._header, self._store.catalog
        self.after_version = catalog.highest_number(self._name)
        catalog.check_step(self._name, self._step_number, self.after_version)
        if newest := self._newest():
            self._base = self._shared(newest, planner)
        self._slots = []
        for piece in header.part.pieces:
            if not 0 <= piece.tensor < len(header.tensors):
                raise frames.malformed(f"a piece is of tensor {piece.tensor}, which the header lacks.")
            named, region = header.tensors[piece.tensor], Region(tuple(piece.start), tuple(piece.shape))
            spec = spec_of(named.tensor)
            if 0 in region.shape or not lies_in(region, spec.addressable().shape):
                raise frames.malformed(f"a piece of {sanitize(named.name)} is empty, or does not lie in its shape.")
            self._slots.append(self._slot(named.name, spec, region))
        # The base describes every rank's pieces, so it is not kept through the upload.
        self._base_number, self._base = self._base.version.number if self._base else 0, None
        self._model_bytes = sum(spec_of(named.tensor).size_bytes for named in header.tensors)
        limits.MODEL_BYTES.check(max(self._model_bytes, sum(slot.size_bytes for slot in self._slots)))
        catalog.probe()
        self._hold(Marker())
        return None

    @property
    def base_digests(self) -> bytes:
        """One for each item."""
        return b"".join(bytes.fromhex(slot.base.digest) if slot.base else NO_DIGEST for slot in self._slots)

    @property
    def buffer_sizes_bytes(self) -> list[int] | None:
        """None if the data is one buffer of items."""
        if self._header.sends_items:
            return None
        return [0 if own.HasField("tied_to") else spec_of(own.tensor).size_bytes for own in self._header.tensors]

    @property
    def piece_count(self) -> int:
        return max(len(self._header.tensors), len(self._slots), len(self._sent))

    def receive(self, session: Session, data: Iterable[memoryview]) -> None:
        receiver = self._receiver(session, data)
        for slot in self._slots:
            receiver.part(slot)
        receiver.finish()
        differences = self._new.finish()
        self._uploads.finish()
        is_based = any(sent.kind != Item.WHOLE for sent in receiver.sent.values())
        self._part = {
            "base": self._base_number if is_based else 0,
            "differences": differences,
            "tensors": {slot.name: _form_of(slot.spec) for slot in self._slots},
            "pieces": [(slot.name, *slot.region, *self._placed(slot, receiver.sent)) for slot in self._slots],
        }

    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> PublishResponse:
        self._check_in_time(session)
        self._hold(Marker(part=self._part))
        self._may_be_committed = True
        return PublishResponse(part_id=self._upload_id)

    def close(self) -> None:
        """If the store cannot be reached, the marker stays for the garbage collector."""
        self._open.close()
        with suppress(Error):
            self._release()

    def _release(self) -> None:
        if self._has_marker and not self._may_be_committed:
            self._store.retention.release(self._name, [self._upload_id], uploads=[self._upload_id])

    def _step(self) -> None:
        self._check()

    def _hold(self, marker: Marker) -> None:
        self._has_marker = True
        self._store.retention.hold(self._name, self._upload_id, marker._replace(highest=self.after_version))

    def _newest(self) -> Version | None:
        """None also if its record is damaged, or of a later format."""
        with _unless(Reason.MODEL_NOT_FOUND, Reason.DAMAGED_STORE, Reason.NEWER_FORMAT):
            return self._store.catalog.find(self._name, 0)
        return None

    def _shared(self, version: Version, planner: Planner) -> _Base | None:
        """None if nothing may be shared with it. Writers of format 1 delete its objects, whoever uses them."""
        store = self._store
        if self._header.shares_nothing or not version.record.index_digest or store.indexes.is_damaged(self._name):
            return None
        with _unless(Reason.MODEL_NOT_FOUND, "DAMAGED_"):
            index = store.indexes.of(version, planner)
            for file in () if store.is_remote or self._header.HasField("part") else index.files.values():
                store.indexes.file(version, file)
            return _Base(version, index)
        return None

    def _slot(self, name: str, spec: TensorSpec, region: Region) -> Slot:
        piece = self._base.index.pieces.get((name, region.start)) if self._base else None
        fits = self._base and piece and piece.shape == region.shape and self._base.index.specs[name] == spec
        return Slot(name, spec, region, piece if fits else None)

    @property
    def _generation(self) -> int:
        return self._base.index.history[-1].number + 1 if self._base else 1

    def _receiver(self, session: Session, data: Iterable[memoryview]) -> Receiver:
        self._check = session.check
        self._new = NewObjects(self._uploads, self._name, self._upload_id, self._model_bytes, self._slots)
        return Receiver(data, self._new, self._generation, has_items=self._header.sends_items)

    def _placed(self, slot: Slot, sent: dict[tuple[str, Shape], Sent]) -> Sent:
        key = slot.name, slot.region.start
        place = self._new.places.get(key)
        return sent[key]._replace(object=place[0], offset_bytes=place[1]) if place else sent[key]

    def _check_in_time(self, session: Session) -> None:
        session.check()
        if time.time() > self._deadline:
            raise _expired(f"the publish took more than {PUBLISH_SECONDS // 3600} hours, so its upload may be gone.")


class Publication(Upload):
    """A whole version, whose tensors come with it or in parts."""

    def __init__(self, store: ModelStore, header: PublishHeader) -> None:
        super().__init__(store, header)
        self._publish_id = header.publish_id or secrets.token_hex(16)
        if not records.PUBLISH_ID.fullmatch(self._publish_id):
            raise arguments.wrong_type("publish_id", self._publish_id, "up to 32 ASCII letters and digits")
        if not all(map(records.UPLOAD_ID.fullmatch, header.part_ids)):
            raise arguments.wrong_type("part_ids", header.part_ids[:], "what the calls that stored the parts answered")
        sizes = (("a file's size_bytes", file.size_bytes) for file in header.sent_files)
        for label, number in ("keep", header.keep), ("after_version", header.after_version), *sizes:
            if number < 0:
                raise arguments.wrong_type(label, number, "0 or more")
        limits.HEADER_BYTES.check(sum(file.size_bytes for file in header.sent_files))
        for file_name in (*header.files.contents, *(file.name for file in header.sent_files)):
            check_file_name(file_name)
        check_metadata(header.metadata_json)
        targets.to_record(header.targets)
        self._carries_targets = not (header.targets or header.clears_targets)
        self._carries_config = header.file.config_json != NO_CONFIG
        if not self._carries_config:
            header.file.config_json = ""
        self._has_followed = self._is_settled = False
        self._files: dict[str, StoredFile] = {}
        self._differences: dict[str, int] = {}
        self._is_committed = False
        # The digests come once the data has.
        self._record = records.Record(self._name, self._publish_id, "", self._upload_id, 0, "")

    def begin(self, session: Session, planner: Planner) -> PublishResponse | None:
        self._check, header, store = session.check, self._header, self._store
        if header.abandons_parts:
            self._is_settled = True
            return PublishResponse(part_id="")
        highest = self.after_version = store.catalog.highest_number(self._name)
        if header.HasField("after_version"):
            self.after_version = min(highest, header.after_version)
        if earlier := self._earlier_attempt():
            return earlier
        store.catalog.check_step(self._name, self._step_number, highest)
        store.catalog.probe()
        parts = store.retention.parts(self._name, header.part_ids)
        while not self._has_followed:
            self._follow_newest(planner, {part["base"] for part in parts if part} - {0})
        if None in parts or not store.retention.are_held(self._name, header.part_ids):
            if earlier := self._earlier_attempt():
                return earlier
            raise _expired("a part of this publish is not in the store. It may have been abandoned, or be too old.")
        self._manifest = manifest = self._plan(planner)
        self._frame = bundle.frame(manifest)
        limits.MODEL_BYTES.check(size_of(self._frame))
        self._tensors = self._slots_of_tensors(parts)
        every = [slot for slots in self._tensors.values() for slot in slots]
        self._model_bytes, self._slots = sum(slot.size_bytes for slot in every), [] if parts else every
        if root := store.objects.path_of(""):
            with disk_errors("the store", root):
                check_room(root, sum(slot.size_bytes for slot in self._slots if not slot.base))
        self._assembly = self._open.enter_context(self._assembly_of(every))
        self._file, self._disk_errors = self._new_copy(size_of(self._frame))
        return None

    def _new_copy(self, size_bytes: int) -> tuple[BinaryIO, Callable[[], AbstractContextManager[None]]]:
        """The file for the local copy, and what names its disk's errors. A folder can do without the cache."""
        cache, root = self._store.cache, self._store.objects.path_of("")
        try:
            self._assembly.find_ancestor()
            return self._open.enter_context(cache.new_file(size_bytes, is_spare=root is not None)), cache.errors
        except Error as error:
            if root is None or error.reason not in (Reason.DISK_FULL, Reason.STORE_UNAVAILABLE):
                raise
        errors = partial(disk_errors, "the store", root)
        with errors():
            return cast(BinaryIO, self._open.enter_context(TemporaryFile(buffering=0, dir=root))), errors

    @property
    def base_digests(self) -> bytes:
        files = (self._base_file(file.name) for file in self._header.sent_files)
        return b"".join(bytes.fromhex(file.digest) if file else NO_DIGEST for file in files) + super().base_digests

    def receive(self, session: Session, data: Iterable[memoryview]) -> None:
        receiver, header = self._receiver(session, data), self._header
        self._files |= {name: self._new.file(content) for name, content in header.files.contents.items()}
        for file in header.sent_files:
            self._files[file.name] = receiver.file(file.name, file.size_bytes, self._base_file(file.name))
        if header.part_ids:
            receiver.finish()
        else:
            self._sent = receiver.sent
        with self._disk_errors():
            writer = BundleWriter(self._file, self._manifest, self._frame)
        for index, slots in self._tensors.items():
            pieces = [self._checked(slot, self._bytes_of(slot, receiver)) for slot in slots]
            parts = joined(slots[0].spec.addressable(), [slot.region for slot in slots], pieces)
            writer.write_whole(index, parts, self._disk_errors)
        receiver.finish()
        with self._disk_errors():
            text = writer.finish()[LENGTH_BYTES:].decode()
        self._data_digest = xxhash.xxh3_64_hexdigest("".join(map(writer.digest_of, self._tensors)).encode())
        self._store_due_pieces()
        self._differences |= self._new.finish()
        self._index = self._index_of(text)
        self._uploads.put(records.object_key(self._name, index_name(self._upload_id)), self._describe(self._index))
        self._uploads.finish()
        if header.keep and not self._store.is_remote:
            self._read_back()

    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> PublishResponse:
        store, record = self._store, self._record
        if sent_digest not in ("", self._data_digest) and not self._header.sends_items:
            raise mismatch("the data", sent_digest, self._data_digest)
        store.indexes.remember(record, self._index)
        if isinstance(self._file.name, os.PathLike | str) and not self._file.closed:  # It is in the cache.
            store.copies.keep(self._file, record.bundle_digest, self._index)
        self._open.close()
        # A worker that wakes to the version finds its form ready, and a target that fails stops the publish.
        for target in self._header.targets:
            with error_context(self._title(target)):
                options = PackOptions(recipe=target.recipe)
                store.forms.obtain(session, Version(0, record), options, planner).entry.file.close()
        self._check_in_time(session)
        # If the store fails, the record may exist all the same. Then only the garbage collector can tell.
        self._may_be_committed = True
        try:
            number, is_own = store.catalog.commit(record, self.after_version, self._step_number)
        except InputError:
            self._may_be_committed = False
            raise
        self._may_be_committed, self._is_settled = False, True
        self._is_committed = is_own
        return PublishResponse(version=number)

    def _release(self) -> None:
        if self._may_be_committed:
            return
        store, name, header = self._store, self._name, self._header
        ids = ([self._upload_id] if self._has_marker else []) + (header.part_ids[:] if self._is_settled else [])
        if not self._is_committed:
            store.retention.release(name, ids, uploads=ids)
        else:
            spent = {*self._differences, *(sent.object for sent in self._sent.values() if sent.object)}
            store.retention.release(name, ids, spent - self._index.objects)
            if not self._base and store.indexes.is_damaged(name):
                store.objects.delete(records.damage_key(name))

    def _earlier_attempt(self) -> PublishResponse | None:
        is_repeated = self._header.HasField("after_version")
        if number := is_repeated and self._store.catalog.number_of(self._name, self._publish_id, self.after_version):
            self._is_settled = True
            return PublishResponse(version=number)
        return None

    def _follow_newest(self, planner: Planner, bases_of_parts: set[int]) -> None:
        header, store = self._header, self._store
        if header.keep:
            check_has_values(header)
        try:
            try:
                newest = store.catalog.find(self._name, 0)
            except InputError:
                self._take_base(None, planner, bases_of_parts)
                raise
            self._take_base(newest, planner, bases_of_parts)
            self._carry_over(Predecessor(store.indexes, newest, planner), newest)
        except InputError as error:
            if error.reason != Reason.MODEL_NOT_FOUND:
                raise
            # Another publisher's `keep` may have deleted that version just now.
            self._has_followed = not (self.after_version and store.catalog.newest_number(self._name))
        else:
            self._has_followed = True

    def _take_base(self, newest: Version | None, planner: Planner, bases_of_parts: set[int]) -> None:
        """The marker comes first, and then the check that the base is still there."""
        catalog, version = self._store.catalog, newest
        if bases_of_parts:
            record = catalog.read_if_sound(self._name, number := max(bases_of_parts))
            version = Version(number, record) if isinstance(record, records.Record) else None
        base = version and self._shared(version, planner)
        self._hold(Marker(objects=base.index.objects if base else (), uploads=self._header.part_ids[:]))
        self._base = base if base and catalog.has(self._name, base.version.number) else None
        if bases_of_parts and (len(bases_of_parts) > 1 or not self._base) and not self._earlier_attempt():
            raise _base_changed("the parts of this publish refer to a version that is gone, or to different ones")

    def _carry_over(self, newest: Predecessor, version: Version) -> None:
        header = self._header
        try:
            if header.keep:
                newest.check_replaceable_by(header)
            for name, file in newest.carry_config_and_files(header).items() if self._carries_config else ():
                if self._base_file(name) == file:
                    self._files[name] = file
                else:
                    header.files.contents[name] = self._store.indexes.file(version, file)
        except Error as error:
            # A model that needs nothing of a damaged version may take its place.
            has_files = header.files.contents or header.sent_files
            is_whole = not self._carries_config or (header.file.config_json and has_files)
            if not (is_whole and error.reason.startswith("DAMAGED_")):
                raise
        if self._carries_targets:
            newest.carry_targets(header)

    def _base_file(self, name: str) -> StoredFile | None:
        return self._base.index.files.get(name) if self._base else None

    def _title(self, target: Target) -> str:
        carried = " that carries over from the newest version" if self._carries_targets else ""
        return f"the {targets.type_name(target.device_type)} target{carried}"

    def _plan(self, planner: Planner) -> Manifest:
        """The manifest of the tensors as they are. Planning the targets finds their faults before any data is sent."""
        header = self._header
        model, warnings = Description(list(header.tensors), PreparedFile(), header.files.evidence), list[str]()
        model.file.CopyFrom(header.file)
        model.file.metadata.pop(bundle.MANIFEST_KEY, None)
        manifest = planner.plan(model, PackOptions()).manifest
        checked_map(manifest)
        may_be_quantized = any(named.tensor.dtype in QUANTIZED for named in header.tensors)
        for target in header.targets:
            if may_be_quantized and wants_decoding(PackOptions(recipe=target.recipe)):
                continue  # Decoding needs some of the data. The form is still built before the version appears.
            title = self._title(target)
            with error_context(title):
                plan = planner.plan(model, PackOptions(recipe=target.recipe))
            warnings += [f"{title}: {warning}" for warning in plan.warnings]
        self.warnings = warnings
        return manifest

    def _slots_of_tensors(self, parts: list[Any]) -> dict[int, list[Slot]]:
        """By the index of each tensor that has bytes of its own."""
        regions: dict[str, list[Region]] = {}
        specs = {entry.name: spec_of(entry) for entry in self._manifest.tensors} if parts else {}
        for part in parts:
            for name, form in part["tensors"].items():
                if name in specs and form != _form_of(specs[name]):
                    raise frames.malformed(f"a part describes {sanitize(name)} otherwise than the header does.")
            self._differences |= part["differences"]
            for name, start, shape, *sent in part["pieces"]:
                regions.setdefault(name, []).append(Region(tuple(start), tuple(shape)))
                self._sent[name, tuple(start)] = Sent(*sent)
        tensors = {}
        for index, entry in enumerate(self._manifest.tensors):
            if entry.size_bytes and not entry.HasField("tied_to"):
                shape = (spec := spec_of(entry)).addressable().shape
                own = sorted(regions.pop(entry.name, [])) if parts else [Region((0,) * len(shape), shape)]
                with error_context(entry.name):
                    tiling(shape, own)
                tensors[index] = [self._slot(entry.name, spec, region) for region in own]
                if parts and not all(
                    slot.base or self._sent[slot.name, slot.region.start].object for slot in tensors[index]
                ):
                    raise frames.malformed(f"a part describes {sanitize(entry.name)} otherwise than the header does.")
        for name in regions:
            raise frames.malformed(f"a part has a piece of {sanitize(name)}, to which the header gives no bytes.")
        return tensors

    def _piece(self, slot: Slot) -> Piece:
        return self._sent[slot.name, slot.region.start].piece(slot, self._generation)

    def _history(self, bundle_digest: str) -> list[Generation]:
        earlier = self._base.index.history if self._base else []
        return [*earlier, Generation(self._generation, bundle_digest, self._differences)]

    def _assembly_of(self, slots: Iterable[Slot]) -> closing[Assembly]:
        """Of all that is in the store already."""
        tensors: dict[str, list[Piece]] = {}
        for slot in slots:
            if piece := self._piece(slot) if self._header.part_ids else slot.base:
                tensors.setdefault(slot.name, []).append(piece)
        version = self._base.version if self._base else Version(0, self._record)
        return self._store.copies.assembly(version, Index("", tensors, {}, b"", self._history("")), self._step)

    def _stored(self, name: str, piece: Piece | None) -> Iterator[Array]:
        assert piece
        try:
            yield from self._assembly.segments(name, piece)
        except Error as error:
            if isinstance(error, InputError) and error.reason == Reason.DAMAGED_TENSOR:  # A part came so.
                raise
            if self._base and (error.reason.startswith("DAMAGED_") or error.reason == Reason.MODEL_NOT_FOUND):
                raise _base_changed(f"{self._base.version}, to which this publish refers, is damaged") from None
            raise

    def _bytes_of(self, slot: Slot, receiver: Receiver) -> Iterator[Array]:
        if self._header.part_ids:
            return self._stored(slot.name, self._piece(slot))
        return receiver.piece(slot, partial(self._stored, slot.name, slot.base))

    def _checked(self, slot: Slot, parts: Iterable[Array]) -> Iterator[Array]:
        key, digest = (slot.name, slot.region.start), xxhash.xxh3_128()
        for part in parts:
            digest.update(part.data)
            yield part
        sent = self._sent[key]
        if sent.digest not in ("", digest.hexdigest()):
            if (
                self._base
                and slot.base
                and sent.kind != Item.WHOLE
                and _digest_of(self._stored(slot.name, slot.base)) != slot.base.digest
            ):
                if not self._assembly.distrust_cache():
                    self._store.indexes.note_damage(self._name)
                raise _base_changed(f"{self._base.version}, to which this publish refers, is damaged")
            raise mismatch(slot.name, sent.digest, digest.hexdigest())
        self._sent[key] = sent._replace(digest=digest.hexdigest())

    def _read_back(self) -> None:
        """Older versions will be deleted for this one. S3 checks what it is sent, and a folder does not."""
        version = Version(0, self._record)
        with self._store.copies.assembly(version, self._index, self._step) as written:
            for name, pieces in self._index.tensors.items():
                for piece in (own for own in pieces if own.stored == self._generation):
                    if (found := _digest_of(written.segments(name, piece))) != piece.digest:
                        raise mismatch(name, piece.digest, found)

    def _store_due_pieces(self) -> None:
        """From the local copy, so that no trainer has to send them."""
        copy = None
        for index, slots in self._tensors.items():
            for slot in slots:
                if is_due(slot, self._sent[slot.name, slot.region.start].kind, self._generation):
                    copy = copy or open_bundle(self._file, self._name, self._step)
                    for _ in self._new.whole(slot, (part.copy() for part in segments_of(copy, index, slot.region))):
                        pass

    def _index_of(self, header_text: str) -> Index:
        tensors = {
            slots[0].name: [self._placed(slot, self._sent).piece(slot, self._generation) for slot in slots]
            for slots in self._tensors.values()
        }
        spans = {(piece.stored, piece.changed) for pieces in tensors.values() for piece in pieces}
        history = [
            own if any(stored < own.number <= changed for stored, changed in spans) else own._replace(differences={})
            for own in self._history(self._manifest.file.digest)[-MOST_GENERATIONS:]
        ]
        evidence = self._header.files.evidence.SerializeToString(deterministic=True)
        return Index(header_text, tensors, dict(sorted(self._files.items())), evidence, history)

    def _describe(self, index: Index) -> bytes:
        """Completes the record, and returns the index as it is stored."""
        data, header = compressed(text := index.text()), self._header
        files = repr([(name, file.digest) for name, file in index.files.items()]).encode() + index.evidence
        self._record = replace(
            self._record,
            published_at=datetime.now(UTC).isoformat(timespec="seconds"),
            size_bytes=self._model_bytes,
            bundle_digest=self._manifest.file.digest,
            files_digest=xxhash.xxh3_64_hexdigest(files),
            targets=targets.to_record(header.targets),
            index_digest=xxhash.xxh3_64_hexdigest(data),
            index_bytes=len(text),
            step=header.step if header.HasField("step") else None,
            metadata_json=header.metadata_json,
        )
        return data


@contextmanager
def _unless(*reasons: str) -> Iterator[None]:
    """Suppresses the errors whose reasons start so."""
    try:
        yield
    except Error as error:
        if not error.reason.startswith(reasons):
            raise


def _form_of(spec: TensorSpec) -> str:
    return f"{spec.dtype.name}{list(spec.shape)}"


def _digest_of(parts: Iterable[Array]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part.data)
    return digest.hexdigest()


def _expired(cause: str) -> Error:
    return Error(Reason.PUBLISH_EXPIRED, f"{cause} Publish again.", "ABORTED")


def _base_changed(cause: str) -> Error:
    return Error(Reason.BASE_CHANGED, f"{cause}. Publish again, with shares_nothing.", "ABORTED")
