"""The three things that a tensor map needs in order to run: readers, an engine and a sink.

    readers ── windows of the inputs ──▶ engine ── ranges of the outputs ──▶ sink

`pipeline/run.py` has the one loop over them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from restride.cancellation import Cancellation
from restride.mapping.tensor_map import Output, TensorMap
from restride.tensors.dtypes import Array, DType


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


class Encoding(NamedTuple):
    """A weight that the map makes, and that is then encoded into several outputs."""

    weight: Output
    format: str
    outputs: tuple[int, ...]
    """Their indices, in the order of the format's `specs`. Each copies an input that is never opened."""


class Conversion(NamedTuple):
    """A tensor map, with the way to its data."""

    tensor_map: TensorMap
    open: Callable[[int], Reader]
    """Takes the index of an untied input. It may be slow, as when it checks a digest, so a reader is kept in use."""
    arrays: Sequence[Array] | None = None
    """What each input's reader gives, if all lie in memory already."""
    encodings: Mapping[int, Encoding] = {}
    """By the index of each of their outputs."""


class EncodeCall(NamedTuple):
    """Encodes a matrix, or some of its rows that start on a block."""

    name: str
    """Of the tensor, for messages."""
    format: str
    """As `values.table.format_named` takes it."""
    dtype: DType
    """Of `values`: float32, bfloat16 or float16."""
    values: Array
    """Rows and columns, with any step between the rows."""
    results: Sequence[Array]
    """Bytes to fill, one array for each of the format's `coded_specs`."""


class DecodeCall(NamedTuple):
    """Decodes a matrix, or a rectangle of one that starts on a block and on a byte.

    In float32, each value is (code - zero) * (scale * factor) + bias. It is then rounded once, to `dtype`. Every array
    has rows and columns, with any step between the rows, and any NumPy dtype of the right width.
    """

    name: str
    """Of the tensor, for messages."""
    element: str
    """A code is "e4m3", "e2m1", "int8" or "uint". "q8_0" and "q4_0" are GGUF's blocks, which hold their own scales."""
    bits: int
    """Of a code: 1 to 8 for "uint". A row is one stream of bits, the lowest first."""
    codes: Array
    """Bytes."""
    dtype: DType
    """Of `result`: float32, bfloat16 or float16."""
    result: Array
    block: tuple[int, int] = (1, 32)
    """The rows and columns that share a scale. The last blocks may be short."""
    scale_dtype: DType | None = None
    """Of `scales` and `biases`: float32, bfloat16, float16, float8_e4m3fn or float8_e8m0fnu."""
    scales: Array | None = None
    factor: float = 1.0
    zero: int = 0
    zeros: Array | None = None
    """int16, one for each scale, in place of `zero`."""
    biases: Array | None = None
    groups: Array | None = None
    """int32, with one axis: for each column, its column of `scales`, in place of the blocks'."""


class Engine(Protocol):
    """Copies, casts, encodes and decodes. Threads may share it."""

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

    def encode(self, calls: Sequence[EncodeCall], stop: Cancellation) -> None:
        """Refuses NaN or infinity in the values, and a scale that its dtype cannot hold."""

    def decode(self, calls: Sequence[DecodeCall], stop: Cancellation) -> None:
        """Refuses NaN or infinity in a code or a scale, and a value that `dtype` cannot hold."""


class Sink(Protocol):
    """Takes the bytes of outputs, in C order."""

    @property
    def order(self) -> Sequence[int]:
        """The indices of the outputs that it wants, in the order in which it wants them."""

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> Array | None:
        """The bytes in which any thread may make a range of an output in place. None sends that range to `write`."""

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        """Takes the next bytes of an output, in the caller's thread. An output with no elements has none.

        The outputs of one encoding come together, in turns, at the place of the first of them in `order`.
        """


Fill = Callable[[Sink], None]
"""Runs a conversion into a sink."""
