"""The transport to servers: it picks a server and a way for each call, and tries again when that may help."""

import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, sanitize
from restride.mapping.interfaces import Engine
from restride.reasons import Reason
from restride.remote.protocol import features, frames, memfd
from restride.remote.protocol.connections import bearer
from restride.remote.protocol.frames import HEADER_FIELDS
from restride.remote.protocol.models import configured_cache_dir
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.protocol.statuses import CUT_MARK
from restride.remote.transport import shared_memory as shm
from restride.remote.transport.call import ClientCall, aligned_empty, call_unary
from restride.remote.transport.channels import Dialer, Endpoint, Rotation, TlsChoice, parse_addresses
from restride.remote.transport.engine import RemoteEngine
from restride.remote.transport.interface import Fetched, Items, Models, Session
from restride.remote.transport.model_streams import Download, Responses, Start, responses, upload
from restride.remote.transport.stream import call_exchange
from restride.tensors.dtypes import Array
from restride.tensors.views import is_dense, span
from restride.v1 import model_pb2
from restride.v1.model_pb2 import FetchHeader, FetchRequest, PublishHeader, PublishResponse

Result = TypeVar("Result")

# Up to this size, one message each way is quicker than a stream, and than shared memory.
_UNARY_BYTES = 256 << 10

# An address that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_JITTER = random.SystemRandom()

# Behind a proxy, each attempt may meet the same frozen replica, and take long to find that out.
_LEAST_ATTEMPTS = 6
_OUTAGE_PAUSE_SECONDS = 0.2


_PATIENCE_SECONDS: dict[str, float] = {
    Reason.SERVER_UNAVAILABLE: 20.0,
    Reason.SERVER_DRAINING: 20.0,
    Reason.STREAM_TRUNCATED: 20.0,
    Reason.PEER_STALLED: 20.0,
    Reason.QUEUE_FULL: 120.0,
}
"""The failures that may pass, and for how long a call with no timeout is tried again after the first of them."""
_transports: "weakref.WeakSet[RemoteTransport]" = weakref.WeakSet()
_inherited: list[Rotation | None] = []
"""A parent's channels. To use or even to free one in a forked child can hang."""


