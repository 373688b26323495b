import threading

import pytest

from restride import limits
from restride.v1.exchange_pb2 import ExchangeRequest, HeaderPart, Placement, RequestHeader
from restride.v1.layout_pb2 import RelayoutRequest
from restride.v1.pack_pb2 import PackFlatRequest
from restride.v1.tensor_pb2 import DATA_TYPE_UINT8, Tensor
from tests.rpc.wire import (
    MIB,
    channels_last,
    chunk,
    chunks,
    data_of,
    end,
    failure_of,
    header,
    noise,
    open_exchange,
    stub_of,
    to_channels_last,
)

SMALL = (1, 2, 1, 2)


@pytest.mark.parametrize("shape", [(7, 3, 500, 500), (1, 5, 1000, 1000), (3000, 3, 20, 20)])
@pytest.mark.parametrize("chunk_bytes", [70_001, 3 * MIB])
def test_chunks_may_have_any_length(stub, shape, chunk_bytes):
    array = noise(*shape)
    replies = list(stub.Exchange(iter([header(shape), *chunks(array, chunk_bytes), end(array.size)])))
    assert list(replies[0].header.convert_layout.tensor.shape) == list(channels_last(array).shape)
    assert data_of(replies) == channels_last(array).tobytes()
    assert max(reply.ByteSize() for reply in replies) < 4 * MIB, "more than a default client accepts"


def test_results_come_while_the_input_is_still_being_sent(stub):
    array = noise(8, 4, 512, 512)
    with open_exchange(stub, header(array.shape), *chunks(array)[:4], timeout=20) as (call, _):
        next(call)
        data = next(call).chunk.data
    assert data == channels_last(array).tobytes()[: len(data)] != b""


@pytest.mark.parametrize(("images", "chunk_bytes"), [(24, MIB), (12, 1000)])
def test_a_client_may_send_everything_before_it_reads(server, images, chunk_bytes):
    array, sent = noise(images, 4, 512, 512), threading.Event()

    def frames():
        yield from (header(array.shape), *chunks(array, chunk_bytes), end(array.size))
        sent.set()

    with stub_of(server, ("grpc.http2.bdp_probe", 0)) as stub:
        call = stub.Exchange(frames())
        assert sent.wait(20)
        assert data_of(call) == channels_last(array).tobytes()


@pytest.mark.parametrize(
    "body",
    [
        [chunk(b"abcde")],
        [chunk(b"ab", 0), chunk(b"", 1), chunk(b"cde", 2)],
        [chunk(b"a"), chunk(b"bc", 0, 1), chunk(b"de", 2, 1)],
        [chunk(b"a"), chunk(b"b"), chunk(b"c", 2), chunk(b"de", 2)],
    ],
    ids=["shared", "one each", "across", "no offsets"],
)
def test_buffers_may_share_a_chunk_or_not(stub, body):
    parts = [Tensor(dtype=DATA_TYPE_UINT8, shape=[size], size_bytes=size) for size in (2, 0, 3)]
    opening = RequestHeader(pack_flat=PackFlatRequest(parts=parts, offsets_elements=[0, 2, 4, 4, 4, 7]))
    assert data_of(stub.Exchange(iter([ExchangeRequest(header=opening), *body, end(5)]))) == b"ab\0\0cde"


def test_a_header_may_come_in_parts(stub):
    whole = header(SMALL).header.SerializeToString()
    parts = [ExchangeRequest(header_part=HeaderPart(total_bytes=len(whole), data=bytes([byte]))) for byte in whole]
    assert data_of(stub.Exchange(iter([*parts, chunk(b"abcd"), end(4)]))) == b"acbd"


def part(total_bytes, data):
    return ExchangeRequest(header_part=HeaderPart(total_bytes=total_bytes, data=data))


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([], "STREAM_TRUNCATED"),
        ([header(SMALL)], "STREAM_TRUNCATED"),
        ([header(SMALL), chunk(b"abcd")], "STREAM_TRUNCATED"),
        ([header(SMALL), chunk(b"abc"), end(3)], "DATA_SIZE_MISMATCH"),
        ([header(SMALL), chunk(b"abc"), end(4)], "DATA_SIZE_MISMATCH"),
        ([header(SMALL), chunk(b"abcd"), end(5)], "DATA_SIZE_MISMATCH"),
        ([header(SMALL), chunk(b"abcde"), end(5)], "DATA_SIZE_MISMATCH"),
        ([header(SMALL), chunk(b"cd", 0, 2), chunk(b"ab"), end(4)], "MALFORMED_EXCHANGE"),
        ([header(SMALL), chunk(b"abcd", 1), end(4)], "MALFORMED_EXCHANGE"),
        ([header(SMALL), chunk(b"abcd", -1), end(4)], "MALFORMED_EXCHANGE"),
        ([header(SMALL), header(SMALL)], "MALFORMED_EXCHANGE"),
        ([header(SMALL), ExchangeRequest(placement=Placement())], "MALFORMED_EXCHANGE"),
        ([chunk(b"abcd"), end(4)], "MALFORMED_EXCHANGE"),
        ([ExchangeRequest(header=RequestHeader())], "MALFORMED_EXCHANGE"),
        (
            [ExchangeRequest(header=RequestHeader(convert_layout=to_channels_last(SMALL, b"abcd")))],
            "MALFORMED_EXCHANGE",
        ),
        ([part(2, b"abc")], "MALFORMED_EXCHANGE"),
        ([part(2, b"a"), end(0)], "MALFORMED_EXCHANGE"),
        ([part(2, b"\xff\xff")], "MALFORMED_MESSAGE"),
        ([part(limits.HEADER_BYTES.most + 1, b"a")], "LIMIT_EXCEEDED"),
    ],
)
def test_a_broken_exchange_is_an_error_and_has_no_end_frame(stub, frames, reason):
    replies = []
    assert failure_of(lambda: replies.extend(stub.Exchange(iter(frames))))[1] == reason
    assert not any(reply.HasField("end") for reply in replies)


def test_gaps_in_a_result_never_show_an_earlier_call(stub):
    secret = noise(3, 4, 512, 512)
    source = Tensor(dtype=DATA_TYPE_UINT8, shape=[3], size_bytes=3)
    destination = Tensor(dtype=DATA_TYPE_UINT8, shape=[3], strides_elements=[MIB])
    opening = ExchangeRequest(header=RequestHeader(relayout=RelayoutRequest(source=source, destination=destination)))
    for _ in range(3):
        data_of(stub.Exchange(iter([header(secret.shape), *chunks(secret), end(secret.size)])))
        assert data_of(stub.Exchange(iter([opening, chunk(b"abc"), end(3)]))) == bytes(MIB - 1).join([b"a", b"b", b"c"])
