"""Plans and builds the forms of a version, with the same steps as `prepare`."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple, cast

import xxhash
from cachetools import LRUCache

from restride import limits
from restride.cancellation import Cancellation
from restride.errors import Error, InputError, error_context
from restride.formats.safetensors import bundle
from restride.formats.safetensors.format import write_framed
from restride.formats.safetensors.header import LENGTH_BYTES
from restride.formats.source import Source
from restride.io.appending import Appender
from restride.manifest.marks import UNFIT_CONFIG_KEY
from restride.manifest.placement import DEFAULT_ALIGNMENT_BYTES
from restride.manifest.text import BLANK_DIGEST
from restride.manifest.write import Plan
from restride.pipeline.decode import decoded, stored_parts, wants_decoding
from restride.pipeline.describe import Description, describe, note_sources, original_of, plan_model
from restride.pipeline.rounding import measure_error
from restride.pipeline.run import Runner
from restride.pipeline.shards import FINGERPRINT_KEY, mark_shard
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import FetchHeader, FetchRequest, ModelFiles
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride.values.schemes import SIDE_FILES
from restride.version import __version__
from restride_server.store import records
from restride_server.store.bundles import PagedBundle, open_bundle
from restride_server.store.cache import Cache, Entry, entry_name
from restride_server.store.catalog import Catalog, Version
from restride_server.store.objects import Objects, Step
from restride_server.store.reuse import Reusable, unchanged_outputs

AS_PUBLISHED = "published"
_REMEMBERED_BYTES = 16 << 20
# How far back to look for a form to copy unchanged tensors from. On S3, each version is a request.
_NEAR_VERSIONS = 16


class Planner:
    """Plans in the caller's thread, with no bound. A server has its own, which keeps within its memory."""

    def reserve(self, description_bytes: int) -> None:
        """Comes before a stored description of this length is read. It raises if there is no room for that."""

    def plan(self, model: Description, options: PackOptions) -> Plan:
        return plan_model(model, options)


def request_key(version: Version, options: PackOptions) -> str:
    """Equal for requests that need no planning to tell that they want the same form."""
    record, wanted = version.record, PackOptions(alignment_bytes=DEFAULT_ALIGNMENT_BYTES)
    wanted.MergeFrom(options)
    digest = hashlib.sha256(wanted.SerializeToString(deterministic=True)).hexdigest()
    return record.bundle_digest + record.files_digest + digest


class CachedForm(NamedTuple):
    entry: Entry
    description: bytes
    """A serialized `FetchHeader` with the manifest and the warnings."""


class _Known(NamedTuple):
    name: str
    digest: str
    description: bytes


class _Planned(NamedTuple):
    plan: Plan
    source: Source
    """Its tensors are the plan's sources."""
    stored: Source
    """The same before it was decoded."""
    recipe: Recipe


