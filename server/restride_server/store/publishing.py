"""One attempt to publish a version: check its header, take its bytes, store them, and make it visible.

The attempt shares what has not changed with its base, the newest version. Its marker keeps the base's objects from
being freed meanwhile, as retention.py explains.

With many ranks, each first stores a part. One more call then joins the parts, reading them back from the store.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime

import xxhash

from restride import arguments, limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.safetensors import bundle
from restride.formats.safetensors.prepared import checked_map
from restride.mapping.pieces import Region, lies_in
from restride.pipeline.decode import wants_decoding
from restride.pipeline.describe import Description
from restride.reasons import Reason
from restride.recipes.quantized.layers import QUANTIZED
from restride.remote.protocol import frames
from restride.remote.protocol.models import NO_DIGEST, Item, check_file_name, check_metadata, check_name
from restride.remote.transport.interface import Session
from restride.tensors.spec import spec_of
from restride.v1.model_pb2 import PublishHeader, PublishResponse, Target
from restride.v1.pack_pb2 import Manifest, PackOptions, PreparedFile
from restride_server.store import records, targets
from restride_server.store.catalog import Version
from restride_server.store.contents import NewContents, base_changed, spec_text
from restride_server.store.index import StoredFile, compressed, index_name
from restride_server.store.models import ModelStore
from restride_server.store.objects import Tick, check_room, disk_errors
from restride_server.store.planner import Planner
from restride_server.store.receiving import Base, NewObjects, Receiver, Slot, mismatch, slot_for
from restride_server.store.retention import PUBLISH_SECONDS, Marker, StoredPart
from restride_server.store.succession import NO_CONFIG, Predecessor, check_has_values
from restride_server.store.transfers import Uploads


def new_attempt(store: ModelStore, header: PublishHeader) -> "Attempt":
    return (_PartAttempt if header.HasField("part") else _VersionAttempt)(store, header)


class Attempt(ABC):
    """One call of Publish. Call `begin`, `receive` and `commit`, and always `close`.

    If the planner stops `begin` or `commit`, that step may be called again.
    """

    def __init__(self, store: ModelStore, header: PublishHeader) -> None:
        self._store, self._header, self._name = store, header, check_name(header.name)
        if any(named.tensor.data or named.tensor.strides_elements for named in header.tensors):
            raise frames.malformed("a tensor has data or strides in the header. Send it in chunks, in C order.")
        if (header.sent_files or header.part_ids or header.HasField("part")) and not header.sends_items:
            raise frames.malformed("the header has files to send or parts, which need sends_items.")
        self._step = header.step if header.HasField("step") and not header.force else None
        self._upload_id, self._deadline = secrets.token_hex(16), time.time() + PUBLISH_SECONDS
        self._open = ExitStack()
        self._check: Tick = lambda: None
        self._uploads = self._open.enter_context(closing(Uploads(store.objects, self._tick)))
        self._slots: list[Slot] = []
        """Those that the data has items for."""
        self._has_marker = self._may_be_committed = False
        self.after_version = self.piece_count = 0
        self.warnings: list[str] = []

    @abstractmethod
    def begin(self, session: Session, planner: Planner) -> PublishResponse | None:
        """Refuses all that can be refused without data. Returns the outcome if the call needs none."""

    @abstractmethod
    def receive(self, session: Session, data: Iterable[memoryview]) -> None: ...

    @abstractmethod
    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> PublishResponse: ...

    @abstractmethod
    def _release(self) -> None:
        """Removes the attempt's markers, and frees what it has stored in vain."""

    def close(self) -> None:
        """If the store cannot be reached, or may have the outcome, the marker stays for the garbage collector."""
        self._open.close()
        if not self._may_be_committed:
            with suppress(Error):
                self._release()

    @property
    def base_digests(self) -> bytes:
        """The digest of what the base has in the place of each item."""
        return b"".join(bytes.fromhex(slot.base.digest) if slot.base else NO_DIGEST for slot in self._slots)

    @property
    def buffer_sizes_bytes(self) -> list[int] | None:
        """The size of each tensor's buffer in the data, or None if that is one buffer of items."""
        if self._header.sends_items:
            return None
        return [0 if own.HasField("tied_to") else spec_of(own.tensor).size_bytes for own in self._header.tensors]

    def _tick(self) -> None:
        self._check()

    def _hold(self, marker: Marker) -> None:
        self._has_marker = True
        self._store.retention.hold(self._name, self._upload_id, marker._replace(highest=self.after_version))

    def _shared(self, version: Version, planner: Planner) -> Base | None:
        """The version as a base, if it can be one. Writers of format 1 delete its objects, whoever uses them."""
        store = self._store
        if self._header.shares_nothing or not version.record.index_digest or store.indexes.is_damaged(self._name):
            return None
        with records.ignoring(Reason.MODEL_NOT_FOUND, "DAMAGED_"):
            index = store.indexes.of(version, planner)
            for file in () if store.is_remote or self._header.HasField("part") else index.files.values():
                store.indexes.file(version, file)
            return Base(version, index)
        return None

    def _check_in_time(self, session: Session) -> None:
        session.check()
        if time.time() > self._deadline:
            raise _expired(f"the publish took more than {PUBLISH_SECONDS // 3600} hours, so its upload may be gone.")


