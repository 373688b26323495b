"""Whatever a client sends, it gets an answer or a clean status, and the server lives on."""

import random

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fuzz.requests import VALID, mutated
from restride.remote.protocol import operations
from restride.v1.exchange_pb2 import ExchangeRequest, HeaderPart, Placement
from tests.rpc.wire import MIB, channel_to, chunk, end, header
from tests.servers import wait_until

CLEAN = {"INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE", "RESOURCE_EXHAUSTED", "ABORTED", "UNIMPLEMENTED"}
BY_REQUEST = {operation.request_type: operation for operation in operations.ALL}
seeded = settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
headers = st.integers(0, 2**32).map(lambda seed: mutated(random.Random(seed).randrange))


@pytest.fixture(scope="module")
def channel(small_server):
    with channel_to(small_server) as channel:
        yield channel
    wait_until(lambda: small_server.metric("restride_memory_in_use_bytes") == 0)
    assert not small_server.logs("unexpected error")


def succeeds(call):
    try:
        call()
    except grpc.RpcError as failure:
        assert failure.code().name in CLEAN, failure.details()
        assert dict(failure.trailing_metadata())["restride-reason"]
        return False
    return True


def exchange(channel, frames):
    serialized = [frame if isinstance(frame, bytes) else frame.SerializeToString() for frame in frames]
    method = channel.stream_stream("/restride.v1.RestrideService/Exchange")
    return succeeds(lambda: list(method(iter(serialized), timeout=30)))


def unary(channel, name, serialized):
    return succeeds(lambda: channel.unary_unary(f"/restride.v1.RestrideService/{name}")(serialized, timeout=30))


def both_ways(channel, opening):
    request = getattr(opening, opening.WhichOneof("request"))
    operation, request = BY_REQUEST[type(request)], type(request).FromString(request.SerializeToString())
    for tensor in operation.inputs(request):
        tensor.data += bytes(tensor.size_bytes if 0 <= tensor.size_bytes <= MIB else 1)
    total_bytes = sum(len(tensor.data) for tensor in operation.inputs(request))
    body = [chunk(bytes(total_bytes))] if total_bytes else []
    streamed = exchange(channel, [ExchangeRequest(header=opening), *body, end(total_bytes)])
    return streamed, unary(channel, operation.name, request.SerializeToString())


@pytest.mark.parametrize("opening", VALID, ids=lambda opening: opening.WhichOneof("request"))
def test_the_requests_are_valid_before_they_are_changed(channel, opening):
    assert both_ways(channel, opening) == (True, True)


@seeded
@given(headers)
def test_changed_requests_get_clean_statuses(channel, opening):
    both_ways(channel, opening)


@seeded
@given(st.sampled_from(operations.ALL), st.binary(max_size=40))
def test_random_bytes_get_clean_statuses(channel, operation, serialized):
    unary(channel, operation.name, serialized)


numbers = st.integers(-1, 5) | st.sampled_from([2**31 - 1, -(2**31)])
frames = st.one_of(
    st.builds(chunk, st.binary(max_size=5), numbers, numbers),
    st.builds(end, numbers),
    st.builds(header, st.just((1, 2, 1, 2)), accepts_shared_memory=st.booleans()),
    st.builds(ExchangeRequest, header=headers),
    st.builds(ExchangeRequest, header_part=st.builds(HeaderPart, total_bytes=numbers, data=st.binary(max_size=3))),
    st.builds(
        ExchangeRequest,
        placement=st.builds(
            Placement,
            segment_keys=st.lists(st.binary(max_size=16), max_size=1),
            segments=st.lists(numbers, max_size=2),
            offsets_bytes=st.lists(numbers, max_size=2),
        ),
    ),
    st.binary(max_size=8),
)


@seeded
@given(st.booleans(), st.lists(frames, max_size=5))
def test_frames_in_any_order_get_clean_statuses(channel, opens_well, rest):
    exchange(channel, [header((1, 2, 1, 2), accepts_shared_memory=True), *rest] if opens_well else rest)
