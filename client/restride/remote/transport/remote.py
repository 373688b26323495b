"""The transport to servers: it picks a server and a way for each call, and tries again when that may help."""

import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, sanitize
from restride.mapping.interfaces import Engine
from restride.reasons import Reason
from restride.remote.protocol import features, memfd
from restride.remote.protocol.connections import bearer
from restride.remote.protocol.frames import HEADER_FIELDS
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.protocol.statuses import CUT_MARK
from restride.remote.transport import shared_memory as shm
from restride.remote.transport.call import ClientCall, aligned_empty, call_unary
from restride.remote.transport.channels import Dialer, Endpoint, Rotation, TlsChoice, parse_addresses
from restride.remote.transport.engine import RemoteEngine
from restride.remote.transport.interface import Models, Session
from restride.remote.transport.stream import call_exchange
from restride.tensors.dtypes import Array
from restride.tensors.views import is_dense, span

Result = TypeVar("Result")

# Up to this size, one message each way is quicker than a stream, and than shared memory.
_UNARY_BYTES = 256 << 10

_PATIENCE_SECONDS: dict[str, float] = {
    Reason.SERVER_UNAVAILABLE: 20.0,
    Reason.SERVER_DRAINING: 20.0,
    Reason.STREAM_TRUNCATED: 20.0,
    Reason.PEER_STALLED: 20.0,
    Reason.QUEUE_FULL: 120.0,
}
"""The failures that may pass, and for how long a call with no timeout is tried again after the first of them."""
# An address that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_JITTER = random.SystemRandom()

_transports: "weakref.WeakSet[RemoteTransport]" = weakref.WeakSet()
_inherited: list[Rotation | None] = []
"""A parent's channels. To use or even to free one in a forked child can hang."""


