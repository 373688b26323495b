"""One remote call, and its simplest way to go: one message each way, with the data inside."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import grpc
import numpy as np

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, out_of_memory
from restride.reasons import Reason
from restride.remote.protocol.features import check_confirmed
from restride.remote.protocol.frames import REQUEST_BYTES_KEY, parse
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.protocol.statuses import error_from
from restride.remote.transport.channels import Endpoint
from restride.tensors.dtypes import Array
from restride.tensors.views import aligned
from restride.v1.exchange_pb2 import ExchangeResponse


@dataclass(slots=True)
class ClientCall(Generic[Request, Response]):
    operation: Operation[Request, Response]
    request: Request
    inputs: Sequence[Array]
    """1-D uint8 arrays, as are the outputs."""
    outputs: Sequence[Array] | None
    alignment_bytes: int
    cancellation: Cancellation | None
    metadata: tuple[tuple[str, str], ...]
    deadline: float | None
    """On the clock of `time.monotonic`."""

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def metadata_with(self, first_message: bytes) -> tuple[tuple[str, str], ...]:
        return *self.metadata, (REQUEST_BYTES_KEY, str(len(first_message)))

    def outputs_of(self, sizes_bytes: Sequence[int]) -> Sequence[Array]:
        """Where the results go, once the server has said how large they are."""
        if self.outputs is None:
            return [aligned_empty(size_bytes, self.alignment_bytes) for size_bytes in sizes_bytes]
        if [len(output) for output in self.outputs] != list(sizes_bytes):
            raise unexpected_response("its buffers differ in size from those that were asked for")
        return self.outputs


def replies_of(stream: Any, address: str, cancellation: Cancellation | None) -> Iterator[bytes]:
    """A stream's frames. Its failure is raised as an `Error`, with the whole message if a frame had that."""
    whole_message = None
    try:
        for frame in stream:
            if frame and frame[0] >> 3 == ExchangeResponse.FAILURE_MESSAGE_FIELD_NUMBER:
                whole_message = parse(ExchangeResponse, frame).failure_message
            else:
                yield frame
    except grpc.RpcError as failure:
        if cancellation:
            cancellation.check()
        raise _error_of(failure, address, whole_message) from None


def _error_of(failure: grpc.RpcError, address: str, whole_message: str | None = None) -> Error:
    error = error_from(failure, address, whole_message)
    # An old server refuses a request that it has misread, and the cause that it gives would mislead.
    if isinstance(error, InputError) and error.reason != Reason.INVALID_TLS:
        try:
            check_confirmed(failure, address)
        except Error as too_old:
            return too_old
    return error


def unexpected_response(complaint: str) -> Error:
    return Error(Reason.UNEXPECTED_RESPONSE, f"the server's answer cannot be used: {complaint}.", "DATA_LOSS")


def aligned_empty(size_bytes: int, alignment_bytes: int) -> Array:
    try:
        block = np.empty(size_bytes + alignment_bytes, np.uint8)
    except MemoryError:
        raise out_of_memory(size_bytes, "a result") from None
    return aligned(block, size_bytes, alignment_bytes)


def call_unary(endpoint: Endpoint, call: ClientCall[Request, Response]) -> tuple[Response, Sequence[Array]]:
    operation, request = call.operation, call.request
    if call.inputs:
        request = operation.request_type()
        request.CopyFrom(call.request)
        for tensor, buffer in zip(operation.inputs(request), call.inputs, strict=True):
            tensor.data = buffer.tobytes()
    method, message = endpoint.unary[operation], request.SerializeToString()
    try:
        if call.cancellation is None:
            reply, rpc = method.with_call(message, call.seconds_left(), call.metadata_with(message))
        else:
            rpc = method.future(message, call.seconds_left(), call.metadata_with(message))
            try:
                with call.cancellation.stopping(rpc.cancel):
                    rpc.exception()
            except grpc.FutureCancelledError:
                call.cancellation.check()
            finally:
                rpc.cancel()
            reply = rpc.result()
    except grpc.RpcError as failure:
        raise _error_of(failure, endpoint.address) from None
    check_confirmed(rpc, endpoint.address)

    response = parse(operation.response_type, reply)
    tensors = operation.outputs(response)
    results = [tensor.data for tensor in tensors]
    outputs = call.outputs_of([len(result) for result in results])
    for tensor, result, output in zip(tensors, results, outputs, strict=True):
        output.data[:] = result
        tensor.ClearField("data")
    return response, outputs
