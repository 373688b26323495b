"""Makes gRPC handlers, which read a request and choose its process. Each service gets its statuses and logs here."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from restride.errors import Error
from restride.remote.protocol import operations
from restride.remote.protocol.frames import HEADER_FIELDS, failure_frame
from restride.remote.protocol.operations import Operation
from restride.remote.protocol.statuses import CUT_MARK, status_text
from restride.v1.exchange_pb2 import ExchangeRequest
from restride_server.rpc import metrics
from restride_server.rpc.admission import NoRoomError
from restride_server.rpc.call import ServerCall
from restride_server.rpc.framing import read_header
from restride_server.rpc.host import LocalHost, NeedsWorkerError
from restride_server.rpc.intake import SMALL_REQUEST_BYTES
from restride_server.rpc.perform import RESULT_COPIES, perform
from restride_server.rpc.processes import relay
from restride_server.rpc.request_size import MOST_DESCRIPTION_BYTES, REQUEST_COPIES, description_bytes
from restride_server.rpc.resources import Resources

# A response this short leaves at once, whether or not the client reads.
_UNWATCHED_BYTES = 64 << 10


def restride_service(resources: Resources) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    for operation in HEADER_FIELDS:
        metrics.expect(operation.name, "stream", "shared_memory")
    handlers = {
        operation.name: _reply_handler(resources, operation.name, partial(_serve_unary, operation))
        for operation in operations.ALL
    }
    return handlers | {"Exchange": stream_handler(resources, "Exchange", _serve_exchange)}


def stream_handler(
    resources: Resources, name: str, work: Callable[[ServerCall], Awaitable[None]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    """For an RPC that writes its own messages."""
    metrics.expect(name, "stream")

    async def handle(_: object, context: Any) -> None:
        call = ServerCall(resources, context, name, "stream")
        error = await call.carry_out(work)
        call.release()
        if error:
            if status_text(error.message).endswith(CUT_MARK):
                with suppress(Error):
                    await call.write(failure_frame(error.message))
            # Unlike abort(), this does not wait behind a write that a stalled client never takes.
            call.set_status(error)

    return grpc.stream_stream_rpc_method_handler(handle)


def _reply_handler(
    resources: Resources, name: str, work: Callable[[ServerCall], Awaitable[bytes]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    """For an RPC that answers with one message, which `work` gives."""
    metrics.expect(name, "unary")

    async def handle(_: object, context: Any) -> bytes:
        call = ServerCall(resources, context, name, "unary")
        reply = await call.carry_out(work)
        if isinstance(reply, Error):
            call.set_status(reply)
            await context.abort(context.code(), context.details(), context.trailing_metadata())
        assert isinstance(reply, bytes)
        if len(reply) <= _UNWATCHED_BYTES:
            call.release()
        else:
            _release_once_sent(call, len(reply))
        return reply

    # On the wire this may be a unary RPC. As a stream, its request is read only when asked for, and under a time limit.
    return grpc.stream_unary_rpc_method_handler(handle)


def _release_once_sent(call: ServerCall, reply_bytes: int) -> None:
    """Keeps the lease until gRPC has sent its copy of the reply, which it does after the handler has returned."""
    call.lease.is_elsewhere = False
    call.resize(2 * reply_bytes)
    task = asyncio.current_task()
    assert task
    watchdog = task.get_loop().call_later(call.resources.settings.stall_seconds, task.cancel)
    task.add_done_callback(lambda _: watchdog.cancel())
    task.add_done_callback(lambda _: call.release())


async def _serve_unary(operation: Operation[Any, Any], call: ServerCall) -> bytes:
    message = await call.read_request()
    size_bytes, described_bytes = len(message), description_bytes(message, operation.request_type.DESCRIPTOR)
    call.check_request_fits(size_bytes)
    if size_bytes > SMALL_REQUEST_BYTES and described_bytes <= MOST_DESCRIPTION_BYTES:
        # Most results are as large as their requests, and asking for that now saves parsing twice.
        need_bytes = size_bytes * (REQUEST_COPIES + RESULT_COPIES)
        await call.admit_job(min(need_bytes, call.resources.budget.limit_bytes))
    reply = await _carry_out(call, operation, [message], described_bytes)
    assert reply is not None
    return reply


async def _serve_exchange(call: ServerCall) -> None:
    parts = await read_header(call, ExchangeRequest)
    await _carry_out(call, None, parts, sum(map(len, parts)))


async def _carry_out(
    call: ServerCall, operation: Operation[Any, Any] | None, parts: Sequence[bytes], described_bytes: int
) -> bytes | None:
    """Performs a request, here or in a worker. A call that must wait holds only its request, and then plans again."""
    in_worker, need_bytes = described_bytes > MOST_DESCRIPTION_BYTES, 0
    request_bytes = sum(map(len, parts))
    while True:
        try:
            if in_worker:
                first_bytes = relay.first_lease_bytes(call.resources.settings, request_bytes, described_bytes)
                need_bytes = max(need_bytes, first_bytes)
            if need_bytes:
                call.hold(request_bytes)
                await call.admit_job(need_bytes)
            if in_worker:
                return await relay.carry_out(call, operation, parts, described_bytes)
            return await perform(LocalHost(call, described_bytes), operation, b"".join(parts))
        except NeedsWorkerError:
            in_worker = True
        except NoRoomError as shortage:
            need_bytes = shortage.size_bytes
