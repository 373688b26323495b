"""The Publish RPC. docs/store-rpc.md specifies it."""

import asyncio
from contextlib import nullcontext
from functools import partial

from restride.remote.protocol import frames
from restride.v1.exchange_pb2 import End
from restride.v1.model_pb2 import PublishHeader, PublishRequest, PublishResponse
from restride_server.rpc.call import ServerCall
from restride_server.rpc.headers import next_frame, out_of_turn, read_header
from restride_server.rpc.models.heartbeats import Replies
from restride_server.rpc.models.serving import Serving, admit_window
from restride_server.rpc.models.watchers import Watchers
from restride_server.rpc.planning import check_all_fields
from restride_server.store.publishing import Publication

# The chunks that are being read, written and gathered into one write, and gRPC's buffer.
_WINDOW_BYTES = 16 << 20
# What a byte of a header, and each tensor in it, take while the data comes.
_HEADER_FACTOR, _TENSOR_BYTES = 4, 3 << 10


async def publish(serving: Serving, watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    header, header_bytes = await _read_header(call)
    publication = serving.store.publication(header)
    try:
        version, plan_bytes = await serving.plan_on(call, publication.begin)
        if version is None:
            await admit_window(
                call, _WINDOW_BYTES + header_bytes * _HEADER_FACTOR + len(header.tensors) * _TENSOR_BYTES
            )
            accepted = PublishResponse(after_version=publication.after_version, warnings=publication.warnings)
            await replies.send(accepted.SerializeToString())
            digest = await _receive(serving, call, publication)
            is_converting = header.targets or publication.is_spooled
            async with serving.converting(call, plan_bytes) if is_converting else nullcontext():
                version = await serving.work_on(lambda session: publication.commit(session, digest))
    finally:
        await serving.clean_up(publication.close)
    call.release()
    watchers.announce(header.name, version)
    await serving.look_up(lambda: serving.store.keep_newest(header.name, header.keep))
    await replies.finish(PublishResponse(version=version).SerializeToString())


async def _read_header(call: ServerCall) -> tuple[PublishHeader, int]:
    serialized = b"".join(await read_header(call, PublishRequest))
    await call.admit_description(len(serialized))
    header = await call.resources.threads.plan(partial(frames.parse, PublishHeader, serialized))
    await call.admit_description(len(serialized), len(header.tensors))
    await call.resources.threads.plan(partial(check_all_fields, header))
    return header, len(serialized)


async def _receive(serving: Serving, call: ServerCall, publication: Publication) -> str:
    """Writes each chunk while the next is read. Returns the end frame's digest."""
    cursor = frames.ChunkCursor(publication.buffer_sizes_bytes)
    reading = asyncio.create_task(next_frame(call.read))
    try:
        while True:
            frame = await reading
            if (chunk := frames.peek_chunk(frame)) is None:
                message = frames.parse(PublishRequest, frame)
                if message.HasField("end"):
                    cursor.finish(End(total_bytes=message.end.total_bytes))
                    call.input_bytes = cursor.total_bytes
                    return message.end.digest
                if not message.HasField("chunk"):
                    raise out_of_turn(message, "a chunk or the end")
                chunk = message.chunk.buffer, message.chunk.offset_bytes, memoryview(message.chunk.data)
            data = cursor.accept(*chunk)
            reading = asyncio.create_task(next_frame(call.read))
            await serving.on_disk(partial(publication.write, data))
    finally:
        if not reading.cancel() and not reading.cancelled():
            reading.exception()