class Forms:
    def __init__(self, objects: Objects, catalog: Catalog, cache: Cache) -> None:
        self._objects, self._catalog, self._cache = objects, catalog, cache
        self._known: LRUCache[str, _Known] = LRUCache(_REMEMBERED_BYTES, lambda known: len(known.description) + 512)
        self._lock = threading.Lock()
        self.on_conversion: Callable[[], object] = lambda: None

    def cached(self, version: Version, options: PackOptions) -> CachedForm | None:
        """The form, if this process has given it out before and it is still there. This is quick."""
        key = request_key(version, options)
        with self._lock:
            known = self._known.get(key)
        if not (known and (entry := self._cache.lookup(known.name))):
            return None
        if entry.digest == known.digest:
            return CachedForm(entry, known.description)
        entry.file.close()
        return None

    def obtain(
        self, session: Session, version: Version, options: PackOptions, planner: Planner, *, recheck: bool = False
    ) -> CachedForm:
        """With `recheck`, a file is not trusted for having been sound before."""
        form = self.cached(version, options)
        if form and (not recheck or self._checked(form.entry, session.check, planner)):
            return form
        try:
            form = self._obtain(session, version, options, planner, recheck)
        except InputError as error:
            if error.reason != Reason.DAMAGED_TENSOR:
                raise
            # A local copy may have decayed since it was checked, while the store's is sound.
            self._cache.discard(entry_name(version.record.bundle_digest, AS_PUBLISHED))
            self._local_copy(version, session.check).file.close()
            form = self._obtain(session, version, options, planner, recheck)
        with self._lock, suppress(ValueError):  # It may be too large to remember.
            self._known[request_key(version, options)] = _Known(form.entry.name, form.entry.digest, form.description)
        return form

    def header(self, form: CachedForm, version: Version, options: PackOptions, request: FetchRequest) -> FetchHeader:
        header = FetchHeader.FromString(form.description)
        header.version, header.digest = version.number, form.entry.digest
        header.size_bytes = os.fstat(form.entry.file.fileno()).st_size
        if not request.with_manifest:
            header.ClearField("manifest")
        return self._with_files(header, version, options) if request.with_files else header

    def planned_header(
        self, session: Session, version: Version, options: PackOptions, request: FetchRequest, planner: Planner
    ) -> FetchHeader:
        """For a dry run."""
        plan = self._plan(session, version, self._published(session, version, planner), options, planner).plan
        header = FetchHeader(
            version=version.number, manifest=plan.manifest, warnings=plan.warnings, recipe=options.recipe
        )
        return self._with_files(header, version, options) if request.with_files else header

    def _with_files(self, header: FetchHeader, version: Version, options: PackOptions) -> FetchHeader:
        header.files.CopyFrom(self.files(version))
        header.recipe.CopyFrom(options.recipe)
        for name in SIDE_FILES if wants_decoding(options) else ():
            header.files.contents.pop(name, None)
        return header

    def stored_manifest(self, version: Version, step: Step, planner: Planner) -> Manifest:
        """Reads only the bundle's header, into a file that has a hole in place of the data."""
        record = version.record
        length = self._objects.read_start(record.bundle_key, LENGTH_BYTES) or b""
        planner.reserve(header_bytes := _header_bytes(length, record.size_bytes))
        if (start := self._objects.read_start(record.bundle_key, LENGTH_BYTES + header_bytes)) is None:
            raise self._missing(version, record.bundle_key)
        self._cache.make_folder()
        with self._cache.errors(), TemporaryFile(dir=self._cache.folder) as file:
            file.write(start)
            file.truncate(record.size_bytes)
            return self._opened(cast(BinaryIO, file), version, step).manifest

    def files(self, version: Version) -> ModelFiles:
        record = version.record
        if not record.files_digest:
            return ModelFiles()
        serialized = self._objects.read(record.files_key)
        if serialized is None:
            raise self._missing(version, record.files_key)
        if xxhash.xxh3_64_hexdigest(serialized) != record.files_digest:
            raise records.damaged(record.name, version.number, f"{record.files_key} does not match its digest.")
        return ModelFiles.FromString(serialized)

    def _plan(
        self, session: Session, version: Version, published: PagedBundle, options: PackOptions, planner: Planner
    ) -> _Planned:
        with _checking(version):
            published.check_padding()
        (tensors, file, _), files = original_of(published.manifest), self.files(version)
        if options.config_json:
            file.config_json = options.config_json
            file.metadata.pop(UNFIT_CONFIG_KEY, None)
        stored = replace(
            published.source(),
            config_json=file.config_json,
            metadata=dict(file.metadata),
            manifest=None,
            side_file=lambda name: files.contents.get(name, b"").decode("utf-8-sig", "replace"),
        )
        with error_context(version):
            source = decoded(stored, options, cache(session.engine), session.cancellation or Cancellation())
            if source is not stored:
                tensors, file.config_json = describe(source).tensors, source.config_json
                file.ClearField("metadata")
                file.metadata.update(source.metadata)
            plan = planner.plan(Description(tensors, file, files.evidence), options)
        note_sources(plan.manifest, source)
        return _Planned(plan, source, stored, options.recipe)

    def _obtain(
        self, session: Session, version: Version, options: PackOptions, planner: Planner, recheck: bool
    ) -> CachedForm:
        published = self._published(session, version, planner)
        planned = self._plan(session, version, published, options, planner)
        manifest = planned.plan.manifest
        variant = _variant(manifest, _decoding(version, planned.stored) if planned.source.stored_bytes else "")
        obtain = partial(self._entry, session, version, published, planned, variant, planner)
        entry = obtain()
        # Only the process that built the file has filled in its digests.
        if manifest.file.digest != entry.digest:
            if not (found := self._checked(entry, session.check, planner, None if recheck else ())):
                found = open_bundle((entry := obtain()).file, entry.name, session.check)
            manifest = found.manifest
        return CachedForm(entry, FetchHeader(manifest=manifest, warnings=planned.plan.warnings).SerializeToString())

    def _checked(
        self, entry: Entry, step: Step, planner: Planner, indices: Iterable[int] | None = None
    ) -> PagedBundle | None:
        """A cached file whose header and these tensors, or else all, are sound. Any other is closed and discarded."""
        with ExitStack() as stack:
            length = os.pread(stack.enter_context(entry.file).fileno(), LENGTH_BYTES, 0)
            planner.reserve(_header_bytes(length, os.fstat(entry.file.fileno()).st_size))
            try:
                found = open_bundle(entry.file, entry.name, step)
                for index in indices or ():
                    found.check(index)
                if indices is None:
                    found.check_all()
            except InputError:
                self._cache.discard(entry.name)
                return None
            stack.pop_all()
            return found

    def _entry(
        self,
        session: Session,
        version: Version,
        published: PagedBundle,
        planned: _Planned,
        variant: str,
        planner: Planner,
    ) -> Entry:
        plan, source, _, recipe = planned
        manifest = plan.manifest
        if variant == _variant(published.manifest):
            return self._local_copy(version, session.check)
        if manifest.shard.world:  # Its room is set aside, since only a build reads the data.
            manifest.file.metadata[FINGERPRINT_KEY] = BLANK_DIGEST
        frame = bundle.frame(manifest)
        size_bytes = frame.data_start + frame.placement.data_bytes
        limits.MODEL_BYTES.check(size_bytes)
        reusable = self._reusable(session, version, published, planned, variant, planner)

        def build(file: BinaryIO, step: Step) -> str:
            published.pages.step = step
            runner = Runner(session.engine(), session.cancellation)
            runner.report_to(lambda *_: step(), size_bytes)
            conversion = plan.conversion(lambda index: source.tensors[index].open())
            samples = conversion if source.stored_bytes else plan.conversion(published.open_unchecked)
            mark_shard(manifest, samples, recipe)
            measure_error(manifest, samples, session.engine(), session.cancellation)
            marked = bundle.frame(manifest) if manifest.shard.world or manifest.encodings else frame
            if reusable:
                reusable.form.pages.step, conversion = step, reusable.applied_to(conversion)
            write_framed(file, manifest, marked, partial(runner.fill, conversion))
            self.on_conversion()
            return manifest.file.digest

        return self._cache.obtain(entry_name(version.record.bundle_digest, variant), size_bytes, build, session.check)

    def _reusable(
        self,
        session: Session,
        version: Version,
        published: PagedBundle,
        planned: _Planned,
        variant: str,
        planner: Planner,
    ) -> Reusable | None:
        """From the nearest version whose form is cached and has the same plan. Any failure only costs the saving."""
        contents = {path.name.partition("-")[0] for path in self._cache.folder.glob(entry_name("*", f"{variant}*"))}
        if not contents or version.record.bundle_digest in contents:
            return None
        with suppress(Error):
            if other := next((own for own in self._near(version) if own.record.bundle_digest in contents), None):
                stored = self.stored_manifest(other, session.check, planner)
                parts = stored_parts(planned.stored) if planned.source is not planned.stored else {}
                if outputs := unchanged_outputs(planned.plan, parts, stored, published.manifest):
                    name = entry_name(other.record.bundle_digest, variant)
                    entry = self._cache.obtain(name, 0, _never_built, session.check)
                    with entry.file:
                        form = self._checked(entry, session.check, planner, outputs)
                    return Reusable(form, outputs) if form else None
        return None

    def _near(self, version: Version) -> Iterator[Version]:
        """A version that is being published has no number yet."""
        name = version.record.name
        own = version.number or self._catalog.newest_number(name) + 1
        for number in (*range(own - 1, max(own - 1 - _NEAR_VERSIONS, 0), -1), own + 1):
            if isinstance(record := self._catalog.read(name, number), records.Record):
                yield Version(number, record)

    def _published(self, session: Session, version: Version, planner: Planner) -> PagedBundle:
        """It is mapped, so it must be on a local disk: a network's file can vanish from under a mapping."""
        file = self._on_the_disk_of_the_cache(version) or self._local_copy(version, session.check).file
        with file:
            planner.reserve(_header_bytes(os.pread(file.fileno(), LENGTH_BYTES, 0), version.record.size_bytes))
            return self._opened(file, version, session.check)

    def _on_the_disk_of_the_cache(self, version: Version) -> BinaryIO | None:
        if (path := self._objects.path_of(version.record.bundle_key)) is None:
            return None
        self._cache.make_folder()
        try:
            return open(path, "rb", 0) if path.stat().st_dev == self._cache.folder.stat().st_dev else None
        except OSError:
            return None  # The download names the cause.

    def _local_copy(self, version: Version, step: Step) -> Entry:
        record = version.record

        def build(file: BinaryIO, step: Step) -> str:
            appender = Appender(file.fileno(), 0)

            def write(part: memoryview) -> None:
                step()
                with self._cache.errors():
                    appender.append(part)

            if not self._objects.download(record.bundle_key, write):
                raise self._missing(version, record.bundle_key)
            appender.flush()
            copy = self._opened(file, version, step)
            with _checking(version):
                copy.check_all()
            return record.bundle_digest

        name = entry_name(record.bundle_digest, AS_PUBLISHED)
        return self._cache.obtain(name, record.size_bytes, build, step, record.bundle_digest)

    def _opened(self, file: BinaryIO, version: Version, step: Step) -> PagedBundle:
        record = version.record
        size_bytes = os.fstat(file.fileno()).st_size
        if size_bytes != record.size_bytes:
            cause = f"{record.bundle_key} has {size_bytes} bytes, but its record says {record.size_bytes}."
            raise records.damaged(record.name, version.number, cause)
        with _checking(version):
            opened = open_bundle(file, record.bundle_key, step)
        if opened.manifest.file.digest != record.bundle_digest:
            raise records.damaged(record.name, version.number, f"{record.bundle_key} is not the bundle in its record.")
        return opened

    def _missing(self, version: Version, key: str) -> Exception:
        name = version.record.name
        if isinstance(self._catalog.read(name, version.number), records.Record):
            return records.damaged(name, version.number, f"{key} is missing.")
        return self._catalog.not_found(name, version.number)


