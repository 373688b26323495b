import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import restride
from restride.remote.protocol.operations import CONVERT_LAYOUT, RELAYOUT
from restride.v1.exchange_pb2 import ExchangeRequest, RequestHeader
from restride.v1.layout_pb2 import ConvertLayoutRequest, RelayoutRequest
from restride.v1.pack_pb2 import PlanOffsetsRequest
from restride_server.rpc.admission import Budget, NoRoomError
from restride_server.rpc.planning import is_quick
from restride_server.rpc.threads import outlast
from tests.refusals import refused
from tests.rpc.wire import (
    MIB,
    channel_to,
    channels_last,
    failure_of,
    header,
    noise,
    open_exchange,
    stub_of,
    to_channels_last,
)
from tests.servers import start_server, wait_until

WHOLE_BUDGET = (1, 32, 1024, 1024)


async def test_a_large_job_is_not_starved_by_later_ones():
    budget, order = Budget(10 * MIB), []

    async def job(name, size_bytes):
        await budget.acquire(lease := budget.new_lease(), size_bytes)
        order.append(name)
        budget.resize(lease, 0)

    await budget.acquire(first := budget.new_lease(), 5 * MIB)
    jobs = [asyncio.create_task(job(*each)) for each in [("large", 9 * MIB), ("fits", 2 * MIB), ("tiny", 100)]]
    await asyncio.sleep(0)
    budget.resize(first, 0)
    await asyncio.gather(*jobs)
    assert order == ["tiny", "large", "fits"]


@pytest.mark.parametrize("granted_first", [False, True])
async def test_a_cancelled_waiter_holds_nothing(granted_first):
    budget = Budget(MIB)
    await budget.acquire(first := budget.new_lease(), MIB)
    waiter = asyncio.create_task(budget.acquire(budget.new_lease(), MIB))
    await asyncio.sleep(0)
    budget.resize(first, 0 if granted_first else MIB)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert (budget.used_bytes, budget.waiting) == (0 if granted_first else MIB, 0)


async def test_a_lease_that_moves_to_the_reserve_makes_room_for_a_waiter():
    budget = Budget(10 * MIB, 16 * MIB)
    await budget.acquire(budget.new_lease(), 5 * MIB)
    large, small = budget.new_lease(), budget.new_lease()
    await budget.acquire(small, MIB)
    waiter = asyncio.create_task(budget.acquire(large, 5 * MIB))
    await asyncio.sleep(0)
    assert budget.waiting == 1
    assert budget.resize(small, 2 * MIB)
    assert (budget.waiting, large.size_bytes) == (0, 5 * MIB)
    await waiter


async def test_a_call_that_is_cancelled_while_its_worker_dies_does_not_plan_again():
    worker_died = asyncio.get_running_loop().create_future()

    async def attempt():
        try:
            raise NoRoomError(MIB)
        finally:
            await outlast(worker_died)

    call = asyncio.create_task(attempt())
    await asyncio.sleep(0)
    call.cancel()
    assert not (await asyncio.wait([call], timeout=0.01))[0]
    worker_died.set_result(None)
    await asyncio.wait([call])
    assert call.cancelled()


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize(
    "job",
    [
        lambda client: client.relayout(np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))),
        lambda client: client.convert_layout(np.ones((1, 1, 64, 64), np.float32), "NCHW", "NCHW1000000c"),
        lambda client: client.pack_flat([np.ones(1)], np.array([1 << 40, (1 << 40) + 1])),
        lambda client: client.convert_layout(np.zeros((1, 33, 1024, 1024), np.uint8), "NCHW", "NHWC"),
    ],
    ids=["broadcast", "padding", "gap", "large"],
)
def test_a_job_that_can_never_fit_is_refused_with_the_limit_and_the_flag(small_server, shared_memory, job):
    with restride.connect(small_server.address, shared_memory=shared_memory) as client:
        client.server_info()
        before_bytes = small_server.memory_bytes()
        with pytest.raises(restride.Error, match=r"64 MiB.*--memory-limit") as caught:
            job(client)
    assert (caught.value.code.name, caught.value.reason) == ("RESOURCE_EXHAUSTED", "MEMORY_LIMIT_EXCEEDED")
    assert small_server.memory_bytes() < before_bytes + 8 * MIB


