"""A server's plans for the store keep within its memory and end with their callers, and old servers are noticed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import ml_dtypes
import numpy as np
import psutil
import pytest

import restride
from restride.v1 import model_pb2
from tests.refusals import failed, refused
from tests.servers import start_server, wait_until

TENSORS = {f"w{index}": np.ones(1, np.float32) for index in range(1000)}
COPIES = {"rule": [{"match": "*", "keep": True, "rename": f"*.{index}"} for index in range(900)]}
"""It makes 900,000 tensors of them."""


def workers_of(server):
    return [worker for forks in psutil.Process(server.process.pid).children() for worker in forks.children()]


@pytest.mark.slow
def test_a_plan_that_outgrows_the_budget_is_refused_within_the_formula(tmp_path):
    with start_server("--store", tmp_path, "--memory-limit", "32MiB") as server:
        client = restride.connect(server.address, timeout=120)
        client.publish("m", TENSORS)
        for call in (
            lambda: client.fetch("m", recipe=COPIES),
            lambda: client.pull("m", tmp_path / "out", recipe=COPIES, dry_run=True),
            lambda: client.publish("m", TENSORS, targets={"cpu": COPIES}),
        ):
            with refused("MEMORY_LIMIT_EXCEEDED"):
                call()
        assert server.memory_bytes("VmHWM") < (48 + 150) << 20
        assert client.fetch("m", dtype="float16").version == 1


@pytest.mark.parametrize("call", ["fetch", "publish"])
def test_a_plan_ends_with_its_caller(store_servers, name, call):
    server = store_servers("folder")
    with ThreadPoolExecutor(1) as pool, restride.connect(server.address) as client:
        client.publish(name, TENSORS)
        if call == "fetch":
            pool.submit(client.fetch, name, recipe=COPIES)
        else:
            pool.submit(client.publish, name, TENSORS, targets={"cpu": COPIES})
        # A worker that is stopped never ends by itself.
        wait_until(lambda: workers_of(server), 60)[0].suspend()
    wait_until(lambda: not workers_of(server) and not server.metric("restride_memory_in_use_bytes"))


def test_a_plan_from_a_worker_moves_every_kind_of_dtype(store_servers, name):
    values = np.arange(6).reshape(2, 3)
    model = {f"{dtype.__name__}.w": values.astype(dtype) for dtype in (np.int8, ml_dtypes.bfloat16, np.complex64)}
    with restride.connect(store_servers("folder").address) as client:
        client.publish(name, model)
        fetched = client.fetch(name, recipe={"rule": [{"match": "*.w", "from": "OI", "to": "IO"}]})
    for key, tensor in model.items():
        np.testing.assert_array_equal(fetched[key], tensor.T, strict=True)


@contextmanager
def recording_server(headers, confirms):
    """It answers each call with success, and adds each publish's header to `headers`."""

    def answering(reply):
        def answer(requests, context):
            if isinstance(reply, model_pb2.PublishResponse):
                headers.append(model_pb2.PublishRequest.FromString(next(requests)).header)
            if confirms:
                context.send_initial_metadata([("restride-features", "strict_requests")])
            yield reply.SerializeToString()

        return grpc.stream_stream_rpc_method_handler(answer)

    methods = {
        "Publish": answering(model_pb2.PublishResponse(version=1)),
        "Fetch": answering(model_pb2.FetchResponse(header={"version": 1})),
        "Watch": answering(model_pb2.WatchResponse(version=1)),
        "List": answering(model_pb2.ListResponse(name="m")),
        "Delete": answering(model_pb2.DeleteResponse(versions=[1])),
    }
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("restride.v1.ModelService", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with restride.connect(f"127.0.0.1:{port}", timeout=30) as client:
                yield client
        finally:
            server.stop(0).wait()


def test_no_answer_is_used_from_a_server_that_may_have_skipped_fields():
    with recording_server([], confirms=False) as client:
        for call in (
            lambda: client.publish("m", {"w": np.ones(1)}),
            lambda: client.fetch("m"),
            lambda: next(client.watch("m")),
            client.list_models,
            lambda: client.delete("m"),
        ):
            with failed("SERVER_TOO_OLD", "strict_requests"):
                call()
