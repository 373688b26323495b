"""A network link of a given speed, as a process that passes loopback connections on. It needs Linux."""

import fcntl
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

_STEP_BYTES = 256 << 10
# An idle link saves up no more than this.
_BURST_SECONDS = 0.005


class Link(NamedTuple):
    address: str
    counts: Any

    @property
    def up_bytes(self) -> int:
        """From its clients to its server, so far."""
        return int(self.counts[0])

    @property
    def down_bytes(self) -> int:
        return int(self.counts[1])


@contextmanager
def start_link(address: str, bytes_per_second: float) -> Iterator[Link]:
    """Each direction has that speed, for all connections together."""
    context = multiprocessing.get_context("spawn")
    counts = context.RawArray("q", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=_serve, args=(listener, address, bytes_per_second, counts), daemon=True)
        process.start()
        try:
            yield Link(f"127.0.0.1:{listener.getsockname()[1]}", counts)
        finally:
            process.kill()


def _serve(listener: socket.socket, address: str, bytes_per_second: float, counts: Any) -> None:
    free_at, lock = [0.0, 0.0], threading.Lock()

    def pump(source: socket.socket, target: socket.socket, direction: int) -> None:
        out_of, into = os.pipe()
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _STEP_BYTES)
        with suppress(OSError):
            while size_bytes := os.splice(source.fileno(), into, _STEP_BYTES):
                with lock:
                    counts[direction] += size_bytes
                    begin = max(free_at[direction], time.monotonic() - _BURST_SECONDS)
                    free_at[direction] = end = begin + size_bytes / bytes_per_second
                time.sleep(max(end - time.monotonic(), 0))
                while size_bytes:
                    size_bytes -= os.splice(out_of, target.fileno(), size_bytes)
            target.shutdown(socket.SHUT_WR)
        os.close(out_of), os.close(into)

    host, _, port = address.rpartition(":")
    while near := listener.accept()[0]:
        far = socket.create_connection((host, int(port)))
        for direction, (source, target) in enumerate([(near, far), (far, near)]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(source, target, direction), daemon=True).start()
