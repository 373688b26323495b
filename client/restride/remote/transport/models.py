"""The model store of a server. A form is mapped from the server's cache if that is possible, and else downloaded."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import Message

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import configured_cache_dir
from restride.remote.transport.channels import Endpoint
from restride.remote.transport.interface import Fetched, Items, Session
from restride.remote.transport.model_streams import Download, Responses, Start, responses, upload
from restride.remote.transport.servers import Result, Servers
from restride.v1 import model_pb2
from restride.v1.model_pb2 import FetchHeader, FetchRequest, PublishHeader, PublishResponse

# Behind a proxy, each attempt may meet the same frozen replica, and take long to find that out.
_LEAST_ATTEMPTS = 6
_OUTAGE_PAUSE_SECONDS = 0.2


class RemoteModels:
    def __init__(self, servers: Servers, shared_memory: bool | None) -> None:
        self._servers, self._shared_memory, self.timeout_seconds = servers, shared_memory, servers.timeout_seconds
        self._has_watched = False
        """Whether a watch has ever worked. If so, watchers wait out the store's failures."""

    def _retrying(self, session: Session, deadline: float | None, attempt: Callable[[Start], Result]) -> Result:
        servers, cancellation = self._servers, session.cancellation

        def at(endpoint: Endpoint) -> Result:
            def start(method: str, request: bytes | Iterator[bytes]) -> Responses:
                metadata, on_answer = servers.metadata, servers.note_answer
                return responses(endpoint, method, request, metadata, deadline, cancellation, on_answer)

            return attempt(start)

        return servers.retrying(at, deadline, cancellation, _LEAST_ATTEMPTS)

    def _list(
        self, session: Session, method: str, request: Message, reply_type: type[frames.Parsed]
    ) -> list[frames.Parsed]:
        def attempt(start: Start) -> list[frames.Parsed]:
            return [frames.parse(reply_type, frame) for frame in start(method, request.SerializeToString())]

        return self._retrying(session, self._servers.deadline(), attempt)

    def publish(self, session: Session, header: PublishHeader, items: Items) -> PublishResponse:
        return self._retrying(session, self._servers.deadline(), lambda start: upload(start, header, items))

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        deadline = self._servers.deadline()

        @contextmanager
        def download(request: FetchRequest, digest: str = "") -> Iterator[Fetched]:
            with closing(Download(request, partial(self._retrying, session, deadline), digest)) as started:
                yield Fetched(started.header, None, started.read, download, started.true_header)
                started.finish()

        def locate(request: FetchRequest) -> Fetched:
            with download(request) as located:
                return located

        if request.dry_run or self._shared_memory is not False:
            locating = FetchRequest(accepts_mapping=True, length_bytes=0)
            locating.MergeFrom(request)
            locating.accepts_early &= not self._shared_memory
            # If the form is evicted between the answer and its use, asking again builds it again.
            for _ in range(3 if self._shared_memory else 1):
                located = locate(locating)
                # A form that is not built yet is worth waiting for only where it can then be mapped.
                if located.header.is_early and _shares_folder(located.header):
                    locating.accepts_early = False
                    located = locate(locating)
                if request.dry_run:
                    yield Fetched(located.header)
                    return
                if file := open_cached(located.header):
                    with file:
                        yield Fetched(located.header, file)
                    return
            if self._shared_memory:
                raise _cannot_map(located.header)
            if request.HasField("length_bytes") and not request.length_bytes:
                yield located
                return
        with download(request) as started:
            yield started

    def wait(self, session: Session, name: str, tag: str, after: int) -> int:
        request = model_pb2.WatchRequest(name=name, tag=tag, after_version=after).SerializeToString()

        def attempt(start: Start) -> int:
            try:
                reply = _last(start("Watch", request))
            except Error as error:
                self._has_watched |= self._servers.may_pass(error)
                raise
            self._has_watched = True
            return frames.parse(model_pb2.WatchResponse, reply).version

        while True:
            try:
                return self._retrying(session, None, attempt)
            except Error as error:
                # An outage of any length is waited out, but not an address or a store that has never worked.
                if self._has_watched and error.reason == Reason.STORE_UNAVAILABLE:
                    time.sleep(_OUTAGE_PAUSE_SECONDS)
                elif not self._servers.may_pass(error):
                    raise

    def models(self, session: Session) -> dict[str, list[int]]:
        models = self._list(session, "List", model_pb2.ListRequest(), model_pb2.ListResponse)
        return {model.name: list(model.versions) for model in models}

    def versions(self, session: Session, request: model_pb2.VersionsRequest) -> list[model_pb2.VersionsResponse]:
        return self._list(session, "Versions", request, model_pb2.VersionsResponse)

    def tag(self, session: Session, request: model_pb2.TagRequest) -> None:
        self._change(session, "Tag", request.SerializeToString(), removes=request.removes)

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        request = model_pb2.DeleteRequest(name=name, all_versions=True)
        if version is not None:
            request.version = version
        replies = self._change(session, "Delete", request.SerializeToString(), removes=True)
        return [number for reply in replies for number in frames.parse(model_pb2.DeleteResponse, reply).versions]

    def _change(self, session: Session, method: str, request: bytes, *, removes: bool) -> list[bytes]:
        """Sends a change. If an attempt to remove something broke off, the next may find it gone, which is no error."""
        may_be_done = False

        def attempt(start: Start) -> list[bytes]:
            nonlocal may_be_done
            try:
                return list(start(method, request))
            except Error as error:
                if may_be_done and error.reason == Reason.MODEL_NOT_FOUND:
                    return []
                may_be_done |= removes and error.reason in (Reason.SERVER_UNAVAILABLE, Reason.STREAM_TRUNCATED)
                raise

        return self._retrying(session, self._servers.deadline(), attempt)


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


def _folders(header: FetchHeader) -> Iterator[Path]:
    """Where the server's cache may be. A container may mount it anywhere."""
    folder = header.cached.folder
    return filter(None, [Path(os.fsdecode(folder)), configured_cache_dir()] if folder else [])


def _shares_folder(header: FetchHeader) -> bool:
    for folder in _folders(header):
        with suppress(OSError, ValueError):
            if folder.stat().st_ino == header.cached.inode and os.access(folder, os.X_OK):
                return True
    return False


def open_cached(header: FetchHeader) -> BinaryIO | None:
    """The very file that the server has checked, or None."""
    cached = header.cached
    wanted = cached.inode, header.size_bytes, cached.modified_ns
    for folder in _folders(header) if cached.name else ():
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
