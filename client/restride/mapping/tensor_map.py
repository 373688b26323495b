"""The tensor map: for each output tensor, which boxes of which inputs it is made of.

A recipe says what the user wants, and a copy plan says which bytes move. The map lies between them. It is an immutable
value that is made from names and shapes alone. Joins, splits, stacks, shards and layout changes all have the same form
in it, so its four operations serve them all: `validate`, `invert`, `restrict`, and the server's `lower`.

For example, joining `q` of shape (4, 3) and `k` of shape (2, 3) along their rows, and transposing the result, is one
output of shape (3, 6) with two parts:

    Part(0, [Box(shape=(3, 4), source_offset=0, source_strides=(1, 3), offset=0, strides=(6, 1))])
    Part(1, [Box(shape=(3, 2), source_offset=0, source_strides=(1, 3), offset=4, strides=(6, 1))])

Swapping the two sides of each box splits it again. Intersecting the boxes with elements 6 to 11 gives the second row
alone. An output whose dtype differs from an input's is cast on the way, and padding is a part whose source is a
constant.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from restride import limits
from restride.errors import InputError, sanitize
from restride.mapping.boxes import Boxes, chained, run
from restride.reasons import Reason
from restride.tensors.dtypes import UINT8, DType
from restride.tensors.spec import Shape, TensorSpec
from restride.tensors.ties import Ties, ties_of


class Part(NamedTuple):
    source: int | bytes
    """The index of an input, or constant elements in the dtype of the tensor that has this part."""
    boxes: Boxes


class Input(NamedTuple):
    name: str
    spec: TensorSpec
    checks: tuple[Part, ...] = ()
    """What some of its elements must equal: a constant where they are padding, and another input where a replica."""
    tied_to: int | None = None
    """The index of the first input that has the same memory, unless that is this one."""
    error: tuple[float, float] = (0, 0)
    """How far arithmetic may have taken a value from its replicas: this share of it, and this much more."""


class Output(NamedTuple):
    name: str
    spec: TensorSpec
    parts: tuple[Part, ...]

    @property
    def sources(self) -> list[int]:
        """The inputs that it is made of, each once."""
        if len(self.parts) == 1 and isinstance(source := self.parts[0].source, int):
            return [source]
        return list(dict.fromkeys(part.source for part in self.parts if isinstance(part.source, int)))


class TensorMap(NamedTuple):
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    overflow: str = "refuse"
    """What a cast does with a finite value that is too large."""
    shard: tuple[int, int] = (0, 1)
    """The rank whose share the outputs are, and the number of ranks."""

    def untied(self, index: int) -> int:
        """The input that holds this one's data: itself, unless it is tied."""
        tied_to = self.inputs[index].tied_to
        return index if tied_to is None else tied_to

    def tie_key(self, output: Output) -> Hashable:
        """Equal for outputs that are the same change of the same memory."""
        return output.spec, tuple((self.untied(at) if isinstance(at, int) else at, boxes) for at, boxes in output.parts)

    def uncast_tie_key(self, output: Output) -> Hashable:
        """As `tie_key`, whatever the dtype. Of tied outputs, only the one that has a destination may be cast."""
        return self.tie_key(output._replace(spec=output.spec.as_dtype(UINT8)))

    def ties(self) -> Ties:
        """Of the outputs."""
        firsts = [parts[0].source if parts else b"" for _, _, parts in self.outputs]
        if any(source.tied_to is not None for source in self.inputs):
            firsts = [self.untied(origin) if isinstance(origin, int) else origin for origin in firsts]
        if len(set(firsts)) == len(firsts):
            return list(range(len(firsts)))
        counts = Counter(firsts)
        return ties_of(
            self.tie_key(output) if counts[first] > 1 else index
            for index, (output, first) in enumerate(zip(self.outputs, firsts, strict=True))
        )


def whole(source: int, spec: TensorSpec) -> tuple[Part, ...]:
    """The parts of an output that has an input's elements in the same order."""
    return (Part(source, run(0, 0, spec.length)),)


