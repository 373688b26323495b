"""Calls a server as a program in another language would: with the generated stubs, and nothing of the SDK."""

import queue
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from restride.v1.exchange_pb2 import Chunk, End, ExchangeRequest, RequestHeader
from restride.v1.layout_pb2 import ConvertLayoutRequest
from restride.v1.service_pb2_grpc import RestrideServiceStub
from restride.v1.tensor_pb2 import DATA_TYPE_UINT8, NamedTensor, Tensor

MIB = 1 << 20


def channel_to(server, *options):
    own = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
    ]
    return grpc.insecure_channel(server.address, [*own, *options])


@contextmanager
def stub_of(server, *options):
    with channel_to(server, *options) as channel:
        yield RestrideServiceStub(channel)


def noise(*shape):
    count = int(np.prod(shape))
    return np.random.default_rng(count).bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(shape)


def channels_last(array):
    return array.transpose(0, 2, 3, 1)


def to_channels_last(shape, data=None, **fields):
    """Without data, the request is fit for a header."""
    size = {"size_bytes": int(np.prod(shape))} if data is None else {"data": bytes(data)}
    tensor = Tensor(dtype=DATA_TYPE_UINT8, shape=shape, layout="NCHW", **size | fields)
    return ConvertLayoutRequest(tensor=tensor, target_layout="NHWC")


def tensor_of(array):
    return Tensor(dtype=f"DATA_TYPE_{array.dtype.name.upper()}", shape=array.shape, data=array.tobytes())


def named_tensors(arrays):
    return [NamedTensor(name=name, tensor=tensor_of(array)) for name, array in arrays.items()]


def header(shape, **fields):
    return ExchangeRequest(header=RequestHeader(convert_layout=to_channels_last(shape), **fields))


def chunk(data, buffer=0, offset_bytes=0):
    return ExchangeRequest(chunk=Chunk(buffer=buffer, offset_bytes=offset_bytes, data=bytes(data)))


def chunks(array, chunk_bytes=MIB):
    data = array.tobytes()
    return [chunk(data[at : at + chunk_bytes], 0, at) for at in range(0, len(data), chunk_bytes)]


def end(total_bytes):
    return ExchangeRequest(end=End(total_bytes=total_bytes))


def data_of(replies):
    """The bytes of a complete answer, after its header."""
    *body, last = (reply for reply in replies if not reply.HasField("header"))
    data = b"".join(reply.chunk.data for reply in body)
    assert last.HasField("end")
    assert last.end.total_bytes == len(data)
    return data


@contextmanager
def open_exchange(stub, *first_frames, **options):
    """An Exchange that stays open: the call, and a function that sends a frame, or with None closes the input."""
    outbox = queue.SimpleQueue()
    for frame in first_frames:
        outbox.put(frame)
    call = stub.Exchange(iter(outbox.get, None), **options)
    try:
        yield call, outbox.put
    finally:
        call.cancel()
        outbox.put(None)


def failure_of(call):
    """The status, the reason and the message with which a call fails."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    failure = caught.value
    return failure.code().name, dict(failure.trailing_metadata()).get("restride-reason"), failure.details()
