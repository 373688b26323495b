"""The streams of `ModelService`: any call's responses, a download that resumes, and one attempt at an upload."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext, suppress
from itertools import chain
from typing import Any

from restride.cancellation import Cancellation
from restride.errors import Error, warn
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.features import check_confirmed
from restride.remote.protocol.models import HEARTBEAT_SECONDS, MODEL_SERVICE, form_changed
from restride.remote.transport.call import replies_of, unexpected_response
from restride.remote.transport.channels import Endpoint
from restride.remote.transport.interface import Items
from restride.v1.model_pb2 import (
    FetchHeader,
    FetchRequest,
    FetchResponse,
    PublishEnd,
    PublishHeader,
    PublishRequest,
    PublishResponse,
)

SILENT_BEATS = 10

Responses = Generator[bytes, None, None]
Start = Callable[[str, bytes | Iterator[bytes]], Responses]
"""Starts the RPC of this name."""
# About this much is on its way already, so reading past it costs less than a new call.
_SKIPPED_BYTES = 8 << 20
_NOTHING = memoryview(b"")
# The server can apply small differences while the next are made.
_LEAST_CHUNK_BYTES = 128 << 10
# A server drops a client that sends less than 16 KiB a second for long, as one does that finds nothing changed.
_IDLE_SECONDS, _IDLE_BYTES_PER_SECOND = 1.0, 20 << 10


def responses(
    endpoint: Endpoint,
    method: str,
    request: bytes | Iterator[bytes],
    metadata: tuple[tuple[str, str], ...],
    deadline: float | None,
    cancellation: Cancellation | None,
    on_answer: Callable[[], object],
) -> Responses:
    """Every message but the heartbeats. Closing the generator cancels the call."""
    path, channel = f"/{MODEL_SERVICE}/{method}", endpoint.channel
    start: Any = channel.unary_stream(path) if isinstance(request, bytes) else channel.stream_stream(path)
    first = request if isinstance(request, bytes) else next(request)
    metadata = (*metadata, (frames.REQUEST_BYTES_KEY, str(len(first))))
    request = request if isinstance(request, bytes) else chain([first], request)
    stream = start(request, None if deadline is None else deadline - time.monotonic(), metadata)
    watchdog = _Watchdog(stream.cancel)
    try:
        with cancellation.stopping(stream.cancel) if cancellation else nullcontext():
            for frame in replies_of(stream, endpoint.address, cancellation):
                if not watchdog.messages:
                    check_confirmed(stream, endpoint.address)
                watchdog.messages += 1
                watchdog.is_waiting = False
                on_answer()
                if frame:
                    yield frame
                watchdog.is_waiting = True
    except Error:
        if cancellation:
            cancellation.check()
        endpoint.rest()
        if watchdog.gave_up:
            message = f"{endpoint.address} sent nothing for {SILENT_BEATS * HEARTBEAT_SECONDS:g} seconds."
            raise Error(Reason.SERVER_UNAVAILABLE, f"{message} Check that it still runs.", "UNAVAILABLE") from None
        raise
    finally:
        watchdog.finished.set()
        stream.cancel()


class _Watchdog:
    """Gives up on a silent server. It counts beats and not seconds, in case this process is the one that pauses."""

    def __init__(self, give_up: Callable[[], object]) -> None:
        self.messages = 0
        self.is_waiting = True
        self.gave_up = False
        self.finished = threading.Event()
        threading.Thread(target=self._watch, args=[give_up], name="restride-watchdog", daemon=True).start()

    def _watch(self, give_up: Callable[[], object]) -> None:
        seen = missed_beats = 0
        while not self.finished.wait(HEARTBEAT_SECONDS):
            missed_beats = missed_beats + 1 if self.is_waiting and self.messages == seen else 0
            seen = self.messages
            if missed_beats == SILENT_BEATS:
                self.gave_up = True
                give_up()


Retrying = Callable[[Callable[[Start], bool]], bool]
"""Repeats an attempt for as long as that may help."""


class Download:
    """A Fetch that resumes where it broke off, on any replica.

    The first answer pins the request to its version. Each chunk that arrives renews the patience for failures.
    """

    def __init__(self, request: FetchRequest, retrying: Retrying, digest: str) -> None:
        """The file must have `digest`, unless that is empty."""
        self._request, self._retrying = FetchRequest(), retrying
        self._request.CopyFrom(request)
        self._digest = digest
        self._end_bytes = request.offset_bytes + request.length_bytes if request.HasField("length_bytes") else None
        self._replies: Responses | None = None
        self._unread = _NOTHING
        """The rest of the last chunk, which ends at the request's offset."""
        self.header = FetchHeader()
        self._advance()

    def read(self, begin: int, end: int) -> Iterator[memoryview]:
        """A range of the file. Ranges that are read in order all come from one call."""
        while begin < end:
            skipped_bytes = begin - (self._request.offset_bytes - len(self._unread))
            if not 0 <= skipped_bytes <= len(self._unread) + _SKIPPED_BYTES:
                self.close()
                self._request.offset_bytes, self._unread = begin, _NOTHING
            elif part := self._unread[skipped_bytes:][: end - begin]:
                begin, self._unread = begin + len(part), self._unread[skipped_bytes + len(part) :]
                yield part
                continue
            if not self._advance():
                raise unexpected_response(f"it ends at byte {self._request.offset_bytes}, before byte {end}")

    def true_header(self) -> FetchHeader:
        while self.header.is_early:
            if not self._advance() and self.header.is_early:
                raise unexpected_response("it ends without the digests of its tensors")
        return self.header

    def finish(self) -> None:
        """Waits for the status if it is near. Leaving before it has come counts at the server as a cancellation."""
        left_bytes = self.header.size_bytes - self._request.offset_bytes
        if self._replies and (self._request.HasField("length_bytes") or left_bytes <= _SKIPPED_BYTES):
            with suppress(Error):
                list(self._replies)

    def close(self) -> None:
        if self._replies:
            self._replies.close()
        self._replies = None

    def _advance(self) -> bool:
        """Takes the first header, or else the next chunk. False at the end of the range."""
        if self._replies:
            # A failure that a new call cannot cure comes again there.
            with suppress(Error):
                return self._receive(self._replies)
        if self._end_bytes is not None:
            self._request.length_bytes = max(self._end_bytes - self._request.offset_bytes, 0)
        return self._retrying(lambda start: self._receive(start("Fetch", self._request.SerializeToString())))

    def _receive(self, replies: Responses) -> bool:
        self._replies = replies
        try:
            for frame in replies:
                if isinstance(message := frames.chunk_or_message(FetchResponse, frame), tuple):
                    return self._accept(*message[1:])
                if message.HasField("header"):
                    self._check_same(message.header)
                    if not self.header.version or self.header.is_early:
                        return self._pin(message.header)
                if message.HasField("end") and self.header.version:
                    return False
            raise frames.cut_short()
        except BaseException:
            self.close()
            raise

    def _pin(self, header: FetchHeader) -> bool:
        self.header, self._request.version, self._digest = header, header.version, header.digest
        self._request.with_files = self._request.recheck = self._request.accepts_early = False
        self._request.with_manifest &= header.is_early
        self._request.ClearField("tag")
        self._request.offset_bytes = header.data_start_bytes or self._request.offset_bytes
        return True

    def _check_same(self, header: FetchHeader) -> None:
        if self._digest not in ("", header.digest) or self.header.size_bytes not in (0, header.size_bytes):
            raise form_changed()

    def _accept(self, offset_bytes: int, data: memoryview) -> bool:
        if offset_bytes != self._request.offset_bytes or offset_bytes + len(data) > self.header.size_bytes:
            raise unexpected_response(f"a chunk starts at byte {offset_bytes}, but {self._request.offset_bytes} is due")
        self._request.offset_bytes += len(data)
        self._unread = data
        return True


