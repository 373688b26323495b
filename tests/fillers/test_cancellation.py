"""A cancelled fill stops at once, whatever it is writing. Work is counted in elements and nodes, not in seconds."""

import asyncio
import threading

import numpy as np
import pytest

import restride
from restride.api.fill import fill_options
from restride.v1.fill_pb2 import FillInputsRequest
from restride_server.fillers.shapes.walk import ONNX_RULES
from restride_server.service.fill import fill_inputs
from tests.fillers.graphs import model
from tests.formats.net_text import op

COUNT, UNWRITTEN = 1 << 20, 0xA5
RELU = op("Relu", inputs=["x"])
LENGTHS = op("LengthsSum", inputs=["data", "x"])
SEGMENTS = op("SortedSegmentSum", inputs=["data", "x"])
OFFSETS = "(int64[{0}] x) => (y) {{ s = Gather(x, one) y = Slice(data, s, last) }}"


def of_net(net, dtypes=None, **shapes):
    options = fill_options(shapes, None, dtypes, None, None, None, 0)
    return FillInputsRequest(model={"data": net.encode()}, options=options)


def of_fill(*operators):
    return FillInputsRequest(data_net={"data": "".join(operators).encode()})


REQUESTS = {
    "floats": of_net(RELU, {"x": "float16"}, x=[COUNT]),
    "integers": of_net(RELU, {"x": "int32"}, x=[COUNT]),
    "lengths": of_net(LENGTHS, data=[2 * COUNT, 0], x=[COUNT]),
    "segments": of_net(SEGMENTS, data=[COUNT, 0], x=[COUNT]),
    "offsets": FillInputsRequest(model={"data": model(OFFSETS.format(COUNT), data=(9,), one=[1], last=[9])}),
    **{name: of_fill(op(name, shape=[1024, 1024])) for name in ("ConstantFill", "DiagonalFill", "GaussianFill")},
    "distinct": of_fill(op("UniqueUniformFill", shape=[COUNT], min=0, max=2 * COUNT)),
}


class CancelledOnceWritten:
    def __init__(self, buffer):
        self.buffer = buffer

    def is_set(self):
        return (self.buffer[:64] != UNWRITTEN).any()


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
def test_a_cancelled_fill_leaves_the_rest_of_its_tensor_unwritten(request_):
    job = fill_inputs(request_)
    outputs = [np.full(size_bytes, UNWRITTEN, np.uint8) for size_bytes in job.output_sizes_bytes]
    job.run([], outputs, CancelledOnceWritten(outputs[-1]))
    assert 0 < np.mean(outputs[-1] != UNWRITTEN) < 0.1


async def test_a_cancelled_fill_stops_analysing_its_graph(monkeypatch):
    reached, cancelled, visits = threading.Event(), threading.Event(), []

    def pause(step):
        visits.append(step)
        reached.set()
        cancelled.wait(60)

    monkeypatch.setitem(ONNX_RULES, "Relu", pause)
    async with restride.connect_async() as client:
        call = asyncio.create_task(client.fill_inputs(model("(float[1] x) => (z) { y = Relu(x) z = Relu(y) }")))
        await asyncio.to_thread(reached.wait, 60)
        call.cancel()
        await asyncio.sleep(0.01)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await call
    assert len(visits) == 1


@pytest.mark.parametrize("count", [32_768, 32_769, 100_001])
def test_patterns_hold_across_the_chunks_that_they_are_written_in(embedded, count):
    lengths = embedded.fill_inputs(LENGTHS.encode(), shapes={"data": [3 * count + 7, 1], "x": [count]}).tensors["x"]
    assert lengths.sum() == 3 * count + 7 and lengths.min() == 1
    ids = embedded.fill_inputs(SEGMENTS.encode(), shapes={"data": [4 * count, 1], "x": [4 * count]}).tensors["x"]
    assert (ids[0], ids[-1]) == (0, count - 1) and set(np.diff(ids)) == {0, 1}
    source = model(OFFSETS.format(count), data=(2 * count,), one=[1], last=[2 * count])
    offsets = embedded.fill_inputs(source).tensors["x"]
    assert offsets[0] == 0 and np.diff([*offsets, 2 * count]).min() > 0
    net = op("ConstantFill", output="n", shape=[3], value=count, dtype=2) + op("LengthsRangeFill", inputs=["n"])
    *_, ranges = embedded.fill_inputs(data_net=net.encode()).tensors.values()
    assert np.array_equal(ranges, np.tile(np.arange(count), 3))
