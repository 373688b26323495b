"""What every transport offers, and the session through which a call uses one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol.operations import Operation, Request, Response
from restride.tensors.dtypes import Array

if TYPE_CHECKING:
    from restride.remote.transport.models.interface import Models


class Cancellation:
    """Lets one thread stop the calls that others are making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stops: list[Callable[[], object]] = []
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            stops = list(self._stops)
        for stop in stops:
            stop()

    def check(self) -> None:
        if self.cancelled:
            raise Error(Reason.CANCELLED, "the call was cancelled.", "CANCELLED")

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Calls `stop` if a cancellation comes during the block, and then raises CANCELLED at its end."""
        with self._lock:
            self.check()
            self._stops.append(stop)
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)
        self.check()


class Transport(Protocol):
    """Carries operations to the engine. It is safe to share between threads."""

    concurrency: int
    """How many calls a long job should keep in flight."""

    def can_carry(self, array: Array) -> bool:
        """Whether this view can be a buffer as it lies. If not, the caller makes a dense copy."""

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None,
        alignment_bytes: int,
        cancellation: Cancellation | None,
    ) -> tuple[Response, Sequence[Array]]:
        """Runs one operation, and returns its response and its output buffers.

        An array stands for the memory from its lowest address to its highest. The messages carry each buffer's
        `size_bytes` and no data, and may be shared between calls: neither side may change them. Results go into
        `outputs` if given, which must overlap no input, and else into new uint8 arrays that start on a multiple of
        `alignment_bytes`.
        """

    def bind(self, call: Callable[..., Any]) -> MethodType | None:
        """A call that copies one tensor, without its session argument, if this transport can repeat it more quickly."""

    def allocate(self, size_bytes: int) -> Array:
        """An uninitialised uint8 array that this transport moves at the least cost."""

    def models(self) -> "Models":
        """The model store. Raises NO_STORE if there is none."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Session:
    """A transport as one call sees it."""

    transport: Transport
    cancellation: Cancellation | None = None

    def check(self) -> None:
        """Raises CANCELLED if the call has been cancelled."""
        if self.cancellation:
            self.cancellation.check()

    @contextmanager
    def branch(self) -> Iterator["Session"]:
        """A session that is cancelled if this one is, and that can be cancelled without this one."""
        own = Cancellation()
        with self.cancellation.stopping(own.cancel) if self.cancellation else nullcontext():
            yield Session(self.transport, own)

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array] = (),
        outputs: Sequence[Array] | None = None,
        alignment_bytes: int = 64,
    ) -> tuple[Response, Sequence[Array]]:
        return self.transport.invoke(operation, request, inputs, outputs, alignment_bytes, self.cancellation)