class RemoteTransport:
    can_carry = staticmethod(is_dense)

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: TlsChoice = None,
        shared_memory: bool | None = None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(
                Reason.INVALID_TIMEOUT, f"timeout is {sanitize(timeout)}. Expected seconds above 0, or None."
            )
        if shared_memory and not memfd.SUPPORTED:
            raise shm.unavailable("this system has no memfd")
        self._targets = parse_addresses(address)
        self._dialer = Dialer(tls)
        # gRPC's deadlines overflow long before a float does.
        self._timeout = None if timeout is None else min(timeout, 1e7)
        authorization = bearer(_token_from_environment() if token is None else token)
        self.metadata = features.as_metadata([features.Feature.STRICT_REQUESTS])
        if authorization:
            self.metadata += (("authorization", authorization),)
        self._shared_memory = shared_memory
        self._requires_shared = bool(shared_memory)
        self._allows_shared = memfd.SUPPORTED and (shared_memory is None or self._requires_shared)
        self._answered = self._closed = False
        self.has_watched = False
        """Whether a watch has ever worked. If so, watchers wait out the store's failures."""
        self._begin_process()
        _transports.add(self)

    def _begin_process(self) -> None:
        self._lock = threading.Lock()
        self._rotation: Rotation | None = None
        self._shared = shm.SharedMemory(self._requires_shared)

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None,
        alignment_bytes: int,
        cancellation: Cancellation | None,
    ) -> tuple[Response, Sequence[Array]]:
        sources = [span(array) for array in inputs]
        results = None if outputs is None else [span(array) for array in outputs]
        deadline = self.deadline()
        call = ClientCall(operation, request, sources, results, alignment_bytes, cancellation, self.metadata, deadline)
        return self.retrying(lambda endpoint: self._attempt(endpoint, call), deadline, cancellation)

    def engine(self, cancellation: Cancellation | None) -> Engine:
        return RemoteEngine(Session(self, cancellation))

    def models(self) -> Models:
        from restride.remote.transport.models.remote import RemoteModels

        return RemoteModels(self, self._shared_memory)

    def deadline(self) -> float | None:
        """Of a call that starts now."""
        return None if self._timeout is None else time.monotonic() + self._timeout

    def retrying(
        self,
        attempt: Callable[[Endpoint], Result],
        deadline: float | None,
        cancellation: Cancellation | None,
        least_attempts: int = 1,
    ) -> Result:
        """Tries one server after another. With no deadline, patience starts to run out after `least_attempts`."""
        failures, first_failure = 0, math.inf
        while True:
            endpoint = self._next_endpoint()
            try:
                result = attempt(endpoint)
            except Error as error:
                self._check_open()
                failures, first_failure = failures + 1, min(first_failure, time.monotonic())
                if failures < least_attempts:
                    first_failure = time.monotonic()
                pause_seconds = self._pause_after(error, failures, first_failure, deadline)
                if pause_seconds is None:
                    raise
                endpoint.rest()
                with endpoint.reconnecting():
                    _pause(pause_seconds, cancellation)
            except Exception:
                # Another thread may have closed the channel or a segment under this call.
                self._check_open()
                raise
            else:
                self._answered = True
                return result

    def note_answer(self) -> None:
        self._answered = True

    def may_pass(self, error: Error) -> bool:
        """Whether waiting may cure it. It cannot cure an address that has never answered."""
        return self._answered and error.reason in _PATIENCE_SECONDS

    def _attempt(self, endpoint: Endpoint, call: ClientCall[Request, Response]) -> tuple[Response, Sequence[Array]]:
        if self._is_small(call):
            try:
                return call_unary(endpoint, call)
            except Error as error:
                outgrown = error.reason == Reason.RESPONSE_TOO_LARGE or error.message.endswith(CUT_MARK)
                if not (outgrown and call.operation in HEADER_FIELDS):
                    raise
        try:
            return call_exchange(endpoint, call, self._shared if self._allows_shared else None)
        except Error as error:
            if error.reason != Reason.SHARED_MEMORY_UNAVAILABLE:
                raise
        # The server may have died since it made its offer. If so, this fails in a way that is tried again.
        return call_exchange(endpoint, call, self._shared)

    def _is_small(self, call: ClientCall[Any, Any]) -> bool:
        if call.operation.always_streamed or (call.inputs and self._requires_shared):
            return False
        size_bytes = max(sum(map(len, call.inputs)), sum(map(len, call.outputs or ())))
        return bool(size_bytes + call.request.ByteSize() <= _UNARY_BYTES + 4096)

    def _pause_after(self, error: Error, failures: int, first_failure: float, deadline: float | None) -> float | None:
        """The seconds to wait before the next try, or None to give up."""
        if error.reason not in _PATIENCE_SECONDS:
            return None
        self._answered |= error.reason != Reason.SERVER_UNAVAILABLE
        if deadline is None:
            deadline = first_failure + (_PATIENCE_SECONDS[error.reason] if self._answered else _FIRST_CONTACT_SECONDS)
        if failures < len(self._targets):
            return 0.0
        longest = _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - len(self._targets), 10)
        pause_seconds = min(longest, _LONGEST_PAUSE_SECONDS) * _JITTER.uniform(0.5, 1)
        # The last try keeps enough time to fail with its own cause.
        left_seconds = deadline - time.monotonic() - 0.1
        return min(pause_seconds, left_seconds) if left_seconds > 0 else None

    def _next_endpoint(self) -> Endpoint:
        with self._lock:
            self._check_open()
            self._rotation = self._rotation or Rotation(self._targets, self._dialer)
            return self._rotation.next()

    def _check_open(self) -> None:
        if self._closed:
            raise Error(Reason.CLIENT_CLOSED, "the client is closed. Connect again.") from None

    def bind(self, call: Callable[..., Any]) -> None:
        return None

    def allocate(self, size_bytes: int) -> Array:
        worthwhile = size_bytes > (0 if self._requires_shared else _UNARY_BYTES)
        array = self._shared.allocate(size_bytes) if self._allows_shared and worthwhile else None
        return aligned_empty(size_bytes, 64) if array is None else array

    def close(self) -> None:
        with self._lock:
            self._closed = True
            rotation, self._rotation = self._rotation, None
        if rotation:
            rotation.close()
        self._shared.close()


def _token_from_environment() -> str:
    return os.environ.get("RESTRIDE_TOKEN") or os.environ.get("RESTRIDE_READ_TOKEN", "")


def _pause(seconds: float, cancellation: Cancellation | None) -> None:
    woken = threading.Event()
    with cancellation.stopping(woken.set) if cancellation else nullcontext():
        woken.wait(seconds)


def _after_fork() -> None:
    for transport in _transports:
        _inherited.append(transport._rotation)
        transport._shared.disown()
        transport._begin_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
