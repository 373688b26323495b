"""The transport to servers: it picks a way for each call, which is one message, a stream or shared memory."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from restride.cancellation import Cancellation
from restride.errors import Error
from restride.mapping.interfaces import Engine
from restride.reasons import Reason
from restride.remote.protocol import memfd
from restride.remote.protocol.frames import HEADER_FIELDS
from restride.remote.protocol.operations import Operation, Request, Response
from restride.remote.protocol.statuses import CUT_MARK
from restride.remote.transport import shared_memory as shm
from restride.remote.transport.call import ClientCall, aligned_empty, call_unary
from restride.remote.transport.channels import Endpoint, TlsChoice
from restride.remote.transport.engine import RemoteEngine
from restride.remote.transport.interface import Models, Session
from restride.remote.transport.models import RemoteModels
from restride.remote.transport.servers import Servers
from restride.remote.transport.stream import call_exchange
from restride.tensors.dtypes import Array
from restride.tensors.views import is_dense, span

# Up to this size, one message each way is quicker than a stream, and than shared memory.
_UNARY_BYTES = 256 << 10

_transports: "weakref.WeakSet[RemoteTransport]" = weakref.WeakSet()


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
        if shared_memory and not memfd.SUPPORTED:
            raise shm.unavailable("this system has no memfd")
        self._servers = Servers(address, timeout, token, tls)
        self._models = RemoteModels(self._servers, shared_memory)
        self._requires_shared = bool(shared_memory)
        self._allows_shared = memfd.SUPPORTED and (shared_memory is None or self._requires_shared)
        self._shared = shm.SharedMemory(self._requires_shared)
        _transports.add(self)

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
        metadata, deadline = self._servers.metadata, self._servers.deadline()
        call = ClientCall(operation, request, sources, results, alignment_bytes, cancellation, metadata, deadline)
        return self._servers.retrying(lambda endpoint: self._attempt(endpoint, call), deadline, cancellation)

    def engine(self, cancellation: Cancellation | None) -> Engine:
        return RemoteEngine(Session(self, cancellation))

    def models(self) -> Models:
        return self._models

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

    def bind(self, call: Callable[..., Any]) -> None:
        return None

    def allocate(self, size_bytes: int) -> Array:
        worthwhile = size_bytes > (0 if self._requires_shared else _UNARY_BYTES)
        array = self._shared.allocate(size_bytes) if self._allows_shared and worthwhile else None
        return aligned_empty(size_bytes, 64) if array is None else array

    def close(self) -> None:
        self._servers.close()
        self._shared.close()


def _after_fork() -> None:
    for transport in _transports:
        transport._servers.after_fork()
        transport._shared.disown()
        transport._shared = shm.SharedMemory(transport._requires_shared)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
