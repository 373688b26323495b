"""The frames of Exchange, Publish and Fetch, for both ends. A field that they share has one number in all three.

Chunks bypass the protobuf runtime, which would copy each byte twice more.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from restride import limits
from restride.errors import Error, InputError
from restride.reasons import Reason
from restride.remote.protocol import operations
from restride.v1.exchange_pb2 import End, ExchangeRequest, ExchangeResponse, HeaderPart, RequestHeader
from restride.varint import read_varint, varint

CHUNK_BYTES = 1 << 20
MOST_CHUNK_BYTES = (4 << 20) - 64
"""With its frame, this is within the limit that gRPC clients have by default."""

REQUEST_BYTES_KEY = "restride-request-bytes"
"""In a call's metadata: the length of its first message. A server reads a small one without making it take a turn."""

HEADER_FIELDS = {
    operation: field
    for operation in operations.ALL
    for field in RequestHeader.DESCRIPTOR.oneofs_by_name["request"].fields
    if field.message_type is operation.request_type.DESCRIPTOR
}
"""Each operation's field, which has the same name and number in the headers of both directions."""

# The keys on the wire of a frame's `chunk`, and of a chunk's `buffer`, `offset_bytes` and `data`.
_CHUNK, _BUFFER, _OFFSET, _DATA = b"\x12", b"\x08", b"\x10", b"\x1a"
# The server finds room for a header in parts before it reads more than the first.
_WHOLE_HEADER_BYTES = 64 << 10

Parsed = TypeVar("Parsed", bound=Message)
ChunkView = tuple[int, int, memoryview]
"""A chunk's buffer, offset and data."""


def malformed(complaint: str) -> InputError:
    return InputError(Reason.MALFORMED_EXCHANGE, complaint)


def parse(message_type: type[Parsed], serialized: bytes) -> Parsed:
    try:
        return message_type.FromString(serialized)
    except DecodeError:
        name = message_type.DESCRIPTOR.full_name
        raise InputError(Reason.MALFORMED_MESSAGE, f"the {len(serialized)} bytes received are no {name}.") from None


def nested(field_number: int, serialized: bytes) -> bytes:
    """A message whose one field holds a message that is already serialized."""
    return b"".join((varint(field_number << 3 | 2), varint(len(serialized)), serialized))


def header_frames(frame_type: Any, header: bytes) -> Iterator[bytes]:
    """The frames that open a stream with a serialized header: one, or several that each hold a part."""
    if len(header) <= _WHOLE_HEADER_BYTES:
        return iter([nested(frame_type.HEADER_FIELD_NUMBER, header)])
    limits.HEADER_BYTES.check(len(header))
    cuts = [0, *range(_WHOLE_HEADER_BYTES, len(header), CHUNK_BYTES), len(header)]
    parts = (HeaderPart(total_bytes=len(header), data=header[begin:end]) for begin, end in pairwise(cuts))
    return (frame_type(header_part=part).SerializeToString() for part in parts)


def failure_frame(message: str) -> bytes:
    """Carries a message that is too long for a status."""
    return ExchangeResponse(failure_message=message).SerializeToString()


def end_frame(total_bytes: int) -> bytes:
    """The same bytes in either direction."""
    return ExchangeRequest(end=End(total_bytes=total_bytes)).SerializeToString()


class ChunkCursor:
    """A position in one direction's buffers, laid end to end. It cuts them into chunks, or checks those that come."""

    def __init__(self, sizes_bytes: Iterable[int]) -> None:
        self._starts = [0, *accumulate(sizes_bytes)]
        self.total_bytes = self._starts[-1]
        self.position = 0

    def frames(self, buffers: Iterable[memoryview], chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
        """The frames that carry the next bytes."""
        pieces: list[memoryview] = []
        room = chunk_bytes
        for buffer in buffers:
            while len(buffer) >= room:
                yield self._frame([*pieces, buffer[:room]], chunk_bytes)
                buffer, pieces, room = buffer[room:], [], chunk_bytes
            pieces.append(buffer)
            room -= len(buffer)
        if room < chunk_bytes:
            yield self._frame(pieces, chunk_bytes - room)

    def _frame(self, pieces: Sequence[memoryview], size_bytes: int) -> bytes:
        return b"".join((self.head(size_bytes), *pieces))

    def head(self, size_bytes: int) -> bytes:
        """What comes before the data in the frame that carries the next bytes."""
        buffer, offset_bytes = self._place()
        self.position += size_bytes
        fields = b"".join((_BUFFER, varint(buffer), _OFFSET, varint(offset_bytes), _DATA, varint(size_bytes)))
        return b"".join((_CHUNK, varint(len(fields) + size_bytes), fields))

    def _place(self) -> tuple[int, int]:
        buffer = bisect_right(self._starts, self.position) - 1
        return buffer, self.position - self._starts[buffer]

    def accept(self, buffer: int, offset_bytes: int, data: memoryview) -> memoryview:
        """Moves past a chunk, which must be the next one."""
        if self.position + len(data) > self.total_bytes:
            raise InputError(
                Reason.DATA_SIZE_MISMATCH,
                f"the chunks hold {self.position + len(data)} bytes, but the header declares {self.total_bytes}.",
            )
        inside = (
            0 <= buffer < len(self._starts) - 1 and self._starts[buffer] <= self.position <= self._starts[buffer + 1]
        )
        if not (inside and offset_bytes in (0, self.position - self._starts[buffer])):
            due_buffer, due_offset = self._place()
            raise malformed(
                f"a chunk starts at byte {offset_bytes} of buffer {buffer}, but byte {due_offset} of buffer "
                f"{due_buffer} is due. Send the buffers in order."
            )
        self.position += len(data)
        return data

    def finish(self, end: End) -> None:
        if not self.position == self.total_bytes == end.total_bytes:
            raise InputError(
                Reason.DATA_SIZE_MISMATCH,
                f"the chunks hold {self.position} bytes, the end frame counts {end.total_bytes}, and the header "
                f"declares {self.total_bytes}. All three must agree.",
            )


def cut_short() -> Error:
    return Error(Reason.STREAM_TRUNCATED, "the stream stopped before its end frame.", "ABORTED")


def chunk_or_message(frame_type: type[Parsed], frame: bytes) -> ChunkView | Parsed:
    """The chunk that a frame holds, or else the whole frame, parsed."""
    if chunk := peek_chunk(frame):
        return chunk
    message: Any = parse(frame_type, frame)
    if message.HasField("chunk"):
        return message.chunk.buffer, message.chunk.offset_bytes, memoryview(message.chunk.data)
    return message  # type: ignore[no-any-return]


def peek_chunk(frame: bytes) -> ChunkView | None:
    """Reads a chunk with no copy. None for another frame, or for fields in an unusual order."""
    if frame[:1] != _CHUNK:
        return None
    try:
        length, at = read_varint(frame, 1)
        if at + length != len(frame):
            return None
        values = []
        for key in (_BUFFER, _OFFSET, _DATA):
            value, at = read_varint(frame, at + 1) if frame[at] == key[0] else (0, at)
            values.append(value)
    except (IndexError, ValueError):
        return None
    if max(values) >= 1 << 63:  # A negative number.
        return None
    buffer, offset_bytes, size_bytes = values
    return (buffer, offset_bytes, memoryview(frame)[at:]) if at + size_bytes == len(frame) else None
