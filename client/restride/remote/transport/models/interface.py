"""What every transport offers of a model store."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

if TYPE_CHECKING:
    from restride.remote.transport.interface import Session
    from restride.v1.model_pb2 import FetchHeader, FetchRequest, PublishHeader

TensorBytes = Callable[[], Generator[memoryview, None, None]]
"""Gives the bytes of the untied tensors, in order and cut anywhere. It is called once for each attempt."""


class Fetched(NamedTuple):
    header: "FetchHeader"
    file: BinaryIO | None = None
    """The form's file, if this process can map it. Its digests have been checked."""
    read: Callable[[int, int], Iterator[memoryview]] | None = None
    """Otherwise, gives its bytes from one offset up to another."""


class Models(Protocol):
    """Each call is given the session of the transport that it belongs to."""

    def publish(self, session: "Session", header: "PublishHeader", data: TensorBytes) -> int: ...

    def fetch(self, session: "Session", request: "FetchRequest") -> AbstractContextManager[Fetched]: ...

    def wait(self, session: "Session", name: str, after: int) -> int:
        """The newest version, once it is above `after`."""

    def versions(self, session: "Session") -> dict[str, list[int]]: ...

    def delete(self, session: "Session", name: str, version: int | None) -> list[int]:
        """Removes one version, or for None all. Returns their numbers."""
