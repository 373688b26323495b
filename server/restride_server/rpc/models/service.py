"""The RPCs of `ModelService`. docs/store-rpc.md specifies them."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

import grpc
from google.protobuf.message import Message

from restride import arguments
from restride.errors import Error, InputError
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import DIGEST_BYTES, HEARTBEAT_SECONDS, check_name, check_tag, no_store
from restride.remote.transport.interface import Session
from restride.v1 import model_pb2
from restride.v1.exchange_pb2 import End
from restride.v1.model_pb2 import (
    FetchHeader,
    FetchRequest,
    FetchResponse,
    PublishHeader,
    PublishRequest,
    PublishResponse,
)
from restride.v1.pack_pb2 import PackOptions
from restride_server.kernel import blank_bytes
from restride_server.rpc import metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.handlers import stream_handler
from restride_server.rpc.headers import next_frame, out_of_turn, read_header
from restride_server.rpc.models.serving import Serving, Watchers, admit_window
from restride_server.rpc.planning import check_all_fields
from restride_server.rpc.resources import Resources
from restride_server.rpc.threads import outlast
from restride_server.store.catalog import Version
from restride_server.store.differences import DifferenceFile, Wanted, pair_key
from restride_server.store.forms import CachedForm, Early, request_key
from restride_server.store.models import ModelStore
from restride_server.store.planner import Planner
from restride_server.store.publishing import publication

Built = TypeVar("Built")

Request = TypeVar("Request", bound=Message)
# The chunk that is being read, the one that is being sent, and gRPC's copy.
_FETCH_BYTES = 4 * frames.CHUNK_BYTES
_HEADER_COPIES = 6
# The chunks that are being read and written, gRPC's buffer, and on S3 the parts that are on their way.
_PUBLISH_BYTES, _PUBLISH_TO_S3_BYTES = 32 << 20, 96 << 20
# What a byte of a header, and each tensor in it, take while the data comes.
_HEADER_FACTOR, _TENSOR_BYTES = 4, 3 << 10


class Replies:
    """A call's responses. gRPC takes one write at a time."""

    def __init__(self, call: ServerCall) -> None:
        self._call = call
        self._lock = asyncio.Lock()
        self._beats: asyncio.Task[None] | None = None
        # Most calls are over before the first beat, and a timer costs less than a task.
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._start_beating)

    async def send(self, frame: bytes) -> None:
        async with self._lock:
            await self._call.write(frame)

    def _start_beating(self) -> None:
        self._beats = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        with suppress(Error):
            while True:
                await self.send(b"")
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def finish(self, last_frame: bytes | None = None) -> None:
        """Waits for a beat that is on its way, and sends no more."""
        async with self._lock:
            self.stop()
        if last_frame is not None:
            await self.send(last_frame)

    def stop(self) -> None:
        self._timer.cancel()
        if self._beats:
            self._beats.cancel()


Work = Callable[[ServerCall, Replies], Awaitable[None]]


def beating_handler(resources: Resources, name: str, work: Work) -> "grpc.RpcMethodHandler[Any, Any]":
    async def with_beats(call: ServerCall) -> None:
        replies = Replies(call)
        try:
            await work(call, replies)
            await replies.finish()
        except Error as error:
            if error.reason != Reason.PEER_STALLED:
                await replies.finish()
            raise
        finally:
            replies.stop()

    return stream_handler(resources, name, with_beats, _failure_frame)


def _failure_frame(message: str) -> bytes:
    """The same bytes for Publish."""
    return FetchResponse(failure_message=message).SerializeToString()


async def read_request(call: ServerCall, request_type: type[Request]) -> Request:
    message = await call.read_request()
    if message is None:
        raise InputError(Reason.MALFORMED_MESSAGE, "the call has no request message.")
    await call.admit_description(len(message))
    request = frames.parse(request_type, message)
    check_all_fields(request)
    return request


Chore = Callable[[], Coroutine[Any, Any, None]]


def model_service(resources: Resources) -> "tuple[dict[str, grpc.RpcMethodHandler[Any, Any]], list[Chore]]":
    """The handlers by name, and what must run beside them. With no store, nothing is ever written."""
    settings, chores = resources.settings, list[Chore]()
    names = model_pb2.DESCRIPTOR.services_by_name["ModelService"].methods_by_name
    works: dict[str, Work] = dict.fromkeys(names, _refuse)
    if settings.store:
        store = ModelStore(settings.store, settings.cache_dir, settings.cache_limit_bytes)
        store.cache.make_folder()
        serving = Serving(store, settings.memory_limit_bytes)
        watchers = Watchers(serving, resources)
        works = {
            "Publish": partial(publish, serving, watchers),
            "Fetch": partial(fetch, serving),
            "Watch": partial(_watch, watchers),
            "List": partial(_list, serving),
            "Delete": partial(_delete, serving),
            "Versions": partial(_versions, serving),
            "Tag": partial(_tag, serving, watchers),
        }
        chores.append(serving.keep_tidy)
        metrics.watch(
            watchers=lambda: watchers.count,
            cache_bytes=store.cache.used_bytes,
            cache_limit_bytes=lambda: store.cache.limit_bytes,
        )
        store.forms.on_conversion = metrics.CONVERSIONS.inc
    return {name: beating_handler(resources, name, work) for name, work in works.items()}, chores


async def _refuse(call: ServerCall, replies: Replies) -> None:
    raise no_store("Start the server with --store DIR or --store s3://bucket/prefix.")


