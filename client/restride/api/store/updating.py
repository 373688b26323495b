"""Brings tensors that hold one version to another, from as few bytes as possible.

Nothing is taken on trust. The digest of each tensor says what it holds, and so what it needs: nothing, a difference, or
all its bytes. A difference is first tried on a copy of each segment. The first write comes only once every change is
here and is known to give the right digest.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
import xxhash

from restride.api.store.form import Form, damaged
from restride.errors import Error, InputError
from restride.pipeline.sinks import Destination, Into, MemorySink
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.v1.model_pb2 import FetchRequest
from restride.v1.pack_pb2 import ManifestEntry
from restride.values import differences

_IN_MEMORY_BYTES = 64 << 20
# Ranges with less than this between them come in one call, and so do the nearest ones if the calls would be too many.
_GAP_BYTES, _MOST_CALLS = 16 << 10, 64

_Span = tuple[int, int]
"""Where some bytes of a file begin and end."""

_Read = Callable[[int], bytes]


class _Held:
    """One of the caller's tensors."""

    def __init__(self, index: int, entry: ManifestEntry, destination: Destination, session: Session) -> None:
        self.index, self.entry, self._session = index, entry, session
        self._memory = MemorySink({0: [destination]})
        self.digest = self.digest_after(None)

    def digest_after(self, difference: _Read | None) -> str:
        """Writes nothing. Empty if the difference is malformed."""
        digest = xxhash.xxh3_64()
        for segment in differences.segments(self.entry.size_bytes):
            self._session.check()
            data = self._memory.read(0, segment.start, segment.stop - segment.start)
            if difference:
                try:
                    differences.apply(difference, data := data.copy())
                except InputError:
                    return ""
            digest.update(data.data)
        return digest.hexdigest()

    def patch(self, difference: _Read) -> None:
        is_in_place = self._memory.buffer(0, 0, 0) is not None
        for segment in differences.segments(self.entry.size_bytes):
            differences.apply(difference, data := self._memory.read(0, segment.start, segment.stop - segment.start))
            if not is_in_place:
                self._memory.write(0, segment.start, data)

    def replace(self, values: Callable[[slice], Array]) -> None:
        for segment in differences.segments(self.entry.size_bytes):
            data = values(segment)
            if (buffer := self._memory.buffer(0, segment.start, len(data))) is None:
                self._memory.write(0, segment.start, data)
            else:
                buffer[:] = data


class _Waiting(NamedTuple):
    """What has been downloaded, in memory or in a temporary file."""

    file: IO[bytes]

    def add(self, parts: Iterable[memoryview]) -> tuple[int, str]:
        """Returns where the bytes begin, and their digest."""
        begin, digest = self.file.seek(0, 2), xxhash.xxh3_64()
        for part in parts:
            digest.update(part)
            self.file.write(part)
        return begin, digest.hexdigest()

    def reader(self, begin: int) -> _Read:
        self.file.seek(begin)
        return self.file.read

    def values(self, begin: int, segment: slice) -> Array:
        return np.frombuffer(self.reader(begin + segment.start)(segment.stop - segment.start), np.uint8)


def update(session: Session, form: Form, into: Into, have: int) -> None:
    entries = form.manifest.tensors
    destinations = into.destinations(form.conversion().tensor_map, form.order)
    held = (_Held(index, entries[index], own, session) for index, tensors in destinations.items() for own in tensors)
    stale = [tensor for tensor in held if tensor.digest != tensor.entry.digest]
    with _waiting() as waiting:
        patches: dict[_Held, int] = {}
        if stale and form.is_remote and have != form.header.version:
            patches = _download_differences(form, have, stale, waiting)
        wanted = list(dict.fromkeys(tensor.index for tensor in stale if tensor not in patches))
        if form.is_remote:
            values = _download_whole(form, wanted, waiting)
        else:
            values = {index: form.mapped_tensor(index).__getitem__ for index in wanted}
        waiting.file.flush()
        session.check()
        with into.writing():
            for tensor in stale:
                if tensor in patches:
                    tensor.patch(waiting.reader(patches[tensor]))
                else:
                    tensor.replace(values[tensor.index])


@contextmanager
def _waiting() -> Iterator[_Waiting]:
    try:
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            yield _Waiting(file)
    except OSError as error:
        message = f"the changes cannot wait in a temporary file: {error.strerror}. Set TMPDIR to a disk with room."
        raise Error(
            Reason.DISK_FULL, " ".join([message, *getattr(error, "__notes__", [])]), "RESOURCE_EXHAUSTED"
        ) from None


def _download_differences(form: Form, have: int, stale: Sequence[_Held], waiting: _Waiting) -> dict[_Held, int]:
    """Where the difference waits, for each tensor that has one that gives the right digest."""
    request = form.request_for(have)
    request.recheck = form.is_rechecked
    with form.download(request) as listed:
        header = listed.header
    request.recheck = False
    listing = {own.tensor: own for own in header.differences.tensors if own.size_bytes}
    based = [
        tensor for tensor in stale if tensor.index in listing and listing[tensor.index].base_digest == tensor.digest
    ]
    starts = {tensor.index: header.differences.start_bytes + listing[tensor.index].offset_bytes for tensor in based}
    spans = {index: (start, start + listing[index].size_bytes) for index, start in starts.items()}
    places, patches = dict[int, int](), dict[_Held, int]()
    try:
        for index, parts in _ranges(form, request, header.digest, spans):
            places[index], _ = waiting.add(parts)
    except Error as error:
        if error.reason != Reason.FORM_CHANGED:  # As when `have` has been deleted meanwhile.
            raise
    for tensor in based:
        if (place := places.get(tensor.index)) is None:
            continue
        if tensor.digest_after(waiting.reader(place)) == tensor.entry.digest:
            patches[tensor] = place
        elif not form.is_rechecked:
            raise damaged(form.title, tensor.entry)
    return patches


def _download_whole(form: Form, indices: Iterable[int], waiting: _Waiting) -> dict[int, Callable[[slice], Array]]:
    values: dict[int, Callable[[slice], Array]] = {}
    for index, parts in _ranges(form, form.request_for(0), form.header.digest, {at: form.span(at) for at in indices}):
        place, digest = waiting.add(parts)
        if digest != form.manifest.tensors[index].digest:
            raise damaged(form.title, form.manifest.tensors[index])
        values[index] = partial(waiting.values, place)
    return values


def _ranges(
    form: Form, request: FetchRequest, digest: str, spans: dict[int, _Span]
) -> Iterator[tuple[int, Iterable[memoryview]]]:
    """The bytes of each span of the file that has this digest. Each must be read before the next is asked for."""
    order = sorted(spans, key=spans.__getitem__)
    gaps = {at: spans[after][0] - spans[before][1] for at, (before, after) in enumerate(pairwise(order), 1)}
    cuts = sorted((at for at in gaps if gaps[at] >= _GAP_BYTES), key=gaps.__getitem__)[1 - _MOST_CALLS :]
    for first, last in pairwise([0, *sorted(cuts), len(order)]) if order else ():
        request.offset_bytes = spans[order[first]][0]
        request.length_bytes = spans[order[last - 1]][1] - request.offset_bytes
        with form.download(request, digest) as fetched:
            assert fetched.read
            for index in order[first:last]:
                yield index, fetched.read(*spans[index])
