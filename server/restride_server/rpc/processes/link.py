"""The socket between the server and a worker. A message is a small pickled value, and bytes that pass as they are."""

import asyncio
import copyreg
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

from restride.tensors import dtypes
from restride_server.kernel import blank_bytes

PLAN_FORM = "plan a form"
"""In place of an operation's name, asks a worker for one of the store's plans."""

_LENGTHS = struct.Struct("QQ")
_BUFFER_BYTES = 4 << 20


# Dtypes are compared by identity, so a plan must arrive with this process's own.
copyreg.pickle(dtypes.DType, lambda dtype: (dtypes.from_name, (dtype.name,)))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return pair


def _pieces(value: object, parts: Sequence[bytes]) -> list[bytes]:
    pickled = pickle.dumps(value)
    return [_LENGTHS.pack(len(pickled), sum(map(len, parts))) + pickled, *filter(None, parts)]


def _blank(size_bytes: int) -> tuple[bytes, memoryview]:
    if not size_bytes:
        return b"", memoryview(b"")
    data, array = blank_bytes(size_bytes)
    return data, array.data


class ServerEnd:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection

    async def send(self, value: object, parts: Sequence[bytes] = ()) -> None:
        for piece in _pieces(value, parts):
            await asyncio.get_running_loop().sock_sendall(self.connection, piece)

    async def receive(self) -> tuple[Any, bytes]:
        value_bytes, data_bytes = _LENGTHS.unpack(await self._exactly(_LENGTHS.size))
        return pickle.loads(await self._exactly(value_bytes)), await self._exactly(data_bytes)

    async def _exactly(self, size_bytes: int) -> bytes:
        data, room = _blank(size_bytes)
        while room:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self.connection, room)):
                raise ConnectionError("the worker process died")
            room = room[count:]
        return data


class WorkerEnd:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, value: object, parts: Sequence[bytes] = ()) -> None:
        for piece in _pieces(value, parts):
            self.connection.sendall(piece)

    def receive(self) -> tuple[Any, bytes]:
        value_bytes, data_bytes = _LENGTHS.unpack(self._exactly(_LENGTHS.size))
        return pickle.loads(self._exactly(value_bytes)), self._exactly(data_bytes)

    def _exactly(self, size_bytes: int) -> bytes:
        data, room = _blank(size_bytes)
        while room:
            if not (count := self.connection.recv_into(room)):
                raise ConnectionError("the server hung up")
            room = room[count:]
        return data
