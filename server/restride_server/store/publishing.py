"""One attempt to publish a version: check its header, take its bytes, store them, and make it visible."""

import secrets
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import UTC, datetime

import xxhash

from restride import arguments, limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.safetensors import bundle
from restride.formats.safetensors.prepared import checked_map
from restride.pipeline.decode import wants_decoding
from restride.pipeline.describe import Description
from restride.reasons import Reason
from restride.recipes.quantized.layers import QUANTIZED
from restride.remote.protocol.models import check_file_name, check_name
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import PublishHeader, Target
from restride.v1.pack_pb2 import Manifest, PackOptions, PreparedFile
from restride_server.store import records, targets
from restride_server.store.bundles import BundleWriter, open_bundle
from restride_server.store.cache import Cache, entry_name
from restride_server.store.catalog import Catalog, Version
from restride_server.store.forms import AS_PUBLISHED, Forms, Planner
from restride_server.store.garbage import PUBLISH_SECONDS
from restride_server.store.objects import Objects, check_room, disk_errors
from restride_server.store.succession import NO_CONFIG, Predecessor, check_has_values


class Publication:
    """Call `begin`, then `write` until all the bytes are in, then `commit`. Always call `close`.

    If the planner stops `begin` or `commit`, that step may be called again.
    """

    def __init__(self, objects: Objects, catalog: Catalog, cache: Cache, forms: Forms, header: PublishHeader) -> None:
        self._objects, self._catalog, self._cache, self._forms, self._header = objects, catalog, cache, forms, header
        self._name = check_name(header.name)
        self._publish_id = header.publish_id or secrets.token_hex(16)
        if not records.PUBLISH_ID.fullmatch(self._publish_id):
            raise arguments.wrong_type("publish_id", self._publish_id, "up to 32 ASCII letters and digits")
        for label, number in ("keep", header.keep), ("after_version", header.after_version):
            if number < 0:
                raise arguments.wrong_type(label, number, "0 or more")
        for file_name in header.files.contents:
            check_file_name(file_name)
        targets.to_record(header.targets)
        self._carries_targets = not (header.targets or header.clears_targets)
        self._carries_config = header.file.config_json != NO_CONFIG
        if not self._carries_config:
            header.file.config_json = ""
        self._has_followed = False
        self._record: records.Record | None = None
        self._upload_id = secrets.token_hex(16)
        self._key = records.bundle_key(self._name, self._upload_id)
        self._deadline = time.time() + PUBLISH_SECONDS
        self._open = ExitStack()
        self._to_remove: list[str] = []
        self.after_version = 0
        self.is_spooled = False
        """Whether the bytes go to the cache first, and from there to the store."""
        self.warnings: list[str] = []

    def begin(self, session: Session, planner: Planner) -> int | None:
        """Refuses all that can be refused without data. Returns the version if an earlier attempt has made it."""
        self.after_version = self._catalog.highest_number(self._name)
        if self._header.HasField("after_version"):
            self.after_version = min(self.after_version, self._header.after_version)
            if number := self._catalog.number_of(self._name, self._publish_id, self.after_version):
                return number
        while not self._has_followed:
            self._follow_newest(session, planner)
        self._writer = BundleWriter(self._plan(planner))
        limits.MODEL_BYTES.check(self._writer.size_bytes)
        self._catalog.probe()
        in_place = self._objects.start_upload(self._key)
        self.is_spooled = in_place is None
        if in_place is None:
            self._file = self._open.enter_context(self._cache.new_file(self._writer.size_bytes))
        else:
            self._file = self._open.enter_context(in_place)
            self._to_remove.append(self._key)
            with self._disk_errors():
                check_room(in_place.fileno(), self._writer.size_bytes)
        return None

    @property
    def buffer_sizes_bytes(self) -> list[int]:
        return self._writer.buffer_sizes_bytes

    def write(self, data: memoryview) -> None:
        with self._disk_errors():
            self._writer.write(self._file, data)

    def commit(self, session: Session, planner: Planner, sent_digest: str = "") -> int:
        if sent_digest not in ("", self._writer.data_digest):
            message = (
                f"the tensors came with the digest {sanitize(sent_digest)}, but theirs is {self._writer.data_digest}."
            )
            raise Error(Reason.DAMAGED_TENSOR, f"{message} Nothing was stored. Publish again.", "DATA_LOSS")
        record = self._record = self._record or self._store(session)
        # A worker that wakes to the version finds its form ready, and a target that fails stops the publish.
        for target in self._header.targets:
            with error_context(self._title(target)):
                options = PackOptions(recipe=target.recipe)
                self._forms.obtain(session, Version(0, record), options, planner).entry.file.close()
        session.check()
        if time.time() > self._deadline:
            message = (
                f"the publish took more than {PUBLISH_SECONDS // 3600} hours, so its upload may have been removed."
            )
            raise Error(Reason.PUBLISH_EXPIRED, f"{message} Publish again.", "ABORTED")
        # If the commit fails, its record may exist all the same. Then only the garbage collector can tell.
        uploaded, self._to_remove = self._to_remove, []
        number, is_own = self._catalog.commit(record, self.after_version)
        self._to_remove = [] if is_own else uploaded
        return number

    def close(self) -> None:
        self._open.close()
        with suppress(Error):
            while self._to_remove:
                self._objects.delete(self._to_remove.pop())

    def _follow_newest(self, session: Session, planner: Planner) -> None:
        header = self._header
        if header.keep:
            check_has_values(header)
        try:
            newest = Predecessor(self._forms, self._catalog.find(self._name, 0), session.check, planner)
            try:
                if header.keep:
                    newest.check_replaceable_by(header)
                if self._carries_config:
                    newest.carry_config_and_files(header)
            except Error as error:
                # A model that needs nothing of a damaged version may take its place.
                is_whole = not self._carries_config or (header.file.config_json and header.files.contents)
                if not (is_whole and error.reason.startswith("DAMAGED_")):
                    raise
            if self._carries_targets:
                newest.carry_targets(header)
        except InputError as error:
            if error.reason != Reason.MODEL_NOT_FOUND:
                raise
            # Another publisher's `keep` may have deleted that version just now.
            self._has_followed = not (self.after_version and self._catalog.newest_number(self._name))
        else:
            self._has_followed = True

    def _title(self, target: Target) -> str:
        carried = " that carries over from the newest version" if self._carries_targets else ""
        return f"the {targets.type_name(target.device_type)} target{carried}"

    def _plan(self, planner: Planner) -> Manifest:
        """The manifest of the tensors as they are. Planning the targets finds their faults before any data is sent."""
        header = self._header
        if any(named.tensor.data or named.tensor.strides_elements for named in header.tensors):
            raise InputError(
                Reason.MALFORMED_EXCHANGE, "a tensor has data or strides in the header. Send it in chunks, in C order."
            )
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

    def _store(self, session: Session) -> records.Record:
        with self._disk_errors():
            digest = self._writer.finish(self._file)
            if self._header.keep:
                # Older versions will be deleted for this one, so what was written is read back.
                with error_context("the new version, as it was written"):
                    open_bundle(self._file, self._key, session.check).check_all()
        files_key, files = records.files_key(self._name, self._upload_id), self._header.files
        self._to_remove = [self._key]
        self._objects.finish_upload(self._key, self._file, session.check)
        if self.is_spooled:
            self._cache.keep(self._file, entry_name(digest, AS_PUBLISHED), digest).file.close()
        if serialized := files.SerializeToString(deterministic=True):
            self._to_remove.append(files_key)
            self._objects.replace(files_key, serialized)
        return records.Record(
            name=self._name,
            publish_id=self._publish_id,
            published_at=datetime.now(UTC).isoformat(timespec="seconds"),
            upload_id=self._upload_id,
            size_bytes=self._writer.size_bytes,
            bundle_digest=digest,
            files_digest=xxhash.xxh3_64_hexdigest(serialized) if serialized else "",
            targets=targets.to_record(self._header.targets),
        )

    def _disk_errors(self) -> AbstractContextManager[None]:
        path = self._objects.path_of("")
        return self._cache.errors() if path is None else disk_errors("the store", path)
