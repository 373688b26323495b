"""Plans and builds the forms of a version, with the same steps as `prepare`."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import BinaryIO, NamedTuple

from restride import limits
from restride.cancellation import Cancellation
from restride.errors import Error, InputError, error_context
from restride.formats.safetensors import bundle
from restride.formats.source import Source
from restride.manifest.marks import FINGERPRINT_KEY, UNFIT_CONFIG_KEY
from restride.manifest.placement import DEFAULT_ALIGNMENT_BYTES
from restride.manifest.text import BLANK_DIGEST
from restride.manifest.write import Plan
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.tensor_map import Input, Output, whole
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
from restride.values.schemes import SIDE_FILES
from restride.version import __version__
from restride_server.store import records
from restride_server.store.bundles import BundleWriter, PagedBundle, header_bytes, open_bundle, size_of
from restride_server.store.cache import CacheEntry, Remembered, copy_names, entry_name
from restride_server.store.catalog import Catalog, Version
from restride_server.store.copies import LocalCopies, LocalCopy, frame_of
from restride_server.store.index import Index
from restride_server.store.objects import Tick
from restride_server.store.planner import Planner

_REMEMBERED_BYTES = 16 << 20
# How far back to look for a form to copy unchanged tensors from. On S3, each version is a request.
_NEAR_VERSIONS = 16


Early = Callable[[BinaryIO, FetchHeader], Callable[[int], object]]
"""Gets a form's file as its build begins, and returns what is to be told how far the data is complete."""


def request_key(version: Version, options: PackOptions) -> str:
    """A key that is equal for requests which plainly want the same form, before any planning."""
    record, wanted = version.record, PackOptions(alignment_bytes=DEFAULT_ALIGNMENT_BYTES)
    wanted.MergeFrom(options)
    digest = hashlib.sha256(wanted.SerializeToString(deterministic=True)).hexdigest()
    return record.bundle_digest + record.files_digest + digest


class CachedForm(NamedTuple):
    entry: CacheEntry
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


class _Reusable(NamedTuple):
    """Outputs whose sources have not changed. They are copied from another version's form, and not converted."""

    form: PagedBundle
    """It has the same plan, and its digests have been checked for these outputs."""
    outputs: Sequence[int]

    def applied_to(self, conversion: Conversion) -> Conversion:
        tensor_map, count = conversion.tensor_map, len(conversion.tensor_map.inputs)
        inputs, outputs, encodings = list(tensor_map.inputs), list(tensor_map.outputs), dict(conversion.encodings)
        for index in self.outputs:
            name, spec, _ = outputs[index]
            outputs[index] = Output(name, spec, whole(len(inputs), spec))
            inputs.append(Input(name, spec))
            encodings.pop(index, None)

        def open_input(index: int) -> Reader:
            return conversion.open(index) if index < count else self.form.open_unchecked(self.outputs[index - count])

        return Conversion(tensor_map._replace(inputs=inputs, outputs=outputs), open_input, None, encodings)


class Forms:
    def __init__(self, catalog: Catalog, copies: LocalCopies) -> None:
        self.catalog, self.copies, self.indexes, self.cache = catalog, copies, copies.indexes, copies.cache
        self._known = Remembered[_Known](_REMEMBERED_BYTES, lambda known: len(known.description) + 512)
        self.on_conversion: Callable[[], object] = lambda: None

    def cached(self, version: Version, options: PackOptions) -> CachedForm | None:
        """The form, if this process has given it out before and it is still there. This is quick."""
        known = self._known.get(request_key(version, options))
        if not (known and (entry := self.cache.lookup(known.name))):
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
        """Finds or builds the form. With `recheck`, a file is not trusted for having been sound before."""
        builder, form = _Builder(self, session, version, options, planner), self.cached(version, options)
        if form and (not recheck or builder.checked(form.entry)):
            return form
        try:
            form = builder.obtain(recheck, early)
        except InputError as error:
            if error.reason != Reason.DAMAGED_TENSOR:
                raise
            # The local copy has decayed since it was checked.
            for name in copy_names(version.record.bundle_digest):
                self.cache.discard(name)
            form = builder.obtain(recheck, None)
        self._known.put(request_key(version, options), _Known(form.entry.name, form.entry.digest, form.description))
        return form

    def header(self, form: CachedForm, version: Version, options: PackOptions, request: FetchRequest) -> FetchHeader:
        header = FetchHeader.FromString(form.description)
        header.digest, header.size_bytes = form.entry.digest, os.fstat(form.entry.file.fileno()).st_size
        return self.completed(header, version, options, request)

    def completed(
        self, header: FetchHeader, version: Version, options: PackOptions, request: FetchRequest
    ) -> FetchHeader:
        """Gives a form's header its version, and just what the request asks for."""
        header.version = version.number
        if not (request.with_manifest or request.dry_run):
            header.ClearField("manifest")
        if request.with_files:
            index, left_out = self.indexes.of(version, Planner()), SIDE_FILES if wants_decoding(options) else ()
            header.files.evidence.ParseFromString(index.evidence)
            for name in index.files.keys() - left_out:
                header.files.contents[name] = self.indexes.file(version, index.files[name])
        if request.with_files or request.dry_run:
            header.recipe.CopyFrom(options.recipe)
        return header

    def planned_header(
        self, session: Session, version: Version, options: PackOptions, request: FetchRequest, planner: Planner
    ) -> FetchHeader:
        """The header for a dry run, which builds nothing."""
        index = self.indexes.of(version, planner)
        with self.copies.opened(version, index, session.check) as copy:
            plan = _Builder(self, session, version, options, planner).plan(index, copy.bundle).plan
        return self.completed(FetchHeader(manifest=plan.manifest, warnings=plan.warnings), version, options, request)


