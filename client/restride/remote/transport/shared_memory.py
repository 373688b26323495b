"""Puts a call's buffers where a server on the same host can reach them."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.transport.call import address_of
from restride.remote.transport.segments import Segment, connect, copy_all, wait_until_over
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import Placement, SharedMemoryOffer

# Each costs three file descriptors or more.
_MOST_ALLOCATIONS = 64
# Staging more than this would double a large job's memory, so it is streamed unless shared memory is required.
_MOST_STAGED_BYTES = 1 << 30
_IDLE_SECONDS = 3.0
_STEP_BYTES = 64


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
        self.out_of_reach = False
        """Whether the last offer could not be taken up."""

    def allocate(self, size_bytes: int) -> Array | None:
        """An array that servers read and write in place, or None if there is no shared memory to be had."""
        if len(self._allocated) >= _MOST_ALLOCATIONS or self.out_of_reach:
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
            offsets.append(address_of(buffer) - home.address if home else staged_bytes)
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
                self._fall_back(error)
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
            copy_all([(buffers[index], place) for index, place in staged if index < len(inputs)])
            segments = [places[home or staging] for home in homes]
            try:
                yield Placement(segment_keys=keys, segments=segments, offsets_bytes=offsets)
            except BaseException:
                # A staging segment is simply dropped, but the caller will use its own arrays again.
                if any(homes[len(inputs) :]):
                    wait_until_over(offer)
                raise
            copy_all([(place, buffers[index]) for index, place in staged if index >= len(inputs)])
            finished = True
        finally:
            if staging:
                self._give_back(staging, finished)

    def _home_of(self, buffer: Array) -> Segment | None:
        address = address_of(buffer)
        for segment in list(self._allocated.values()):
            if segment.address <= address <= segment.address + segment.size_bytes - len(buffer):
                return segment
        return None

    def _reach(self, offer: SharedMemoryOffer) -> None:
        """Tries a server's socket before any memory is spent on it."""
        if offer.socket_name not in self._reached:
            self.out_of_reach = True
            connect(offer).close()
            self._reached.add(offer.socket_name)
        self.out_of_reach = False

    def _fall_back(self, error: OSError) -> None:
        if self._required:
            raise unavailable(error.strerror or str(error))

    def _take(self, size_bytes: int) -> Segment:
        with self._lock:
            fitting = [segment for segment in self._idle if segment.size_bytes >= size_bytes]
            # With none that fits, the largest makes way for a new one. So the pool holds one for each thread at most.
            segment = (min if fitting else max)(fitting or self._idle, key=lambda s: s.size_bytes, default=None)
            if segment:
                del self._idle[segment]
        if segment and not fitting:
            segment.close()
        if not (segment and fitting):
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
