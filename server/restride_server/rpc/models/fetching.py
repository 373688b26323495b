"""The RPC Fetch: a range of a form, or of its differences, which may be sent while it is built."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import BinaryIO, TypeVar

from restride import arguments
from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import check_name
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import (
    FetchHeader,
    FetchRequest,
    FetchResponse,
)
from restride.v1.pack_pb2 import PackOptions
from restride_server.kernel import blank_bytes
from restride_server.rpc import metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.models.replies import Replies, read_request
from restride_server.rpc.models.serving import Serving, admit_window
from restride_server.rpc.threads import outlast
from restride_server.store.catalog import Version
from restride_server.store.differences import DifferenceFile, Wanted, pair_key
from restride_server.store.forms import CachedForm, Early, request_key
from restride_server.store.planner import Planner

Built = TypeVar("Built")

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
    if request.dry_run:
        call.release()
        async with serving.turn(request_key(version, options)), serving.converting(call):
            header = await serving.work_on(
                call, lambda session, planner: store.forms.planned_header(session, version, options, request, planner)
            )
        await replies.send(FetchResponse(header=header).SerializeToString())
        return await replies.finish(frames.end_frame(0))

    may_map = request.accepts_mapping and call.resources.settings.shared_memory
    is_early = request.accepts_early and not (form or request.have_version or request.offset_bytes)
    if is_early and request.HasField("length_bytes") and not request.length_bytes:
        header = FetchHeader(version=version.number, is_early=True)
        if may_map:
            with store.cache.errors():
                header.cached.folder, header.cached.inode = os.fsencode(store.cache.folder), store.cache.folder_inode()
        await replies.send(FetchResponse(header=header).SerializeToString())
        return await replies.finish(frames.end_frame(0))

    with ExitStack() as stack:
        growth = stack.enter_context(closing(_Growth()))
        # A range of differences needs no form, which a small cache may have evicted for them.
        is_range = request.have_version and not (request.with_manifest or request.with_files or request.recheck)
        changes = await _differences(serving, call, request, (version, options), None) if is_range else None
        if changes:
            if form:
                form.entry.file.close()
            form = CachedForm(changes.entry, b"")
        elif form is None:
            early = growth.begin if is_early and not request.HasField("length_bytes") else None
            building = asyncio.create_task(_converted(serving, call, version, options, request.recheck, early))
            form = await growth.send_until(
                building,
                serving,
                call,
                replies,
                lambda header: store.forms.completed(header, version, options, request),
            )
        stack.enter_context(form.entry.file)
        if (
            request.have_version
            and not changes
            and (changes := await _differences(serving, call, request, (version, options), form))
        ):
            stack.enter_context(changes.entry.file)
            form = form._replace(entry=changes.entry)
        status = os.fstat(form.entry.file.fileno())
        begin, end = _range(request, status.st_size)
        if growth.header and growth.header.size_bytes != end:
            raise frames.cut_short()  # It was built anew, and otherwise. The client asks again.
        begin = growth.sent_bytes or begin
        description_bytes = len(form.description) + (len(changes.listing) if changes else 0)
        await admit_window(call, (_FETCH_BYTES if begin < end else 0) + _HEADER_COPIES * description_bytes)
        request.with_files &= not growth.header
        describe = partial(store.forms.header, form, version, options, request)
        header = await serving.look_up(describe) if request.with_files else describe()
        if changes:
            header.differences.MergeFromString(b"" if begin else changes.listing)
            header.differences.SetInParent()
            metrics.SAVED_BYTES.inc(header.differences.saved_bytes)
        if may_map:
            header.cached.folder, header.cached.name = os.fsencode(store.cache.folder), form.entry.name
            header.cached.inode, header.cached.modified_ns = status.st_ino, status.st_mtime_ns
        await replies.send(frames.nested(FetchResponse.HEADER_FIELD_NUMBER, header.SerializeToString()))
        del header
        await _send_range(serving, call, replies, form.entry.file, begin, end)
    return await replies.finish(frames.end_frame(call.output_bytes))


class _Growth:
    """A form that another thread is building. Its data is sent as far as it has been written."""

    def __init__(self) -> None:
        self._loop, self._has_grown = asyncio.get_running_loop(), asyncio.Event()
        self._file: BinaryIO | None = None
        self._written_bytes = self.sent_bytes = 0
        self._begun: FetchHeader | None = None
        self.header: FetchHeader | None = None
        """Set once it has been sent."""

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
        serving: Serving,
        call: ServerCall,
        replies: Replies,
        completed: Callable[[FetchHeader], FetchHeader],
    ) -> CachedForm:
        building.add_done_callback(lambda _: self._has_grown.set())
        try:
            while await self._has_grown.wait() and not building.done():
                assert self._file and self._begun
                if self.header is None:
                    self.header = await serving.look_up(partial(completed, self._begun))
                    self.sent_bytes = self.header.data_start_bytes
                    await replies.send(FetchResponse(header=self.header).SerializeToString())
                # The window that covers these chunks ends with the build, so only a few go at a time.
                end = min(self._written_bytes, self.sent_bytes + 8 * frames.CHUNK_BYTES)
                if end <= self.sent_bytes:
                    self._has_grown.clear()
                    if building.done() or self._written_bytes > self.sent_bytes:
                        self._has_grown.set()
                    continue
                await _send_range(serving, call, replies, self._file, self.sent_bytes, end)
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


async def _obtained(
    serving: Serving,
    call: ServerCall,
    key: str,
    cached: Callable[[], Built | None],
    obtain: Callable[[Session, Planner], Built],
    recheck: bool,
) -> Built:
    """Once planned, a build outlives its call, so a reader whose deadline was too short finds it next time."""
    call.release()
    async with serving.turn(key):
        if not recheck and (found := await serving.on_disk(cached)):
            return found
        async with serving.converting(call):
            return await serving.work_on(call, obtain, outlives_call=True)


async def _converted(
    serving: Serving, call: ServerCall, version: Version, options: PackOptions, recheck: bool, early: Early | None
) -> CachedForm:
    forms = serving.store.forms
    return await _obtained(
        serving,
        call,
        request_key(version, options),
        lambda: forms.cached(version, options),
        lambda session, planner: forms.obtain(session, version, options, planner, recheck=recheck, early=early),
        recheck,
    )


async def _differences(
    serving: Serving, call: ServerCall, request: FetchRequest, new: Wanted, form: CachedForm | None
) -> DifferenceFile | None:
    """None if they cannot be made. The form itself serves the reader as well, and the log has the reason.

    Without the new form, it only looks for those that have been made.
    """
    files, held, recheck = serving.differences, FetchRequest(), request.recheck
    held.CopyFrom(request)
    held.ClearField("tag")
    held.version = call.details["have_version"] = request.have_version
    try:
        old = await serving.look_up(lambda: serving.store.resolve(held))
        if form is None:
            return await serving.on_disk(lambda: files.cached(old, new))
        if os.fstat(form.entry.file.fileno()).st_size > serving.store.cache.limit_bytes:
            # They would evict the form, which each reader needs first, and so be made again for each.
            raise Error(Reason.LIMIT_EXCEEDED, "the form is larger than the cache.")
        return await _obtained(
            serving,
            call,
            pair_key(old, new),
            lambda: files.cached(old, new),
            lambda session, planner: files.obtain(session, old, new, planner, recheck=recheck),
            recheck,
        )
    except Error as error:
        if error.reason in (Reason.QUEUE_FULL, Reason.SERVER_DRAINING):
            raise
        call.details["no_differences"] = error.reason
        return None


def _range(request: FetchRequest, size_bytes: int) -> tuple[int, int]:
    if not 0 <= request.offset_bytes <= size_bytes:
        raise arguments.wrong_type("offset_bytes", request.offset_bytes, f"from 0 to the file's size, {size_bytes}")
    if request.length_bytes < 0:
        raise arguments.wrong_type("length_bytes", request.length_bytes, "0 or more")
    length_bytes = request.length_bytes if request.HasField("length_bytes") else size_bytes
    return request.offset_bytes, min(request.offset_bytes + length_bytes, size_bytes)


async def _send_range(
    serving: Serving, call: ServerCall, replies: Replies, file: BinaryIO, begin: int, end: int
) -> None:
    """Reads each chunk straight into its frame, while the one before it is sent."""
    cursor = frames.ChunkCursor([end])
    cursor.position = begin

    def read(offset_bytes: int) -> bytes:
        size_bytes = min(frames.CHUNK_BYTES, end - offset_bytes)
        head = cursor.head(size_bytes)
        frame, memory = blank_bytes(len(head) + size_bytes)
        memory.data[: len(head)] = head
        with serving.store.cache.errors():
            if os.preadv(file.fileno(), [memory.data[len(head) :]], offset_bytes) != size_bytes:
                raise OSError("a file was cut short while it was being read")
        return frame

    sending: asyncio.Task[None] | None = None
    try:
        for offset_bytes in range(begin, end, frames.CHUNK_BYTES):
            frame = await serving.on_disk(partial(read, offset_bytes))
            if sending:
                await sending
            sending = asyncio.create_task(replies.send(frame))
            call.output_bytes += min(frames.CHUNK_BYTES, end - offset_bytes)
    finally:
        if sending:
            await sending
