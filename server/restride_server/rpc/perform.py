"""One attempt at a request, in the server's process or in a worker: in one message each way, or in a stream."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol import frames, operations
from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, Placement, RequestHeader, ResponseHeader
from restride_server.kernel import CopyPlan, allocate
from restride_server.rpc import planning
from restride_server.rpc.admission import check_fits, spelled
from restride_server.rpc.framing import blank_chunk, next_frame, out_of_turn
from restride_server.rpc.host import Cost, Host
from restride_server.rpc.planning import PlannedCall
from restride_server.rpc.request_size import REQUEST_COPIES
from restride_server.rpc.segments import placed_buffers
from restride_server.service.job import Job, copy_job
from restride_server.service.stages import cut_into_stages

RESULT_COPIES = 4
"""A result is held by its buffer, by protobuf, as serialized bytes and by gRPC."""
_INLINE_TENSORS = 64
_STAGE_BYTES = frames.CHUNK_BYTES
# Few enough to cut on the event loop, and to remember.
_FEW_COPIES, _FEW_STAGES = 8, 256
# About what gRPC and Python hold for an open stream, however small its job.
_CALL_BYTES = 48 << 10
_NOTHING = memoryview(b"")
# The budget covers the chunks' bytes. Shorter ones would cost more than those, so they are joined.
_SHORT_BYTES = 16 << 10


async def perform(host: Host, operation: Operation[Any, Any] | None, request: bytes) -> bytes | None:
    """Gives the reply to a unary request. With no operation, the request is the header of an Exchange."""
    if operation:
        return await _answer(host, operation, request)
    await _exchange(host, request)
    return None


async def _answer(host: Host, operation: Operation[Any, Any], message: bytes) -> bytes:
    settings, request = host.settings, frames.parse(operation.request_type, message)
    host.admit_plan(operation, request, planning.tensor_count(operation, request, settings.memory_limit_bytes))
    many = len(operation.inputs(request)) > _INLINE_TENSORS
    data = await host.plan(lambda: planning.take_data(operation, request), inline=not many)
    quick = planning.is_quick(operation, request, len(message) - sum(map(len, data)))
    planned = await host.plan(lambda: planning.plan(operation, request), inline=quick)
    job = planning.with_settings(planned.job, settings) if operation is operations.GET_SERVER_INFO else planned.job
    if quick and not job.output_sizes_bytes:
        return job.response.SerializeToString()

    output_bytes = sum(job.output_sizes_bytes)
    copies_bytes = output_bytes * (RESULT_COPIES - 1)
    cost = Cost.of(planned, messages_bytes=copies_bytes + len(message) * (REQUEST_COPIES - 1))
    check_fits(cost.data_bytes, settings.memory_limit_bytes)
    if output_bytes > settings.message_limit_bytes or cost.data_bytes + copies_bytes > settings.memory_limit_bytes:
        raise InputError(
            Reason.RESPONSE_TOO_LARGE,
            f"a result of {spelled(output_bytes)} is too large for one message, by the server's --message-limit "
            f"of {spelled(settings.message_limit_bytes)} or its --memory-limit. Use the Exchange RPC.",
            "RESOURCE_EXHAUSTED",
        )
    host.admit_job(cost)
    outputs = planning.allocate_outputs(job.output_sizes_bytes)
    await host.run(job, [np.frombuffer(buffer, np.uint8) for buffer in data], outputs)
    return await host.plan(lambda: _serialized(operation, job, outputs), inline=len(outputs) <= _INLINE_TENSORS)


def _serialized(operation: Operation[Any, Any], job: Job[Any], outputs: Sequence[Array]) -> bytes:
    response = operation.response_type()
    response.CopyFrom(job.response)
    for tensor, output in zip(operation.outputs(response), outputs, strict=True):
        tensor.data = output.tobytes()
    return response.SerializeToString()  # type: ignore[no-any-return]


async def _exchange(host: Host, serialized_header: bytes) -> None:
    header = frames.parse(RequestHeader, serialized_header)
    operation, request = planning.request_in(header)
    settings, header_bytes = host.settings, len(serialized_header)
    host.admit_plan(operation, request, planning.tensor_count(operation, request, settings.memory_limit_bytes))
    quick = planning.is_quick(operation, request, header_bytes)
    planned = await host.plan(lambda: planning.plan(operation, request), inline=quick)
    cost = Cost.of(planned, messages_bytes=_CALL_BYTES)
    check_fits(cost.data_bytes, settings.memory_limit_bytes)
    host.admit_job(cost)

    steps = await _steps(host, planned, cost.output_bytes)
    extras = ResponseHeader(chunk_bytes=_best_chunk_bytes(steps, settings.message_limit_bytes))
    if header.accepts_shared_memory and (offer := host.offer_shared_memory()):
        extras.shared_memory.CopyFrom(offer)
    await host.write(_header_frame(operation, planned.job, extras))
    frame = await next_frame(host.read)
    if frame[0] >> 3 == ExchangeRequest.PLACEMENT_FIELD_NUMBER and extras.HasField("shared_memory"):
        await _run_in_place(host, planned, frames.parse(ExchangeRequest, frame).placement)
    else:
        await _run_in_chunks(host, planned, steps, frame)


def _header_frame(operation: Operation[Any, Any], job: Job[Any], extras: ResponseHeader) -> bytes:
    response = frames.nested(frames.HEADER_FIELDS[operation].number, job.response.SerializeToString())
    return frames.nested(ExchangeResponse.HEADER_FIELD_NUMBER, response + extras.SerializeToString())


async def _steps(host: Host, planned: PlannedCall, output_bytes: int) -> Sequence[PlannedCall]:
    """Jobs that take the next inputs and give the next outputs, and together do this one."""
    job = planned.job
    if job.plan is None or output_bytes <= _STAGE_BYTES or not host.is_duplex:
        return [planned]
    arguments = job.plan, tuple(planned.input_sizes_bytes), tuple(job.output_sizes_bytes), job.leaves_gaps
    if sum(map(len, arguments[:3])) <= _FEW_COPIES and output_bytes <= _FEW_STAGES * _STAGE_BYTES:
        return _remembered_stages(*arguments) or [planned]
    return await host.plan(lambda: _stages(*arguments)) or [planned]


def _stages(
    plan: CopyPlan, input_sizes_bytes: Sequence[int], output_sizes_bytes: Sequence[int], gaps: bool
) -> list[PlannedCall]:
    stages = cut_into_stages(plan, input_sizes_bytes, output_sizes_bytes, _STAGE_BYTES)
    steps = {
        stage: PlannedCall(copy_job(ResponseHeader(), [stage.output_bytes], stage.plan, gaps=gaps), [stage.input_bytes])
        for stage in set(stages)
    }
    return [steps[stage] for stage in stages]


_remembered_stages = lru_cache(32)(_stages)


def _best_chunk_bytes(steps: Sequence[PlannedCall], message_limit_bytes: int) -> int:
    """The size of chunk to ask the client for. One that is exactly a stage is read where it lies."""
    most_bytes = min(frames.MOST_CHUNK_BYTES, message_limit_bytes - 64)
    sizes_bytes = {sum(step.input_sizes_bytes) for step in steps[:-1] or steps}
    if len(sizes_bytes) == 1 and frames.CHUNK_BYTES // 4 <= min(sizes_bytes) <= most_bytes:
        return min(sizes_bytes)
    return min(frames.CHUNK_BYTES, most_bytes)


async def _run_in_chunks(host: Host, planned: PlannedCall, steps: Sequence[PlannedCall], first_frame: bytes) -> None:
    cursor = frames.ChunkCursor(planned.job.output_sizes_bytes)
    with closing(_Inbox(host, planned.input_sizes_bytes, first_frame)) as inbox:
        for job, sizes_bytes in steps:
            block = await inbox.take(sum(sizes_bytes))
            inputs = [block[begin:end] for begin, end in pairwise([0, *accumulate(sizes_bytes)])]
            outputs, replies = _outputs_and_frames(job.output_sizes_bytes, cursor)
            await host.run(job, inputs, outputs)
            del block, inputs
            for frame in replies:
                await host.write(frame)
        await inbox.finish()
    await host.write(frames.end_frame(cursor.position))


def _outputs_and_frames(sizes_bytes: Sequence[int], cursor: frames.ChunkCursor) -> tuple[list[Array], Iterable[bytes]]:
    """Memory for a step's results, and the frames to send once it is filled. If it can, it lies in its frame."""
    if len(sizes_bytes) == 1 and 0 < sizes_bytes[0] <= frames.MOST_CHUNK_BYTES:
        frame, memory = blank_chunk(cursor, sizes_bytes[0])
        return [memory], [frame]
    outputs = planning.allocate_outputs(sizes_bytes)
    return outputs, cursor.frames(output.data for output in outputs)


