"""Moves objects to and from the store in the background, so that its link works while the client's does."""

import os
import queue
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import NamedTuple

from restride.errors import Error
from restride.io.ranges import Covered
from restride.reasons import Reason
from restride_server.store.cache import Cache
from restride_server.store.objects import REQUESTS, Objects, Tick

_POLL_SECONDS = 0.05
_WRITE_BYTES, _QUEUED_WRITES = 256 << 10, 4
# What the uploads of one job may hold, and what one of them holds at most: its queue, and its parts on their way to S3.
_HELD_BYTES, _UPLOAD_BYTES = 64 << 20, 30 << 20
_BLOCK_BYTES, _GAP_BYTES = 4 << 20, 64 << 10


class Uploads:
    """The objects that one job writes. Each is durable once `finish` returns. Always call `close`."""

    def __init__(self, objects: Objects, tick: Tick) -> None:
        self._objects, self._pool = objects, ThreadPoolExecutor(REQUESTS, "upload")
        self._running: list[Upload] = []
        self._tick = tick

    def start(self, key: str, most_bytes: int, *, is_slow: bool = False) -> "Upload":
        """Begins an upload, once there is room. One that `is_slow` stays open beside the others, and needs none."""
        held_bytes = 0 if is_slow else min(most_bytes, _UPLOAD_BYTES)
        while (
            len(self._reaped()) >= REQUESTS or sum(own.held_bytes for own in self._running) + held_bytes > _HELD_BYTES
        ):
            self._wait()
        upload = Upload(held_bytes, self._check)
        upload.done = self._pool.submit(self._objects.upload, key, upload.parts(), most_bytes)
        self._running.append(upload)
        return upload

    def put(self, key: str, *parts: bytes | bytearray) -> None:
        upload = self.start(key, sum(map(len, parts)))
        for part in parts:
            upload.write(memoryview(part))
        upload.end()

    def finish(self) -> None:
        while self._reaped():
            self._wait()

    def close(self) -> None:
        """Once it returns, nothing more is written."""
        for upload in self._running:
            upload.is_stopped = True
        self._pool.shutdown()

    def _reaped(self) -> "list[Upload]":
        """Those that still run. It raises the error of one that has failed."""
        for upload in [own for own in self._running if own.done.done()]:
            upload.done.result()
            self._running.remove(upload)
        return self._running

    def _check(self) -> None:
        self._tick()
        self._reaped()

    def _wait(self) -> None:
        self._tick()
        wait([own.done for own in self._running], _POLL_SECONDS, "FIRST_COMPLETED")


class Upload:
    done: Future[None]

    def __init__(self, held_bytes: int, check: Tick) -> None:
        self.held_bytes, self._check = held_bytes, check
        self._queue: queue.Queue[memoryview | None] = queue.Queue(_QUEUED_WRITES)
        self._short = bytearray()
        self.size_bytes, self.is_stopped = 0, False

    def write(self, data: memoryview) -> None:
        """`data` must never change."""
        self.size_bytes += len(data)
        if len(data) >= _WRITE_BYTES:
            self._send_short()
            self._send(data)
        else:
            self._short += data
            if len(self._short) >= _WRITE_BYTES:
                self._send_short()

    def end(self) -> None:
        self._send_short()
        self._send(None)

    def _send_short(self) -> None:
        if self._short:
            self._send(memoryview(self._short))
            self._short = bytearray()

    def _send(self, part: memoryview | None) -> None:
        while True:
            with suppress(queue.Full):
                return self._queue.put(part, timeout=_POLL_SECONDS)
            self._check()

    def parts(self) -> Iterator[memoryview]:
        while not self.is_stopped:
            with suppress(queue.Empty):
                if (part := self._queue.get(timeout=_POLL_SECONDS)) is None:
                    return
                yield part
        raise Error(Reason.CANCELLED, "the upload was stopped.", "CANCELLED")


class ObjectRange(NamedTuple):
    object: str
    begin: int
    end: int


ReadRange = Callable[[str, int, int], bytes]
"""Takes an object's name, a begin and an end, and gives exactly those bytes."""


class Downloads:
    """Reads ranges that are known beforehand, from S3. They come in large blocks, a few ahead of their use.

    The blocks wait in a scratch file, since one tensor may need a little of very many objects at once.
    """

    def __init__(self, read: ReadRange, ranges: Iterable[ObjectRange], cache: Cache, tick: Tick) -> None:
        self._read, self._cache, self._tick = read, cache, tick
        self._blocks = list(_blocks(ranges))
        self._by_object: dict[str, list[int]] = {}
        for number, block in enumerate(self._blocks):
            self._by_object.setdefault(block.object, []).append(number)
        self._started: dict[int, Future[int]] = {}
        self._open, self._lock, self._size_bytes = ExitStack(), threading.Lock(), 0
        with suppress(Error):  # Not all may be read. The copy that is made of them needs as much again.
            cache.make_room(size_bytes := 2 * sum(block.end - block.begin for block in self._blocks), size_bytes)
        self._scratch = self._open.enter_context(cache.scratch())
        self._pool = ThreadPoolExecutor(REQUESTS, "download")
        self._open.callback(self._pool.shutdown, cancel_futures=True)

    def read(self, object_name: str, begin: int, end: int) -> bytes:
        numbers, parts = self._by_object[object_name], []
        at = bisect_right(numbers, begin, key=lambda number: self._blocks[number].begin) - 1
        while begin < end:
            block, place = self._blocks[numbers[at]], self._place_of(numbers[at])
            with self._cache.errors():
                parts.append(os.pread(self._scratch.fileno(), min(end, block.end) - begin, place + begin - block.begin))
            begin, at = block.end, at + 1
        return b"".join(parts)

    def close(self) -> None:
        self._open.close()

    def _place_of(self, number: int) -> int:
        for ahead in range(number, min(number + 2 * REQUESTS, len(self._blocks))):
            if ahead not in self._started:
                self._started[ahead] = self._pool.submit(self._download, self._blocks[ahead])
        while not self._started[number].done():
            self._tick()
            wait([self._started[number]], _POLL_SECONDS)
        return self._started[number].result()

    def _download(self, block: ObjectRange) -> int:
        data = memoryview(self._read(*block))
        with self._lock:
            place, self._size_bytes = self._size_bytes, self._size_bytes + len(data)
        written_bytes = 0
        with self._cache.errors():
            while written_bytes < len(data):
                written_bytes += os.pwrite(self._scratch.fileno(), data[written_bytes:], place + written_bytes)
        return place


def _blocks(ranges: Iterable[ObjectRange]) -> Iterator[ObjectRange]:
    """Joins ranges that lie close together, and cuts the result. The objects stay in the order of their first use."""
    by_object: dict[str, Covered] = defaultdict(Covered)
    for object_name, begin, end in ranges:
        by_object[object_name].add(begin, end + _GAP_BYTES)
    for object_name, covered in by_object.items():
        for begin, past_gap in zip(covered.edges[::2], covered.edges[1::2], strict=True):
            end = past_gap - _GAP_BYTES
            yield from (
                ObjectRange(object_name, at, min(at + _BLOCK_BYTES, end)) for at in range(begin, end, _BLOCK_BYTES)
            )
