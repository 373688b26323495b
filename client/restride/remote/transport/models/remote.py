"""The model store behind servers. A call that breaks is repeated, and a download resumed, on any replica."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from restride.cancellation import Cancellation
from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import configured_cache_dir
from restride.remote.transport.channels import Endpoint
from restride.remote.transport.interface import Fetched, Session, TensorBytes
from restride.remote.transport.models.download import Download
from restride.remote.transport.models.streams import Responses, Start, responses
from restride.remote.transport.models.upload import upload
from restride.v1 import model_pb2
from restride.v1.model_pb2 import FetchHeader, FetchRequest, PublishHeader

# Behind a proxy, each attempt may meet the same frozen replica, and take long to find that out.
_LEAST_ATTEMPTS = 6
_OUTAGE_PAUSE_SECONDS = 0.2

Result = TypeVar("Result")


class Servers(Protocol):
    """What the store's calls need of the remote transport."""

    metadata: tuple[tuple[str, str], ...]
    has_watched: bool

    def deadline(self) -> float | None: ...

    def retrying(
        self,
        attempt: Callable[[Endpoint], Result],
        deadline: float | None,
        cancellation: Cancellation | None,
        least_attempts: int = 1,
    ) -> Result: ...

    def note_answer(self) -> None: ...

    def may_pass(self, error: Error) -> bool: ...


class RemoteModels:
    def __init__(self, transport: Servers, shared_memory: bool | None) -> None:
        self._transport, self._shared_memory = transport, shared_memory

    def _retrying(self, session: Session, deadline: float | None, attempt: Callable[[Start], Result]) -> Result:
        transport, cancellation = self._transport, session.cancellation

        def at(endpoint: Endpoint) -> Result:
            def start(method: str, request: bytes | Iterator[bytes]) -> Responses:
                metadata, on_answer = transport.metadata, transport.note_answer
                return responses(endpoint, method, request, metadata, deadline, cancellation, on_answer)

            return attempt(start)

        return transport.retrying(at, deadline, cancellation, _LEAST_ATTEMPTS)

    def publish(self, session: Session, header: PublishHeader, data: TensorBytes) -> int:
        return self._retrying(session, self._transport.deadline(), lambda start: upload(start, header, data))

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        deadline = self._transport.deadline()

        def download(request: FetchRequest) -> closing[Download]:
            return closing(Download(request, lambda attempt: self._retrying(session, deadline, attempt)))

        if request.dry_run or self._shared_memory is not False:
            locating = FetchRequest(accepts_mapping=True, length_bytes=0)
            locating.MergeFrom(request)
            # If the form is evicted between the answer and its use, asking again builds it again.
            for _ in range(3 if self._shared_memory else 1):
                with download(locating) as located:
                    located.finish()
                if request.dry_run:
                    yield Fetched(located.header)
                    return
                if file := open_cached(located.header):
                    with file:
                        yield Fetched(located.header, file)
                    return
            if self._shared_memory:
                raise _cannot_map(located.header)
        with download(request) as started:
            yield Fetched(started.header, read=started.read)
            started.finish()

    def wait(self, session: Session, name: str, after: int) -> int:
        request = model_pb2.WatchRequest(name=name, after_version=after).SerializeToString()

        def attempt(start: Start) -> int:
            try:
                reply = _last(start("Watch", request))
            except Error as error:
                self._transport.has_watched |= self._transport.may_pass(error)
                raise
            self._transport.has_watched = True
            return frames.parse(model_pb2.WatchResponse, reply).version

        while True:
            try:
                return self._retrying(session, None, attempt)
            except Error as error:
                # An outage of any length is waited out, but not an address or a store that has never worked.
                if self._transport.has_watched and error.reason == Reason.STORE_UNAVAILABLE:
                    time.sleep(_OUTAGE_PAUSE_SECONDS)
                elif not self._transport.may_pass(error):
                    raise

    def versions(self, session: Session) -> dict[str, list[int]]:
        def attempt(start: Start) -> dict[str, list[int]]:
            models = (frames.parse(model_pb2.ListResponse, frame) for frame in start("List", b""))
            return {model.name: list(model.versions) for model in models}

        return self._retrying(session, self._transport.deadline(), attempt)

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        request = model_pb2.DeleteRequest(name=name, all_versions=True)
        if version is not None:
            request.version = version
        may_be_done = False

        def attempt(start: Start) -> list[int]:
            nonlocal may_be_done
            try:
                reply = _last(start("Delete", request.SerializeToString()))
            except Error as error:
                if may_be_done and error.reason == Reason.MODEL_NOT_FOUND:
                    return []
                may_be_done |= error.reason in (Reason.SERVER_UNAVAILABLE, Reason.STREAM_TRUNCATED)
                raise
            return list(frames.parse(model_pb2.DeleteResponse, reply).versions)

        return self._retrying(session, self._transport.deadline(), attempt)


def _last(replies: Responses) -> bytes:
    if not (received := list(replies)):
        raise frames.cut_short()
    return received[-1]


def _cannot_map(header: FetchHeader) -> Error:
    cause = "this process cannot open the server's cached file" if header.cached.name else "the server offers none"
    return Error(
        Reason.SHARED_MEMORY_UNAVAILABLE,
        f"shared memory is required, but cannot be used ({cause}). It needs a server on the same host whose "
        "--cache-dir is readable here, at the same path or at RESTRIDE_CACHE_DIR. Leave shared_memory unset to fall "
        "back to streaming.",
    )


def open_cached(header: FetchHeader) -> BinaryIO | None:
    """The very file that the server has checked, or None. A container may mount the server's folder anywhere."""
    cached = header.cached
    wanted = cached.inode, header.size_bytes, cached.modified_ns
    folders = [Path(os.fsdecode(cached.folder)), configured_cache_dir()] if cached.name else []
    for folder in filter(None, folders):
        with suppress(OSError, ValueError):
            path = Path(folder, cached.name)
            # The path alone proves nothing: another host may have a file of its own there.
            if path.is_file():
                file = open(path, "rb", 0)  # noqa: SIM115
                status = os.fstat(file.fileno())
                if (status.st_ino, status.st_size, status.st_mtime_ns) == wanted:
                    return file
                file.close()
    return None
