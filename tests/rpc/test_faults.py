"""After each fault, the server's memory and descriptors are back where they were."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import restride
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
)
from tests.servers import run_restride, start_server, wait_until

LARGE = noise(1, 32, 1024, 1024)


@pytest.fixture(scope="module")
def warm_server():
    with start_server("--memory-limit", "256MiB", "--stall-timeout", 1.5) as server:
        with restride.connect(server.address, shared_memory=False) as client:
            client.convert_layout(LARGE[:, :8], "NCHW", "NHWC")
        yield server


@pytest.fixture
def server(warm_server):
    with warm_server.restored():
        yield warm_server


@contextmanager
def killed_afterwards(code, server):
    """Runs a client until it prints a line."""
    command = [sys.executable, "-c", f"{code}\nprint(flush=True)\ninput()", server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


UPLOADS_HALF = """
import sys, grpc, threading
from restride.v1.exchange_pb2 import ExchangeRequest as Frame
from restride.v1.service_pb2_grpc import RestrideServiceStub

def frames():
    tensor = dict(dtype="DATA_TYPE_UINT8", shape=[1, 64, 1024, 1024], layout="NCHW", size_bytes=64 << 20)
    yield Frame(header=dict(convert_layout=dict(tensor=tensor, target_layout="NHWC")))
    yield from [Frame(chunk=dict(data=bytes(1 << 20)))] * 32
    sent.set()
    threading.Event().wait()

sent, channel = threading.Event(), grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
call = RestrideServiceStub(channel).Exchange(frames())
sent.wait()
"""

HOLDS_SHARED_MEMORY = """
import sys, restride

client = restride.connect(sys.argv[1], shared_memory=True)
array = client.empty((1, 32, 1024, 1024), "uint8")
client.convert_layout(array, "NCHW", "NHWC")
"""


def test_a_client_killed_in_mid_upload(server):
    with killed_afterwards(UPLOADS_HALF, server):
        assert server.metric("restride_memory_in_use_bytes") == 128 * MIB


def test_a_client_killed_while_it_holds_shared_memory(server):
    files = set(os.listdir("/dev/shm"))
    with killed_afterwards(HOLDS_SHARED_MEMORY, server):
        assert server.metric("restride_shared_segments") == 2
    wait_until(lambda: "memfd:restride" not in server.mappings())
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "restride" in name]


def test_a_client_that_stops_sending_is_dropped(server):
    with stub_of(server) as stub, open_exchange(stub, header(LARGE.shape), *chunks(LARGE)[:20]) as (call, _):
        assert failure_of(lambda: list(call))[:2] == ("DEADLINE_EXCEEDED", "PEER_STALLED")


def test_a_client_that_trickles_is_dropped(server):
    with stub_of(server) as stub, open_exchange(stub, header(LARGE.shape)) as (call, send):
        wait_until(lambda: send(chunk(b"x")) or server.logs("call")[-1].get("reason") == "PEER_STALLED")
        wait_until(lambda: send(chunk(b"x")) or not server.metric("restride_active_calls"))
        assert failure_of(lambda: list(call))[1] == "PEER_STALLED"


def test_a_client_that_stops_reading_is_dropped_while_it_stays_connected(server):
    before_bytes = server.memory_bytes()
    with stub_of(server, ("grpc.http2.bdp_probe", 0)) as stub:
        call = stub.Exchange(iter([header(LARGE.shape), *chunks(LARGE), end(LARGE.size)]))
        next(call)
        wait_until(lambda: not server.metric("restride_memory_in_use_bytes"))
        wait_until(lambda: server.memory_bytes() < before_bytes + 16 * MIB)
        assert failure_of(lambda: list(call))[1] == "PEER_STALLED"


def test_a_slow_upload_is_no_stall_though_results_wait(server):
    array = noise(8, 4, 512, 512)
    with (
        stub_of(server, ("grpc.http2.bdp_probe", 0)) as stub,
        open_exchange(stub, header(array.shape)) as (call, send),
    ):
        for frame in [*chunks(array), end(array.size)]:
            send(frame)
            time.sleep(0.25)
        assert data_of(call) == channels_last(array).tobytes()


def test_a_deadline_frees_the_job(server):
    with (
        stub_of(server) as stub,
        open_exchange(stub, header(LARGE.shape), *chunks(LARGE)[:20], timeout=0.5) as (call, _),
    ):
        assert failure_of(lambda: list(call))[0] == "DEADLINE_EXCEEDED"


def test_a_cancellation_frees_the_job(server):
    with stub_of(server) as stub:
        call = stub.Exchange(iter([header(LARGE.shape), *chunks(LARGE), end(LARGE.size)]))
        next(call), next(call)
        call.cancel()
        wait_until(lambda: server.logs("call")[-1]["code"] == "CANCELLED")


def test_sigterm_lets_calls_finish_and_takes_no_more():
    array = noise(1, 2, 3, 4)
    with start_server() as server, stub_of(server) as stub, open_exchange(stub, header(array.shape)) as (call, send):
        next(call)
        server.process.terminate()
        wait_until(lambda: server.logs("draining"))
        health = run_restride("health", "--server", server.address)
        assert (health.returncode, "NOT_SERVING" in health.stderr) == (1, True)
        refusal = failure_of(lambda: list(stub.Exchange(iter([header(array.shape)]))))
        assert refusal[:2] == ("UNAVAILABLE", "SERVER_DRAINING")
        send(chunk(array))
        send(end(array.size))
        assert data_of(call) == channels_last(array).tobytes()
        assert server.process.wait(15) == 0
        assert server.logs("stopped")[0]["unfinished_calls"] == 0


def test_calls_are_taken_during_the_drain_delay_and_a_second_signal_ends_it():
    with start_server("--drain-delay", 100) as server, restride.connect(server.address) as client:
        server.process.terminate()
        wait_until(lambda: server.logs("draining"))
        assert client.relayout(np.arange(3)).tolist() == [0, 1, 2]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(15) == 0


def test_the_drain_timeout_ends_calls_that_do_not_finish():
    with (
        start_server("--drain-timeout", 0.1) as server,
        stub_of(server) as stub,
        open_exchange(stub, header(LARGE.shape)) as (call, _),
    ):
        next(call)
        server.process.terminate()
        assert server.process.wait(15) == 0
        assert failure_of(lambda: list(call))[0] == "UNAVAILABLE"
        assert all(line.startswith("{") for line in server.log_path.read_text().splitlines())
