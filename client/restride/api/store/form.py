"""Asks the store for one form of a version, and reads its tensors, whether they are mapped or streamed."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import xxhash

from restride.api.store.checks import at_least, device_of
from restride.errors import Error, sanitize, warn
from restride.formats import bundle
from restride.io.memory_map import map_copy_on_write
from restride.manifest.maps import storage_of, stored_spec
from restride.pipeline.targets import Target, TargetTensor, check_same
from restride.reasons import Reason
from restride.remote.protocol.models import check_name
from restride.remote.transport.interface import Session
from restride.remote.transport.models.interface import Fetched
from restride.tensors.dtypes import Array
from restride.v1.model_pb2 import FetchRequest
from restride.v1.pack_pb2 import PackOptions

_PART_BYTES = 8 << 20
_ATTEMPTS = 5


def fetch_request(name: str, version: int | None, device: Any, options: PackOptions, has_recipe: bool) -> FetchRequest:
    request = FetchRequest(name=check_name(name), options=options, with_manifest=True)
    request.version = 0 if version is None else at_least(1, "version", version)
    if not has_recipe:
        request.options.ClearField("recipe")
    if device is not None:
        request.device_type = device_of(device).type  # type: ignore[assignment]
    return request


@contextmanager
def open_form(session: Session, request: FetchRequest) -> Iterator["Form"]:
    with ExitStack() as stack:
        for attempts_left in reversed(range(1 if request.version else _ATTEMPTS)):
            try:
                fetched = stack.enter_context(session.transport.models().fetch(session, request))
                break
            except Error as error:
                # A publisher that keeps one version may have deleted the newest since it was looked up.
                if not (attempts_left and error.reason == Reason.MODEL_NOT_FOUND):
                    raise
        for warning in fetched.header.warnings:
            warn(warning)
        yield Form(session, request.name, fetched)


class Form:
    def __init__(self, session: Session, name: str, fetched: Fetched) -> None:
        self._session, self._fetched, self.header = session, fetched, fetched.header
        self.manifest = self.header.manifest
        self.title = f"{name}@{self.header.version}"
        self.placement = bundle.place(self.manifest)
        self._data_start = self.header.size_bytes - self.placement.data_bytes
        self._alignment_bytes = bundle.file_alignment_bytes(self.manifest)
        self._mapped: Array | None = None
        if fetched.file:
            self._mapped = map_copy_on_write(fetched.file, self._alignment_bytes)[self._data_start :]

    def check_fits(self, target: Target, subject: str) -> None:
        specs = ((entry.name, stored_spec(entry)) for entry in self.manifest.tensors)
        check_same(
            {name: TargetTensor(spec.shape, name, spec.dtype) for name, spec in specs}, target, self.title, subject
        )

    def spans(self) -> list[list[int]]:
        """The indices of the tensors in the order of their bytes. Tied tensors are in one list."""
        tied: dict[object, list[int]] = {}
        for index in sorted(range(len(self.manifest.tensors)), key=self.placement.offsets_bytes.__getitem__):
            tied.setdefault(storage_of(self.manifest.tensors[index]), []).append(index)
        return list(tied.values())

    def data(self) -> Array:
        """All of the file after its header, writable."""
        if self._mapped is not None:
            return self._mapped
        room = np.zeros(self.placement.data_bytes + self._alignment_bytes, np.uint8)
        data = room[-room.ctypes.data % self._alignment_bytes :][: self.placement.data_bytes]
        for index, *_ in self.spans():
            self.read_into(index, data[self.placement.offsets_bytes[index] :])
        return data

    def read_into(self, index: int, buffer: Array) -> None:
        rest = buffer.data
        for part in self.parts(index):
            rest[: len(part)] = part
            rest = rest[len(part) :]

    def chunks(self, positions: Iterable[int]) -> Generator[tuple[int, Array], None, None]:
        return ((index, np.frombuffer(part, np.uint8)) for index in positions for part in self.parts(index))

    def parts(self, index: int) -> Iterator[memoryview]:
        """One tensor's bytes, cut anywhere. Its digest is checked after the last."""
        entry, begin, digest = self.manifest.tensors[index], self.placement.offsets_bytes[index], xxhash.xxh3_64()
        for part in self._read(begin, begin + entry.size_bytes):
            self._session.check()
            digest.update(part)
            yield part
        if digest.hexdigest() != entry.digest:
            message = f"{self.title}: the tensor {sanitize(entry.name)} arrived damaged. Fetch again."
            advice = "If that fails too, empty the server's --cache-dir."
            raise Error(Reason.DAMAGED_TENSOR, f"{message} {advice}", "DATA_LOSS")

    def _read(self, begin: int, end: int) -> Iterator[memoryview]:
        if self._mapped is not None:
            stored = self._mapped.data[begin:end]
            return (stored[at : at + _PART_BYTES] for at in range(0, len(stored), _PART_BYTES))
        assert self._fetched.read
        return self._fetched.read(self._data_start + begin, self._data_start + end)
