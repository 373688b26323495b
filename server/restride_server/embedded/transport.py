"""The transport to an engine in this process. It calls the service's handlers, with no serialization and no copy."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from types import MethodType
from typing import Any

from restride.cancellation import Cancellation
from restride.errors import Error, warn
from restride.mapping.interfaces import Engine
from restride.reasons import Reason
from restride.remote.protocol.models import no_store
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.transport.interface import Fetched, Items, Models, Session
from restride.tensors.dtypes import Array
from restride.tensors.views import has_whole_strides
from restride.v1.model_pb2 import (
    FetchRequest,
    PublishHeader,
    PublishResponse,
    TagRequest,
    VersionsRequest,
    VersionsResponse,
)
from restride_server.embedded.repeats import with_cache
from restride_server.fillers.cancellation import stopping_when
from restride_server.kernel import CallCache, allocate
from restride_server.service.engine import NativeEngine, check_executor_settings, memory_bytes
from restride_server.service.handlers import plan_job
from restride_server.service.job import Job
from restride_server.store.models import POLL_SECONDS, ModelStore, is_news
from restride_server.store.planner import Planner
from restride_server.store.publishing import new_attempt

_sleepers: set[threading.Event] = set()
"""The watchers in this process. A publish or a tag wakes them all, and each looks at its own store."""


def _wake_watchers() -> None:
    for sleeper in _sleepers.copy():
        sleeper.set()


class EmbeddedModels:
    timeout_seconds: float | None = None

    def __init__(
        self, location: object, cache_dir: Path | None, cache_limit_bytes: int | None, check_open: Callable[[], None]
    ) -> None:
        self._store, self._check_open = ModelStore(location, cache_dir, cache_limit_bytes), check_open
        self._has_answered = False
        """Whether the store has ever answered a watcher. If so, watchers wait out its failures."""

    def publish(self, session: Session, header: PublishHeader, items: Items) -> PublishResponse:
        self._check_open()
        self._tidy()
        # An attempt fills in what carries over, and the caller may repeat it.
        with closing(new_attempt(self._store, deepcopy(header))) as attempt:
            if (outcome := attempt.begin(session, Planner())) is None:
                for warning in attempt.warnings:
                    warn(warning)
                with closing(items(attempt.base_digests)) as data:
                    attempt.receive(session, data)
                outcome = attempt.commit(session, Planner())
        _wake_watchers()
        self._store.keep_newest(header.name, header.keep, outcome.version)
        return outcome

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        self._check_open()
        (version, options), forms = self._store.resolve(request), self._store.forms
        if request.dry_run:
            yield Fetched(forms.planned_header(session, version, options, request, Planner()))
            return
        form = forms.obtain(session, version, options, Planner(), recheck=request.recheck)
        with form.entry.file as file:
            yield Fetched(forms.header(form, version, options, request), file)

    def wait(self, session: Session, name: str, tag: str, after: int) -> int:
        woken = threading.Event()
        _sleepers.add(woken)
        try:
            while True:
                self._check_open()
                session.check()
                woken.clear()
                try:
                    version, self._has_answered = self._store.watched(name, tag), True
                    if is_news(version, tag, after):
                        return version
                except Error as error:
                    if not (self._has_answered and error.reason == Reason.STORE_UNAVAILABLE):
                        raise
                woken.wait(POLL_SECONDS)
        finally:
            _sleepers.remove(woken)

    def versions(self, session: Session, request: VersionsRequest) -> list[VersionsResponse]:
        self._check_open()
        return self._store.versions(request)

    def tag(self, session: Session, request: TagRequest) -> None:
        self._check_open()
        self._store.tag(request)
        _wake_watchers()

    def models(self, session: Session) -> dict[str, list[int]]:
        self._check_open()
        return self._store.catalog.models()

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        self._check_open()
        deleted = self._store.delete(name, version)
        self._tidy()
        return deleted

    def _tidy(self) -> None:
        """With no server, those who change the store collect its garbage."""
        with suppress(Error):
            self._store.tidy()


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
            from restride_server.embedded.transport import EmbeddedModels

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
        return self._models

    def _check_ready(self) -> None:
        if not self._has_started:
            check_executor_settings()
            self._has_started = True
        if self._closed:
            raise Error(Reason.CLIENT_CLOSED, "the client is closed. Connect again.")

    def close(self) -> None:
        self._closed = True
        for cache in self._caches:
            cache.close()
