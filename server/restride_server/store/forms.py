"""Plans and builds the forms of a version, with the same steps as `prepare`."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from typing import BinaryIO, NamedTuple

from cachetools import LRUCache

from restride import limits
from restride.cancellation import Cancellation
from restride.errors import Error, InputError, error_context
from restride.formats.safetensors import bundle
from restride.formats.safetensors.header import LENGTH_BYTES
from restride.formats.source import Source
from restride.manifest.marks import FINGERPRINT_KEY, UNFIT_CONFIG_KEY
from restride.manifest.placement import DEFAULT_ALIGNMENT_BYTES
from restride.manifest.text import BLANK_DIGEST
from restride.manifest.write import Plan
from restride.pipeline.decode import decoded, stored_parts, wants_decoding
from restride.pipeline.describe import Description, describe, note_sources, original_of
from restride.pipeline.rounding import measure_error
from restride.pipeline.run import Runner
from restride.pipeline.shards import mark_shard
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.v1.evidence_pb2 import RoleEvidence
from restride.v1.model_pb2 import FetchHeader, FetchRequest
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride.values.schemes import SIDE_FILES
from restride.version import __version__
from restride_server.store import records
from restride_server.store.bundles import BundleWriter, PagedBundle, open_bundle, size_of
from restride_server.store.cache import Cache, Entry, copy_names, entry_name
from restride_server.store.catalog import Catalog, Version
from restride_server.store.copies import LocalCopies, LocalCopy, frame_of
from restride_server.store.index import Index, Indexes
from restride_server.store.objects import Step
from restride_server.store.planner import Planner
from restride_server.store.reuse import Reusable, unchanged_outputs

_REMEMBERED_BYTES = 16 << 20
# How far back to look for a form to copy unchanged tensors from. On S3, each version is a request.
_NEAR_VERSIONS = 16


Early = Callable[[BinaryIO, FetchHeader], Callable[[int], object]]
"""Gets a form's file as its build begins, and returns what is to be told how far the data is complete."""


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
    def __init__(self, catalog: Catalog, indexes: Indexes, copies: LocalCopies, cache: Cache) -> None:
        self._catalog, self._indexes, self._copies, self._cache = catalog, indexes, copies, cache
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
        self,
        session: Session,
        version: Version,
        options: PackOptions,
        planner: Planner,
        *,
        recheck: bool = False,
        early: Early | None = None,
    ) -> CachedForm:
        """With `recheck`, a file is not trusted for having been sound before."""
        form = self.cached(version, options)
        if form and (not recheck or self._checked(form.entry, session.check, planner)):
            return form
        try:
            form = self._obtain(session, version, options, planner, recheck, early)
        except InputError as error:
            if error.reason != Reason.DAMAGED_TENSOR:
                raise
            # The local copy has decayed since it was checked.
            for name in copy_names(version.record.bundle_digest):
                self._cache.discard(name)
            form = self._obtain(session, version, options, planner, recheck, None)
        with self._lock, suppress(ValueError):  # It may be too large to remember.
            self._known[request_key(version, options)] = _Known(form.entry.name, form.entry.digest, form.description)
        return form

    def header(self, form: CachedForm, version: Version, options: PackOptions, request: FetchRequest) -> FetchHeader:
        header = FetchHeader.FromString(form.description)
        header.digest, header.size_bytes = form.entry.digest, os.fstat(form.entry.file.fileno()).st_size
        return self.completed(header, version, options, request)

    def completed(
        self, header: FetchHeader, version: Version, options: PackOptions, request: FetchRequest
    ) -> FetchHeader:
        """A form's header, with what the request asks for."""
        header.version = version.number
        if not request.with_manifest:
            header.ClearField("manifest")
        return self._with_files(header, version, options) if request.with_files else header

    def planned_header(
        self, session: Session, version: Version, options: PackOptions, request: FetchRequest, planner: Planner
    ) -> FetchHeader:
        """For a dry run."""
        index = self._indexes.of(version, planner)
        with self._copies.opened(version, index, session.check) as copy:
            plan = self._plan(session, version, index, copy.bundle, options, planner).plan
        header = FetchHeader(
            version=version.number, manifest=plan.manifest, warnings=plan.warnings, recipe=options.recipe
        )
        return self._with_files(header, version, options) if request.with_files else header

    def _with_files(self, header: FetchHeader, version: Version, options: PackOptions) -> FetchHeader:
        index, left_out = self._indexes.of(version, Planner()), SIDE_FILES if wants_decoding(options) else ()
        header.files.evidence.ParseFromString(index.evidence)
        for name in index.files.keys() - left_out:
            header.files.contents[name] = self._indexes.file(version, index.files[name])
        header.recipe.CopyFrom(options.recipe)
        return header

    def _plan(
        self,
        session: Session,
        version: Version,
        index: Index,
        published: PagedBundle,
        options: PackOptions,
        planner: Planner,
    ) -> _Planned:
        def side_file(name: str) -> str:
            content = self._indexes.file(version, index.files[name]) if name in index.files else b""
            return content.decode("utf-8-sig", "replace")

        tensors, file, _ = original_of(published.manifest)
        if options.config_json:
            file.config_json = options.config_json
            file.metadata.pop(UNFIT_CONFIG_KEY, None)
        stored = replace(
            published.source(),
            config_json=file.config_json,
            metadata=dict(file.metadata),
            manifest=None,
            side_file=side_file,
        )
        with error_context(version):
            source = decoded(stored, options, cache(session.engine), session.cancellation or Cancellation())
            if source is not stored:
                tensors, file.config_json = describe(source).tensors, source.config_json
                file.ClearField("metadata")
                file.metadata.update(source.metadata)
            plan = planner.plan(Description(tensors, file, RoleEvidence.FromString(index.evidence)), options)
        note_sources(plan.manifest, source)
        return _Planned(plan, source, stored, options.recipe)

    def _obtain(
        self,
        session: Session,
        version: Version,
        options: PackOptions,
        planner: Planner,
        recheck: bool,
        early: Early | None,
    ) -> CachedForm:
        index = self._indexes.of(version, planner)
        with self._copies.opened(version, index, session.check) as copy:
            planned = self._plan(session, version, index, copy.bundle, options, planner)
            manifest = planned.plan.manifest
            variant = _variant(manifest, _decoding(version, planned.stored) if planned.source.stored_bytes else "")
            if variant == _variant(copy.bundle.manifest):
                if recheck:
                    copy.bundle.check_all()
                if early and copy.writer:
                    copy.writer.on_growth = early(copy.file, _early_header(planned.plan, frame_of(index)))
                entry, manifest = copy.as_form(), copy.bundle.manifest
            else:
                obtain = partial(self._entry, session, version, copy, planned, variant, planner)
                entry = obtain(early)
            # Only the process that built the file has filled in its digests.
            if manifest.file.digest != entry.digest:
                if not (found := self._checked(entry, session.check, planner, None if recheck else ())):
                    found = open_bundle((entry := obtain(None)).file, entry.name, session.check)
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
        copy: LocalCopy,
        planned: _Planned,
        variant: str,
        planner: Planner,
        early: Early | None,
    ) -> Entry:
        plan, source, _, recipe = planned
        manifest, published = plan.manifest, copy.bundle
        if manifest.shard.world:  # Its room is set aside, since only a build reads the data.
            manifest.file.metadata[FINGERPRINT_KEY] = BLANK_DIGEST
        frame = bundle.frame(manifest)
        size_bytes = size_of(frame)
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
            writer = BundleWriter(file, manifest, marked)
            if early:
                writer.on_growth = early(file, _early_header(plan, marked))
            runner.fill(conversion, writer)
            writer.finish()
            if copy.is_begun:
                with suppress(Error):  # The form did not need what is left.
                    copy.complete()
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
                stored = self._indexes.of(other, planner).bundle.manifest
                parts = stored_parts(planned.stored) if planned.source is not planned.stored else {}
                outputs = unchanged_outputs(planned.plan, parts, stored, published.manifest)
                name = entry_name(other.record.bundle_digest, variant)
                if outputs and (entry := self._cache.find(name, session.check)):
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


def _early_header(plan: Plan, frame: bundle.Frame) -> FetchHeader:
    return FetchHeader(
        manifest=plan.manifest,
        warnings=plan.warnings,
        size_bytes=size_of(frame),
        is_early=True,
        data_start_bytes=frame.data_start,
    )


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
