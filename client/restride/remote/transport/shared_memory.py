"""Puts a call's buffers where a server on the same host can reach them."""

import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from operator import attrgetter

import numpy as np

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import memfd
from restride.remote.protocol.memfd import HANDSHAKE_SECONDS, SECRET_BYTES, SOCKET_PREFIX
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import Placement, SharedMemoryOffer

# Starting a thread takes as long as copying a megabyte.
_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4
# Each costs three file descriptors or more.
_MOST_ALLOCATIONS = 64
# Staging more than this would double a large job's memory, so it is streamed unless shared memory is required.
_MOST_STAGED_BYTES = 1 << 30
_IDLE_SECONDS = 3.0
_STEP_BYTES = 64


class _MappedOnce(mmap.mmap):
    """It has no second address in this process, so `aliases.is_mapped` passes over it."""


class Segment:
    """A server keeps a segment mapped for as long as the connection that brought it stays open."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._lock = threading.Lock()
        self._attachments: dict[str, tuple[socket.socket, bytes]] = {}
        self._file = open(memfd.create("restride"), "r+b", 0)  # noqa: SIM115
        try:
            # Pages that are allocated here count against this process, and not against the server.
            os.posix_fallocate(self._file.fileno(), 0, size_bytes)
            memfd.seal(self._file.fileno())
            self._mapping = _MappedOnce(self._file.fileno(), size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError:
            self._file.close()
            raise
        self.address = self.view().ctypes.data

    def view(self) -> Array:
        """A new array over the whole segment. Every view of that array keeps it alive."""
        return np.frombuffer(self._mapping, np.uint8)

    def key_at(self, offer: SharedMemoryOffer) -> bytes:
        """The name by which the offering server knows this segment. The first time, the segment is handed over."""
        with self._lock:
            if offer.socket_name not in self._attachments:
                for name, (connection, _) in list(self._attachments.items()):
                    if _hung_up(connection):
                        self._attachments.pop(name)[0].close()
                self._attachments[offer.socket_name] = self._hand_over(offer)
            return self._attachments[offer.socket_name][1]

    def _hand_over(self, offer: SharedMemoryOffer) -> tuple[socket.socket, bytes]:
        connection = connect(offer)
        try:
            socket.send_fds(connection, [b"\0"], [self._file.fileno()])
            key = connection.recv(SECRET_BYTES)
            if not key:
                raise ConnectionError("the server took no more segments")
        except OSError:
            connection.close()
            raise
        connection.setblocking(False)
        return connection, key

    def close(self) -> None:
        """Takes the segment from every server. Its arrays stay valid. Takes no lock, so a forked child may call it."""
        while self._attachments:
            self._attachments.popitem()[1][0].close()
        self._file.close()


def connect(offer: SharedMemoryOffer) -> socket.socket:
    """A connection to the process that made the offer. Raises OSError if that is on another host or in a container."""
    if not offer.socket_name.startswith(SOCKET_PREFIX):
        raise ConnectionError("the server offers none")
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.connect("\0" + offer.socket_name)
        connection.send(offer.ticket)
        if not offer.proof or connection.recv(SECRET_BYTES) != offer.proof:
            raise ConnectionError("the socket does not belong to the server")
    except OSError:
        connection.close()
        raise
    return connection


def _wait_until_over(offer: SharedMemoryOffer) -> None:
    """Returns once the call that made the offer can write no more: its ticket is good for exactly that long.

    It also returns if the server is frozen, and so does not answer the handshake in time.
    """
    pause_seconds = 0.001
    with suppress(OSError):
        while True:
            connect(offer).close()
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 0.05)


def _hung_up(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1)
    except BlockingIOError:
        return False
    except OSError:
        return True


def _copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies the first 1-D array of each pair to the second."""
    large = [pair for pair in pairs if len(pair[0]) >= _BYTES_PER_THREAD // 4]
    worth = sum(len(source) for source, _ in large) // _BYTES_PER_THREAD
    threads = min(worth, _MOST_THREADS, len(os.sched_getaffinity(0)))
    if threads < 2:
        return _copy_share(pairs, 0, 1)
    with ThreadPoolExecutor(threads - 1) as helpers:
        shares = [helpers.submit(_copy_share, large, share, threads) for share in range(1, threads)]
        _copy_share(large, 0, threads)
        _copy_share([pair for pair in pairs if len(pair[0]) < _BYTES_PER_THREAD // 4], 0, 1)
        for share in shares:
            share.result()
    return None


def _copy_share(pairs: Sequence[tuple[Array, Array]], share: int, shares: int) -> None:
    for source, destination in pairs:
        part = slice(len(source) * share // shares, len(source) * (share + 1) // shares)
        destination[part] = source[part]


class SharedMemory:
    """The segments of one client in one process: those behind the caller's arrays, and a pool for staging the rest."""

    def __init__(self, required: bool) -> None:
        self._required = required
        # Reentrant, since the collector may free an array while the lock is held.
        self._lock = threading.RLock()
        self._allocated: dict[int, Segment] = {}
        self._idle: dict[Segment, float] = {}
        self._busy: set[Segment] = set()
        self._sweeper: threading.Timer | None = None
        self._reached: set[str] = set()
        self._out_of_reach = False
        """Whether the last offer could not be taken up."""

    def allocate(self, size_bytes: int) -> Array | None:
        """An array that servers read and write in place, or None if there is no shared memory to be had."""
        if len(self._allocated) >= _MOST_ALLOCATIONS or self._out_of_reach:
            return None
        try:
            segment = Segment(size_bytes)
        except OSError:
            return None
        array = segment.view()
        self._allocated[segment.address] = segment
        weakref.finalize(array, _free, self._allocated, segment)
        return array

    @contextmanager
    def placing(
        self, offer: SharedMemoryOffer, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[Placement | None]:
        """Stages the inputs before the block and fetches the outputs after it. Gives None if the call must stream."""
        buffers = [*inputs, *outputs]
        homes = [self._home_of(buffer) for buffer in buffers] if self._allocated else [None] * len(buffers)
        offsets, staged_bytes = [], 0
        for buffer, home in zip(buffers, homes, strict=True):
            offsets.append(buffer.ctypes.data - home.address if home else staged_bytes)
            staged_bytes += 0 if home else len(buffer) + -len(buffer) % _STEP_BYTES
        if not buffers or (staged_bytes > _MOST_STAGED_BYTES and not self._required):
            yield None
            return

        staging, finished = None, False
        try:
            try:
                self._reach(offer)
                staging = self._take(staged_bytes) if None in homes else None
                places = {segment: index for index, segment in enumerate({*homes, staging} - {None})}
                keys = [segment.key_at(offer) for segment in places if segment]
            except OSError as error:
                if self._required:
                    raise unavailable(error.strerror or str(error)) from error
                keys = []
            if not keys:
                yield None
                return
            memory = staging.view() if staging else np.empty(0, np.uint8)
            staged = [
                (index, memory[offsets[index] : offsets[index] + len(buffers[index])])
                for index, home in enumerate(homes)
                if not home
            ]
            _copy_all([(buffers[index], place) for index, place in staged if index < len(inputs)])
            segments = [places[home or staging] for home in homes]
            try:
                yield Placement(segment_keys=keys, segments=segments, offsets_bytes=offsets)
            except BaseException:
                # A staging segment is simply dropped, but the caller will use its own arrays again.
                if any(homes[len(inputs) :]):
                    _wait_until_over(offer)
                raise
            _copy_all([(place, buffers[index]) for index, place in staged if index >= len(inputs)])
            finished = True
        finally:
            if staging:
                self._give_back(staging, finished)

    def _home_of(self, buffer: Array) -> Segment | None:
        address = buffer.ctypes.data
        for segment in list(self._allocated.values()):
            if segment.address <= address <= segment.address + segment.size_bytes - len(buffer):
                return segment
        return None

    def _reach(self, offer: SharedMemoryOffer) -> None:
        """Tries a server's socket before any memory is spent on it."""
        if offer.socket_name not in self._reached:
            self._out_of_reach = True
            connect(offer).close()
            self._reached.add(offer.socket_name)
        self._out_of_reach = False

    def _take(self, size_bytes: int) -> Segment:
        with self._lock:
            fitting = [segment for segment in self._idle if segment.size_bytes >= size_bytes]
            by_size = attrgetter("size_bytes")
            # With none that fits, the largest makes way for a new one. So the pool holds one for each thread at most.
            segment = min(fitting, key=by_size) if fitting else max(self._idle, key=by_size, default=None)
            if segment:
                del self._idle[segment]
        if not (segment and fitting):
            if segment:
                segment.close()
            # Sizes go in steps of an eighth, so that calls of nearly one size share a segment.
            step_bytes = max(1 << 16, 1 << size_bytes.bit_length() >> 4)
            segment = Segment(size_bytes + step_bytes - size_bytes % step_bytes)
        self._busy.add(segment)
        return segment

    def _give_back(self, segment: Segment, finished: bool) -> None:
        with self._lock:
            # After a failure the server may still be writing to it.
            if finished and segment in self._busy:
                self._idle[segment] = time.monotonic()
                self._sweep_later()
            else:
                segment.close()
            self._busy.discard(segment)

    def _sweep_later(self) -> None:
        if self._idle and not self._sweeper:
            self._sweeper = threading.Timer(_IDLE_SECONDS, self._sweep)
            self._sweeper.daemon = True
            self._sweeper.start()

    def _sweep(self) -> None:
        with self._lock:
            for segment, since in list(self._idle.items()):
                if time.monotonic() - since >= _IDLE_SECONDS:
                    del self._idle[segment]
                    segment.close()
            self._sweeper = None
            self._sweep_later()

    def close(self) -> None:
        with self._lock:
            if self._sweeper:
                self._sweeper.cancel()
            self._busy.clear()
            self.disown()

    def disown(self) -> None:
        """Closes this process's descriptors. In a forked child, that leaves the parent's segments as they are."""
        for segment in [*self._allocated.values(), *self._idle, *self._busy]:
            segment.close()
        self._allocated.clear()
        self._idle.clear()


def unavailable(cause: str) -> Error:
    return Error(
        Reason.SHARED_MEMORY_UNAVAILABLE,
        f"shared memory is required, but cannot be used ({cause}). It needs Linux, and a server on the same host and "
        "in the same network namespace. Leave shared_memory unset to fall back to streaming.",
    )


def _free(allocated: dict[int, Segment], segment: Segment) -> None:
    allocated.pop(segment.address, None)
    segment.close()
