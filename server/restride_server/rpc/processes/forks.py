"""Starts and ends workers. A process that runs gRPC cannot fork safely, so a fork server does that for it.

multiprocessing has one too, but it needs a writable folder for its socket, and the server may have none.
"""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from restride_server.kernel import thread_count
from restride_server.rpc.processes.link import ServerEnd, socket_pair
from restride_server.rpc.request_size import MOST_DESCRIPTION_BYTES
from restride_server.rpc.threads import outlast


class Forks:
    def __init__(self) -> None:
        # The fork server starts when a message to it fails, so a server that needs none never pays for it.
        self._control = socket.socket(socket.AF_UNIX)
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._short_lane, self._long_lane = (asyncio.Semaphore(max(count, thread_count())) for count in (4, 2))

    def lane(self, description_bytes: int) -> asyncio.Semaphore:
        """Bounds the workers that plan at once. Short requests have their own, and never wait behind long ones."""
        return self._long_lane if description_bytes > MOST_DESCRIPTION_BYTES else self._short_lane

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[tuple[ServerEnd, psutil.Process]]:
        """After the block the worker is dead: its memory is free, and it can write to no segment."""
        ours, theirs = socket_pair()
        with ours:
            with theirs:
                self._ask_for_fork(theirs)
            link = ServerEnd(ours)
            process = psutil.Process((await link.receive())[0])
            try:
                yield link, process
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
                await outlast(asyncio.create_task(_hung_up(ours)))

    def _ask_for_fork(self, connection: socket.socket) -> None:
        try:
            socket.send_fds(self._control, [b"\0"], [connection.fileno()])
        except OSError:
            self._start()
            socket.send_fds(self._control, [b"\0"], [connection.fileno()])

    def _start(self) -> None:
        self._control.close()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-m", "restride_server.rpc.processes.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # It imports what this process does. It must have no threads when it forks, and it needs no BLAS.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )


async def _hung_up(connection: socket.socket) -> None:
    with suppress(OSError):
        while await asyncio.get_running_loop().sock_recv(connection, 1 << 18):
            pass
