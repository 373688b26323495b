"""What every transport offers, and the session through which a call uses one."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn, Protocol

from restride.cancellation import Cancellation
from restride.errors import Error
from restride.installation import engine_not_installed
from restride.mapping.interfaces import Engine
from restride.reasons import Reason
from restride.remote.protocol.operations import Operation, Request, Response
from restride.tensors.dtypes import Array

if TYPE_CHECKING:
    from restride.v1.model_pb2 import (
        FetchHeader,
        FetchRequest,
        PublishHeader,
        PublishResponse,
        TagRequest,
        VersionsRequest,
        VersionsResponse,
    )


Items = Callable[[bytes], Generator[memoryview, None, None]]
"""Takes the base's digests, and gives the data of a publish, cut anywhere. It is called once for each attempt.

A part must not change until the attempt ends, and an empty one only shows that work goes on.
"""


class Fetched(NamedTuple):
    header: "FetchHeader"
    file: BinaryIO | None = None
    """The form's file, if this process can map it."""
    read: Callable[[int, int], Iterator[memoryview]] | None = None
    """Otherwise, gives its bytes from one offset up to another."""
    download: "Callable[[FetchRequest, str], AbstractContextManager[Fetched]] | None" = None
    """With `read`: streams another range, within the same timeout, of a file that has this digest if one is given."""
    true_header: "Callable[[], FetchHeader] | None" = None
    """With `read`: waits for the header that follows an early one."""


class Models(Protocol):
    """Each call is given the session of the transport that it belongs to."""

    timeout_seconds: float | None

    def publish(self, session: "Session", header: "PublishHeader", items: Items) -> "PublishResponse":
        """The response that has the version, or the id of a part."""

    def fetch(self, session: "Session", request: "FetchRequest") -> AbstractContextManager[Fetched]: ...

    def wait(self, session: "Session", name: str, tag: str, after: int) -> int:
        """The newest version, once it is above `after`. Or the tag's version, once that is another."""

    def models(self, session: "Session") -> dict[str, list[int]]: ...

    def versions(self, session: "Session", request: "VersionsRequest") -> "list[VersionsResponse]": ...

    def tag(self, session: "Session", request: "TagRequest") -> None: ...

    def delete(self, session: "Session", name: str, version: int | None) -> list[int]:
        """Removes one version, or for None all. Returns their numbers."""


class Transport(Protocol):
    """Carries operations to the engine. It is safe to share between threads."""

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

    def engine(self, cancellation: Cancellation | None) -> Engine:
        """What runs one conversion. A server is asked for its budget."""

    def models(self) -> Models:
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

    def engine(self) -> Engine:
        return self.transport.engine(self.cancellation)

    def invoke(
        self,
        operation: Operation[Request, Response],
        request: Request,
        inputs: Sequence[Array] = (),
        outputs: Sequence[Array] | None = None,
        alignment_bytes: int = 64,
    ) -> tuple[Response, Sequence[Array]]:
        return self.transport.invoke(operation, request, inputs, outputs, alignment_bytes, self.cancellation)


def client_closed() -> Error:
    return Error(Reason.CLIENT_CLOSED, "the client is closed. Connect again.")


def _refuse(*arguments: object) -> NoReturn:
    raise engine_not_installed()


class AbsentTransport:
    invoke = allocate = engine = models = can_carry = staticmethod(_refuse)

    def bind(self, call: object) -> None:
        return None

    def close(self) -> None:
        """It holds nothing."""
