"""The chunks of an Exchange as they come in."""

import asyncio
from collections.abc import Sequence

import numpy as np

from restride.remote.protocol import frames
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import ExchangeRequest
from restride_server.kernel import allocate
from restride_server.rpc.headers import out_of_turn
from restride_server.rpc.host import Host

_NOTHING = memoryview(b"")
# The budget covers the chunks' bytes. Shorter ones would cost more than those, so they are joined.
_SHORT_BYTES = 16 << 10


class Inbox:
    """It reads on while results wait to be sent, so a client may send everything before it reads anything."""

    def __init__(self, host: Host, sizes_bytes: Sequence[int], first_frame: bytes) -> None:
        self._host = host
        self._cursor = frames.ChunkCursor(sizes_bytes)
        self._chunks: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self._joined = bytearray()
        self._rest = _NOTHING
        self._reader = asyncio.create_task(self._read(first_frame))

    async def _read(self, frame: bytes | None) -> None:
        try:
            while frame is not None:
                chunk = frames.peek_chunk(frame)
                if chunk is None:
                    message = frames.parse(ExchangeRequest, frame)
                    if message.HasField("end"):
                        return self._cursor.finish(message.end)
                    if not message.HasField("chunk"):
                        raise out_of_turn(message, "a chunk or the end")
                    chunk = message.chunk.buffer, message.chunk.offset_bytes, memoryview(message.chunk.data)
                if data := self._cursor.accept(*chunk):
                    self._keep(data)
                frame = await self._host.read()
            raise frames.cut_short()
        finally:
            if self._chunks.empty():
                self._chunks.put_nowait(None)

    def _keep(self, data: memoryview) -> None:
        if self._joined or len(data) < _SHORT_BYTES:
            self._joined += data
            if len(self._joined) < _SHORT_BYTES and self._cursor.position < self._cursor.total_bytes:
                return
            data, self._joined = memoryview(self._joined), bytearray()
        self._chunks.put_nowait(data)

    async def _next(self) -> memoryview:
        if self._reader.done():
            self._reader.result()
        chunk = await self._chunks.get()
        if chunk is None:
            await self._reader
        assert chunk is not None, "the reader ends without an error only after the last byte"
        return chunk

    async def take(self, size_bytes: int) -> Array:
        """The next bytes. They are copied only if they span chunks."""
        if size_bytes and not self._rest:
            self._rest = await self._next()
        if size_bytes <= len(self._rest):
            taken, self._rest = self._rest[:size_bytes], self._rest[size_bytes:] or _NOTHING
            return np.frombuffer(taken, np.uint8)
        block = allocate(size_bytes)
        room = block.data
        while len(room) > len(self._rest):
            room[: len(self._rest)] = self._rest
            room, self._rest = room[len(self._rest) :], await self._next()
        room[:], self._rest = self._rest[: len(room)], self._rest[len(room) :] or _NOTHING
        return block

    async def finish(self) -> None:
        """Waits for the end frame."""
        await self._reader

    def close(self) -> None:
        if not self._reader.cancel() and not self._reader.cancelled():
            self._reader.exception()
        self._rest = _NOTHING
        while not self._chunks.empty():
            self._chunks.get_nowait()