def upload(start: Start, header: PublishHeader, items: Items) -> PublishResponse:
    """Makes one attempt at Publish.

    It sets the header's `after_version` before any data leaves, so that a later attempt can find this one's version.
    """
    base_digests = bytearray()
    first = frames.header_frames(PublishRequest, header.SerializeToString())
    rest = _data_frames(lambda: items(bytes(base_digests)))
    accepted, reading, failures = threading.Event(), threading.Lock(), list[BaseException]()

    def requests() -> Iterator[bytes]:
        """gRPC runs this in a thread of its own, and would only log its failure."""
        yield from first
        accepted.wait()
        try:
            while True:
                with reading:
                    frame = next(rest)
                yield frame
        except StopIteration:
            pass
        except BaseException as failure:
            failures.append(failure)

    outcome = None
    try:
        with closing(start("Publish", requests())) as replies:
            for reply in (frames.parse(PublishResponse, frame) for frame in replies):
                base_digests += reply.base_digests
                outcome = reply if reply.WhichOneof("frame") in ("version", "part_id") else outcome
                if reply.HasField("after_version"):
                    header.after_version = reply.after_version
                    accepted.set()
                    for warning in reply.warnings:
                        warn(warning)
    except Exception:
        if failures:
            raise failures[0] from None
        if outcome is None:
            raise
    finally:
        # Once the caller goes on, nothing may still read its tensors.
        with reading:
            rest.close()
        accepted.set()
    if outcome is None:
        raise failures[0] if failures else frames.cut_short()
    return outcome


def _data_frames(data: Callable[[], Generator[memoryview, None, None]]) -> Generator[bytes, None, None]:
    cursor, held, held_bytes, since = frames.ChunkCursor([1 << 62]), list[memoryview](), 0, time.monotonic()
    with closing(data()) as parts:
        for part in parts:
            held += [part] if part else []
            held_bytes, idle_seconds = held_bytes + len(part), time.monotonic() - since
            if held_bytes >= _LEAST_CHUNK_BYTES or idle_seconds > _IDLE_SECONDS:
                yield from cursor.frames(held, frames.CHUNK_BYTES + _LEAST_CHUNK_BYTES)
                if (lacking_bytes := int(idle_seconds * _IDLE_BYTES_PER_SECOND) - held_bytes) > 0:
                    yield PublishRequest(padding=bytes(min(lacking_bytes, frames.CHUNK_BYTES))).SerializeToString()
                held, held_bytes, since = [], 0, time.monotonic()
    yield from cursor.frames(held)
    yield PublishRequest(end=PublishEnd(total_bytes=cursor.position)).SerializeToString()
