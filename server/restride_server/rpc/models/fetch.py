"""The Fetch RPC. docs/store-rpc.md specifies it."""

import asyncio
import os
from functools import partial

from restride import arguments
from restride.remote.protocol import frames
from restride.v1.model_pb2 import FetchRequest, FetchResponse
from restride.v1.pack_pb2 import PackOptions
from restride_server.kernel import blank_bytes
from restride_server.rpc.call import ServerCall
from restride_server.rpc.models.heartbeats import Replies, read_request
from restride_server.rpc.models.serving import Serving, admit_window
from restride_server.store.cache import Entry
from restride_server.store.catalog import Version
from restride_server.store.forms import CachedForm, request_key

# The chunk that is being read, the one that is being sent, and gRPC's copy.
_WINDOW_BYTES = 4 * frames.CHUNK_BYTES
_HEADER_COPIES = 6


async def fetch(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request, store = await read_request(call, FetchRequest), serving.store

    def look_up() -> tuple[Version, PackOptions, CachedForm | None]:
        version, options = store.resolve(request)
        return version, options, None if request.dry_run else store.forms.cached(version, options)

    version, options, form = await serving.look_up(look_up)
    if request.dry_run:
        call.release()
        async with serving.turn(request_key(version, options)), serving.converting(call):
            header, _ = await serving.plan_on(
                call, partial(store.forms.planned_header, version=version, options=options)
            )
        await replies.send(FetchResponse(header=header).SerializeToString())
        return await replies.finish(frames.end_frame(0))

    form = form or await _converted(serving, call, version, options)
    with form.entry.file as file:
        status = os.fstat(file.fileno())
        begin, end = _range(request, status.st_size)
        await admit_window(call, _WINDOW_BYTES * (begin < end) + _HEADER_COPIES * len(form.description))
        describe = partial(store.forms.header, form, version, options, request)
        header = await serving.look_up(describe) if request.with_files else describe()
        if request.accepts_mapping and call.resources.settings.shared_memory:
            header.cached.folder, header.cached.name = os.fsencode(store.cache.folder), form.entry.name
            header.cached.inode, header.cached.modified_ns = status.st_ino, status.st_mtime_ns
        await replies.send(frames.nested(FetchResponse.HEADER_FIELD_NUMBER, header.SerializeToString()))
        del header
        await _send_range(serving, replies, form.entry, begin, end)
    call.output_bytes = end - begin
    return await replies.finish(frames.end_frame(end - begin))


async def _converted(serving: Serving, call: ServerCall, version: Version, options: PackOptions) -> CachedForm:
    """A conversion goes on if its call ends, so a reader whose deadline was too short finds the form next time."""
    forms = serving.store.forms
    call.release()
    async with serving.turn(request_key(version, options)):
        if form := await serving.on_disk(lambda: forms.cached(version, options)):
            return form
        async with serving.converting(call):
            obtain = partial(forms.obtain, version=version, options=options)
            return (await serving.plan_on(call, obtain, outlives_call=True))[0]


def _range(request: FetchRequest, size_bytes: int) -> tuple[int, int]:
    if not 0 <= request.offset_bytes <= size_bytes:
        raise arguments.wrong_type("offset_bytes", request.offset_bytes, f"from 0 to the file's size, {size_bytes}")
    if request.length_bytes < 0:
        raise arguments.wrong_type("length_bytes", request.length_bytes, "0 or more")
    length_bytes = request.length_bytes if request.HasField("length_bytes") else size_bytes
    return request.offset_bytes, min(request.offset_bytes + length_bytes, size_bytes)


async def _send_range(serving: Serving, replies: Replies, entry: Entry, begin: int, end: int) -> None:
    """Reads each chunk straight into its frame, while the one before it is sent."""
    cursor = frames.ChunkCursor([end])
    cursor.position = begin

    def read(offset_bytes: int) -> bytes:
        size_bytes = min(frames.CHUNK_BYTES, end - offset_bytes)
        head = cursor.head(size_bytes)
        frame, memory = blank_bytes(len(head) + size_bytes)
        memory.data[: len(head)] = head
        with serving.store.cache.errors():
            if os.preadv(entry.file.fileno(), [memory.data[len(head) :]], offset_bytes) != size_bytes:
                raise OSError(f"{entry.name} was cut short while it was being read")
        return frame

    sending: asyncio.Task[None] | None = None
    try:
        for offset_bytes in range(begin, end, frames.CHUNK_BYTES):
            frame = await serving.on_disk(partial(read, offset_bytes))
            if sending:
                await sending
            sending = asyncio.create_task(replies.send(frame))
    finally:
        if sending:
            await sending
