import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import restride
from restride.v1.device_pb2 import ConvertDeviceRequest
from restride.v1.service_pb2_grpc import RestrideServiceStub
from tests.deploy.proxy import TOKEN, free_address, start_proxy, start_replica
from tests.servers import wait_until

CALLS = 1000
NOISE = np.random.default_rng(0).integers(0, 1 << 32, 2 << 20, np.uint32)


@pytest.fixture
def deployment(program, compose):
    """Traefik's address, and the three servers behind it."""
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(stack.enter_context, [start_replica(compose) for _ in range(3)]))
        yield stack.enter_context(start_proxy(program("traefik"), [server.address for server in servers])), servers


def noise(seed, *shape):
    return NOISE[seed : seed + np.prod(shape)].reshape(shape)


def change_layout(client, source):
    assert np.array_equal(client.convert_layout(source, "NCHW", "NHWC"), source.transpose(0, 2, 3, 1))


def mixed_call(client, number):
    """One call, with data of its own, checked against NumPy. One in ten is a stream of more than 4 MiB each way."""
    if number % 20 == 0:
        change_layout(client, noise(number, 8, 3, 224, 224))
    elif number % 20 == 10:
        named = {"conv.weight": noise(number, 512, 256, 3, 3), "conv.bias": noise(number, 512)}
        (bucket,) = client.pack(named, preset="channels-last").buckets
        assert np.array_equal(bucket, np.append(named["conv.weight"].transpose(0, 2, 3, 1), named["conv.bias"]))
    elif number % 4 == 0:
        assert (
            client.convert_device(f"gpu:{number % 100}", source="paddle", target="torch").text == f"cuda:{number % 100}"
        )
    elif number % 4 == 1:
        change_layout(client, noise(number, 2, 3, 5, 1 + number))
    elif number % 4 == 2:
        view = noise(number, 300, 1 + number // 2).T
        assert np.array_equal(client.relayout(view), view)
    else:
        with pytest.raises(restride.Error) as refusal:
            client.convert_layout(noise(number, 2, 3), "NCHW", "NHWC")
        assert refusal.value.reason == "RANK_MISMATCH"


@pytest.mark.parametrize(("shared_memory", "transport"), [(False, "stream"), (None, "shared_memory")])
def test_no_call_fails_while_one_server_is_killed_and_another_is_stopped(deployment, shared_memory, transport):
    address, servers = deployment
    killed, stopped, survivor = servers
    with (
        restride.connect(address, token=TOKEN, timeout=60, shared_memory=shared_memory) as client,
        ThreadPoolExecutor(8) as pool,
    ):

        def call(number):
            if number == CALLS * 3 // 10:
                stopped.process.terminate()
            if number == CALLS * 4 // 10:
                killed.process.kill()
            if number >= CALLS * 9 // 10:
                # However fast the calls go, some come after the server has left.
                assert stopped.process.wait(30) == 0
            mixed_call(client, number)

        list(pool.map(call, range(CALLS)))

    for server in servers:
        assert any(line["transport"] == transport and line["code"] == "OK" for line in server.logs("call"))
    assert stopped.logs("stopped")[0]["unfinished_calls"] == 0
    wait_until(lambda: survivor.metric("restride_memory_in_use_bytes") == 0)


def test_a_client_with_one_connection_and_no_retries_is_spread_and_misses_no_server_that_leaves(deployment):
    address, servers = deployment
    with grpc.insecure_channel(address, [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]) as channel:
        stub = RestrideServiceStub(channel)

        def call(token=TOKEN):
            request, metadata = ConvertDeviceRequest(text="cuda:1"), [("authorization", f"Bearer {token}")]
            assert stub.ConvertDevice(request, timeout=30, metadata=metadata).index == 1

        for _ in range(30):
            call()
        assert [server.metric("restride_calls_total") for server in servers] == [10, 10, 10]

        with pytest.raises(grpc.RpcError) as refusal:
            call("wrong")
        assert dict(refusal.value.trailing_metadata())["restride-reason"] == "UNAUTHENTICATED"

        servers[0].process.kill()
        servers[0].process.wait()
        servers[1].process.terminate()
        while servers[1].process.poll() is None:
            call()


def test_a_call_goes_on_when_its_server_dies_before_the_first_reply(deployment):
    address, servers = deployment
    with restride.connect(address, token=TOKEN, timeout=60) as client, ThreadPoolExecutor() as pool:
        for _ in servers:
            mixed_call(client, 4)
        servers[0].process.send_signal(signal.SIGSTOP)
        calls = [pool.submit(mixed_call, client, 0) for _ in servers]
        wait_until(lambda: sum(call.done() for call in calls) == 2)
        servers[0].process.kill()
        for call in calls:
            call.result(20)


def test_a_call_waits_for_a_server_that_is_still_starting(program, compose):
    replica = free_address()
    with (
        start_proxy(program("traefik"), [replica]) as address,
        restride.connect(address, token=TOKEN, timeout=60) as client,
        ThreadPoolExecutor() as pool,
    ):
        pending = pool.submit(mixed_call, client, 0)
        with start_replica(compose, "--listen", replica):
            pending.result()
