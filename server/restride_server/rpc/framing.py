"""The server's side of a stream's frames: the header, in one frame or in parts, and the chunks."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from restride import limits
from restride.errors import InputError
from restride.remote.protocol import frames
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import HeaderPart
from restride.varint import read_varint
from restride_server.kernel import blank_bytes
from restride_server.rpc.call import ServerCall
from restride_server.rpc.request_size import MOST_DESCRIPTION_BYTES, REQUEST_COPIES, description_bytes

# Shorter parts would cost more than their bytes, so they are joined.
_SHORT_PART_BYTES = 2048


async def read_header(call: ServerCall, frame_type: Any) -> list[bytes]:
    """The serialized header, in parts. `frame_type` is a message with the fields `header` and `header_part`."""
    frame = await call.read_first()
    if frame is None:
        raise frames.cut_short()
    frame = frame or await next_frame(call.read)
    if (whole := _whole_header(frame, frame_type)) is not None:
        call.check_request_fits(len(whole))
        return [whole]
    message = _parse_frame(frame, frame_type)
    if message.HasField("header"):
        return [message.header.SerializeToString()]
    if not message.HasField("header_part"):
        raise out_of_turn(message, "the header")
    return await _read_parts(call, frame_type, message.header_part)


async def next_frame(read: Callable[[], Awaitable[bytes | None]]) -> bytes:
    """The next frame that is not empty."""
    while (frame := await read()) == b"":
        pass
    if frame is None:
        raise frames.cut_short()
    return frame


def blank_chunk(cursor: frames.ChunkCursor, size_bytes: int) -> tuple[bytes, Array]:
    """The frame for the next bytes, and the memory in it that is to be filled with them."""
    head = cursor.head(size_bytes)
    frame, memory = blank_bytes(len(head) + size_bytes)
    memory.data[: len(head)] = head
    return frame, memory[len(head) :]


def out_of_turn(message: Message, expected: str) -> InputError:
    found = message.WhichOneof("frame") or "nothing that this server knows"
    return frames.malformed(f"a frame holds {found}, but {expected} is due.")


def _whole_header(frame: bytes, frame_type: Any) -> bytes | None:
    """The header inside a frame that holds nothing else."""
    try:
        size_bytes, at = read_varint(frame, 1)
    except (IndexError, ValueError):
        return None
    is_header = frame[0] == frame_type.HEADER_FIELD_NUMBER << 3 | 2
    return frame[at:] if is_header and at + size_bytes == len(frame) else None


def _parse_frame(frame: bytes, frame_type: Any) -> Any:
    """A long frame is parsed here only if it is mostly the bytes of a part or a chunk."""
    if description_bytes(frame, frame_type.DESCRIPTOR) > MOST_DESCRIPTION_BYTES:
        raise frames.malformed(f"a frame of {len(frame)} bytes is neither a header alone nor a part of one.")
    return frames.parse(frame_type, frame)


async def _read_parts(call: ServerCall, frame_type: Any, part: HeaderPart) -> list[bytes]:
    total_bytes = part.total_bytes
    limits.HEADER_BYTES.check(total_bytes)
    call.check_request_fits(total_bytes)
    await call.admit_job(max(total_bytes, 0) * REQUEST_COPIES)
    parts: list[bytes] = []
    short, read_bytes = bytearray(), 0
    while True:
        data = part.data
        read_bytes += len(data)
        if not data or part.total_bytes != total_bytes or read_bytes > total_bytes:
            raise frames.malformed(f"the header's parts do not add up to their total_bytes of {total_bytes}.")
        short += data
        if len(short) >= _SHORT_PART_BYTES or read_bytes == total_bytes:
            parts.append(bytes(short))
            short.clear()
        if read_bytes == total_bytes:
            return parts
        message = _parse_frame(await next_frame(call.read), frame_type)
        if not message.HasField("header_part"):
            raise out_of_turn(message, "the rest of the header")
        part = message.header_part
