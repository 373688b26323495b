"""Makes gRPC handlers of functions that take a call. Every service gets its statuses, logs and metrics here."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from restride.errors import Error
from restride.remote.protocol import operations
from restride.remote.protocol.frames import HEADER_FIELDS
from restride.remote.protocol.statuses import CUT_MARK, status_text
from restride.v1.exchange_pb2 import ExchangeResponse
from restride_server.rpc import dispatch, metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.resources import Resources

# A response this short leaves at once, whether or not the client reads.
_UNWATCHED_BYTES = 64 << 10


def restride_service(resources: Resources) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    for operation in HEADER_FIELDS:
        metrics.expect(operation.name, "stream", "shared_memory")
    handlers = {
        operation.name: reply_handler(resources, operation.name, partial(dispatch.serve_unary, operation))
        for operation in operations.ALL
    }
    return handlers | {"Exchange": stream_handler(resources, "Exchange", dispatch.serve_exchange, _failure_frame)}


def _failure_frame(message: str) -> bytes:
    return ExchangeResponse(failure_message=message).SerializeToString()


def stream_handler(
    resources: Resources,
    name: str,
    work: Callable[[ServerCall], Awaitable[None]],
    failure_frame: Callable[[str], bytes] | None = None,
) -> "grpc.RpcMethodHandler[Any, Any]":
    """For an RPC that writes its own messages. `failure_frame` carries a message that is too long for a status."""
    metrics.expect(name, "stream")

    async def handle(_: object, context: Any) -> None:
        call = ServerCall(resources, context, name, "stream")
        error = await call.carry_out(work)
        call.release()
        if error:
            if failure_frame and status_text(error.message).endswith(CUT_MARK):
                with suppress(Error):
                    await call.write(failure_frame(error.message))
            # Unlike abort(), this does not wait behind a write that a stalled client never takes.
            call.set_status(error)

    return grpc.stream_stream_rpc_method_handler(handle)


def reply_handler(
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
    """gRPC sends its own copy of the reply from the handler's task, after the handler has returned."""
    call.lease.is_elsewhere = False
    call.resize(2 * reply_bytes)
    task = asyncio.current_task()
    assert task
    watchdog = task.get_loop().call_later(call.resources.settings.stall_seconds, task.cancel)
    task.add_done_callback(lambda _: watchdog.cancel())
    task.add_done_callback(lambda _: call.release())
