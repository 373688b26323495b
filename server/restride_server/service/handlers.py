"""The service: from an operation and its request to a job. Both the server and the embedded client start here."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from cachetools import FIFOCache

from restride import limits
from restride.remote.protocol import operations
from restride.remote.protocol.features import Feature
from restride.remote.protocol.operations import Operation, Request, Response
from restride.v1.service_pb2 import GetServerInfoRequest, GetServerInfoResponse
from restride.version import __version__
from restride_server.kernel import Constant, kernel_path, thread_count
from restride_server.service import devices, fill, flat, layouts, maps, packing
from restride_server.service.job import Job

_CACHE_BYTES = 32 << 20
_LONGEST_CACHED_REQUEST_BYTES = 256 << 10
# About what a job, and each copy of its plan, take in Python and compiled.
_JOB_BYTES, _COPY_BYTES = 4096, 1536


def _server_info(request: GetServerInfoRequest) -> Job[GetServerInfoResponse]:
    stated = {limit.name: limit.most for limit in limits.ALL}
    return Job(
        GetServerInfoResponse(
            version=__version__,
            limits=stated,
            kernel_path=kernel_path(),
            threads=thread_count(),
            features=sorted(Feature),
        )
    )


_HANDLERS: dict[Operation[Any, Any], Callable[[Any], Job[Any]]] = {
    operations.CONVERT_LAYOUT: layouts.convert_layout,
    operations.RELAYOUT: layouts.relayout,
    operations.PACK_FLAT: flat.pack_flat,
    operations.SPLIT_FLAT: flat.split_flat,
    operations.PACK: packing.pack,
    operations.SPLIT: packing.split,
    operations.APPLY_MAP: maps.apply_map,
    operations.DEVICE_TO_OPTION: devices.device_to_option,
    operations.OPTION_TO_DEVICE: devices.option_to_device,
    operations.CONVERT_DEVICE: devices.convert_device,
    operations.PLAN_OFFSETS: flat.plan_offsets,
    operations.PLAN_PACK: packing.plan_pack,
    operations.FILL_INPUTS: fill.fill_inputs,
    operations.FILL_PARAMETERS: fill.fill_parameters,
    operations.GET_SERVER_INFO: _server_info,
}


class _Cached(NamedTuple):
    job: Job[Any]
    size_bytes: int


def _start_cache() -> None:
    global _jobs, _lock
    _jobs, _lock = FIFOCache(_CACHE_BYTES, lambda cached: cached.size_bytes), threading.Lock()


_jobs: FIFOCache[tuple[str, bytes], _Cached]
_lock: threading.Lock
_start_cache()
# Another thread may hold the lock, halfway through a change, at the moment of a fork.
os.register_at_fork(after_in_child=_start_cache)


def plan_job(operation: Operation[Request, Response], request: Request) -> Job[Response]:
    """Checks a request whose tensors have sizes and no data. A repeated request for copies is planned only once."""
    if not operation.cached:
        return _HANDLERS[operation](request)
    serialized = request.SerializeToString()
    if len(serialized) > _LONGEST_CACHED_REQUEST_BYTES:
        return _HANDLERS[operation](request)
    key = operation.name, serialized
    try:
        # Reading a FIFO cache changes nothing in it, so it takes no lock.
        return _jobs[key].job
    except KeyError:
        pass
    job = _HANDLERS[operation](request)
    if (size_bytes := _size_bytes(job) + len(serialized)) <= _CACHE_BYTES // 4:
        with _lock:
            _jobs[key] = _Cached(job, size_bytes)
    return job


def _size_bytes(job: Job[Any]) -> int:
    sources = [copy.source.buffer for copy in job.plan or ()]
    constants_bytes = sum(len(source.data) for source in sources if isinstance(source, Constant))
    return _JOB_BYTES + _COPY_BYTES * len(sources) + 2 * constants_bytes + 4 * int(job.response.ByteSize())