class _PartAttempt(Attempt):
    """Stores one rank's pieces, and describes them in its marker."""

    def begin(self, session: Session, planner: Planner) -> None:
        self._check, header, catalog = session.check, self._header, self._store.catalog
        self.after_version = catalog.highest_number(self._name)
        catalog.check_step(self._name, self._step, self.after_version)
        newest = None
        with records.ignoring(Reason.MODEL_NOT_FOUND, Reason.DAMAGED_STORE, Reason.NEWER_FORMAT):
            newest = catalog.find(self._name, 0)
        # The base describes every rank's pieces, so it is not kept through the upload.
        base = self._shared(newest, planner) if newest else None
        self._base_number, self._slots = base.version.number if base else 0, []
        for piece in header.part.pieces:
            if not 0 <= piece.tensor < len(header.tensors):
                raise frames.malformed(f"a piece is of tensor {piece.tensor}, which the header lacks.")
            named, region = header.tensors[piece.tensor], Region(tuple(piece.start), tuple(piece.shape))
            spec = spec_of(named.tensor)
            if 0 in region.shape or not lies_in(region, spec.addressable().shape):
                raise frames.malformed(f"a piece of {sanitize(named.name)} is empty, or does not lie in its shape.")
            self._slots.append(slot_for(named.name, spec, region, base))
        self.piece_count = max(len(header.tensors), len(self._slots))
        self._model_bytes = sum(spec_of(named.tensor).size_bytes for named in header.tensors)
        limits.MODEL_BYTES.check(max(self._model_bytes, sum(slot.size_bytes for slot in self._slots)))
        catalog.probe()
        self._hold(Marker())

    def receive(self, session: Session, data: Iterable[memoryview]) -> None:
        self._check = session.check
        new = NewObjects(self._uploads, self._name, self._upload_id, self._model_bytes, self._slots)
        receiver = Receiver(data, new, has_items=True)
        for slot in self._slots:
            receiver.part(slot)
        receiver.finish()
        differences = new.finish()
        self._uploads.finish()
        is_based = any(sent.kind != Item.WHOLE for sent in receiver.sent.values())
        self._part = StoredPart(
            base=self._base_number if is_based else 0,
            differences=differences,
            tensors={slot.name: spec_text(slot.spec) for slot in self._slots},
            pieces=[(slot.name, *slot.region, *new.placed(slot, receiver.sent[slot.key])) for slot in self._slots],
        )

    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> PublishResponse:
        self._check_in_time(session)
        self._hold(Marker(part=self._part))
        self._may_be_committed = True
        return PublishResponse(part_id=self._upload_id)

    def _release(self) -> None:
        if self._has_marker:
            self._store.retention.release(self._name, [self._upload_id], uploads=[self._upload_id])