async def _watch(watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.WatchRequest)
    call.release()
    name, tag = check_name(request.name), request.tag and check_tag(request.tag)
    if request.after_version < 0:
        raise arguments.wrong_type("after_version", request.after_version, "0 or more")
    # This tells the client that it has the right address, so it will wait if the server restarts.
    await replies.send(b"")
    version = await watchers.wait(name, tag, request.after_version)
    await replies.finish(model_pb2.WatchResponse(version=version).SerializeToString())


async def _list(serving: Serving, call: ServerCall, replies: Replies) -> None:
    await read_request(call, model_pb2.ListRequest)
    for name, versions in (await serving.look_up(serving.store.catalog.models)).items():
        await replies.send(model_pb2.ListResponse(name=name, versions=versions).SerializeToString())


async def _delete(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.DeleteRequest)
    if not request.all_versions and request.version < 1:
        raise arguments.wrong_type("version", request.version, "1 or more, unless all_versions is set")
    versions = await serving.look_up(lambda: serving.store.delete(request.name, request.version or None))
    await replies.finish(model_pb2.DeleteResponse(versions=versions).SerializeToString())


async def _versions(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.VersionsRequest)
    for version in await serving.look_up(partial(serving.store.versions, request)):
        await replies.send(version.SerializeToString())


async def _tag(serving: Serving, watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.TagRequest)
    # A watcher that comes later may already know where another call has moved the tag since.
    waiting = watchers.waiting(request.name, request.tag)
    await serving.look_up(partial(serving.store.tag, request))
    call.details |= {"model": request.name, "tag": request.tag, "version": request.version}
    watchers.announce(request.name, request.tag, request.version, waiting)
    await replies.finish(b"")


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
                header.cached.folder, header.cached.inode = os.fsencode(store.cache.folder), store.cache.inode()
        await replies.send(FetchResponse(header=header).SerializeToString())
        return await replies.finish(frames.end_frame(0))

    with ExitStack() as stack:
        growth = stack.enter_context(closing(_Growth()))
        if form is None:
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
        if changes := await _differences(serving, call, request, (version, options)) if request.have_version else None:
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


async def _differences(serving: Serving, call: ServerCall, request: FetchRequest, new: Wanted) -> DifferenceFile | None:
    """None if they cannot be made. The form itself serves the reader as well, and the log has the reason."""
    files, held, recheck = serving.differences, FetchRequest(), request.recheck
    held.CopyFrom(request)
    held.ClearField("tag")
    held.version = call.details["have_version"] = request.have_version
    try:
        old = await serving.look_up(lambda: serving.store.resolve(held))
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


async def publish(serving: Serving, watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    header, store = await _read_header(call), serving.store
    attempt = publication(store, header)
    call.details["model"] = header.name
    try:
        if (outcome := await serving.work_on(call, attempt.begin)) is None:
            # The header now holds what has carried over, too.
            held_bytes = header.ByteSize() * _HEADER_FACTOR + attempt.piece_count * _TENSOR_BYTES
            held_bytes += 2 * max((file.size_bytes for file in header.sent_files), default=0)
            await admit_window(call, (_PUBLISH_TO_S3_BYTES if store.is_remote else _PUBLISH_BYTES) + held_bytes)
            digests, step_bytes = attempt.base_digests if header.sends_items else b"", DIGEST_BYTES << 16
            for begin in range(0, len(digests), step_bytes):
                await replies.send(
                    PublishResponse(base_digests=digests[begin : begin + step_bytes]).SerializeToString()
                )
            accepted = PublishResponse(after_version=attempt.after_version, warnings=attempt.warnings)
            await replies.send(accepted.SerializeToString())
            chunks = _Chunks(call, attempt.buffer_sizes_bytes)
            await serving.receive(attempt.receive, chunks.read)
            async with serving.converting(call, held_bytes) if header.targets else nullcontext():
                outcome = await serving.work_on(call, partial(attempt.commit, sent_digest=chunks.digest))
        if outcome.version:
            call.details["version"] = outcome.version
            watchers.announce(header.name, "", outcome.version)
    finally:
        await serving.clean_up(attempt.close)
    call.release()
    await serving.look_up(lambda: store.keep_newest(header.name, header.keep, outcome.version))
    await replies.finish(outcome.SerializeToString())


async def _read_header(call: ServerCall) -> PublishHeader:
    serialized = b"".join(await read_header(call, PublishRequest))
    await call.admit_description(len(serialized))
    header = await call.resources.threads.plan(partial(frames.parse, PublishHeader, serialized))
    await call.admit_description(len(serialized), len(header.tensors))
    await call.resources.threads.plan(partial(check_all_fields, header))
    return header


class _Chunks:
    """The data of a publish. Without the sizes of its buffers, it is one buffer of any length."""

    def __init__(self, call: ServerCall, sizes_bytes: list[int] | None) -> None:
        self._call, self._is_sized = call, sizes_bytes is not None
        self._cursor = frames.ChunkCursor([1 << 62] if sizes_bytes is None else sizes_bytes)
        self.digest = ""
        """The end frame's."""

    async def read(self) -> memoryview | None:
        cursor = self._cursor
        while (chunk := frames.peek_chunk(frame := await next_frame(self._call.read))) is None:
            message = frames.parse(PublishRequest, frame)
            if message.HasField("end"):
                cursor.total_bytes = cursor.total_bytes if self._is_sized else cursor.position
                cursor.finish(End(total_bytes=message.end.total_bytes))
                self._call.input_bytes, self.digest = cursor.total_bytes, message.end.digest
                return None
            if message.HasField("chunk"):
                return cursor.accept(message.chunk.buffer, message.chunk.offset_bytes, memoryview(message.chunk.data))
            if not message.HasField("padding"):
                raise out_of_turn(message, "a chunk or the end")
        return cursor.accept(*chunk)