class RemoteTransport:
    can_carry = staticmethod(is_dense)

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: TlsChoice = None,
        shared_memory: bool | None = None,
    ) -> None:
        if isinstance(timeout, bool) or not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
            raise InputError(
                Reason.INVALID_TIMEOUT, f"timeout is {sanitize(timeout)}. Expected seconds above 0, or None."
            )
        if shared_memory and not memfd.SUPPORTED:
            raise shm.unavailable("this system has no memfd")
        self._targets = parse_addresses(address)
        self._dialer = Dialer(tls)
        # gRPC's deadlines overflow long before a float does.
        self._timeout = None if timeout is None else min(timeout, 1e7)
        authorization = bearer(_token_from_environment() if token is None else token)
        self.metadata = features.as_metadata([features.Feature.STRICT_REQUESTS])
        if authorization:
            self.metadata += (("authorization", authorization),)
        self._shared_memory = shared_memory
        self._requires_shared = bool(shared_memory)
        self._allows_shared = memfd.SUPPORTED and (shared_memory is None or self._requires_shared)
        self._answered = self._closed = False
        self.has_watched = False
        """Whether a watch has ever worked. If so, watchers wait out the store's failures."""
        self._begin_process()
        _transports.add(self)

    def _begin_process(self) -> None:
        self._lock = threading.Lock()
        self._rotation: Rotation | None = None
        self._shared = shm.SharedMemory(self._requires_shared)

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None,
        alignment_bytes: int,
        cancellation: Cancellation | None,
    ) -> tuple[Response, Sequence[Array]]:
        sources = [span(array) for array in inputs]
        results = None if outputs is None else [span(array) for array in outputs]
        deadline = self.deadline()
        call = ClientCall(operation, request, sources, results, alignment_bytes, cancellation, self.metadata, deadline)
        return self.retrying(lambda endpoint: self._attempt(endpoint, call), deadline, cancellation)

    def engine(self, cancellation: Cancellation | None) -> Engine:
        return RemoteEngine(Session(self, cancellation))

    def models(self) -> Models:
        return RemoteModels(self, self._shared_memory, self._timeout)

    def deadline(self) -> float | None:
        """Of a call that starts now."""
        return None if self._timeout is None else time.monotonic() + self._timeout

    def retrying(
        self,
        attempt: Callable[[Endpoint], Result],
        deadline: float | None,
        cancellation: Cancellation | None,
        least_attempts: int = 1,
    ) -> Result:
        """Tries one server after another. With no deadline, patience starts to run out after `least_attempts`."""
        failures, first_failure = 0, math.inf
        while True:
            endpoint = self._next_endpoint()
            try:
                result = attempt(endpoint)
            except Error as error:
                self._check_open()
                failures, first_failure = failures + 1, min(first_failure, time.monotonic())
                if failures < least_attempts:
                    first_failure = time.monotonic()
                pause_seconds = self._pause_after(error, failures, first_failure, deadline)
                if pause_seconds is None:
                    raise
                endpoint.rest()
                with endpoint.reconnecting():
                    _pause(pause_seconds, cancellation)
            except Exception:
                # Another thread may have closed the channel or a segment under this call.
                self._check_open()
                raise
            else:
                self._answered = True
                return result

    def note_answer(self) -> None:
        self._answered = True

    def may_pass(self, error: Error) -> bool:
        """Whether waiting may cure it. It cannot cure an address that has never answered."""
        return self._answered and error.reason in _PATIENCE_SECONDS

    def _attempt(self, endpoint: Endpoint, call: ClientCall[Request, Response]) -> tuple[Response, Sequence[Array]]:
        if self._is_small(call):
            try:
                return call_unary(endpoint, call)
            except Error as error:
                outgrown = error.reason == Reason.RESPONSE_TOO_LARGE or error.message.endswith(CUT_MARK)
                if not (outgrown and call.operation in HEADER_FIELDS):
                    raise
        try:
            return call_exchange(endpoint, call, self._shared if self._allows_shared else None)
        except Error as error:
            if error.reason != Reason.SHARED_MEMORY_UNAVAILABLE:
                raise
        # The server may have died since it made its offer. If so, this fails in a way that is tried again.
        return call_exchange(endpoint, call, self._shared)

    def _is_small(self, call: ClientCall[Any, Any]) -> bool:
        if call.operation.always_streamed or (call.inputs and self._requires_shared):
            return False
        size_bytes = max(sum(map(len, call.inputs)), sum(map(len, call.outputs or ())))
        return bool(size_bytes + call.request.ByteSize() <= _UNARY_BYTES + 4096)

    def _pause_after(self, error: Error, failures: int, first_failure: float, deadline: float | None) -> float | None:
        """The seconds to wait before the next try, or None to give up."""
        if error.reason not in _PATIENCE_SECONDS:
            return None
        self._answered |= error.reason != Reason.SERVER_UNAVAILABLE
        if deadline is None:
            deadline = first_failure + (_PATIENCE_SECONDS[error.reason] if self._answered else _FIRST_CONTACT_SECONDS)
        if failures < len(self._targets):
            return 0.0
        longest = _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - len(self._targets), 10)
        pause_seconds = min(longest, _LONGEST_PAUSE_SECONDS) * _JITTER.uniform(0.5, 1)
        # The last try keeps enough time to fail with its own cause.
        left_seconds = deadline - time.monotonic() - 0.1
        return min(pause_seconds, left_seconds) if left_seconds > 0 else None

    def _next_endpoint(self) -> Endpoint:
        with self._lock:
            self._check_open()
            self._rotation = self._rotation or Rotation(self._targets, self._dialer)
            return self._rotation.next()

    def _check_open(self) -> None:
        if self._closed:
            raise Error(Reason.CLIENT_CLOSED, "the client is closed. Connect again.") from None

    def bind(self, call: Callable[..., Any]) -> None:
        return None

    def allocate(self, size_bytes: int) -> Array:
        worthwhile = size_bytes > (0 if self._requires_shared else _UNARY_BYTES)
        array = self._shared.allocate(size_bytes) if self._allows_shared and worthwhile else None
        return aligned_empty(size_bytes, 64) if array is None else array

    def close(self) -> None:
        with self._lock:
            self._closed = True
            rotation, self._rotation = self._rotation, None
        if rotation:
            rotation.close()
        self._shared.close()


