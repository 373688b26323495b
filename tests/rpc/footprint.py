"""The memory of a server and its worker processes together, and calls that make it grow."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, islice

import grpc
import numpy as np
import psutil

import restride
from restride.remote.protocol.connections import SERVICE
from restride.v1.exchange_pb2 import ExchangeRequest, HeaderPart, RequestHeader
from restride.v1.fill_pb2 import FillInputsRequest
from tests.rpc.invoking import pack_on
from tests.rpc.loads import plan_of, whole_budget_held
from tests.rpc.wire import MIB, channel_to, chunks, end, header, noise, open_exchange, stub_of, to_channels_last
from tests.servers import start_server, wait_until


def share_of_the_promise(budget_mib, scenario, scale=1):
    """The peak of a new server during a scenario, as a share of the formula in docs/server.md."""
    with start_server("--memory-limit", f"{budget_mib}MiB", "--stall-timeout", 600) as server:
        with _sampled(server) as samples:
            scenario(server, scale)
        peak_bytes = max(*samples, server.memory_bytes("VmHWM"))
        with restride.connect(server.address, timeout=60) as client:
            assert client.relayout(np.arange(3)).tolist() == [0, 1, 2]
    return peak_bytes / ((1.5 * budget_mib + 150) * MIB)


@contextmanager
def _sampled(server):
    """As a cgroup counts: private memory in full, and pages that the processes share only once."""
    main, samples, over = psutil.Process(server.process.pid), [], threading.Event()

    def sample():
        while not over.wait(0.02):
            with suppress(psutil.Error):
                own, *others = (each.memory_full_info() for each in [main, *main.children(recursive=True)])
                samples.append(own.rss + sum(usage.pss for usage in others))

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            over.set()
    sampling.result()


@contextmanager
def _done_or_refused():
    try:
        yield
    except restride.Error as error:
        assert error.reason in ("MEMORY_LIMIT_EXCEEDED", "LIMIT_EXCEEDED"), error
    except grpc.RpcError as failure:
        reason = dict(failure.trailing_metadata()).get("restride-reason")
        assert failure.code().name == "RESOURCE_EXHAUSTED" or reason == "LIMIT_EXCEEDED", failure


def _frames_of(**request):
    """A whole Exchange that has no input buffers, serialized."""
    data = RequestHeader(**request).SerializeToString()
    parts = (HeaderPart(total_bytes=len(data), data=data[at : at + MIB]) for at in range(0, len(data), MIB))
    return [frame.SerializeToString() for frame in (*(ExchangeRequest(header_part=part) for part in parts), end(0))]


def _exchange(server, frames):
    with channel_to(server) as channel, _done_or_refused():
        for _ in channel.stream_stream(f"/{SERVICE}/Exchange")(iter(frames)):
            pass


def large_graph(server, scale):
    request = FillInputsRequest(model={"graph": {"format": "GRAPH_FORMAT_ONNX", "opset": 17}})
    graph = request.model.graph
    graph.inputs.add(name="v0", dtype="DATA_TYPE_FLOAT32").shape.dimensions.add(size=4)
    for index in range(int(300_000 * scale)):
        graph.nodes.add(op_type="Relu", inputs=[f"v{index}"], outputs=[f"v{index + 1}"])
    with stub_of(server) as stub, _done_or_refused():
        stub.FillInputs(request)
    _exchange(server, _frames_of(fill_inputs=request))


def _ragged_weights(count):
    return {f"{index}.conv.weight": weight for index, weight in enumerate(np.zeros((count, 9, 9, 1, 1), np.uint8))}


def many_tensors(server, scale):
    with _done_or_refused():
        pack_on(server.address, _ragged_weights(int(60_000 * scale)), "onednn-8")


def batches_of_small_tensors(server, scale):
    """The SDK sizes its batches to the budget, so none may be refused."""
    with restride.connect(server.address) as client:
        client.pack(_ragged_weights(int(20_000 * scale)), preset="onednn-8")
    assert server.metric("restride_calls_total", operation="ApplyMap", code="OK") > 8


def batches_of_large_tensors(server, scale):
    """Several conversions at once, of a tensor that is larger than the budget, in chunks and in shared memory."""
    matrix = noise(int(8192 * scale), 10240)
    recipe = {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}

    def convert(shared_memory):
        with restride.connect(server.address, shared_memory=shared_memory) as client:
            return np.array_equal(client.convert({"w": matrix}, recipe=recipe)["w"][::61], matrix.T[::61])

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(convert, [False, True] * 2))
    assert server.metric("restride_tensor_bytes_total", direction="received") >= 4 * matrix.size


def large_plan(server, scale):
    _exchange(server, _frames_of(plan_pack=plan_of(int(200_000 * scale))))


def large_fill(server, scale):
    options = {"shapes": {"x": {"sizes": [int(scale * 45 * MIB)]}}, "dtypes": {"x": "float32"}}
    request = {"model": {"data": b'op { type: "Relu" input: "x" output: "y" }'}, "options": options}
    _exchange(server, _frames_of(fill_inputs=request))


def long_names(server, scale):
    tensors = {f"{index}.".ljust(510, "w"): np.zeros(16 << 10, np.uint8) for index in range(int(1024 * scale))}
    with _done_or_refused():
        pack_on(server.address, tensors, shared_memory=False)


def queued_plans(server, scale):
    """Each request is short, but its partial blocks make a plan of hundreds of copies."""
    letters = "ABCDEFGHIJ"
    with whole_budget_held(server), stub_of(server) as stub, ExitStack() as calls:
        for caller in range(int(120 * scale)):
            shape = [3] * 9 + [61 + 2 * caller]
            tensor = {"dtype": "DATA_TYPE_UINT8", "shape": shape, "layout": letters, "size_bytes": int(np.prod(shape))}
            target = letters + "".join(f"2{letter.lower()}" for letter in letters[1:])
            frame = ExchangeRequest(header={"convert_layout": {"tensor": tensor, "target_layout": target}})
            calls.enter_context(open_exchange(stub, frame))
            wait_until(partial(_have_waited_or_ended, server, caller + 1), 60)


def _have_waited_or_ended(server, count):
    return server.metric("restride_queue_length") + server.metric("restride_calls_total") >= count


def queued_requests(server, scale):
    message = to_channels_last((1, 6, 1024, 1024), bytes(6 * MIB)).SerializeToString()
    with ExitStack() as stack:
        methods = [stack.enter_context(channel_to(server)).unary_unary(f"/{SERVICE}/ConvertLayout") for _ in range(16)]
        with whole_budget_held(server):
            calls = [method.future(message) for method in islice(cycle(methods), int(40 * scale))]
            time.sleep(3)
        while calls:
            with _done_or_refused():
                calls.pop().result()


def impatient_streams(server, scale):
    """They send their data without waiting to be admitted, and go away after some seconds in the queue."""
    array = noise(1, 4, 1024, 1024)
    frames = [frame.SerializeToString() for frame in (header(array.shape), *chunks(array))]
    with whole_budget_held(server), ExitStack() as stack:
        channels = [stack.enter_context(channel_to(server)) for _ in range(int(40 * scale))]
        calls = [channel.stream_stream(f"/{SERVICE}/Exchange")(iter(frames)) for channel in channels]
        time.sleep(3)
        assert not all(call.done() for call in calls)


# The budget in MiB that each scenario is sized for.
SCENARIOS = {
    large_graph: 64,
    many_tensors: 64,
    batches_of_small_tensors: 64,
    batches_of_large_tensors: 64,
    large_plan: 256,
    large_fill: 192,
    long_names: 64,
    queued_plans: 64,
    queued_requests: 64,
    impatient_streams: 64,
}
