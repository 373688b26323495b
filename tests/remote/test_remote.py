import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

import restride
from restride.remote.protocol.operations import SPLIT
from restride.remote.transport.remote import RemoteTransport
from restride.v1.exchange_pb2 import ExchangeResponse
from restride.v1.pack_pb2 import SplitRequest
from tests.remote.fakes import ARRAY, EXPECTED, convert, converts, fake_server, right_answer
from tests.rpc.invoking import invoke, pack_on
from tests.servers import start_server, wait_until


def failure(address, **options):
    with pytest.raises(restride.Error) as caught, restride.connect(address, **options) as client:
        convert(client)
    return caught.value


@pytest.fixture
def dead_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("form", ["localhost:{}", "dns:///localhost:{}", "ipv4:127.0.0.1:{}", " 127.0.0.1:{}, "])
def test_addresses_take_several_forms(server, form):
    with restride.connect(form.format(server.address.rpartition(":")[2])) as client:
        assert converts(client)


@pytest.mark.parametrize("address", ["", [], ",", "http://localhost:50051", "localhost:99999", "localhost:port", 50051])
def test_a_bad_address_is_refused(address):
    assert failure(address).reason == "INVALID_ADDRESS"


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "3"])
def test_a_bad_timeout_is_refused(dead_address, timeout):
    assert failure(dead_address, timeout=timeout).reason == "INVALID_TIMEOUT"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"token": b"secret"}, "INVALID_TOKEN"),
        ({"tls": restride.Tls(ca=3)}, "INVALID_TLS"),
        ({"tls": restride.Tls(ca="secret\0")}, "INVALID_TLS"),
    ],
)
def test_a_secret_of_the_wrong_type_is_refused_and_not_shown(dead_address, options, reason):
    error = failure(dead_address, **options)
    assert error.reason == reason and "secret" not in error.message


def test_a_system_without_fcntl_or_memfd_streams(server):
    script = f"""
import os, sys
sys.modules["fcntl"] = None
vars(os).pop("memfd_create", None)
import numpy as np, restride
assert restride.connect("{server.address}").relayout(np.ones((999, 999)).T).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_an_http_proxy_does_not_capture_loopback(server, dead_address, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://{dead_address}")
    with restride.connect(server.address) as client:
        assert converts(client)


def test_no_server_is_an_error_that_names_the_address(dead_address):
    error = failure(dead_address, timeout=0.5)
    assert (error.code, error.reason) == (grpc.StatusCode.UNAVAILABLE, "SERVER_UNAVAILABLE")
    assert dead_address in str(error)
    assert not isinstance(error, ValueError)


def test_a_closed_client_says_so(server):
    with restride.connect(server.address) as client:
        pass
    with pytest.raises(restride.Error) as caught:
        convert(client)
    assert caught.value.reason == "CLIENT_CLOSED"


def test_a_call_that_is_closed_under_says_so(server, monkeypatch):
    client, attempt = restride.connect(server.address), RemoteTransport._attempt
    monkeypatch.setattr(RemoteTransport, "_attempt", lambda *arguments: client.close() or attempt(*arguments))
    with pytest.raises(restride.Error) as caught:
        convert(client)
    assert caught.value.reason == "CLIENT_CLOSED"


async def test_closing_ends_the_calls_that_hold_every_thread(dead_address, monkeypatch):
    monkeypatch.setattr("restride.api.client._ASYNC_CALLS", 2)
    client = restride.connect_async(dead_address, timeout=30)
    calls = asyncio.gather(*(client.server_info() for _ in range(3)), return_exceptions=True)
    await asyncio.sleep(0.05)
    await asyncio.wait_for(client.close(), 10)
    assert [error.reason for error in await calls] == ["CLIENT_CLOSED"] * 3


def test_calls_are_spread_over_the_living_servers(server, dead_address):
    with start_server() as other, restride.connect([server.address, dead_address, other.address]) as client:
        counts = [one.metric("restride_calls_total") for one in (server, other)]
        assert all(converts(client) for _ in range(12))
        assert all(
            one.metric("restride_calls_total") >= count + 4 for one, count in zip((server, other), counts, strict=True)
        )


@pytest.mark.parametrize("shared_memory", [False, None, True])
def test_a_call_outlives_a_server_that_is_killed_under_it(shared_memory):
    with ExitStack() as stack:
        first = stack.enter_context(start_server())
        client = stack.enter_context(restride.connect(first.address, shared_memory=shared_memory))
        threads, stop = stack.enter_context(ThreadPoolExecutor(3)), threading.Event()
        stack.callback(stop.set)
        loops = [threads.submit(lambda: all(converts(client) for _ in iter(stop.is_set, True))) for _ in range(3)]
        wait_until(lambda: first.metric("restride_calls_total") >= 6)
        first.process.kill()
        first.process.wait()
        with start_server("--listen", first.address) as second:
            wait_until(lambda: second.metric("restride_calls_total") >= 6 or any(loop.done() for loop in loops))
            stop.set()
            assert all(loop.result() for loop in loops)


def test_a_dead_server_leaves_no_descriptors_or_segments_in_the_client(server):
    with restride.connect(server.address) as client:
        convert(client)
        before = len(os.listdir("/proc/self/fd"))
        with start_server() as doomed, restride.connect(doomed.address, timeout=1) as other:
            assert converts(other)
            doomed.process.send_signal(signal.SIGSTOP)
            threading.Timer(0.2, doomed.process.kill).start()
            with pytest.raises(restride.Error) as caught:
                convert(other)
        assert caught.value.reason == "SERVER_UNAVAILABLE"
        wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.parametrize("kept", [0, 1, 2, 3])
def test_a_stream_that_ends_early_is_never_a_result(kept):
    with fake_server(lambda *_: iter(right_answer()[:kept])) as address:
        assert failure(address, timeout=0.4).reason == "STREAM_TRUNCATED"


@pytest.mark.parametrize("order", [[1, 2, 3], [0, 1, 3], [0, 2, 1, 3], [0, 1, 2, 2, 3]])
def test_frames_that_do_not_add_up_are_never_a_result(order):
    with fake_server(lambda *_: (right_answer()[index] for index in order)) as address:
        assert failure(address).reason == "UNEXPECTED_RESPONSE"


def test_frames_of_a_later_version_are_skipped():
    first, *rest = right_answer()
    with (
        fake_server(lambda *_: iter([first, ExchangeResponse(), *rest])) as address,
        restride.connect(address) as client,
    ):
        assert converts(client)


@pytest.mark.parametrize(
    ("status", "text"),
    [("UNAVAILABLE", ""), ("INTERNAL", "RST_STREAM"), ("UNKNOWN", ""), ("UNIMPLEMENTED", "status: 404")],
)
def test_what_a_proxy_says_of_a_dead_server_is_tried_again(status, text):
    tries = []

    def answer(frames, context):
        tries.append(None)
        yield from right_answer()[:2]
        if len(tries) < 3:
            context.abort(grpc.StatusCode[status], text)
        yield from right_answer()[2:]

    with fake_server(answer) as address, restride.connect(address) as client:
        out = np.zeros_like(EXPECTED)
        assert np.array_equal(convert(client, out=out), EXPECTED)
    assert len(tries) == 3


def test_another_status_is_not_tried_again():
    tries = []
    with fake_server(
        lambda _, context: tries.append(None) or context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")
    ) as address:
        error = failure(address)
    assert (error.code, error.reason, len(tries)) == (grpc.StatusCode.PERMISSION_DENIED, "RPC_FAILED", 1)


def test_a_timeout_ends_a_call():
    with fake_server(lambda frames, _: iter(list(frames)[:0])) as address:
        error = failure(address, timeout=0.2)
    assert (error.code, error.reason) == (grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED")


async def test_cancelling_a_task_cancels_its_call():
    arrived, ended = threading.Event(), threading.Event()

    def answer(frames, context):
        context.add_callback(ended.set)
        arrived.set()
        ended.wait(20)
        return iter([])

    with fake_server(answer) as address:
        async with restride.connect_async(address) as client:
            task = asyncio.create_task(convert(client))
            await asyncio.to_thread(arrived.wait, 20)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert ended.wait(10)


@pytest.mark.parametrize("shared_memory", [False, None])
def test_threads_share_a_client(server, shared_memory):
    def call(index):
        array = ARRAY[:, :, : 1 + index * 8] + np.uint8(index)
        return np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), array.transpose(0, 2, 3, 1))

    with restride.connect(server.address, shared_memory=shared_memory) as client, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(64)))


FORKS = """
import os, signal, sys, numpy as np, restride