def _token_from_environment() -> str:
    return os.environ.get("RESTRIDE_TOKEN") or os.environ.get("RESTRIDE_READ_TOKEN", "")


def _pause(seconds: float, cancellation: Cancellation | None) -> None:
    woken = threading.Event()
    with cancellation.stopping(woken.set) if cancellation else nullcontext():
        woken.wait(seconds)


def _after_fork() -> None:
    for transport in _transports:
        _inherited.append(transport._rotation)
        transport._shared.disown()
        transport._begin_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class RemoteModels:
    def __init__(self, transport: "RemoteTransport", shared_memory: bool | None, timeout_seconds: float | None) -> None:
        self._transport, self._shared_memory, self.timeout_seconds = transport, shared_memory, timeout_seconds

    def _retrying(self, session: Session, deadline: float | None, attempt: Callable[[Start], Result]) -> Result:
        transport, cancellation = self._transport, session.cancellation

        def at(endpoint: Endpoint) -> Result:
            def start(method: str, request: bytes | Iterator[bytes]) -> Responses:
                metadata, on_answer = transport.metadata, transport.note_answer
                return responses(endpoint, method, request, metadata, deadline, cancellation, on_answer)

            return attempt(start)

        return transport.retrying(at, deadline, cancellation, _LEAST_ATTEMPTS)

    def publish(self, session: Session, header: PublishHeader, items: Items) -> PublishResponse:
        return self._retrying(session, self._transport.deadline(), lambda start: upload(start, header, items))

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        deadline = self._transport.deadline()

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

    def models(self, session: Session) -> dict[str, list[int]]:
        def attempt(start: Start) -> dict[str, list[int]]:
            models = (frames.parse(model_pb2.ListResponse, frame) for frame in start("List", b""))
            return {model.name: list(model.versions) for model in models}

        return self._retrying(session, self._transport.deadline(), attempt)

    def versions(self, session: Session, request: model_pb2.VersionsRequest) -> list[model_pb2.VersionsResponse]:
        def attempt(start: Start) -> list[model_pb2.VersionsResponse]:
            replies = start("Versions", request.SerializeToString())
            return [frames.parse(model_pb2.VersionsResponse, frame) for frame in replies]

        return self._retrying(session, self._transport.deadline(), attempt)

    def tag(self, session: Session, request: model_pb2.TagRequest) -> None:
        self._change(session, "Tag", request.SerializeToString(), removes=request.removes)

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        request = model_pb2.DeleteRequest(name=name, all_versions=True)
        if version is not None:
            request.version = version
        replies = self._change(session, "Delete", request.SerializeToString(), removes=True)
        return [number for reply in replies for number in frames.parse(model_pb2.DeleteResponse, reply).versions]

    def _change(self, session: Session, method: str, request: bytes, *, removes: bool) -> list[bytes]:
        """What an attempt that broke off has removed is not missed by the next."""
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


def _folders(header: FetchHeader) -> Iterator[Path]:
    """Where the server's cache may be. A container may mount it anywhere."""
    return filter(
        None, [Path(os.fsdecode(header.cached.folder)), configured_cache_dir()] if header.cached.folder else []
    )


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