class _VersionAttempt(Attempt):
    """Makes a version, whose tensors come with the call or have come in parts."""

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
        self._has_followed = self._is_committed = False
        self._is_settled = False
        """Whether its parts are done with: joined by this attempt or an earlier one, or abandoned."""
        self._base: Base | None = None
        self._files: dict[str, StoredFile] = {}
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
        store.catalog.check_step(self._name, self._step, highest)
        store.catalog.probe()
        parts = store.retention.parts(self._name, header.part_ids)
        while not self._has_followed:
            self._follow_newest(planner, {part["base"] for part in parts if part} - {0})
        if None in parts or not store.retention.are_held(self._name, header.part_ids):
            if earlier := self._earlier_attempt():
                return earlier
            raise _expired("a part of this publish is not in the store. It may have been abandoned, or be too old.")
        manifest, found = self._plan(planner), [part for part in parts if part]
        self._contents = contents = NewContents(store, self._name, manifest, self._base, found, self._tick)
        self._slots, self.piece_count = [] if parts else contents.slots, max(len(header.tensors), len(contents.slots))
        if root := store.objects.path_of(""):
            with disk_errors("the store", root):
                check_room(root, sum(slot.size_bytes for slot in self._slots if not slot.base))
        contents.open(self._open, self._record)
        return None

    @property
    def base_digests(self) -> bytes:
        files = (self._base_file(file.name) for file in self._header.sent_files)
        return b"".join(bytes.fromhex(file.digest) if file else NO_DIGEST for file in files) + super().base_digests

    def receive(self, session: Session, data: Iterable[memoryview]) -> None:
        self._check, header, contents = session.check, self._header, self._contents
        new = NewObjects(self._uploads, self._name, self._upload_id, contents.size_bytes, self._slots)
        receiver = Receiver(data, new, has_items=header.sends_items)
        self._files |= {name: new.file(content) for name, content in header.files.contents.items()}
        for file in header.sent_files:
            self._files[file.name] = receiver.file(file.name, file.size_bytes, self._base_file(file.name))
        contents.receive(receiver, new, self._files, header.files.evidence.SerializeToString(deterministic=True))
        self._uploads.put(records.object_key(self._name, index_name(self._upload_id)), self._describe(contents))
        self._uploads.finish()
        # Older versions will be deleted for this one. S3 checks what it is sent, and a folder does not.
        if header.keep and not self._store.is_remote:
            contents.read_back(self._record)

    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> PublishResponse:
        store, record, contents = self._store, self._record, self._contents
        if sent_digest not in ("", contents.data_digest) and not self._header.sends_items:
            raise mismatch("the data", sent_digest, contents.data_digest)
        store.indexes.remember(record, contents.index)
        contents.keep_copy()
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
            number, is_own = store.catalog.commit(record, self.after_version, self._step)
        except InputError:
            self._may_be_committed = False
            raise
        self._may_be_committed, self._is_settled = False, True
        self._is_committed = is_own
        return PublishResponse(version=number)

    def _release(self) -> None:
        store, name, header = self._store, self._name, self._header
        ids = ([self._upload_id] if self._has_marker else []) + (header.part_ids[:] if self._is_settled else [])
        if not self._is_committed:
            store.retention.release(name, ids, uploads=ids)
        else:
            store.retention.release(name, ids, self._contents.unused_objects())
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
        """Picks the base, and holds its objects. The marker comes first, and then the check that it is still there."""
        catalog, version = self._store.catalog, newest
        if bases_of_parts:
            record = catalog.read_if_sound(self._name, number := max(bases_of_parts))
            version = Version(number, record) if isinstance(record, records.Record) else None
        base = version and self._shared(version, planner)
        self._hold(Marker(objects=base.index.objects if base else (), uploads=self._header.part_ids[:]))
        self._base = base if base and catalog.has(self._name, base.version.number) else None
        if bases_of_parts and (len(bases_of_parts) > 1 or not self._base) and not self._earlier_attempt():
            raise base_changed("the parts of this publish refer to a version that is gone, or to different ones")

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

    def _describe(self, contents: NewContents) -> bytes:
        """Completes the record, and returns the index as it is stored."""
        index, header = contents.index, self._header
        data = compressed(text := index.text())
        files = repr([(name, file.digest) for name, file in index.files.items()]).encode() + index.evidence
        self._record = replace(
            self._record,
            published_at=datetime.now(UTC).isoformat(timespec="seconds"),
            size_bytes=contents.size_bytes,
            bundle_digest=contents.manifest.file.digest,
            files_digest=xxhash.xxh3_64_hexdigest(files),
            targets=targets.to_record(header.targets),
            index_digest=xxhash.xxh3_64_hexdigest(data),
            index_bytes=len(text),
            step=header.step if header.HasField("step") else None,
            metadata_json=header.metadata_json,
        )
        return data


def _expired(cause: str) -> Error:
    return Error(Reason.PUBLISH_EXPIRED, f"{cause} Publish again.", "ABORTED")