@pytest.mark.parametrize("count", [70_000, 300_000], ids=["unary", "stream"])
def test_a_plan_that_can_never_fit_is_refused_before_it_is_made(small_server, count):
    with restride.connect(small_server.address) as client, refused("MEMORY_LIMIT_EXCEEDED", f"{count} tensors"):
        client.split_flat(np.ones(0), [0, 0] * count, [(0,)] * count)


def test_a_short_request_that_is_slow_to_plan_stays_off_the_event_loop():
    letters = "ABCDEFGHIJ"
    ragged = ConvertLayoutRequest(tensor={"layout": letters}, target_layout=letters + "2" + "2".join(letters))
    interleaved = RelayoutRequest(destination={"strides_elements": [2, 3]})
    assert not is_quick(CONVERT_LAYOUT, ragged, ragged.ByteSize())
    assert not is_quick(RELAYOUT, interleaved, interleaved.ByteSize())
    assert is_quick(CONVERT_LAYOUT, to_channels_last((1, 2, 3, 4)), 30)


def test_the_queue_is_bounded_and_health_still_answers(small_server):
    with stub_of(small_server) as stub, channel_to(small_server) as channel, ExitStack() as calls:
        for _ in range(41):
            calls.enter_context(open_exchange(stub, header(WHOLE_BUDGET)))
        wait_until(lambda: small_server.metric("restride_queue_length") == 40)
        assert small_server.metric("restride_memory_in_use_bytes") == 64 * MIB
        refusal = failure_of(lambda: list(stub.Exchange(iter([header(WHOLE_BUDGET)]))))
        assert refusal[:2] == ("RESOURCE_EXHAUSTED", "QUEUE_FULL")
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        assert health.status == health_pb2.HealthCheckResponse.SERVING

        with ThreadPoolExecutor(1) as thread, restride.connect(small_server.address) as client:
            array = noise(2, 4, 512, 512)
            refusals = small_server.metric("restride_calls_total", code="RESOURCE_EXHAUSTED")
            patient = thread.submit(client.convert_layout, array, "NCHW", "NHWC")
            wait_until(lambda: small_server.metric("restride_calls_total", code="RESOURCE_EXHAUSTED") > refusals)
            calls.close()
            assert np.array_equal(patient.result(), channels_last(array))
    wait_until(lambda: small_server.metric("restride_memory_in_use_bytes") == 0)


def test_health_answers_while_a_large_header_is_planned(server):
    request = PlanOffsetsRequest(itemsize_bytes=4, parts=[{"shape": [3]}] * 200_000)
    with stub_of(server) as stub, channel_to(server) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        check(health_pb2.HealthCheckRequest())
        with open_exchange(stub, ExchangeRequest(header=RequestHeader(plan_offsets=request))) as (call, _):
            with ThreadPoolExecutor(1) as thread:
                planned, answers = thread.submit(next, call), 0
                while not planned.done():
                    check(health_pb2.HealthCheckRequest(), timeout=20)
                    answers += 1
                    time.sleep(0.002)
            assert len(planned.result().header.plan_offsets.offsets_elements) == 400_000
    assert answers >= 3


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_crowd_succeeds_within_the_budget(shared_memory):
    array = noise(1, 16, 1024, 1024)
    expected = channels_last(array).copy()
    with start_server("--memory-limit", "128MiB") as server:

        def call(_):
            with restride.connect(server.address, shared_memory=shared_memory) as client:
                return np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), expected)

        idle_bytes = server.memory_bytes()
        with ThreadPoolExecutor(16) as threads:
            assert all(threads.map(call, range(16)))
        assert server.memory_bytes("VmHWM") - idle_bytes <= 1.5 * 128 * MIB


def test_a_crowd_of_large_unary_calls_succeeds_within_the_budget():
    array = noise(1, 12, 1024, 1024)
    request, expected = to_channels_last(array.shape, array), channels_last(array).tobytes()
    with start_server("--memory-limit", "192MiB") as server:

        def call(_):
            with stub_of(server) as stub:
                return stub.ConvertLayout(request).tensor.data == expected

        idle_bytes = server.memory_bytes()
        with ThreadPoolExecutor(20) as threads:
            assert all(threads.map(call, range(20)))
        assert server.memory_bytes("VmHWM") - idle_bytes <= 1.5 * 192 * MIB
