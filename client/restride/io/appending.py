"""Writes a large file from start to end, in the way that suits the system's cache and the disk."""

import os
import sys
from collections.abc import Callable

from restride.io import libc

# Linux caches a whole, aligned write of this size as one huge page. The file then maps several times faster.
_BLOCK_BYTES = 2 << 20
_WRITEBACK_BYTES = 8 << 20
_MOST_BUFFERS = 1024


class Appender:
    """Gathers buffers without copying them, so they must not change until `flush`."""

    def __init__(self, descriptor: int, position: int, *, will_sync: bool = True) -> None:
        """A file that will not be synced, as in a cache, may be gone before it ever has to reach the disk."""
        self._descriptor, self._writes_back = descriptor, will_sync and sys.platform == "linux"
        self._pending: list[memoryview] = []
        self.position = self.written = self._on_its_way = position
        self._step_bytes = _BLOCK_BYTES // 2

    def append(self, data: memoryview, seen: Callable[[memoryview], object] | None = None) -> None:
        """`seen` gets each part just before it is written, so that the processor's cache serves both."""
        while data:
            part = data[: _BLOCK_BYTES - self.position % _BLOCK_BYTES]
            if seen:
                seen(part)
            self._pending.append(part)
            self.position += len(part)
            data = data[len(part) :]
            if self.position % _BLOCK_BYTES == 0 or len(self._pending) == _MOST_BUFFERS:
                self.flush()

    def pad_to(self, position: int) -> None:
        if position > self.position:
            self.append(memoryview(bytes(position - self.position)))

    def flush(self) -> None:
        while self._pending:
            self.written += _write_at(self._descriptor, self._pending, self.written)
            unwritten_bytes = self.position - self.written
            self._pending = [memoryview(b"".join(self._pending))[-unwritten_bytes:]] if unwritten_bytes else []
        # The disk would otherwise idle until the final sync. That sync also reports any failure of this one.
        # The first steps are short, so that it starts early.
        if self._writes_back and self.written - self._on_its_way >= self._step_bytes:
            libc.start_writeback(self._descriptor, self._on_its_way, self.written - self._on_its_way)
            self._on_its_way, self._step_bytes = self.written, min(2 * self._step_bytes, _WRITEBACK_BYTES)


def write_at_start(descriptor: int, data: bytes) -> None:
    appender = Appender(descriptor, 0)
    appender.append(memoryview(data))
    appender.flush()


def _write_at(descriptor: int, buffers: list[memoryview], position: int) -> int:
    """Returns how many bytes were written, which may be fewer than all."""
    if hasattr(os, "pwritev"):
        return os.pwritev(descriptor, buffers, position)
    os.lseek(descriptor, position, os.SEEK_SET)  # Windows has no such call.
    return os.write(descriptor, buffers[0] if len(buffers) == 1 else b"".join(buffers))
