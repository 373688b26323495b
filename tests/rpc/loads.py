"""Callers that are large, slow or many. Each keeps a server busy for the length of a block."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc

from restride.remote.protocol.connections import SERVICE
from restride.v1.exchange_pb2 import ExchangeRequest, HeaderPart
from restride.v1.pack_pb2 import PlanPackRequest
from restride.v1.service_pb2 import GetServerInfoRequest
from tests.rpc.wire import MIB, channel_to, chunks, end, header, noise, open_exchange, stub_of, to_channels_last
from tests.servers import Server, wait_until

SLOW_SENDERS = 40
# 64 KiB a second: a slow link, but not a stall.
_SLOW_BYTES, _SLOW_SECONDS = 16 << 10, 0.25


def plan_of(tensor_count):
    request = PlanPackRequest(options={"alignment_bytes": 64, "recipe": {"preset": "flax"}})
    for index in range(tensor_count):
        tensor = {"dtype": "DATA_TYPE_FLOAT32", "shape": [64, 32]}
        request.tensors.add(name=f"layers.{index}.up_proj.weight", tensor=tensor)
    return request


@contextmanager
def plans(server, tensor_count, callers=1):
    """Each caller asks for one plan after another."""
    frames = [ExchangeRequest(header={"plan_pack": plan_of(tensor_count)}), end(0)]
    serialized, over = [frame.SerializeToString() for frame in frames], threading.Event()

    def ask(channel):
        try:
            while True:
                list(channel.stream_stream(f"/{SERVICE}/Exchange")(iter(serialized)))
        except (grpc.RpcError, ValueError):
            if not over.is_set():
                raise

    with ThreadPoolExecutor(callers) as threads, channel_to(server) as channel:
        asking = [threads.submit(ask, channel) for _ in range(callers)]
        try:
            wait_until(lambda: server.metric("restride_active_calls"))
            yield
        finally:
            over.set()
    for caller in asking:
        caller.result()


def slow_data(server):
    """Streams that ask for more than the budget together, and send their chunks slowly."""
    array = noise(1, 4, 1024, 1024)
    frames = [header(array.shape), *chunks(array, _SLOW_BYTES)]
    return _slow_senders(server, lambda stub: stub.Exchange(iter(frames)))


def slow_headers(server):
    """Streams whose long headers come slowly."""
    part = ExchangeRequest(header_part=HeaderPart(total_bytes=4 * MIB, data=bytes(64 << 10)))
    return _slow_senders(server, lambda stub: stub.Exchange(iter([part] * 64)))


def slow_requests(server):
    """Unary calls whose one message comes slowly."""
    request = to_channels_last((1, 4, 1024, 1024), bytes(4 * MIB))
    return _slow_senders(server, lambda stub: stub.ConvertLayout.future(request))


@contextmanager
def _slow_senders(server, start_call):
    with _slow_link(server) as far, ExitStack() as stack:
        for _ in range(SLOW_SENDERS):
            stack.callback(start_call(stack.enter_context(stub_of(far))).cancel)
        wait_until(lambda: server.metric("restride_active_calls") >= SLOW_SENDERS)
        yield


@contextmanager
def _slow_link(server):
    """The same server, behind a relay that passes little towards it."""
    over, (host, port) = threading.Event(), server.address.split(":")

    def relay(source, target, pause_seconds):
        with source, suppress(OSError):
            while not over.is_set() and (data := source.recv(_SLOW_BYTES)):
                target.sendall(data)
                over.wait(pause_seconds * len(data) / _SLOW_BYTES)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept(listener):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                for arguments in (near, far, _SLOW_SECONDS), (far, near, 0):
                    threading.Thread(target=relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        try:
            yield Server(server.process, f"127.0.0.1:{listener.getsockname()[1]}", server.log_path)
        finally:
            over.set()
            listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def whole_budget_held(server):
    """By a stream that is admitted and sends nothing, until the server's --stall-timeout."""
    shape = 1, int(server.metric("restride_memory_limit_bytes")) // (2 * MIB), 1024, 1024
    with stub_of(server) as stub, open_exchange(stub, header(shape)) as (call, _):
        next(call)
        yield


def queued_streams(server):
    """The queue is full of streams that wait to be admitted."""
    frames = [header((1, 4, 1024, 1024))]
    return _full_queue(server, lambda stub: stub.Exchange(iter(frames)))


def queued_requests(server):
    """The queue is full of unary calls, whose requests together are larger than the budget."""
    request = to_channels_last((1, 2, 1024, 1024), bytes(2 * MIB))
    return _full_queue(server, lambda stub: stub.ConvertLayout.future(request))


@contextmanager
def _full_queue(server, start_call):
    def arrivals():
        return server.metric("restride_queue_length") + server.metric("restride_calls_total", code="RESOURCE_EXHAUSTED")

    with stub_of(server) as stub, ExitStack() as stack:
        callers = stub.GetServerInfo(GetServerInfoRequest()).limits["queued_calls"] + 16
        stack.enter_context(whole_budget_held(server))
        before = arrivals()
        for _ in range(callers):
            stack.callback(start_call(stub).cancel)
        wait_until(lambda: arrivals() >= before + callers, 60)
        yield
