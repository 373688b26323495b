"""The streams of `ModelService`: any call's responses, a download that resumes, and one attempt at an upload."""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from itertools import chain, pairwise
from typing import Any

import grpc
import xxhash

from restride import limits
from restride.cancellation import Cancellation
from restride.errors import Error, warn
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.features import check_confirmed
from restride.remote.protocol.models import HEARTBEAT_SECONDS, MODEL_SERVICE, joined_digest
from restride.remote.transport.call import error_of, unexpected_response
from restride.remote.transport.channels import Endpoint
from restride.remote.transport.interface import TensorBytes
from restride.tensors.spec import spec_of
from restride.v1.exchange_pb2 import HeaderPart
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
# The server finds room for a header in parts before it reads more than the first.
_WHOLE_HEADER_BYTES = 64 << 10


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
    watchdog, whole_message = _Watchdog(stream.cancel), None
    try:
        with cancellation.stopping(stream.cancel) if cancellation else nullcontext():
            for frame in stream:
                if not watchdog.messages:
                    check_confirmed(stream, endpoint.address)
                watchdog.messages += 1
                watchdog.is_waiting = False
                on_answer()
                if frame and frame[0] >> 3 == FetchResponse.FAILURE_MESSAGE_FIELD_NUMBER:
                    whole_message = frames.parse(FetchResponse, frame).failure_message
                elif frame:
                    yield frame
                watchdog.is_waiting = True
    except grpc.RpcError as failure:
        if cancellation:
            cancellation.check()
        endpoint.rest()
        if watchdog.gave_up:
            message = f"{endpoint.address} sent nothing for {SILENT_BEATS * HEARTBEAT_SECONDS:g} seconds."
            raise Error(Reason.SERVER_UNAVAILABLE, f"{message} Check that it still runs.", "UNAVAILABLE") from None
        raise error_of(failure, endpoint.address, whole_message) from None
    finally:
        watchdog.finished.set()
        stream.cancel()


class _Watchdog:
    """It counts beats and not seconds, so that a pause of this process is not held against the server."""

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
    """The first answer pins the request to its version. Each chunk that arrives renews the patience for failures."""

    def __init__(self, request: FetchRequest, retrying: Retrying, digest: str = "") -> None:
        """The file must have `digest`, if that is given."""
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
                if chunk := frames.peek_chunk(frame):
                    return self._accept(*chunk[1:])
                message = frames.parse(FetchResponse, frame)
                if message.HasField("chunk"):
                    return self._accept(message.chunk.offset_bytes, memoryview(message.chunk.data))
                if message.HasField("header"):
                    self._check_same(message.header)
                    if not self.header.version:
                        return self._pin(message.header)
                if message.HasField("end") and self.header.version:
                    return False
            raise frames.cut_short()
        except BaseException:
            self.close()
            raise

    def _pin(self, header: FetchHeader) -> bool:
        self.header, self._request.version, self._digest = header, header.version, header.digest
        self._request.with_files = self._request.with_manifest = self._request.recheck = False
        return True

    def _check_same(self, header: FetchHeader) -> None:
        if self._digest not in ("", header.digest) or self.header.size_bytes not in (0, header.size_bytes):
            raise Error(
                Reason.FORM_CHANGED,
                "the download broke off, and the server that resumed it converts this model differently. Fetch again, "
                "and run the same version of Restride on every replica.",
                "ABORTED",
            )

    def _accept(self, offset_bytes: int, data: memoryview) -> bool:
        if offset_bytes != self._request.offset_bytes or offset_bytes + len(data) > self.header.size_bytes:
            raise unexpected_response(f"a chunk starts at byte {offset_bytes}, but {self._request.offset_bytes} is due")
        self._request.offset_bytes += len(data)
        self._unread = data
        return True


def upload(start: Start, header: PublishHeader, data: TensorBytes) -> int:
    """Sets the header's `after_version` before any data leaves, so a later attempt can find this one's version."""
    first, rest = _header_frames(header), _data_frames(header, data)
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

    version = 0
    try:
        with closing(start("Publish", requests())) as replies:
            for reply in (frames.parse(PublishResponse, frame) for frame in replies):
                version = reply.version or version
                if reply.HasField("after_version"):
                    header.after_version = reply.after_version
                    accepted.set()
                    for warning in reply.warnings:
                        warn(warning)
    except Exception:
        if failures:
            raise failures[0] from None
        if not version:
            raise
    finally:
        # Once the caller goes on, nothing may still read its tensors.
        with reading:
            rest.close()
        accepted.set()
    if not version:
        raise frames.cut_short()
    return version


def _header_frames(header: PublishHeader) -> Iterable[bytes]:
    serialized = header.SerializeToString()
    if len(serialized) <= _WHOLE_HEADER_BYTES:
        return [frames.nested(PublishRequest.HEADER_FIELD_NUMBER, serialized)]
    limits.HEADER_BYTES.check(len(serialized))
    cuts = [0, *range(_WHOLE_HEADER_BYTES, len(serialized), frames.CHUNK_BYTES), len(serialized)]
    parts = (HeaderPart(total_bytes=len(serialized), data=serialized[begin:end]) for begin, end in pairwise(cuts))
    return (PublishRequest(header_part=part).SerializeToString() for part in parts)


def _data_frames(header: PublishHeader, data: TensorBytes) -> Generator[bytes, None, None]:
    sizes_bytes = [0 if named.HasField("tied_to") else spec_of(named.tensor).size_bytes for named in header.tensors]
    cursor, hashes = frames.ChunkCursor(sizes_bytes), _Hashes(sizes_bytes)
    with closing(data()) as parts:
        for frame in cursor.frames(parts):
            chunk = frames.peek_chunk(frame)
            assert chunk
            hashes.update(chunk[2])
            yield frame
    end = PublishEnd(total_bytes=cursor.position, digest=joined_digest(hashes.digests))
    yield PublishRequest(end=end).SerializeToString()


class _Hashes:
    """The digests of buffers that come end to end."""

    def __init__(self, sizes_bytes: Iterable[int]) -> None:
        self.digests: list[str] = []
        self._sizes_bytes = filter(None, sizes_bytes)
        self._hash, self._left_bytes = xxhash.xxh3_64(), 0

    def update(self, data: memoryview) -> None:
        while data:
            self._left_bytes = self._left_bytes or next(self._sizes_bytes)
            part, data = data[: self._left_bytes], data[self._left_bytes :]
            self._hash.update(part)
            self._left_bytes -= len(part)
            if not self._left_bytes:
                self.digests.append(self._hash.hexdigest())
                self._hash.reset()
