"""Memory that a server on the same host can map: a sealed memfd, and the handshake that hands it over."""

import mmap
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from restride.remote.protocol import memfd
from restride.remote.protocol.memfd import HANDSHAKE_SECONDS, SECRET_BYTES, SOCKET_PREFIX
from restride.remote.transport.call import address_of
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import SharedMemoryOffer

# Starting a thread takes as long as copying a megabyte.
_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4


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
            self._mapping = mmap.mmap(self._file.fileno(), size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError:
            self._file.close()
            raise
        self.address = address_of(self.view())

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


def wait_until_over(offer: SharedMemoryOffer) -> None:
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


def copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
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
