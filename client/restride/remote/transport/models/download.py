"""The Fetch RPC, resumed from where it broke."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.transport.call import unexpected_response
from restride.remote.transport.models.streams import Responses, Start
from restride.v1.model_pb2 import FetchHeader, FetchRequest, FetchResponse

Retrying = Callable[[Callable[[Start], bool]], bool]
"""Repeats an attempt for as long as that may help."""

# About this much is on its way already, so reading past it costs less than a new call.
_SKIPPED_BYTES = 8 << 20
_NOTHING = memoryview(b"")


class Download:
    """The first answer pins the request to its version. Each chunk that arrives renews the patience for failures."""

    def __init__(self, request: FetchRequest, retrying: Retrying) -> None:
        self._request, self._retrying = FetchRequest(), retrying
        self._request.CopyFrom(request)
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
                if message.HasField("header") and not self.header.version:
                    return self._pin(message.header)
                if message.HasField("header"):
                    self._check_same(message.header)
                if message.HasField("end") and self.header.version:
                    return False
            raise frames.cut_short()
        except BaseException:
            self.close()
            raise

    def _pin(self, header: FetchHeader) -> bool:
        self.header, self._request.version = header, header.version
        self._request.with_files = self._request.with_manifest = False
        return True

    def _check_same(self, header: FetchHeader) -> None:
        if (header.digest, header.size_bytes) != (self.header.digest, self.header.size_bytes):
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