def _never_built(file: BinaryIO, step: Step) -> str:
    raise Error(Reason.MODEL_NOT_FOUND, "the form has left the cache.")


def _header_bytes(length: bytes, size_bytes: int) -> int:
    """What a bundle's first bytes say. A length that cannot be true counts as 0, and is found when it is opened."""
    stated_bytes = int.from_bytes(length, "little")
    return stated_bytes if stated_bytes <= min(size_bytes, limits.HEADER_BYTES.most) else 0


def _decoding(version: Version, stored: Source) -> str:
    """All but the data that decides the decoded values. A manifest has only the decoded tensors and their config."""
    tensors = [(own.name, own.dtype.name, own.shape) for own in stored.tensors]
    return repr((version.record.files_digest, stored.config_json, tensors))


def _variant(manifest: Manifest, decoding: str = "") -> str:
    """Equal for manifests that plan the same file. Another release may cast or lay it out differently."""
    planned = Manifest()
    planned.CopyFrom(manifest)
    planned.file.digest = ""
    for entry in planned.tensors:
        entry.digest = ""
    serialized = planned.SerializeToString(deterministic=True)
    return hashlib.sha256((__version__ + decoding).encode() + serialized).hexdigest()[:32]


@contextmanager
def _checking(version: Version) -> Iterator[None]:
    """What is wrong with a stored bundle is no fault of the caller's input."""
    try:
        yield
    except InputError as error:
        raise (error if error.reason == Reason.NEWER_FORMAT else _damaged(version, error)) from None


def _damaged(version: Version, error: InputError) -> Exception:
    reason = error.reason if error.reason.startswith("DAMAGED_") else Reason.DAMAGED_STORE
    return records.damaged(version.record.name, version.number, error.message, reason)
