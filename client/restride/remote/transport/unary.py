"""A small call: one message each way, with the data inside."""

from collections.abc import Sequence

import grpc

from restride.remote.protocol.features import check_confirmed
from restride.remote.protocol.frames import parse
from restride.remote.protocol.operations import Request, Response
from restride.remote.transport.call import ClientCall
from restride.remote.transport.channels import Endpoint
from restride.tensors.dtypes import Array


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
        raise call.error_from(failure, endpoint.address) from None
    check_confirmed(rpc, endpoint.address)

    response = parse(operation.response_type, reply)
    tensors = operation.outputs(response)
    results = [tensor.data for tensor in tensors]
    outputs = call.outputs_of([len(result) for result in results])
    for tensor, result, output in zip(tensors, results, outputs, strict=True):
        output.data[:] = result
        tensor.ClearField("data")
    return response, outputs