def check(seed):
    for side in (4, 512):
        array = np.random.default_rng(seed).integers(0, 256, (2, 4, side, side), np.uint8)
        assert np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), array.transpose(0, 2, 3, 1))

client, children = restride.connect(sys.argv[1], shared_memory=eval(sys.argv[2])), []
check(0)
for seed in range(1, 4):
    if not (child := os.fork()):
        signal.alarm(20)
        for _ in range(5):
            check(seed)
        sys.exit()
    children.append(child)
    check(0)
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
check(0)
"""


@pytest.mark.parametrize("shared_memory", [False, None])
def test_a_client_works_on_both_sides_of_a_fork(server, shared_memory):
    subprocess.run([sys.executable, "-c", FORKS, server.address, str(shared_memory)], check=True, timeout=40)


def test_a_small_request_may_have_a_large_result(server):
    with restride.connect(server.address) as client:
        result = client.relayout(np.broadcast_to(np.uint8(7), 20 << 20))
    assert (result.size, result.min(), result.max()) == (20 << 20, 7, 7)


def test_many_small_tensors_share_a_few_messages(server):
    named = {f"model.layers.{index}.bias": np.full(3, index, np.int32) for index in range(30_000)}
    packed, buckets = pack_on(server.address, named, shared_memory=False)
    request = SplitRequest(manifest=packed.manifest, buckets=packed.buckets)
    split, buffers = invoke(server.address, SPLIT, request, buckets, shared_memory=False)
    restored = {entry.name: buffer.tobytes() for entry, buffer in zip(split.tensors, buffers, strict=True)}
    assert restored == {name: array.tobytes() for name, array in named.items()}


def test_only_the_elements_that_change_go_to_the_server(server):
    def received_bytes():
        return server.metric("restride_tensor_bytes_total", direction="received")

    named, before_bytes = {"conv.weight": ARRAY, "norm.bias": np.arange(1 << 18)}, received_bytes()
    with restride.connect(server.address, shared_memory=False) as client:
        pack = client.pack(named, preset="channels-last")
        assert np.array_equal(pack.views()["conv.weight"], EXPECTED)
        assert received_bytes() - before_bytes == ARRAY.size
        restored = client.split(pack)
        assert received_bytes() - before_bytes == 2 * ARRAY.size
    assert all(np.array_equal(restored[name], array) for name, array in named.items())


def test_a_message_too_long_for_a_status_arrives_whole(server):
    pytest.importorskip("restride_server")
    named = {f"{letter * 190}.w": np.zeros((3, 4), np.float32) for letter in "äöüéèêàâîôû"}
    with pytest.raises(ValueError) as local, restride.connect() as client:
        client.pack(named, preset="flax")
    with pytest.raises(ValueError) as remote:
        pack_on(server.address, named, "flax")
    assert len(urllib.parse.quote(str(local.value))) > 5000
    assert str(remote.value) == str(local.value)
