"""No slow or large caller holds up a small one. Each load lasts until the small calls are over, so nothing is timed."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import restride
from restride.v1.exchange_pb2 import ExchangeRequest
from tests.rpc import loads
from tests.rpc.invoking import pack_on
from tests.rpc.wire import MIB, channels_last, failure_of, noise, open_exchange, stub_of, to_channels_last
from tests.servers import start_server, wait_until

QUEUE_LIMIT = 48
RELU = b'op { type: "Relu" input: "x" output: "y" }'


@pytest.fixture(scope="module")
def patient_server():
    with start_server("--memory-limit", "64MiB", "--queue-limit", QUEUE_LIMIT, "--stall-timeout", 600) as server:
        yield server


@pytest.fixture
def server(patient_server):
    yield patient_server
    wait_until(lambda: not sum(map(patient_server.metric, ["restride_active_calls", "restride_memory_in_use_bytes"])))


def assert_small_calls_are_answered(server):
    """Each comes on a new connection, and the generated stubs say nothing of a request's size."""
    for array in noise(1, 16, 8, 8), noise(1, 12, 96, 96):
        with restride.connect(server.address, timeout=5) as client:
            assert np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), channels_last(array))
        with stub_of(server) as stub:
            reply = stub.ConvertLayout(to_channels_last(array.shape, array), timeout=5)
            assert reply.tensor.data == channels_last(array).tobytes()


@contextmanager
def long_header_admitted(server):
    tensor = {"dtype": "DATA_TYPE_UINT8", "shape": [16384], "size_bytes": 16384}
    tensors = [{"name": f"{index}.".ljust(510, "w"), "tensor": tensor} for index in range(1024)]
    frame = ExchangeRequest(header={"pack": {"tensors": tensors, "options": {"alignment_bytes": 64}}})
    with stub_of(server) as stub, open_exchange(stub, frame) as (call, _):
        next(call)
        yield


@contextmanager
def large_requests_waiting(server):
    """Too many to read, and too few to fill the queue."""
    request = to_channels_last((1, 6, 1024, 1024), bytes(6 * MIB))
    with loads.whole_budget_held(server), stub_of(server) as stub, ExitStack() as calls:
        for _ in range(20):
            calls.callback(stub.ConvertLayout.future(request).cancel)
        wait_until(lambda: server.metric("restride_queue_length") == 20)
        yield


@pytest.mark.parametrize(
    "load",
    [
        long_header_admitted,
        large_requests_waiting,
        loads.slow_data,
        loads.slow_headers,
        loads.slow_requests,
        loads.queued_streams,
        loads.queued_requests,
    ],
)
def test_small_calls_pass(server, load):
    with load(server):
        assert_small_calls_are_answered(server)


def test_a_small_fill_and_a_small_pack_pass_a_full_queue(server):
    with loads.queued_streams(server), restride.connect(server.address, timeout=5) as client:
        assert client.fill_inputs(RELU, shapes={"x": [4]}).tensors["x"].shape == (4,)
        _, [bucket] = pack_on(server.address, {"bias": np.arange(3)}, timeout=5)
        assert bucket.tobytes() == np.arange(3).tobytes()
        weight = noise(2, 3, 4, 4)
        packed = client.pack({"conv.weight": weight}, preset="channels-last")
        assert np.array_equal(packed.views()["conv.weight"], channels_last(weight))


def test_small_calls_pass_while_a_large_plan_is_made():
    with start_server("--memory-limit", "2GiB") as server, loads.plans(server, 150_000):
        wait_until(lambda: server.metric("restride_memory_in_use_bytes"))
        assert_small_calls_are_answered(server)
        assert not server.metric("restride_calls_total", operation="PlanPack")


def test_requests_that_wait_to_be_read_count_towards_the_queues_limit(server):
    request = to_channels_last((1, 2, 1024, 1024), bytes(2 * MIB))
    with loads.queued_requests(server), stub_of(server) as stub:
        wait_until(lambda: server.metric("restride_queue_length") == QUEUE_LIMIT)
        assert failure_of(lambda: stub.ConvertLayout(request, timeout=5))[1] == "QUEUE_FULL"
