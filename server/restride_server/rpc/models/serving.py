"""What the calls of `ModelService` share: the store, its threads, the turns to convert, and the watchers."""

import asyncio
import logging
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from restride.cancellation import Cancellation
from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.transport.engine import CALLS_PER_BUDGET
from restride.remote.transport.interface import Session
from restride_server.embedded.transport import EmbeddedTransport
from restride_server.rpc.admission import NoRoomError, draining
from restride_server.rpc.call import ServerCall
from restride_server.rpc.logs import log
from restride_server.rpc.models.plans import CallPlanner
from restride_server.rpc.resources import Resources
from restride_server.rpc.threads import Result, finished, outlast
from restride_server.store.differences import DifferenceFiles
from restride_server.store.models import POLL_SECONDS, TIDY_SECONDS, ModelStore, is_news
from restride_server.store.planner import Planner

CONVERSIONS = 4
"""How many forms a server builds at once."""
WAITING_CALLS = 1024
"""How many calls may wait for a form."""
WATCHERS = 1024
"""How many calls may wait for a version. Each costs the event loop a heartbeat every second."""

# The batches of a conversion that are in flight, or the parts of a transfer to or from S3.
_CONVERSION_BYTES, _LEAST_CONVERSION_BYTES = 96 << 20, 16 << 20
_THREADS, _UPLOADS = 32, 1024
# Polls take turns, so that they leave threads for other calls, however many names are watched.
_POLLS_AT_ONCE = 8