async def _run_in_place(host: Host, planned: PlannedCall, placement: Placement) -> None:
    job, input_sizes_bytes = planned
    buffers = placed_buffers(placement, [*input_sizes_bytes, *job.output_sizes_bytes], host.segment)
    message = frames.parse(ExchangeRequest, await next_frame(host.read))
    if not message.HasField("end"):
        raise out_of_turn(message, "the end")
    frames.ChunkCursor(()).finish(message.end)
    await host.run(job, buffers[: len(input_sizes_bytes)], buffers[len(input_sizes_bytes) :])
    await host.write(frames.end_frame(0))


class _Inbox:
    """A stream's input. It reads on while results wait, so a client may send everything before it reads anything."""

    def __init__(self, host: Host, sizes_bytes: Sequence[int], first_frame: bytes) -> None:
        self._host = host
        self._cursor = frames.ChunkCursor(sizes_bytes)
        self._chunks: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self._joined = bytearray()
        self._rest = _NOTHING
        self._reader = asyncio.create_task(self._read(first_frame))

    async def _read(self, frame: bytes | None) -> None:
        try:
            while frame is not None:
                content = frames.chunk_or_message(ExchangeRequest, frame)
                if not isinstance(content, tuple):
                    if content.HasField("end"):
                        return self._cursor.finish(content.end)
                    raise out_of_turn(content, "a chunk or the end")
                if data := self._cursor.accept(*content):
                    self._keep(data)
                frame = await self._host.read()
            raise frames.cut_short()
        finally:
            if self._chunks.empty():
                self._chunks.put_nowait(None)

    def _keep(self, data: memoryview) -> None:
        if self._joined or len(data) < _SHORT_BYTES:
            self._joined += data
            if len(self._joined) < _SHORT_BYTES and self._cursor.position < self._cursor.total_bytes:
                return
            data, self._joined = memoryview(self._joined), bytearray()
        self._chunks.put_nowait(data)

    async def _next(self) -> memoryview:
        if self._reader.done():
            self._reader.result()
        chunk = await self._chunks.get()
        if chunk is None:
            await self._reader
        assert chunk is not None, "the reader ends without an error only after the last byte"
        return chunk

    async def take(self, size_bytes: int) -> Array:
        """The next bytes. They are copied only if they span chunks."""
        if size_bytes and not self._rest:
            self._rest = await self._next()
        if size_bytes <= len(self._rest):
            taken, self._rest = self._rest[:size_bytes], self._rest[size_bytes:] or _NOTHING
            return np.frombuffer(taken, np.uint8)
        block = allocate(size_bytes)
        room = block.data
        while len(room) > len(self._rest):
            room[: len(self._rest)] = self._rest
            room, self._rest = room[len(self._rest) :], await self._next()
        room[:], self._rest = self._rest[: len(room)], self._rest[len(room) :] or _NOTHING
        return block

    async def finish(self) -> None:
        """Waits for the end frame."""
        await self._reader

    def close(self) -> None:
        if not self._reader.cancel() and not self._reader.cancelled():
            self._reader.exception()
        self._rest = _NOTHING
        while not self._chunks.empty():
            self._chunks.get_nowait()
