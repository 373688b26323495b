"""The socket on which clients hand over shared memory, and the segments that they have handed over."""

import asyncio
import hmac
import mmap
import os
import secrets
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol import memfd
from restride.remote.protocol.memfd import HANDSHAKE_SECONDS, SECRET_BYTES, SOCKET_PREFIX
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import Placement, SharedMemoryOffer

_MOST_CONNECTIONS = 4096
_MOST_SEGMENT_BYTES = 1 << 40


class Segment:
    def __init__(self, descriptor: int, memfd_device: int) -> None:
        # Touching a page that a client has cut off the file would be SIGBUS. So would a missing page of hugetlbfs.
        sealed = memfd.cannot_shrink(descriptor)
        status = os.fstat(descriptor)
        if not (sealed and status.st_dev == memfd_device and 0 < status.st_size <= _MOST_SEGMENT_BYTES):
            raise PermissionError("only a memfd that is sealed against shrinking is mapped")
        self.mapping = mmap.mmap(descriptor, status.st_size)
        self.memory = np.frombuffer(self.mapping, np.uint8)
        self.descriptor = os.dup(descriptor)
        """For a worker process, which maps the segment itself."""
        weakref.finalize(self, os.close, self.descriptor)
        self.users = 0


class Segments:
    """A ticket comes only from a call that has passed TLS and the token, so those guard the socket too."""

    def __init__(self) -> None:
        # An abstract name leaves nothing on disk, and a random one never meets another server's.
        self._name = SOCKET_PREFIX + secrets.token_hex(SECRET_BYTES)
        self._proofs: dict[bytes, bytes] = {}
        self._by_key: dict[bytes, Segment] = {}
        self._resident: dict[Segment, None] = {}
        """Those whose pages count as this process's memory, the least recently used first."""
        self._connections: set[asyncio.Task[None]] = set()
        with open(memfd.create("probe"), "rb") as probe:
            self._memfd_device = os.fstat(probe.fileno()).st_dev
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self._name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def __len__(self) -> int:
        return len(self._by_key)

    async def serve(self) -> None:
        while True:
            await _readable(self._listener)
            try:
                connection, _ = self._listener.accept()
            except OSError:
                await asyncio.sleep(0.1)  # Out of descriptors, for now.
                continue
            if len(self._connections) >= _MOST_CONNECTIONS:
                connection.close()
                continue
            task = asyncio.create_task(self._keep(connection))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    async def _keep(self, connection: socket.socket) -> None:
        """Holds one segment for as long as its connection lasts. The kernel closes that if the client dies."""
        key = secrets.token_bytes(SECRET_BYTES)
        with connection, suppress(OSError):
            connection.setblocking(False)
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    self._by_key[key] = await self._receive(connection)
                connection.send(key)
                await _readable(connection)
            finally:
                if key in self._by_key:
                    self._resident.pop(self._by_key.pop(key), None)

    async def _receive(self, connection: socket.socket) -> Segment:
        await _readable(connection)
        given = connection.recv(SECRET_BYTES)
        proofs = [proof for ticket, proof in self._proofs.items() if hmac.compare_digest(ticket, given)]
        if not proofs:
            raise PermissionError("no call has that ticket")
        connection.send(proofs[0])
        await _readable(connection)
        descriptors = socket.recv_fds(connection, 1, 1)[1]
        try:
            if not descriptors:
                raise ConnectionError("no segment came")
            return Segment(descriptors[0], self._memfd_device)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    @contextmanager
    def offering(self) -> Iterator[SharedMemoryOffer]:
        ticket = secrets.token_bytes(SECRET_BYTES)
        self._proofs[ticket] = secrets.token_bytes(SECRET_BYTES)
        try:
            yield SharedMemoryOffer(socket_name=self._name, ticket=ticket, proof=self._proofs[ticket])
        finally:
            del self._proofs[ticket]

    @contextmanager
    def using(self, key: bytes) -> Iterator[Segment]:
        if not (segment := self._by_key.get(key)):
            raise _misplaced("it names a segment that this server does not hold")
        segment.users += 1
        self._resident[segment] = self._resident.pop(segment, None)
        try:
            yield segment
        finally:
            segment.users -= 1

    @property
    def idle_bytes(self) -> int:
        return sum(len(segment.memory) for segment in self._resident if not segment.users)

    def shed(self, keep_bytes: int) -> None:
        """Drops idle segments from this process's page tables. The data stays, and the next use maps it again."""
        idle = [segment for segment in self._resident if not segment.users]
        excess_bytes = sum(len(segment.memory) for segment in idle) - keep_bytes
        for segment in idle:
            if excess_bytes <= 0:
                break
            segment.mapping.madvise(mmap.MADV_DONTNEED)
            excess_bytes -= len(segment.memory)
            del self._resident[segment]


def placed_buffers(
    placement: Placement, sizes_bytes: Sequence[int], memory_of: Callable[[bytes], Array]
) -> list[Array]:
    """The buffers that a placement names. `memory_of` gives the segment that has a key."""
    if not len(placement.segments) == len(placement.offsets_bytes) == len(sizes_bytes):
        raise _misplaced(
            f"it has {len(placement.segments)} segments and {len(placement.offsets_bytes)} offsets, but the job "
            f"has {len(sizes_bytes)} buffers"
        )
    if len(placement.segment_keys) > _MOST_CONNECTIONS:
        raise _misplaced(f"it has {len(placement.segment_keys)} keys, but a server holds {_MOST_CONNECTIONS} at most")
    by_key = {key: memory_of(key) for key in set(placement.segment_keys)}
    segments, buffers = [by_key[key] for key in placement.segment_keys], []
    for index, begin, size_bytes in zip(placement.segments, placement.offsets_bytes, sizes_bytes, strict=True):
        if not (0 <= index < len(segments) and 0 <= begin <= len(segments[index]) - size_bytes):
            raise _misplaced(f"{size_bytes} bytes at offset {begin} do not lie inside segment {index}")
        buffers.append(segments[index][begin : begin + size_bytes])
    return buffers


def _misplaced(complaint: str) -> InputError:
    return InputError(Reason.INVALID_PLACEMENT, f"the placement cannot be used: {complaint}.")


async def _readable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())