class Serving:
    """It belongs to the event loop's thread."""

    def __init__(self, store: ModelStore, memory_limit_bytes: int) -> None:
        self.store = store
        self.differences = DifferenceFiles(store.forms, store.copies)
        self.waiting_calls = 0
        window_bytes = max(min(_CONVERSION_BYTES, memory_limit_bytes), _LEAST_CONVERSION_BYTES)
        self._transport, self._stopping = EmbeddedTransport(call_bytes=window_bytes // CALLS_PER_BUDGET), Cancellation()
        # A store that hangs must not hold up the files that are already here, and long work must hold up neither.
        self._lookups = ThreadPoolExecutor(_THREADS, "store")
        self._disk = ThreadPoolExecutor(_THREADS, "disk")
        self._long = ThreadPoolExecutor(_THREADS, "convert")
        # An upload keeps its thread while it waits for its client. The memory budget bounds how many there are.
        self._uploads = ThreadPoolExecutor(_UPLOADS, "publish")
        self._slots = asyncio.Semaphore(CONVERSIONS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def look_up(self, work: Callable[[], Result]) -> Result:
        """For a few requests to the object store."""
        return await finished(self._lookups, work)

    async def clean_up(self, work: Callable[[], object]) -> None:
        """As `look_up`, but the work is done even if the call is cancelled before it starts."""
        await outlast(done := asyncio.wrap_future(self._lookups.submit(work)))
        done.result()

    async def on_disk(self, work: Callable[[], Result]) -> Result:
        """For one read or write of a local file."""
        return await finished(self._disk, work)

    async def work_on(
        self, call: ServerCall, work: Callable[[Session, Planner], Result], *, outlives_call: bool = False
    ) -> Result:
        """For work that plans, and may take long. It starts again whenever its lease must wait to grow.

        Its plans end with the call. So does the rest, unless it outlives the call and ends only with the server.
        """
        window_bytes = call.lease.size_bytes
        while True:
            try:
                return await self._attempt(work, CallPlanner(call, window_bytes), outlives_call)
            except NoRoomError as shortage:
                need_bytes = shortage.size_bytes
            await admit_window(call, need_bytes)

    async def _attempt(
        self, work: Callable[[Session, Planner], Result], planner: CallPlanner, outlives_call: bool
    ) -> Result:
        with self._stopping.stopping((own := Cancellation()).cancel):

            def stop() -> None:
                planner.end()
                if not outlives_call:
                    own.cancel()

            return await finished(self._long, partial(work, Session(self._transport, own), planner), stop)

    async def receive(
        self, work: Callable[[Session, Iterator[memoryview]], None], read: Callable[[], Awaitable[memoryview | None]]
    ) -> None:
        """Runs work that pulls its data from the event loop, which reads one chunk ahead. None ends the data."""
        chunks: queue.SimpleQueue[memoryview | BaseException | None] = queue.SimpleQueue()
        loop, room = asyncio.get_running_loop(), asyncio.Semaphore(2)

        async def pump() -> None:
            try:
                while await room.acquire() and (chunk := await read()) is not None:
                    chunks.put(chunk)
                chunks.put(None)
            except Error as error:
                chunks.put(error)
            except BaseException:
                stop()
                raise

        def data() -> Iterator[memoryview]:
            while (chunk := chunks.get()) is not None:
                if isinstance(chunk, BaseException):
                    raise chunk
                loop.call_soon_threadsafe(room.release)
                yield chunk

        with self._stopping.stopping((own := Cancellation()).cancel):

            def stop() -> None:
                chunks.put(frames.cut_short())
                own.cancel()

            pumping = asyncio.create_task(pump())
            try:
                await finished(self._uploads, lambda: work(Session(self._transport, own), data()), stop)
            except Error:
                if pumping.done():
                    pumping.result()
                raise
            finally:
                pumping.cancel()

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        """Has the calls for one form go one at a time, so that all but the first find it built."""
        if self.waiting_calls >= WAITING_CALLS:
            message = f"the server is busy, and {WAITING_CALLS} calls wait for conversions already. Try again later."
            raise Error(Reason.QUEUE_FULL, message, "RESOURCE_EXHAUSTED")
        self.waiting_calls += 1
        try:
            async with self._turns.setdefault(key, asyncio.Lock()):
                yield
        finally:
            self.waiting_calls -= 1

    @asynccontextmanager
    async def converting(self, call: ServerCall, held_bytes: int = 0) -> AsyncIterator[None]:
        """Holds one of the slots for conversions, and its window of the budget, with room for what the call holds."""
        call.release()
        async with self._slots:
            await admit_window(call, _CONVERSION_BYTES + held_bytes)
            try:
                yield
            finally:
                call.release()

    async def keep_tidy(self) -> None:
        """Runs for as long as the server does."""
        try:
            while True:
                try:
                    await finished(self._long, self.store.cache.tidy)
                    if removed := await finished(self._long, self.store.tidy):
                        log(logging.INFO, "collected garbage", objects=removed)
                except Error as error:
                    log(logging.WARNING, "cannot collect garbage", reason=error.reason, message=error.message)
                await asyncio.sleep(TIDY_SECONDS)
        finally:
            self._stopping.cancel()


async def admit_window(call: ServerCall, size_bytes: int) -> None:
    """Leases the window through which a model of any size passes. On a small server, that is the whole budget."""
    await call.admit_job(min(size_bytes, call.resources.settings.memory_limit_bytes))


@dataclass
class _Watched:
    waiters: dict[asyncio.Future[int], int] = field(default_factory=dict)
    """Each with the last version that it knows."""
    poll: asyncio.Task[None] | None = None


class Watchers:
    def __init__(self, serving: Serving, resources: Resources) -> None:
        self._serving, self._resources = serving, resources
        self._by_name: dict[tuple[str, str], _Watched] = {}
        """By the model and the tag, which may be empty."""
        self._polls = asyncio.Semaphore(_POLLS_AT_ONCE)
        self.count = 0

    async def wait(self, name: str, tag: str, after: int) -> int:
        """As `Models.wait`."""
        if self.count >= WATCHERS:
            message = f"the server has {WATCHERS} watchers already, which is its limit. Add a replica."
            raise Error(Reason.QUEUE_FULL, message, "RESOURCE_EXHAUSTED")
        watched, waiter = self._by_name.setdefault((name, tag), _Watched()), asyncio.get_running_loop().create_future()
        watched.waiters[waiter] = after
        self.count += 1
        try:
            if is_news(version := await self._current(name, tag), tag, after):
                return version
            watched.poll = watched.poll or asyncio.create_task(self._poll(name, tag, watched))
            return await waiter  # type: ignore[no-any-return]
        finally:
            self.count -= 1
            del watched.waiters[waiter]
            if not waiter.cancel() and not waiter.cancelled():
                waiter.exception()
            if not watched.waiters:
                del self._by_name[name, tag]
                if watched.poll:
                    watched.poll.cancel()

    def waiting(self, name: str, tag: str) -> list[asyncio.Future[int]]:
        return list(self._by_name.get((name, tag), _Watched()).waiters)

    def announce(self, name: str, tag: str, version: int, to: Iterable[asyncio.Future[int]] | None = None) -> None:
        waiters = self._by_name.get((name, tag), _Watched()).waiters
        for waiter in waiters if to is None else to:
            if waiter in waiters and is_news(version, tag, waiters[waiter]) and not waiter.done():
                waiter.set_result(version)

    async def _current(self, name: str, tag: str) -> int:
        return await self._serving.look_up(lambda: self._serving.store.watched(name, tag))

    async def _poll(self, name: str, tag: str, watched: _Watched) -> None:
        while watched.waiters:
            await asyncio.sleep(POLL_SECONDS)
            if self._resources.draining:
                for waiter in watched.waiters:
                    if not waiter.done():
                        waiter.set_exception(draining())
                continue
            # A store that cannot be reached has nothing new to tell, and may come back.
            with suppress(Error):
                async with self._polls:
                    # A later watcher may know a later place of the tag than this read finds.
                    waiting = list(watched.waiters)
                    self.announce(name, tag, await self._current(name, tag), waiting)
