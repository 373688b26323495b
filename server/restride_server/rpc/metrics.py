"""The Prometheus metrics. No label holds a client's text."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_CALLS = Counter("restride_calls", "Finished calls.", ["operation", "transport", "code"])
_SECONDS = Histogram(
    "restride_call_duration_seconds",
    "From a call's arrival to its end, the queue included.",
    ["operation"],
    buckets=[0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100],
)
_BYTES = Counter("restride_tensor_bytes", "Tensor data of the calls that succeeded.", ["direction", "transport"])
CONVERSIONS = Counter("restride_conversions", "Forms of published models that were built.")
SAVED_BYTES = Counter("restride_saved_bytes", "Bytes of forms that readers were spared, by getting differences.")

_GAUGES = {
    name: Gauge(f"restride_{name}", text)
    for name, text in {
        "memory_limit_bytes": "The memory budget.",
        "memory_in_use_bytes": "The part of the budget that calls hold.",
        "queue_length": "Calls that wait for memory.",
        "active_calls": "Calls in progress, queued ones included.",
        "shared_segments": "Segments of shared memory that clients have handed over.",
        "watchers": "Calls that wait for a newer version of a model.",
        "cache_bytes": "The size of the cache of forms.",
        "cache_limit_bytes": "The size above which forms are evicted.",
    }.items()
}


class _Series(NamedTuple):
    calls: Counter
    seconds: Histogram
    received_bytes: Counter
    sent_bytes: Counter


@cache
def _series(operation: str, transport: str, code: str) -> _Series:
    moved = (_BYTES.labels(direction, transport) for direction in ("received", "sent"))
    return _Series(_CALLS.labels(operation, transport, code), _SECONDS.labels(operation), *moved)


def expect(operation: str, *transports: str) -> None:
    """Starts the count of internal failures at 0. Prometheus sees no increase in a series that first appears at 1."""
    for transport in transports:
        _CALLS.labels(operation, transport, "INTERNAL")


def count_call(operation: str, transport: str, code: str, seconds: float, input_bytes: int, output_bytes: int) -> None:
    series = _series(operation, transport, code)
    series.calls.inc()
    series.seconds.observe(seconds)
    if code == "OK":
        series.received_bytes.inc(input_bytes)
        series.sent_bytes.inc(output_bytes)


def watch(**readings: Callable[[], float]) -> None:
    for name, read in readings.items():
        _GAUGES[name].set_function(read)
