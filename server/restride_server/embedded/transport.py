"""The transport to an engine in this process. It calls the service's handlers, with no serialization and no copy."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MethodType
from typing import Any

from restride.cancellation import Cancellation
from restride.mapping.interfaces import Engine
from restride.remote.protocol.models import no_store
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.transport.interface import Models, client_closed
from restride.tensors.dtypes import Array
from restride.tensors.views import has_whole_strides
from restride_server.embedded.repeats import with_cache
from restride_server.fillers.cancellation import stopping_when
from restride_server.kernel import CallCache, allocate
from restride_server.service.engine import NativeEngine, check_executor_settings, memory_bytes
from restride_server.service.handlers import plan_job
from restride_server.service.job import Job


def _plan_until(cancellation: Cancellation, operation: Operation[Request, Response], request: Request) -> Job[Response]:
    with stopping_when(lambda: cancellation.cancelled):
        job = plan_job(operation, request)
    cancellation.check()
    return job


class EmbeddedTransport:
    can_carry = staticmethod(has_whole_strides)

    def __init__(
        self,
        store: object = None,
        cache_dir: Path | None = None,
        cache_limit_bytes: int | None = None,
        call_bytes: int = sys.maxsize,
    ) -> None:
        """`call_bytes` bounds each batch of a conversion."""
        self._models: Models | None = None
        if store is not None:
            from restride_server.embedded.models import EmbeddedModels  # Most clients never need the store's modules.

            self._models = EmbeddedModels(store, cache_dir, cache_limit_bytes, self._check_ready)
        self._engine = NativeEngine(memory_bytes(), call_bytes)
        self._closed = self._has_started = False
        self._caches: list[CallCache] = []

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None,
        alignment_bytes: int,
        cancellation: Cancellation | None,
    ) -> tuple[Response, Sequence[Array]]:
        self._check_ready()
        job = plan_job(operation, request) if cancellation is None else _plan_until(cancellation, operation, request)
        needed_bytes = job.scratch_bytes + (sum(job.output_sizes_bytes) if outputs is None else 0)
        # Linux may grant more than it has, and then kill the process that touches it.
        if needed_bytes > self._engine.memory_bytes:
            raise self._engine.too_large(needed_bytes)
        try:
            if outputs is None:
                outputs = [allocate(size_bytes, alignment_bytes) for size_bytes in job.output_sizes_bytes]
            job.run_until(inputs, outputs, cancellation)
        except MemoryError:
            raise self._engine.too_large(needed_bytes) from None
        return job.response, outputs

    def bind(self, call: Callable[..., Any]) -> MethodType:
        self._caches.append(cache := CallCache())
        return with_cache(call, self, cache)

    def allocate(self, size_bytes: int) -> Array:
        return self._engine.allocate(size_bytes)

    def engine(self, cancellation: Cancellation | None) -> Engine:
        self._check_ready()
        return self._engine

    def models(self) -> Models:
        if self._models is None:
            raise no_store('Connect with store="DIR", or to a server that has one.')
        self._check_ready()
        return self._models

    def _check_ready(self) -> None:
        if not self._has_started:
            check_executor_settings()
            self._has_started = True
        if self._closed:
            raise client_closed()

    def close(self) -> None:
        self._closed = True
        for cache in self._caches:
            cache.close()