class _Builder:
    """The steps that make one form."""

    def __init__(
        self, forms: Forms, session: Session, version: Version, options: PackOptions, planner: Planner
    ) -> None:
        self._forms, self._indexes, self._cache = forms, forms.indexes, forms.cache
        self._session, self._version, self._options, self._planner = session, version, options, planner

    def plan(self, index: Index, published: PagedBundle) -> _Planned:
        session, options = self._session, self._options

        def side_file(name: str) -> str:
            content = self._indexes.file(self._version, index.files[name]) if name in index.files else b""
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
        with error_context(self._version):
            source = decoded(stored, options, cache(session.engine), session.cancellation or Cancellation())
            if source is not stored:
                tensors, file.config_json = describe(source).tensors, source.config_json
                file.ClearField("metadata")
                file.metadata.update(source.metadata)
            plan = self._planner.plan(Description(tensors, file, RoleEvidence.FromString(index.evidence)), options)
        note_sources(plan.manifest, source)
        return _Planned(plan, source, stored)

    def obtain(self, recheck: bool, early: Early | None) -> CachedForm:
        version, tick = self._version, self._session.check
        index = self._indexes.of(version, self._planner)
        with self._forms.copies.opened(version, index, tick) as copy:
            planned = self.plan(index, copy.bundle)
            manifest = planned.plan.manifest
            variant = _variant(manifest, _decoding(version, planned.stored) if planned.source.stored_bytes else "")
            if variant == _variant(copy.bundle.manifest):
                if recheck:
                    copy.bundle.check_all()
                if early and copy.writer:
                    copy.writer.on_growth = early(copy.file, _early_header(planned.plan, frame_of(index)))
                entry, manifest = copy.as_form(), copy.bundle.manifest
            else:
                entry = self._converted(copy, planned, variant, early)
            # Only the process that built the file has filled in its digests.
            if manifest.file.digest != entry.digest:
                if not (found := self.checked(entry, None if recheck else ())):
                    entry = self._converted(copy, planned, variant, None)
                    found = open_bundle(entry.file, entry.name, tick)
                manifest = found.manifest
        return CachedForm(entry, FetchHeader(manifest=manifest, warnings=planned.plan.warnings).SerializeToString())

    def checked(self, entry: CacheEntry, indices: Iterable[int] | None = None) -> PagedBundle | None:
        """A cached file whose header and these tensors, or else all, are sound. Any other is closed and discarded."""
        with ExitStack() as stack:
            self._planner.reserve(header_bytes(stack.enter_context(entry.file)))
            try:
                found = open_bundle(entry.file, entry.name, self._session.check)
                for index in indices or ():
                    found.check(index)
                if indices is None:
                    found.check_all()
            except InputError:
                self._cache.discard(entry.name)
                return None
            stack.pop_all()
            return found

    def _converted(self, copy: LocalCopy, planned: _Planned, variant: str, early: Early | None) -> CacheEntry:
        plan, source, _ = planned
        session, manifest, published = self._session, plan.manifest, copy.bundle
        if manifest.shard.world:  # Its room is set aside, since only a build reads the data.
            manifest.file.metadata[FINGERPRINT_KEY] = BLANK_DIGEST
        frame = bundle.frame(manifest)
        size_bytes = size_of(frame)
        limits.MODEL_BYTES.check(size_bytes)
        reusable = self._reusable(published, planned, variant)

        def build(file: BinaryIO, tick: Tick) -> str:
            published.pages.tick = tick
            runner = Runner(session.engine(), session.cancellation)
            runner.report_to(lambda *_: tick(), size_bytes)
            conversion = plan.conversion(lambda index: source.tensors[index].open())
            samples = conversion if source.stored_bytes else plan.conversion(published.open_unchecked)
            mark_shard(manifest, samples, self._options.recipe)
            measure_error(manifest, samples, session.engine(), session.cancellation)
            marked = bundle.frame(manifest) if manifest.shard.world or manifest.encodings else frame
            if reusable:
                reusable.form.pages.tick, conversion = tick, reusable.applied_to(conversion)
            writer = BundleWriter(file, manifest, marked)
            if early:
                writer.on_growth = early(file, _early_header(plan, marked))
            runner.fill(conversion, writer)
            writer.finish()
            if copy.is_begun:
                with suppress(Error):  # The form did not need what is left.
                    copy.complete()
            self._forms.on_conversion()
            return manifest.file.digest

        name = entry_name(self._version.record.bundle_digest, variant)
        return self._cache.obtain(name, size_bytes, build, session.check)

    def _reusable(self, published: PagedBundle, planned: _Planned, variant: str) -> _Reusable | None:
        """What the nearest version's cached form of the same plan can give. Any failure only costs the saving."""
        contents = {path.name.partition("-")[0] for path in self._cache.folder.glob(entry_name("*", f"{variant}*"))}
        if not contents or self._version.record.bundle_digest in contents:
            return None
        with suppress(Error):
            if other := next((own for own in self._near_versions() if own.record.bundle_digest in contents), None):
                stored = self._indexes.of(other, self._planner).bundle.manifest
                parts = stored_parts(planned.stored) if planned.source is not planned.stored else {}
                outputs = _unchanged_outputs(planned.plan, parts, stored, published.manifest)
                name = entry_name(other.record.bundle_digest, variant)
                if outputs and (entry := self._cache.find(name, self._session.check)):
                    with entry.file:
                        form = self.checked(entry, outputs)
                    return _Reusable(form, outputs) if form else None
        return None

    def _near_versions(self) -> Iterator[Version]:
        name, catalog = self._version.record.name, self._forms.catalog
        # A version that is being published has no number yet.
        own = self._version.number or catalog.newest_number(name) + 1
        for number in (*range(own - 1, max(own - 1 - _NEAR_VERSIONS, 0), -1), own + 1):
            if isinstance(record := catalog.read(name, number), records.Record):
                yield Version(number, record)