def identity(inputs: Sequence[Input]) -> TensorMap:
    outputs = [Output(source.name, source.spec, whole(index, source.spec)) for index, source in enumerate(inputs)]
    return TensorMap(inputs, outputs)


def keeps_tensors(tensor_map: TensorMap) -> bool:
    """Whether each output is an input, with its name and its shape. It may be cast."""
    for name, spec, parts in tensor_map.outputs:
        index = parts[0].source if parts else None
        if not isinstance(index, int) or parts != whole(index, spec):
            return False
        if (tensor_map.inputs[index].name, tensor_map.inputs[index].spec.shape) != (name, spec.shape):
            return False
    return True


def with_dtype(output: Output, dtype: DType) -> Output:
    """The same output, cast to `dtype` straight from its inputs."""
    own = output.spec.dtype
    if dtype is own:
        return output
    parts = tuple(Part(_cast_constant(source, own, dtype), boxes) for source, boxes in output.parts)
    return output._replace(spec=output.spec.as_dtype(dtype), parts=parts)


def _cast_constant(source: int | bytes, dtype: DType, target: DType) -> int | bytes:
    """The source of a part, for a tensor whose dtype is `target` in place of `dtype`."""
    if isinstance(source, int) or dtype is target:
        return source
    return np.frombuffer(source, dtype.numpy).astype(target.numpy).tobytes()


def count_boxes(parts: Iterable[Part]) -> int:
    return sum(len(part.boxes) for part in parts)


def spare_boxes(parts: Sequence[Part]) -> int:
    """How many boxes of an output count towards the limit for a whole map."""
    return max(0, count_boxes(parts) - 16 * len(parts))


def bounded(outputs: Iterable[Output], tensor_count: int) -> Iterator[Output]:
    """Stops a planner whose outputs have far more boxes than any model needs."""
    extra = 0
    for output in outputs:
        if len(parts := output.parts) != 1 or len(parts[0].boxes) > 1:
            extra += spare_boxes(parts)
        if extra > limits.MAP_PIECES.most:
            raise too_many_pieces(tensor_count, limits.MAP_PIECES.most)
        yield output


def too_many_pieces(tensor_count: int, most: int) -> InputError:
    return InputError(
        Reason.LIMIT_EXCEEDED,
        f"the ragged edges of these {tensor_count} tensors make more pieces than their limit of {most}. "
        "Block fewer axes, or send fewer tensors in one call.",
    )


def check_names(names: Sequence[str]) -> None:
    limits.TENSORS.check(len(names))
    limits.NAME_LENGTH.check(max(map(len, names), default=0))
    if len(set(names)) < len(names):
        name = next(names[at] for at, first in enumerate(ties_of(names)) if first != at)
        raise InputError(
            Reason.DUPLICATE_NAME, f"two tensors are named {sanitize(name)}. Each needs a name of its own."
        )


def restrict(output: Output, elements: range) -> Output:
    """An output of one axis that has these elements, counted in C order. Its parts read nothing else."""
    if len(elements) == output.spec.length:
        return output
    window, parts = run(elements.start, 0, len(elements)), []
    for source, boxes in output.parts:
        near = [box for box in boxes if (extent := box.extent()).start < elements.stop and elements.start < extent.stop]
        if inside := chained(near, window):
            parts.append(Part(source, inside))
    return Output(output.name, output.spec.addressable().reshaped((len(elements),)), tuple(parts))


def slabs(shape: Shape, most_elements: int) -> Iterator[range]:
    """Ranges that cover a tensor, in whole rows of as many of its last axes as fit, so that they cut few boxes."""
    row, length = 1, math.prod(shape)
    for size in reversed(shape):
        if row * size > most_elements:
            break
        row *= size or 1
    step = max(1, most_elements // row) * row
    return (range(begin, min(begin + step, length)) for begin in range(0, length, step))
