"""The latency of a 1 KiB call beside callers that are large, slow or many, as a multiple of its idle latency."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial

import grpc
import numpy as np

import restride
from benchmarks.timing import describe_machine, print_table
from restride.v1.service_pb2_grpc import RestrideServiceStub
from tests.rpc import loads
from tests.rpc.wire import to_channels_last
from tests.servers import Server, start_server

Load = Callable[[Server], AbstractContextManager[None]]

# The budget, and the load. A budget is small where the load is meant to fill it.
CASES: dict[str, tuple[str, Load]] = {
    "a plan of 150,000 tensors": ("2GiB", partial(loads.plans, tensor_count=150_000)),
    "4 plans of 3,000 tensors": ("2GiB", partial(loads.plans, tensor_count=3000, callers=4)),
    "4 plans of 100 tensors": ("2GiB", partial(loads.plans, tensor_count=100, callers=4)),
    "40 slow senders of chunks": ("128MiB", loads.slow_data),
    "40 slow senders of headers": ("128MiB", loads.slow_headers),
    "40 slow senders of unary requests": ("128MiB", loads.slow_requests),
    "a full queue of streams": ("128MiB", loads.queued_streams),
    "a full queue of unary calls": ("128MiB", loads.queued_requests),
}
TIMEOUT_SECONDS = 2
# With no pause, the calls that meet a delay would be few among those that follow it.
PAUSE_SECONDS = 0.002


def percentiles(address: str, seconds: float) -> list[float]:
    """The 99th percentile in milliseconds, for the SDK and for the generated stubs. A failure counts as a timeout."""
    array = np.zeros((1, 16, 8, 8), np.uint8)
    request = to_channels_last(array.shape, array)
    with (
        restride.connect(address, timeout=TIMEOUT_SECONDS) as client,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        calls = [
            partial(client.convert_layout, array, "NCHW", "NHWC"),
            partial(RestrideServiceStub(channel).ConvertLayout, request, timeout=TIMEOUT_SECONDS),
        ]
        samples, deadline = [], time.monotonic() + seconds
        while time.monotonic() < deadline:
            samples.append([_seconds_of(call) for call in calls])
    return list(np.percentile(samples, 99, axis=0) * 1000)


def _seconds_of(call: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    with suppress(restride.Error, grpc.RpcError):
        call()
        return time.perf_counter() - start
    return TIMEOUT_SECONDS


def measure(server: Server, load: Load, caller: Executor, seconds: float) -> list[float]:
    """The SDK's idle milliseconds, and then the ratio of loaded to idle for the SDK and for the stubs."""
    caller.submit(percentiles, server.address, 0.2).result()
    idle = caller.submit(percentiles, server.address, seconds / 2).result()
    with load(server):
        loaded = caller.submit(percentiles, server.address, seconds).result()
    return [idle[0], *np.divide(loaded, idle)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="how long each load is measured")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    rows = []
    # The small calls come from a process of their own, so that they never wait for the GIL behind the load's threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as caller:
        for name, (budget, load) in CASES.items():
            if arguments.only in name:
                with start_server("--memory-limit", budget, "--stall-timeout", 600) as server:
                    rows.append([name, *measure(server, load, caller, arguments.seconds)])
    print_table(["99th percentile beside", "idle, ms", "SDK / idle", "stubs / idle"], rows)


if __name__ == "__main__":
    main()
