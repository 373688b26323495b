"""Remote calls against their peers: a float32 tensor from NCHW to NHWC, there and back on loopback."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np

import restride
from benchmarks import remote_peers as peers
from benchmarks.timing import describe_machine, print_table, take_turns
from tests.servers import start_server

MIB = 1 << 20
# The shape, and the number of rounds.
CASES = {
    "1KiB": ((1, 4, 8, 8), 200),
    "1MiB": ((4, 64, 32, 32), 60),
    "24.5MiB": ((8, 64, 112, 112), 15),
    "1GiB": ((256, 64, 128, 128), 3),
}
TCP, SHARED, IN_PLACE = "Restride, TCP", "Restride, default (shared memory)", "Restride, arrays from `client.empty`"
PLAIN, FLIGHT, FLIGHT_BY_IMAGE = "plain unary service", "Flight, one batch", "Flight, a batch an image"
ECHO = "bare grpcio echo"


def time_case(shape: tuple[int, ...], rounds: int) -> dict[str, float]:
    """The median seconds of each contestant, once its result has been checked."""
    array = np.random.default_rng(0).random(shape, np.float32)
    expected = peers.channels_last(array)
    with ExitStack() as stack:
        address = stack.enter_context(start_server()).address
        plain, flight, echo = (stack.enter_context(peers.running(name)) for name in ("plain", "flight", "echo"))
        tcp = stack.enter_context(restride.connect(address, shared_memory=False))
        default = stack.enter_context(restride.connect(address))
        source, out = default.empty(shape, np.float32), default.empty(expected.shape, np.float32)
        source[...] = array
        contestants: dict[str, Callable[[], np.ndarray]] = {
            TCP: partial(tcp.convert_layout, array, "NCHW", "NHWC"),
            SHARED: partial(default.convert_layout, array, "NCHW", "NHWC"),
            IN_PLACE: partial(default.convert_layout, source, "NCHW", "NHWC", out=out),
            PLAIN: partial(peers.call_plain(plain), array),
            FLIGHT: partial(peers.call_flight(flight), array),
            FLIGHT_BY_IMAGE: partial(peers.call_flight(flight, by_image=True), array),
            ECHO: partial(peers.call_echo(echo), array),
        }
        if array.nbytes > 512 * MIB:
            # In one message, these need six times the tensor's size in memory.
            del contestants[PLAIN], contestants[FLIGHT]
        for name, run in contestants.items():
            assert np.array_equal(run(), array if name == ECHO else expected), f"{name} is wrong"
        return take_turns(contestants, rounds=rounds, summary=median)


def crowd(shared_memory: bool | None, clients: int = 32, budget_bytes: int = 256 * MIB) -> tuple[float, float]:
    """The seconds that many calls of 32 MiB take together, and the server's peak above idle, in budgets."""
    # One image cannot be cut into slabs, so the server holds each job whole.
    array = np.random.default_rng(0).random((1, 128, 256, 256), np.float32)
    expected = peers.channels_last(array)
    with start_server("--memory-limit", f"{budget_bytes // MIB}MiB") as server:

        def call(_: int) -> bool:
            with restride.connect(server.address, shared_memory=shared_memory) as client:
                return np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), expected)

        idle_bytes, start = server.memory_bytes(), time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            assert all(threads.map(call, range(clients))), "a result is wrong"
        return time.perf_counter() - start, (server.memory_bytes("VmHWM") - idle_bytes) / budget_bytes


def _ratios(results: dict[str, dict[str, float]]) -> list[tuple[str, float, str]]:
    rows = []
    if seconds := results.get("24.5MiB"):
        flight = min(seconds[FLIGHT], seconds[FLIGHT_BY_IMAGE])
        rows += [
            ("24.5 MiB: speed of TCP / plain service", seconds[PLAIN] / seconds[TCP], "≥ 4"),
            ("24.5 MiB: speed of TCP / the faster Flight", flight / seconds[TCP], "≥ 1.2, or the next"),
            ("24.5 MiB: speed of TCP / echo", seconds[ECHO] / seconds[TCP], "≥ 0.85"),
            ("24.5 MiB: speed of shared memory / the faster Flight", flight / seconds[SHARED], "≥ 2.5"),
        ]
    if seconds := results.get("1KiB"):
        rows.append(("1 KiB: latency / plain service", max(seconds[TCP], seconds[SHARED]) / seconds[PLAIN], "≤ 1.5"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "crowd"], default=[*CASES, "crowd"])
    chosen = parser.parse_args().only
    print(describe_machine(), end="\n\n")

    results = {name: time_case(*case) for name, case in CASES.items() if name in chosen}
    if results:
        names = next(iter(results.values()))
        rows = [[name, *(s[name] * 1000 if name in s else None for s in results.values())] for name in names]
        print_table(["median milliseconds", *results], rows)
    ratios = _ratios(results)
    if "crowd" in chosen:
        for name, shared_memory in (("TCP", False), ("shared memory", None)):
            seconds, peak = crowd(shared_memory)
            ratios.append((f"32 clients of 32 MiB, {name} ({seconds:.1f} s): peak above idle / budget", peak, "≤ 1.5"))
    print_table(["ratio", "measured", "target"], ratios)


if __name__ == "__main__":
    main()
