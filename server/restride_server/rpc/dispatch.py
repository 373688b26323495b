"""Reads a call's request, decides which process carries it out, and starts it again whenever it has had to wait."""

from collections.abc import Sequence
from typing import Any

from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol.operations import Operation
from restride.v1.exchange_pb2 import ExchangeRequest
from restride_server.rpc.admission import NoRoomError
from restride_server.rpc.call import ServerCall
from restride_server.rpc.headers import read_header
from restride_server.rpc.intake import SMALL_REQUEST_BYTES
from restride_server.rpc.local_host import LocalHost, NeedsWorkerError
from restride_server.rpc.perform import RESULT_COPIES, perform
from restride_server.rpc.processes import relay
from restride_server.rpc.request_size import MOST_DESCRIPTION_BYTES, REQUEST_COPIES, description_bytes


async def serve_unary(operation: Operation[Any, Any], call: ServerCall) -> bytes:
    message = await call.read_request()
    if message is None:
        raise InputError(Reason.MALFORMED_MESSAGE, "the call has no request message.")
    size_bytes, described_bytes = len(message), description_bytes(message, operation.request_type.DESCRIPTOR)
    call.check_request_fits(size_bytes)
    if size_bytes > SMALL_REQUEST_BYTES and described_bytes <= MOST_DESCRIPTION_BYTES:
        # Most results are as large as their requests, and asking for that now saves parsing twice.
        need_bytes = size_bytes * (REQUEST_COPIES + RESULT_COPIES)
        await call.admit_job(min(need_bytes, call.resources.budget.limit_bytes))
    reply = await _carry_out(call, operation, [message], described_bytes)
    assert reply is not None
    return reply


async def serve_exchange(call: ServerCall) -> None:
    parts = await read_header(call, ExchangeRequest)
    await _carry_out(call, None, parts, sum(map(len, parts)))


async def _carry_out(
    call: ServerCall, operation: Operation[Any, Any] | None, parts: Sequence[bytes], described_bytes: int
) -> bytes | None:
    """A call that must wait holds only its request meanwhile. It plans again when its turn has come."""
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
