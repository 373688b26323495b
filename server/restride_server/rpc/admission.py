"""The budget of memory, and the queue of calls that wait for it.

Each call has one lease, which it resizes at each step. A call never waits for memory while its lease holds any, so
waiting cannot deadlock. The queue is in order of arrival, and a later call may pass in two ways, neither of which can
delay the call at the head:

- It takes at most an eighth of what is free in the reserve, which lies beside the budget. However many calls sit
  there, they leave room for smaller ones.
- It fits in the budget, and the head will still fit beside it and the others that have passed (backfilling).

Say the limit is 100 MiB and the reserve 16. A job of 60 runs, and one of 70 waits. A job of 20 starts at once, since
70 + 20 fit together. A second job of 20 waits, though 20 are free. A job of 1 runs in the reserve.

A call that waits can hold memory that no lease covers: its request, half of a message, or data that its client sent
early and gRPC has buffered. gRPC reports none of that, so the process is measured instead.
"""

import asyncio
import itertools
import time
from bisect import insort
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from restride.errors import Error, InputError
from restride.reasons import Reason

_RESERVE_SHARES = 8
_CHECK_SECONDS = 0.01
# The fewest bytes that refusing one call is assumed to free.
_FREED_BYTES = 2 << 20


@dataclass(eq=False, slots=True)
class Lease:
    arrival: int
    size_bytes: int = 0
    in_reserve: bool = False
    is_elsewhere: bool = False
    """Set if the memory lies in a worker process or in shared memory, and not on the server's own heap."""


class _Waiter(NamedTuple):
    lease: Lease
    size_bytes: int
    turn: asyncio.Future[None]


