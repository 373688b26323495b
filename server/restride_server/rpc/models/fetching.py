"""The RPC Fetch: a range of a form, or of its differences, which may be sent while it is built."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from restride import arguments
from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import check_name
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import FetchHeader, FetchRequest, FetchResponse
from restride.v1.pack_pb2 import PackOptions
from restride_server.rpc import metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.framing import blank_chunk
from restride_server.rpc.models.replies import Replies, read_request
from restride_server.rpc.models.serving import Serving, admit_window
from restride_server.rpc.threads import Result, outlast
from restride_server.store.catalog import Version
from restride_server.store.differences import DifferenceFile, pair_key
from restride_server.store.forms import CachedForm, request_key
from restride_server.store.planner import Planner

# The chunk that is being read, the one that is being sent, and gRPC's copy.
_FETCH_BYTES = 4 * frames.CHUNK_BYTES
_HEADER_COPIES = 6


async def fetch(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request, store = await read_request(call, FetchRequest), serving.store
    call.details["model"] = check_name(request.name)
    if request.have_version < 0:
        raise arguments.wrong_type("have_version", request.have_version, "0 or more")

    def look_up() -> tuple[Version, PackOptions, CachedForm | None]:
        version, options = store.resolve(request)
        return version, options, None if request.dry_run or request.recheck else store.forms.cached(version, options)

    version, options, form = await serving.look_up(look_up)
    call.details["version"] = version.number
    answer = _Answer(serving, call, replies, request, version, options)
    if request.dry_run:
        await answer.send_plan()
    elif form is None and answer.may_be_early and request.HasField("length_bytes") and not request.length_bytes:
        await answer.send_unbuilt()
    else:
        await answer.send_file(form)
    await replies.finish(frames.end_frame(call.output_bytes))


@dataclass(frozen=True)
class _Answer:
    serving: Serving
    call: ServerCall
    replies: Replies
    request: FetchRequest
    version: Version
    options: PackOptions

    @property
    def may_be_early(self) -> bool:
        """Whether the header may go before the form is complete."""
        return self.request.accepts_early and not (self.request.have_version or self.request.offset_bytes)

    @property
    def _may_map(self) -> bool:
        return self.request.accepts_mapping and self.call.resources.settings.shared_memory

    async def send_plan(self) -> None:
        def plan(session: Session, planner: Planner) -> FetchHeader:
            return self.serving.store.forms.planned_header(session, self.version, self.options, self.request, planner)

        self.call.release()
        async with self.serving.turn(request_key(self.version, self.options)), self.serving.converting(self.call):
            header = await self.serving.work_on(self.call, plan)
        await self._send_header(header)

    async def send_unbuilt(self) -> None:
        """Says that the form is not built yet, and where it would be, so that the client can choose how to get it."""
        header, cache = FetchHeader(version=self.version.number, is_early=True), self.serving.store.cache
        if self._may_map:
            with cache.errors():
                header.cached.folder, header.cached.inode = os.fsencode(cache.folder), cache.folder_inode()
        await self._send_header(header)

    async def send_file(self, cached: CachedForm | None) -> None:
        """Sends the header and the range, of the differences if the request has an earlier version and they exist."""
        request = self.request
        with ExitStack() as stack:
            growth = stack.enter_context(closing(_Growth()))
            form, changes = await self._open(cached, growth, stack)
            begin, end = _range(request, os.fstat(form.entry.file.fileno()).st_size)
            if growth.header and growth.header.size_bytes != end:
                raise frames.cut_short()  # The build started again, and gave another file. The client asks again.
            begin = growth.sent_bytes or begin
            description_bytes = len(form.description) + (len(changes.listing) if changes else 0)
            await admit_window(self.call, (_FETCH_BYTES if begin < end else 0) + _HEADER_COPIES * description_bytes)
            request.with_files &= not growth.header
            await self._send_header(await self._header(form, changes, with_listing=not begin))
            await self._send_range(form.entry.file, begin, end)

    async def _open(
        self, form: CachedForm | None, growth: "_Growth", stack: ExitStack
    ) -> tuple[CachedForm, DifferenceFile | None]:
        """The form's description with the file to send, which `stack` closes, and the differences if it is theirs."""
        request = self.request
        if form:
            stack.enter_context(form.entry.file)
        # A range of differences needs no form, which a small cache may have evicted for them.
        is_range = request.have_version and not (request.with_manifest or request.with_files or request.recheck)
        if is_range and (changes := await self._differences(None)):
            stack.enter_context(changes.entry.file)
            if form:
                form.entry.file.close()
            return CachedForm(changes.entry, b""), changes
        if form is None:
            stack.enter_context((form := await self._converted(growth)).entry.file)
        if request.have_version and (changes := await self._differences(form)):
            stack.enter_context(changes.entry.file)
            return form._replace(entry=changes.entry), changes
        return form, None

    async def _converted(self, growth: "_Growth") -> CachedForm:
        forms, request, version, options = self.serving.store.forms, self.request, self.version, self.options
        early = growth.begin if self.may_be_early and not request.HasField("length_bytes") else None

        def build(session: Session, planner: Planner) -> CachedForm:
            return forms.obtain(session, version, options, planner, recheck=request.recheck, early=early)

        async def announce(header: FetchHeader) -> None:
            await self._send_header(
                await self.serving.look_up(lambda: forms.completed(header, version, options, request))
            )

        building = self._obtained(request_key(version, options), lambda: forms.cached(version, options), build)
        return await growth.send_until(asyncio.create_task(building), announce, self._send_range)

    async def _differences(self, form: CachedForm | None) -> DifferenceFile | None:
        """The differences from the reader's version. Without the new form, only those that are cached will do.

        None if they cannot be made. The form itself then serves the reader, and the log has the reason.
        """
        serving, files, held, new = self.serving, self.serving.differences, FetchRequest(), (self.version, self.options)
        held.CopyFrom(self.request)
        held.ClearField("tag")
        held.version = self.call.details["have_version"] = self.request.have_version
        try:
            old = await serving.look_up(lambda: serving.store.resolve(held))
            cached = partial(files.cached, old, new)
            if form is None:
                return await serving.on_disk(cached)
            if os.fstat(form.entry.file.fileno()).st_size > serving.store.cache.limit_bytes:
                # They would evict the form, which each reader needs first, and so be made again for each.
                raise Error(Reason.LIMIT_EXCEEDED, "the form is larger than the cache.")
            return await self._obtained(
                pair_key(old, new),
                cached,
                lambda session, planner: files.obtain(session, old, new, planner, recheck=held.recheck),
            )
        except Error as error:
            if error.reason in (Reason.QUEUE_FULL, Reason.SERVER_DRAINING):
                raise
            self.call.details["no_differences"] = error.reason
            return None

    async def _obtained(
        self, key: str, cached: Callable[[], Result | None], build: Callable[[Session, Planner], Result]
    ) -> Result:
        """Finds or builds a file. A planned build outlives its call, so a reader who gave up finds it next time."""
        self.call.release()
        async with self.serving.turn(key):
            if not self.request.recheck and (found := await self.serving.on_disk(cached)):
                return found
            async with self.serving.converting(self.call):
                return await self.serving.work_on(self.call, build, outlives_call=True)

    async def _header(self, form: CachedForm, changes: DifferenceFile | None, *, with_listing: bool) -> FetchHeader:
        store = self.serving.store
        describe = partial(store.forms.header, form, self.version, self.options, self.request)
        header = await self.serving.look_up(describe) if self.request.with_files else describe()
        if changes:
            header.differences.MergeFromString(changes.listing if with_listing else b"")
            header.differences.SetInParent()
            metrics.SAVED_BYTES.inc(header.differences.saved_bytes)
        if self._may_map:
            status = os.fstat(form.entry.file.fileno())
            header.cached.folder, header.cached.name = os.fsencode(store.cache.folder), form.entry.name
            header.cached.inode, header.cached.modified_ns = status.st_ino, status.st_mtime_ns
        return header

    async def _send_header(self, header: FetchHeader) -> None:
        await self.replies.send(frames.nested(FetchResponse.HEADER_FIELD_NUMBER, header.SerializeToString()))

    async def _send_range(self, file: BinaryIO, begin: int, end: int) -> None:
        """Reads each chunk straight into its frame, while the one before it is sent."""
        cursor = frames.ChunkCursor([end])
        cursor.position = begin

        def read(offset_bytes: int) -> bytes:
            frame, memory = blank_chunk(cursor, min(frames.CHUNK_BYTES, end - offset_bytes))
            with self.serving.store.cache.errors():
                if os.preadv(file.fileno(), [memory.data], offset_bytes) != len(memory):
                    raise OSError("a file was cut short while it was being read")
            return frame

        sending: asyncio.Task[None] | None = None
        try:
            for offset_bytes in range(begin, end, frames.CHUNK_BYTES):
                frame = await self.serving.on_disk(partial(read, offset_bytes))
                if sending:
                    await sending
                sending = asyncio.create_task(self.replies.send(frame))
                self.call.output_bytes += min(frames.CHUNK_BYTES, end - offset_bytes)
        finally:
            if sending:
                await sending


