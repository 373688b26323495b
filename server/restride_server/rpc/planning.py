"""From a request as it came over the wire to a checked job. Nothing here needs a connection."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from restride import limits
from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.features import too_old
from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import RequestHeader
from restride.v1.service_pb2 import GetServerInfoResponse
from restride_server.kernel import allocate
from restride_server.rpc.request_size import check_tensors_fit
from restride_server.rpc.settings import Settings
from restride_server.service.handlers import plan_job
from restride_server.service.job import Job

_BY_FIELD = {field.name: operation for operation, field in frames.HEADER_FIELDS.items()}
_QUICK_BYTES = 2048
_ALIGNMENT_BYTES = 64
# These are data that other programs and later versions write, and that the server passes on.
_OPEN_MESSAGES = {"restride.v1.DeviceOption", "restride.v1.Manifest"}


class PlannedCall(NamedTuple):
    job: Job[Any]
    input_sizes_bytes: Sequence[int]


def is_quick(operation: Operation[Any, Any], request: Any, request_bytes: int) -> bool:
    """Whether the event loop may plan this itself."""
    return request_bytes <= _QUICK_BYTES and not operation.slow_to_plan(request)


def tensor_count(operation: Operation[Any, Any], request: Any, memory_limit_bytes: int) -> int:
    """How many tensors the request's plan will have. A plan that plainly cannot fit is refused before it is made."""
    count = operation.tensor_count(request)
    check_tensors_fit(count, memory_limit_bytes)
    return count


def take_data(operation: Operation[Any, Any], request: Any) -> list[bytes]:
    """Takes the data out of a unary request, and leaves each buffer's size in its place."""
    tensors = operation.inputs(request)
    limits.TENSORS.check(len(tensors))
    buffers = [tensor.data for tensor in tensors]
    for index, (tensor, buffer) in enumerate(zip(tensors, buffers, strict=True)):
        if tensor.size_bytes not in (0, len(buffer)):
            raise InputError(
                Reason.DATA_SIZE_MISMATCH,
                f"tensor {index} has {len(buffer)} bytes of data, but its size_bytes is {tensor.size_bytes}.",
            )
        if buffer:
            tensor.ClearField("data")
            tensor.size_bytes = len(buffer)
    return buffers


def request_in(header: RequestHeader) -> tuple[Operation[Any, Any], Any]:
    _check_own_fields(header)
    name = header.WhichOneof("request")
    if name is None:
        raise frames.malformed("the header names no operation.")
    return _BY_FIELD[name], getattr(header, name)


def plan(operation: Operation[Any, Any], request: Any) -> PlannedCall:
    """Plans a request that has sizes and no data."""
    tensors = operation.inputs(request)
    limits.TENSORS.check(len(tensors))
    for index, tensor in enumerate(tensors):
        if tensor.data:
            raise frames.malformed(f"tensor {index} has data in the header. Set size_bytes, and send it in chunks.")
        if tensor.size_bytes < 0:
            raise InputError(Reason.DATA_SIZE_MISMATCH, f"tensor {index} has a size_bytes of {tensor.size_bytes}.")
    check_all_fields(request)
    sizes_bytes = [tensor.size_bytes for tensor in tensors]
    return PlannedCall(plan_job(operation, request), sizes_bytes)


def with_settings(job: Job[GetServerInfoResponse], settings: Settings) -> Job[GetServerInfoResponse]:
    response = GetServerInfoResponse()
    response.CopyFrom(job.response)
    response.memory_limit_bytes = settings.memory_limit_bytes
    response.limits.update(message_bytes=settings.message_limit_bytes, queued_calls=settings.queue_limit)
    return replace(job, response=response)


def allocate_outputs(sizes_bytes: Sequence[int]) -> list[Array]:
    """Allocates them in one block, which goes back to the system whole."""
    block = allocate(sum(sizes_bytes) + _ALIGNMENT_BYTES * len(sizes_bytes), _ALIGNMENT_BYTES)
    outputs, begin = [], 0
    for size_bytes in sizes_bytes:
        outputs.append(block[begin : begin + size_bytes])
        begin += size_bytes + -size_bytes % _ALIGNMENT_BYTES
    return outputs


def _check_own_fields(message: Message) -> None:
    """Refuses a field that this server does not know. It looks no deeper than the message itself."""
    if len(unknown := UnknownFieldSet(message)):
        field = f"field {unknown[0].field_number} of {message.DESCRIPTOR.full_name}"
        raise too_old("the server", f"it does not know {field}")


def check_all_fields(message: Message) -> None:
    if message.DESCRIPTOR.full_name in _OPEN_MESSAGES or not _has_unknown_fields(message):
        return
    _check_own_fields(message)
    for field, value in message.ListFields():
        for inner in _as_many(value) if field.message_type else ():
            if isinstance(inner, Message):
                check_all_fields(inner)


def _has_unknown_fields(message: Message) -> bool:
    """Whether it has any, at any depth. The protobuf runtime finds this out far faster than a walk in Python."""
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def _as_many(value: Any) -> Iterable[object]:
    if isinstance(value, Message):
        return [value]
    return value.values() if isinstance(value, Mapping) else value