class NoRoomError(Exception):
    """A lease cannot grow now. Its call must drop its plan, wait for `size_bytes`, and plan again."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes


class Budget:
    """It belongs to the event loop's thread."""

    def __init__(self, limit_bytes: int, reserve_bytes: int = 0) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        """Apart from the reserve."""
        self.leases: set[Lease] = set()
        """Those that hold something."""
        self._free_reserve_bytes = reserve_bytes
        self._queue: list[_Waiter] = []
        self._arrivals = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def new_lease(self) -> Lease:
        return Lease(next(self._arrivals))

    def resize(self, lease: Lease, size_bytes: int) -> bool:
        """Never waits. If there is no room, the lease stays as it was."""
        before_bytes, was_in_reserve = lease.size_bytes, lease.in_reserve
        if size_bytes < before_bytes:
            self._set(lease, size_bytes, was_in_reserve)
        elif size_bytes > before_bytes and not self._grow(lease, size_bytes):
            return False
        # A lease that grows may move between the budget and the reserve, which frees its old place.
        if size_bytes < before_bytes or (before_bytes and lease.in_reserve != was_in_reserve):
            self._wake()
        return True

    async def acquire(self, lease: Lease, size_bytes: int) -> None:
        """Resizes the lease. If that means waiting, the lease first gives up what it holds."""
        check_fits(size_bytes, self.limit_bytes)
        if self.resize(lease, size_bytes):
            return
        waiter = _Waiter(lease, size_bytes, asyncio.get_running_loop().create_future())
        insort(self._queue, waiter, key=lambda queued: queued.lease.arrival)
        self.resize(lease, 0)
        try:
            await asyncio.shield(waiter.turn)
        except asyncio.CancelledError:
            if not waiter.turn.done():
                self._queue.remove(waiter)
            self._set(lease, 0, False)
            self._wake()
            raise

    def _grow(self, lease: Lease, size_bytes: int) -> bool:
        own_bytes, own_reserve_bytes = (0, lease.size_bytes) if lease.in_reserve else (lease.size_bytes, 0)
        fits = self.used_bytes - own_bytes + size_bytes <= self.limit_bytes
        is_first = not self._queue or lease.arrival <= self._queue[0].lease.arrival
        is_small = size_bytes * _RESERVE_SHARES <= self._free_reserve_bytes + own_reserve_bytes
        if is_small and not (fits and is_first):
            self._set(lease, size_bytes, True)
        elif fits and (is_first or self._head_fits_beside(lease, size_bytes)):
            self._set(lease, size_bytes, False)
        else:
            return False
        return True

    def _head_fits_beside(self, lease: Lease, size_bytes: int) -> bool:
        head = self._queue[0]
        later = (other for other in self.leases if other.arrival > head.lease.arrival and not other.in_reserve)
        passed_bytes = sum(other.size_bytes for other in later if other is not lease)
        return head.size_bytes + passed_bytes + size_bytes <= self.limit_bytes

    def _set(self, lease: Lease, size_bytes: int, in_reserve: bool) -> None:
        for is_reserve, change_bytes in ((lease.in_reserve, -lease.size_bytes), (in_reserve, size_bytes)):
            if is_reserve:
                self._free_reserve_bytes -= change_bytes
            else:
                self.used_bytes += change_bytes
        lease.size_bytes, lease.in_reserve = size_bytes, in_reserve
        if size_bytes:
            self.leases.add(lease)
        else:
            self.leases.discard(lease)

    def _wake(self) -> None:
        most_bytes = max(self.limit_bytes - self.used_bytes, self._free_reserve_bytes // _RESERVE_SHARES)
        for waiter in [queued for queued in self._queue if queued.size_bytes <= most_bytes]:
            if self._grow(waiter.lease, waiter.size_bytes):
                self._queue.remove(waiter)
                waiter.turn.set_result(None)


def check_fits(size_bytes: int, limit_bytes: int, what: str = "the job needs") -> None:
    if size_bytes > limit_bytes:
        raise never_fits(size_bytes, limit_bytes, what)


def never_fits(size_bytes: int, limit_bytes: int, what: str) -> InputError:
    return InputError(
        Reason.MEMORY_LIMIT_EXCEEDED,
        f"{what} {spelled(size_bytes)} of memory, but the server's limit is {spelled(limit_bytes)}. "
        "Send less in one call, or raise --memory-limit.",
        "RESOURCE_EXHAUSTED",
    )


def queue_full(cause: str) -> Error:
    message = f"the server is busy, and {cause}. Try again later, or raise --queue-limit or --memory-limit."
    return Error(Reason.QUEUE_FULL, message, "RESOURCE_EXHAUSTED")


def draining() -> Error:
    return Error(Reason.SERVER_DRAINING, "the server is shutting down. Try again.", "UNAVAILABLE")


def spelled(size_bytes: int) -> str:
    return f"{size_bytes / (1 << 20):.1f}".removesuffix(".0") + f" MiB ({size_bytes} bytes)"


class Shedder:
    """Refuses calls that wait, for as long as the process holds more memory than it may."""

    def __init__(self, excess_bytes: Callable[[], int]) -> None:
        self._excess_bytes = excess_bytes
        self._waits: dict[asyncio.Timeout, tuple[bool, float]] = {}
        self._check: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def watching(self, is_admitted: bool = False) -> AsyncIterator[None]:
        """The block may be cut short with QUEUE_FULL. Admitted calls go last, and otherwise the newest go first."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits[wait] = not is_admitted, time.monotonic()
                self._check_later()
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            raise queue_full("the calls that wait have filled its memory") from None
        finally:
            self._waits.pop(wait, None)

    def _check_later(self) -> None:
        if self._waits and not self._check:
            self._check = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._shed, time.monotonic())

    def _shed(self, last_check: float) -> None:
        self._check = None
        # A call that is only passing through holds next to nothing.
        lasting = [wait for wait, (_, start) in self._waits.items() if start <= last_check]
        if lasting and (excess_bytes := self._excess_bytes()) > 0:
            lasting.sort(key=self._waits.__getitem__, reverse=True)
            for wait in lasting[: 1 + excess_bytes // _FREED_BYTES]:
                del self._waits[wait]
                wait.reschedule(0)
        self._check_later()