class _Growth:
    """A form that another thread is building. Its data is sent as far as it has been written."""

    def __init__(self) -> None:
        self._loop, self._has_grown = asyncio.get_running_loop(), asyncio.Event()
        self._file: BinaryIO | None = None
        self._written_bytes = self.sent_bytes = 0
        self._begun: FetchHeader | None = None
        self.header: FetchHeader | None = None
        """The early header, once it is on its way."""

    def begin(self, file: BinaryIO, header: FetchHeader) -> Callable[[int], object]:
        if self._file:  # The build has started again.
            return lambda _: None
        self._file, self._begun = open(os.dup(file.fileno()), "rb", 0), header  # noqa: SIM115
        return self._grow

    def _grow(self, position: int) -> None:
        self._written_bytes = position
        self._loop.call_soon_threadsafe(self._has_grown.set)

    async def send_until(
        self,
        building: asyncio.Task[CachedForm],
        send_header: Callable[[FetchHeader], Awaitable[None]],
        send_range: Callable[[BinaryIO, int, int], Awaitable[None]],
    ) -> CachedForm:
        """Sends what is written until the build ends, and returns its form."""
        building.add_done_callback(lambda _: self._has_grown.set())
        try:
            while await self._has_grown.wait() and not building.done():
                assert self._file and self._begun
                if self.header is None:
                    self.header, self.sent_bytes = self._begun, self._begun.data_start_bytes
                    await send_header(self.header)
                # The window that covers these chunks ends with the build, so only a few go at a time.
                end = min(self._written_bytes, self.sent_bytes + 8 * frames.CHUNK_BYTES)
                if end <= self.sent_bytes:
                    self._has_grown.clear()
                    if building.done() or self._written_bytes > self.sent_bytes:
                        self._has_grown.set()
                    continue
                await send_range(self._file, self.sent_bytes, end)
                self.sent_bytes = end
            return building.result()
        except BaseException:
            building.cancel()
            await outlast(building)
            if not building.cancelled() and not building.exception():
                building.result().entry.file.close()
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()


def _range(request: FetchRequest, size_bytes: int) -> tuple[int, int]:
    if not 0 <= request.offset_bytes <= size_bytes:
        raise arguments.wrong_type("offset_bytes", request.offset_bytes, f"from 0 to the file's size, {size_bytes}")
    if request.length_bytes < 0:
        raise arguments.wrong_type("length_bytes", request.length_bytes, "0 or more")
    length_bytes = request.length_bytes if request.HasField("length_bytes") else size_bytes
    return request.offset_bytes, min(request.offset_bytes + length_bytes, size_bytes)
