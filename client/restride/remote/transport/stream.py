"""A call of any size, over Exchange. Its bytes go in chunks, or through shared memory."""

import queue
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from restride.errors import InputError
from restride.remote.protocol import frames
from restride.remote.protocol.features import check_confirmed
from restride.remote.protocol.frames import CHUNK_BYTES, HEADER_FIELDS, ChunkCursor
from restride.remote.protocol.operations import Request, Response
from restride.remote.transport.call import ClientCall, replies_of, unexpected_response
from restride.remote.transport.channels import Endpoint
from restride.remote.transport.shared_memory import SharedMemory
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, RequestHeader

_ACCEPTS_SHARED_MEMORY = RequestHeader(accepts_shared_memory=True).SerializeToString()
_IDLE_SECONDS = 1.0


def call_exchange(
    endpoint: Endpoint, call: ClientCall[Request, Response], shared: SharedMemory | None
) -> tuple[Response, Sequence[Array]]:
    rest: queue.SimpleQueue[Iterable[bytes]] = queue.SimpleQueue()
    request = frames.nested(HEADER_FIELDS[call.operation].number, call.request.SerializeToString())
    opening = frames.header_frames(ExchangeRequest, request + _ACCEPTS_SHARED_MEMORY if shared else request)
    first = next(opening)
    requests = chain([first], opening, _once_ready(rest))
    stream = endpoint.exchange(requests, call.seconds_left(), call.metadata_with(first))
    with ExitStack() as stack:
        stack.callback(rest.put, ())
        stack.callback(stream.cancel)
        if call.cancellation:
            stack.enter_context(call.cancellation.stopping(stream.cancel))
        replies = _replies(stream, endpoint, call)

        # No data goes before the server's header has come, so a job costs the server nothing while it queues.
        header = frames.parse(ExchangeResponse, next(replies)).header
        check_confirmed(stream, endpoint.address)
        name = HEADER_FIELDS[call.operation].name
        if header.WhichOneof("response") != name:
            raise unexpected_response(f"it does not begin with the header of {call.operation.name}")
        response: Response = getattr(header, name)
        outputs = call.outputs_of([tensor.size_bytes for tensor in call.operation.outputs(response)])

        placement = shared and stack.enter_context(shared.placing(header.shared_memory, call.inputs, outputs))
        if placement:
            # After a failure, leaving `placing` waits for the server to stop, so the server must hear of it first.
            stack.callback(stream.cancel)
            rest.put([ExchangeRequest(placement=placement).SerializeToString(), frames.end_frame(0)])
        else:
            rest.put(_data_frames(call.inputs, header.chunk_bytes or CHUNK_BYTES))
        _receive(replies, () if placement else outputs)
        # Leaving before the status has come would count at the server as a cancellation.
        stream.code()
    return response, outputs


def _once_ready(rest: "queue.SimpleQueue[Iterable[bytes]]") -> Iterator[bytes]:
    """The frames that are put in `rest`, and empty ones until then.

    A proxy written in Go reports that its server has died only once the client sends more.
    """
    while True:
        try:
            ready = rest.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            yield b""
        else:
            yield from ready
            return


def _data_frames(inputs: Sequence[Array], chunk_bytes: int) -> Iterator[bytes]:
    cursor = ChunkCursor(map(len, inputs))
    yield from cursor.frames((buffer.data for buffer in inputs), chunk_bytes)
    yield frames.end_frame(cursor.total_bytes)


def _replies(stream: Any, endpoint: Endpoint, call: ClientCall[Any, Any]) -> Iterator[bytes]:
    """The server's frames. Asking for one more than there are is an error."""
    yield from replies_of(stream, endpoint.address, call.cancellation)
    raise frames.cut_short()


def _receive(replies: Iterator[bytes], outputs: Sequence[Array]) -> None:
    """Writes the chunks straight into the outputs, up to the end frame."""
    cursor = ChunkCursor(map(len, outputs))
    unfilled, room = iter(outputs), memoryview(b"")
    for frame in replies:
        try:
            content = frames.chunk_or_message(ExchangeResponse, frame)
            if not isinstance(content, tuple):
                if content.HasField("end"):
                    return cursor.finish(content.end)
                continue
            data = cursor.accept(*content)
        except InputError as error:
            raise unexpected_response(error.message.rstrip(".")) from None
        while len(data) > len(room):
            if room:
                room[:] = data[: len(room)]
            data, room = data[len(room) :], next(unfilled).data
        if data:
            room[: len(data)] = data
            room = room[len(data) :]
    return None
