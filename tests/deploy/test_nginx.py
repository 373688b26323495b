"""Both services through the real nginx, with the deployment's settings."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import numpy as np
import pytest

import restride
from restride.v1 import model_pb2, service_pb2
from restride.v1.device_pb2 import ConvertDeviceRequest
from tests.deploy.features import use_the_store
from tests.deploy.proxy import HOSTS, METADATA, TOKEN, start_deployment, start_proxy, start_replicas
from tests.rpc import wire
from tests.rpc.wire import MIB
from tests.servers import wait_until

CALLS = 400
NOISE = np.random.default_rng(0).integers(0, 1 << 32, 2 << 20, np.uint32)


@pytest.fixture
def deployment(program, compose):
    with start_deployment(program("nginx"), compose, 3) as started:
        yield started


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
    proxy, servers = deployment
    killed, stopped, survivor = servers
    with (
        restride.connect(proxy.address, token=TOKEN, timeout=60, shared_memory=shared_memory) as client,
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


def convert_device(stub, metadata=METADATA):
    assert stub.ConvertDevice(ConvertDeviceRequest(text="cuda:1"), timeout=30, metadata=metadata).index == 1


def test_a_client_with_one_connection_and_no_retries_is_spread_and_passes_a_dead_server(deployment):
    proxy, servers = deployment
    with wire.stub_of(proxy, ("grpc.enable_retries", 0)) as stub:
        for _ in range(150):
            convert_device(stub)
        assert all(server.metric("restride_calls_total") >= 20 for server in servers)

        refusal = wire.failure_of(lambda: convert_device(stub, [("authorization", "Bearer wrong")]))
        assert refusal[:2] == ("UNAUTHENTICATED", "UNAUTHENTICATED")

        servers[0].process.kill()
        servers[0].process.wait()
        for _ in range(30):
            convert_device(stub)


def test_a_call_waits_for_a_server_that_starts_later_and_is_repeated_when_that_one_dies(program, compose):
    with (
        start_proxy(program("nginx"), []) as proxy,
        restride.connect(proxy.address, token=TOKEN, timeout=60) as client,
        ThreadPoolExecutor() as pool,
    ):
        pending = pool.submit(mixed_call, client, 0)
        with start_replicas(compose, proxy, HOSTS[:2]) as (first, second):
            proxy.hosts.append(HOSTS[0])
            pending.result()

            first.process.send_signal(signal.SIGSTOP)
            pending = pool.submit(mixed_call, client, 0)
            with pytest.raises(TimeoutError):
                pending.result(0.5)
            proxy.hosts[:] = HOSTS[1:2]
            first.process.kill()
            pending.result()
            wait_until(lambda: second.metric("restride_calls_total", code="OK") == 1)


def test_nginx_finishes_the_calls_in_progress_when_it_is_told_to_stop(program, compose):
    source = wire.noise(1, 3, 64, 64)
    with (
        start_deployment(program("nginx"), compose, 1) as (proxy, _),
        wire.stub_of(proxy) as stub,
        wire.open_exchange(stub, wire.header(source.shape), metadata=METADATA) as (call, send),
    ):
        next(call)
        proxy.process.send_signal(signal.SIGQUIT)
        time.sleep(0.5)
        for frame in (*wire.chunks(source), wire.end(source.nbytes), None):
            send(frame)
        assert wire.data_of(call) == wire.channels_last(source).tobytes()


@pytest.fixture(scope="module")
def small_deployment(program, compose, tmp_path_factory):
    folders = {name: str(tmp_path_factory.mktemp("volume")) for name in ("RESTRIDE_STORE", "RESTRIDE_CACHE_DIR")}
    with start_deployment(program("nginx"), compose, 1, RESTRIDE_MEMORY_LIMIT="64MiB", **folders) as (proxy, (server,)):
        yield proxy, server


def test_every_rpc_of_both_services_reaches_a_server(small_deployment):
    proxy, server = small_deployment
    services = [service for file in (service_pb2, model_pb2) for service in file.DESCRIPTOR.services_by_name.values()]
    paths = {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}
    with grpc.insecure_channel(proxy.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for number, path in enumerate(paths):
            with suppress(grpc.RpcError):  # Most refuse an empty request.
                metadata = [*METADATA, ("x-request-id", f"route-{number}")]
                list(channel.stream_stream(path)(iter([b""]), timeout=30, metadata=metadata))
    expected = {f"route-{number}" for number in range(len(paths))}
    wait_until(lambda: expected <= {line["request_id"] for line in server.logs("call")})


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_the_store_needs_no_place_to_write_but_its_volumes(program, compose, request, tmp_path, monkeypatch, kind):
    """A container's root is read-only. Tests may run as root, so here Python is left with no temporary folder."""
    s3 = request.getfixturevalue("s3") if kind == "s3" else None
    variables = {"RESTRIDE_STORE": s3.new_store() if s3 else str(tmp_path / "models"), **(s3.environment if s3 else {})}
    (tmp_path / "sitecustomize.py").write_text(f"import tempfile\ntempfile.tempdir = {str(tmp_path / 'absent')!r}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    variables["RESTRIDE_CACHE_DIR"] = str(tmp_path / "cache")
    with (
        start_deployment(program("nginx"), compose, 1, **variables) as (proxy, (server,)),
        restride.connect(proxy.address, token=TOKEN, timeout=60, shared_memory=False) as client,
    ):
        use_the_store(client, tmp_path)
        assert server.metric("restride_saved_bytes_total") > 0
    assert not (tmp_path / "absent").exists()


@contextmanager
def budget_taken(server):
    with (
        wire.stub_of(server) as stub,
        wire.open_exchange(stub, wire.header((1, 30, 1024, 1024)), metadata=METADATA) as (call, _),
    ):
        next(call)
        yield


def test_clients_keep_their_places_in_the_queue_for_longer_than_a_model_call_may_be_silent(small_deployment):
    """Publishes wait too, as when a trainer has more ranks than the budget has room for."""
    proxy, server = small_deployment
    calls_before = server.metric("restride_calls_total")
    source = noise(0, 8, 3, 224, 224)
    with ThreadPoolExecutor() as pool, restride.connect(proxy.address, token=TOKEN, shared_memory=False) as client:
        with budget_taken(server):
            caller = pool.submit(client.convert_layout, source, "NCHW", "NHWC")
            publishers = [pool.submit(client.publish, "queued", {"w": source}) for _ in range(3)]
            wait_until(lambda: server.metric("restride_queue_length") == 4, 60)
            time.sleep(11)
            assert server.metric("restride_queue_length") == 4
            assert server.metric("restride_calls_total") == calls_before
        assert np.array_equal(caller.result(), source.transpose(0, 2, 3, 1))
        assert sorted(publisher.result() for publisher in publishers) == [1, 2, 3]


def test_clients_that_send_before_they_are_admitted_do_not_block_each_other_on_one_connection(small_deployment):
    proxy, server = small_deployment
    source = wire.noise(4, 3, 1024, 1024)
    frames = [wire.header(source.shape), *wire.chunks(source), wire.end(source.nbytes)]
    with wire.stub_of(proxy) as stub, ThreadPoolExecutor(8) as pool:
        with budget_taken(server):
            calls = [stub.Exchange(iter(frames), timeout=60, metadata=METADATA) for _ in range(8)]
            results = pool.map(wire.data_of, calls)
            wait_until(lambda: server.metric("restride_queue_length") == 8)
        assert set(results) == {wire.channels_last(source).tobytes()}


def test_results_that_nobody_reads_do_not_pile_up_in_nginx(program, compose):
    # Each result is 8 MiB of padding around 4 KiB of input, so together they are twice the container's limit.
    request = wire.header((1, 1, 64, 64))
    request.header.convert_layout.target_layout = "NCHW2048c"
    frames = [request, wire.chunk(bytes(4096)), wire.end(4096)]
    with (
        start_deployment(program("nginx"), compose, 1, RESTRIDE_MEMORY_LIMIT="2GiB") as (proxy, _),
        wire.stub_of(proxy, ("grpc.http2.bdp_probe", 0)) as stub,
        ExitStack() as stack,
    ):
        calls = [stack.enter_context(wire.open_exchange(stub, *frames, metadata=METADATA))[0] for _ in range(128)]
        for call in calls:
            next(call)
        time.sleep(1)
        assert len(wire.data_of(calls[0])) == 8 * MIB
        assert proxy.peak_memory_bytes() < int(compose()["services"]["nginx"]["mem_limit"]) // 2