def _early_header(plan: Plan, frame: bundle.Frame) -> FetchHeader:
    return FetchHeader(
        manifest=plan.manifest,
        warnings=plan.warnings,
        size_bytes=size_of(frame),
        is_early=True,
        data_start_bytes=frame.data_start,
    )


def _decoding(version: Version, stored: Source) -> str:
    """All but the data that decides the decoded values. A manifest has only the decoded tensors and their config."""
    tensors = [(own.name, own.dtype.name, own.shape) for own in stored.tensors]
    return repr((version.record.files_digest, stored.config_json, tensors))


def _variant(manifest: Manifest, decoding: str = "") -> str:
    """A key that is equal for manifests which plan the same file. Another release may make it differently."""
    planned = Manifest()
    planned.CopyFrom(manifest)
    planned.file.digest = ""
    for entry in planned.tensors:
        entry.digest = ""
    serialized = planned.SerializeToString(deterministic=True)
    return hashlib.sha256((__version__ + decoding).encode() + serialized).hexdigest()[:32]


def _unchanged_outputs(plan: Plan, parts: Mapping[str, Sequence[str]], old: Manifest, new: Manifest) -> list[int]:
    """The outputs that come out alike for two published versions. `parts` are those of its decoded sources."""
    before = {entry.name: entry.digest for entry in old.tensors}
    same = {entry.name for entry in new.tensors if before.get(entry.name) == entry.digest}
    kept = {at for at, own in enumerate(plan.manifest.sources) if same.issuperset(parts.get(own.name, [own.name]))}
    kept |= {at for at, own in plan.computed.items() if kept.issuperset({own.source, own.magnitudes} - {None})}
    return [
        index
        for index, output in enumerate(plan.tensor_map.outputs)
        if kept.issuperset((plan.encodings[index].weight if index in plan.encodings else output).sources)
    ]
