"""The unary RPCs: one message each way, with the data inside."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol import frames, operations
from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride_server.rpc import planning
from restride_server.rpc.admission import check_fits, spelled
from restride_server.rpc.host import Cost, Host
from restride_server.rpc.request_size import REQUEST_COPIES
from restride_server.service.job import Job

RESULT_COPIES = 4
"""A result is held by its buffer, by protobuf, as serialized bytes and by gRPC."""
_INLINE_TENSORS = 64


async def answer(host: Host, operation: Operation[Any, Any], message: bytes) -> bytes:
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
