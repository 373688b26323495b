"""The three things that a tensor map needs in order to run: readers, an engine and a sink.

    readers ── windows of the inputs ──▶ engine ── ranges of the outputs ──▶ sink

`pipeline/run.py` has the one loop over them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from restride.cancellation import Cancellation
from restride.mapping.tensor_map import TensorMap
from restride.tensors.dtypes import Array


class Window(NamedTuple):
    """Strided elements of a tensor's memory, counted from its element (0, ..., 0)."""

    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class Reader(Protocol):
    """Gives windows of one tensor, wherever it lies. A tensor of a dtype with blocks is one axis of bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def strides_elements(self) -> tuple[int, ...] | None:
        """None if it lies in C order."""

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        """The window, or else the whole tensor. It is written to `out` if that is given, and else may be a view.

        Only the bits count, so the result and `out` may have any dtype of the right width, in native byte order.
        """


class Conversion(NamedTuple):
    """A tensor map, with the way to its data."""

    tensor_map: TensorMap
    open: Callable[[int], Reader]
    """Takes the index of an untied input. It may be slow, as when it checks a digest, so a reader is kept in use."""
    arrays: Sequence[Array] | None = None
    """What each input's reader gives, if all lie in memory already."""


class Engine(Protocol):
    """Copies and casts. Threads may share it."""

    @property
    def is_local(self) -> bool:
        """Whether it works where the arrays lie. Any other is sent only the elements that change."""

    @property
    def concurrency(self) -> int:
        """How many calls to keep in flight."""

    @property
    def call_bytes(self) -> int:
        """The most that the sources and results of one call may take."""

    def allocate(self, size_bytes: int, alignment_bytes: int = 64) -> Array:
        """An uninitialised uint8 array that this engine writes at the least cost."""

    def apply(
        self, tensor_map: TensorMap, sources: Sequence[Array], buffers: Sequence[Array | None], stop: Cancellation
    ) -> Sequence[Array]:
        """The bytes of each output: in its buffer, or for None in a new one. `sources` are the inputs."""


class Sink(Protocol):
    """Takes the bytes of outputs, in C order."""

    @property
    def order(self) -> Sequence[int]:
        """The indices of the outputs that it wants, in the order in which it wants them."""

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> Array | None:
        """The bytes in which any thread may make a range of an output in place. None sends that range to `write`."""

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        """Takes the next bytes of an output, in the caller's thread. An output with no elements has none."""


Fill = Callable[[Sink], None]
"""Runs a conversion into a sink."""
