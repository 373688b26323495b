"""Asks the store for one form of a version, and reads its tensors, whether they are mapped or streamed."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import xxhash

from restride import arguments
from restride.errors import Error, sanitize, warn
from restride.formats.safetensors import bundle
from restride.formats.source import StoredTensor
from restride.io.memory_map import map_copy_on_write
from restride.manifest.entries import stored_ties
from restride.manifest.upgrade import upgrade
from restride.mapping.interfaces import Conversion, Reader, Window
from restride.mapping.tensor_map import Input, identity
from restride.pipeline.options import CheckedOptions
from restride.pipeline.run import Runner
from restride.pipeline.sinks import BytesSink
from restride.pipeline.targets import Like
from restride.reasons import Reason
from restride.remote.protocol.models import check_name, check_tag, form_changed
from restride.remote.transport.interface import Fetched, Session
from restride.tensors.device import device_of
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec, spec_of
from restride.tensors.views import aligned, as_bytes
from restride.v1.model_pb2 import FetchRequest
from restride.v1.pack_pb2 import ManifestEntry

_ATTEMPTS = 5

Result = TypeVar("Result")


def fetch_request(name: str, version: int | str | None, device: Any, options: CheckedOptions) -> FetchRequest:
    request = FetchRequest(name=check_name(name), options=options.message, with_manifest=True)
    if isinstance(version, str):
        request.tag = check_tag(version, "version")
    elif version is not None:
        request.version = arguments.at_least(1, "version", version)
    if not options.has_recipe:
        request.options.ClearField("recipe")
    # It is only a label, and cuda:0 and cuda:1 should share one form.
    request.options.ClearField("device")
    if device is not None:
        request.device_type = device_of(device).type  # type: ignore[assignment]
    return request


def with_form(session: Session, request: FetchRequest, like: Like | None, use: Callable[["Form"], Result]) -> Result:
    """If a tensor comes damaged, the store is asked to check its file, and `use` is called once more."""
    attempts_left = 1 if request.version else _ATTEMPTS
    begun: Error | None = None
    while True:
        form = None
        try:
            with session.transport.models().fetch(session, request) as fetched:
                for warning in () if begun else fetched.header.warnings:
                    warn(warning)
                form = Form(request, fetched)
                if like and (lacking := like.check(form.manifest, form.title)):
                    form.from_like = partial(like.tensors, lacking)
                result = use(form)
                form.wait_for_digests()
                return result
        except Error as error:
            if form and error.reason == Reason.DAMAGED_TENSOR and not request.recheck:
                request.recheck = True
            # A publisher that keeps one version may have deleted the newest since it was looked up.
            elif error.reason != Reason.MODEL_NOT_FOUND or not (attempts_left := attempts_left - 1):
                if begun and begun.message != error.message:  # It says whether anything was written.
                    raise type(error)(
                        error.reason, f"{error.message} Before that: {begun.message}", error.status
                    ) from None
                raise
            begun = error if form else begun


def damaged(title: str, entry: ManifestEntry) -> Error:
    message = f"{title}: the tensor {sanitize(entry.name)} arrived damaged. Fetch again."
    return Error(Reason.DAMAGED_TENSOR, f"{message} If that fails too, check the server's disk.", "DATA_LOSS")


class Form:
    """One form of a version, as the store has converted it. The client only copies it, so it needs no engine."""

    def __init__(self, request: FetchRequest, fetched: Fetched) -> None:
        self._request, self.is_rechecked, self.is_remote = request, request.recheck, fetched.file is None
        self._fetched, self.header, self.manifest = fetched, fetched.header, fetched.header.manifest
        upgrade(self.manifest)
        self.title = f"{request.name}@{self.header.version}"
        self._placement = bundle.place(self.manifest)
        self._data_start = self.header.size_bytes - self._placement.data_bytes
        self._alignment_bytes = bundle.file_alignment_bytes(self.manifest)
        self.from_like: Callable[[], list[StoredTensor]] = list
        """Gives the tensors of `like` that the recipe copies."""
        self._unchecked: dict[int, str] | None = {} if self.header.is_early else None
        """Until the digests come, those of the tensors that have been read."""
        self._stored_count = len({self.span(at) for at, entry in enumerate(self.manifest.tensors) if entry.size_bytes})
        self._mapped: Array | None = None
        if fetched.file:
            self._mapped = map_copy_on_write(fetched.file, self._alignment_bytes)[self._data_start :]

    @property
    def order(self) -> list[int]:
        """The indices of the tensors in the order of their bytes, in which one download brings them all."""
        return sorted(range(len(self.manifest.tensors)), key=self._placement.offsets_bytes.__getitem__)

    def conversion(self) -> Conversion:
        """It copies each tensor. Their digests are checked as their last bytes pass."""
        inputs = [
            Input(entry.name, spec_of(entry), (), None if tied_to == index else tied_to)
            for index, (entry, tied_to) in enumerate(
                zip(self.manifest.tensors, stored_ties(self.manifest), strict=True)
            )
        ]

        def reader(index: int) -> Reader:
            read = partial(self._read, self._placement.offsets_bytes[index])
            return _FetchedTensor(inputs[index].spec.addressable(), read, partial(self._check, index))

        return Conversion(identity(inputs), reader)

    def _check(self, index: int, digest: str) -> None:
        """If the digests follow the data, the last tensor waits for them, so no result is committed unchecked."""
        if self._unchecked is None:
            if digest != self.manifest.tensors[index].digest:
                raise damaged(self.title, self.manifest.tensors[index])
        elif self._unchecked.setdefault(index, digest) != digest or len(self._unchecked) >= self._stored_count:
            self.wait_for_digests()
            self._check(index, digest)

    def wait_for_digests(self) -> None:
        """Completes the manifest of a form that was sent as it was built, and checks what has been read."""
        if (unchecked := self._unchecked) is None:
            return
        assert self._fetched.true_header
        upgrade(manifest := (header := self._fetched.true_header()).manifest)
        self.header.digest, self.manifest.file.digest, self._unchecked = header.digest, manifest.file.digest, None
        for entry, own in zip(self.manifest.tensors, manifest.tensors, strict=False):
            entry.digest = own.digest
        if self.manifest != manifest:
            raise form_changed()
        for index, digest in unchecked.items():
            self._check(index, digest)

    def buckets(self, runner: Runner) -> list[Array]:
        """The bytes of each bucket, writable. They are mapped if that is possible."""
        data, size_bytes = self._mapped, self._placement.data_bytes
        ties = stored_ties(self.manifest)
        order = [index for index in self.order if ties[index] == index]
        if data is None:
            data = aligned(np.zeros(size_bytes + self._alignment_bytes, np.uint8), size_bytes, self._alignment_bytes)
            runner.fill(self.conversion(), BytesSink(order, [data] * len(ties), self._placement.offsets_bytes))
        else:
            for index in order:
                self.mapped_tensor(index)
        return [data[entry.begin : entry.end] for entry in self._placement.entries.values()]

    def mapped_tensor(self, index: int) -> Array:
        """Its bytes, once they have matched their digest."""
        assert self._mapped is not None
        entry = self.manifest.tensors[index]
        data = self._mapped[self._placement.offsets_bytes[index] :][: entry.size_bytes]
        if xxhash.xxh3_64_hexdigest(data.data) != entry.digest:
            raise damaged(self.title, entry)
        return data

    def span(self, index: int) -> tuple[int, int]:
        """Where a tensor begins and ends in the form's file."""
        begin = self._data_start + self._placement.offsets_bytes[index]
        return begin, begin + self.manifest.tensors[index].size_bytes

    def request_for(self, have: int) -> FetchRequest:
        """Asks for just the header of this form's differences from a version, or for 0 of the form itself."""
        request = FetchRequest()
        request.CopyFrom(self._request)
        request.version, request.have_version, request.length_bytes = self.header.version, have, 0
        request.with_manifest = request.recheck = False
        request.ClearField("tag")
        return request

    def download(self, request: FetchRequest, digest: str = "") -> AbstractContextManager[Fetched]:
        assert self._fetched.download
        return self._fetched.download(request, digest)

    def _read(self, start: int, begin: int, end: int) -> Iterable[memoryview]:
        if self._mapped is not None:
            return [self._mapped.data[start + begin : start + end]]
        assert self._fetched.read
        return self._fetched.read(self._data_start + start + begin, self._data_start + start + end)


class _FetchedTensor:
    """A `Reader` of consecutive runs, from the first element to the last."""

    strides_elements = None

    def __init__(
        self, spec: TensorSpec, read: Callable[[int, int], Iterable[memoryview]], check: Callable[[str], None]
    ) -> None:
        self._spec, self._read, self._check = spec, read, check
        self.shape, self._digest = spec.shape, xxhash.xxh3_64()

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        shape, offset, _ = window or Window(self.shape, 0, ())
        carrier = self._spec.dtype.carrier
        out = np.empty(shape, carrier) if out is None else out
        begin, rest = offset * carrier.itemsize, as_bytes(out).data
        end = begin + len(rest)
        if begin == 0:
            self._digest.reset()
        for part in self._read(begin, end):
            self._digest.update(part)
            rest[: len(part)] = part
            rest = rest[len(part) :]
        if end == self._spec.size_bytes and end:
            self._check(self._digest.hexdigest())
        return out
