"""What a request will cost, told without parsing it: its data is only copied, but its description grows many times."""

from google.protobuf.descriptor import Descriptor

from restride import limits
from restride.v1.exchange_pb2 import Chunk, HeaderPart
from restride.v1.tensor_pb2 import Tensor
from restride.varint import read_varint
from restride_server.rpc.admission import check_fits

REQUEST_COPIES = 3
"""A request's data is held as serialized bytes, by protobuf and by its buffer."""
MOST_DESCRIPTION_BYTES = 256 << 10
"""A longer description takes too long to parse on the event loop."""
MOST_TENSORS = 4096
"""More take too long to plan in the server's own process."""

_DESCRIPTION_FACTOR, _TENSOR_BYTES = 32, 2048
# What each tensor, strided piece and byte of description takes, from a stored manifest to the batches of a conversion.
_FORM_TENSOR_BYTES, _FORM_PIECE_BYTES, _FORM_FACTOR = 8 << 10, 512, 8
# A shorter request is taken to be all description.
_SCANNED_BYTES = 2048
_DATA = {message.DESCRIPTOR.fields_by_name["data"] for message in (Tensor, Chunk, HeaderPart)}
_MOST_FIELDS = 2048
# Looking for data inside a shorter field is not worth the time.
_SHORT_BYTES = 1024
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


def plan_bytes(description_bytes: int, tensor_count: int = 0) -> int:
    """About what a description takes once it is parsed and planned."""
    return max(description_bytes * _DESCRIPTION_FACTOR, tensor_count * _TENSOR_BYTES)


def form_bytes(tensor_count: int, piece_count: int, description_bytes: int) -> int:
    """About what the store holds to build a form, apart from its data."""
    return max(tensor_count * _FORM_TENSOR_BYTES + piece_count * _FORM_PIECE_BYTES, description_bytes * _FORM_FACTOR)


def check_tensors_fit(count: int, memory_limit_bytes: int) -> None:
    """Refuses a plan that plainly cannot fit, before it is made."""
    limits.TENSORS.check(count)
    check_fits(count * _TENSOR_BYTES // 2, memory_limit_bytes, f"the plan of {count} tensors needs at least")


def description_bytes(message: bytes, descriptor: Descriptor) -> int:
    """The length of a message apart from its fields of plain data. It errs upwards, and takes a bounded time."""
    if len(message) <= _SCANNED_BYTES:
        return len(message)
    found_bytes, pending = len(message), [(descriptor, 0, len(message))]
    try:
        for _ in range(_MOST_FIELDS):
            if not pending:
                break
            descriptor, at, end = pending.pop()
            key, at = read_varint(message, at)
            if key & 7 == _DELIMITED:
                size_bytes, at = read_varint(message, at)
            elif key & 7 == _VARINT:
                size_bytes, at = 0, read_varint(message, at)[1]
            else:
                size_bytes = {_FIXED_64: 8, _FIXED_32: 4}[key & 7]
            if at + size_bytes > end:
                return len(message)
            if at + size_bytes < end:
                pending.append((descriptor, at + size_bytes, end))
            field = descriptor.fields_by_number.get(key >> 3)
            if field in _DATA:
                found_bytes -= size_bytes
            elif field and field.message_type and size_bytes > _SHORT_BYTES:
                pending.append((field.message_type, at, at + size_bytes))
    except (LookupError, ValueError, OverflowError):
        return len(message)
    return found_bytes
