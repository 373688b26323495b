"""The one check of a tensor map, and what a map loses.

An output must have each of its elements written exactly once. Comparing boxes in pairs would take quadratic time, so
each box is turned into the polynomial that has x to the power of each of its places. That is a product of geometric
series, one for each axis. The boxes cover n elements exactly once if their sum is 1 + x + ... + x^(n-1). For example,
the even and the odd elements of six are (1 + x^2 + x^4) and x(1 + x^2 + x^4). The two sides are compared at a random x
modulo a prime of 127 bits, where a wrong map passes with a chance below 2^-78.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, prefixed, sanitize
from restride.mapping.boxes import Box, Boxes, inverses, is_nested, run, without
from restride.mapping.tensor_map import Input, Output, Part, TensorMap, check_names
from restride.reasons import Reason
from restride.tensors import casts
from restride.tensors.dtypes import DType
from restride.tensors.spec import TensorSpec

_PRIME = 2**127 - 1
_X = 2 + secrets.randbelow(_PRIME - 3)


class LossKind(Enum):
    CAST = "cast to a narrower dtype"
    DROP = "dropped"
    CUT = "cut"
    SHARD = "cut to one rank's shard"
    COMPUTED = "changed by arithmetic"


class Loss(NamedTuple):
    kind: LossKind
    source: str
    """The name of the input."""


def validate(tensor_map: TensorMap) -> None:
    """Refuses a map that leaves its tensors, or writes an output's element twice or never."""
    inputs = tensor_map.inputs
    check_names([source.name for source in inputs])
    check_names([output.name for output in tensor_map.outputs])
    casts.checked_overflow(tensor_map.overflow)
    passed = set()
    subject: Input | Output
    try:
        for index, subject in enumerate(inputs):
            tied_to = subject.tied_to
            if tied_to is not None and not (
                0 <= tied_to < index and inputs[tied_to].tied_to is None and inputs[tied_to].spec == subject.spec
            ):
                raise inconsistent("it must be tied to an earlier, untied tensor of the same dtype and shape")
            for part in subject.checks:
                _check_part(part, subject.spec, inputs)
        for subject in tensor_map.outputs:
            # Layers that are alike share their boxes, which are then checked once.
            key = subject.spec, *((_source_spec(part, inputs), id(part.boxes)) for part in subject.parts)
            if key not in passed:
                for part in subject.parts:
                    _check_part(part, subject.spec, inputs)
                if not tile([part.boxes for part in subject.parts], subject.spec.length):
                    raise inconsistent("its parts do not write each of its elements exactly once")
                passed.add(key)
    except InputError as error:
        raise prefixed(subject.name, error) from None


def inconsistent(fault: str) -> InputError:
    return InputError(Reason.INVALID_MANIFEST, f"the manifest is inconsistent: {fault}.")


def readers(tensor_map: TensorMap) -> dict[int, list[tuple[int, Boxes]]]:
    """For each input that is read, the outputs that read it, with their boxes."""
    found = defaultdict(list)
    for index, output in enumerate(tensor_map.outputs):
        for source, boxes in output.parts:
            if isinstance(source, int):
                found[source].append((index, boxes))
    return found


@lru_cache(maxsize=1024)
def is_read_once(source: TensorSpec, padding: tuple[Boxes, ...], reads: tuple[Boxes, ...]) -> bool:
    """Whether each element of an input is either padding or read by exactly one of `reads`."""
    return tile([*padding, *map(inverses, reads)], source.length)


def padding_of(source: Input) -> tuple[Part, ...]:
    return tuple(part for part in source.checks if isinstance(part.source, bytes))


def losses(tensor_map: TensorMap) -> Iterator[Loss]:
    """All that the outputs don't tell of the inputs."""
    for source, kinds in zip(tensor_map.inputs, loss_kinds(tensor_map), strict=True):
        for kind in kinds:
            yield Loss(kind, source.name)


def loss_kinds(tensor_map: TensorMap) -> list[tuple[LossKind, ...]]:
    """Of each input. Layers that are alike share their boxes, so inputs that are read alike are judged once."""
    # The reads of an input so far have a number, which leads to the next with each further read.
    numbers: dict[tuple[int, DType, int], int] = {}
    histories, boxes_by_id = [-1] * len(tensor_map.inputs), {}
    for _, spec, parts in tensor_map.outputs:
        for source, boxes in parts:
            if isinstance(source, int):
                if (number := numbers.get(step := (histories[source], spec.dtype, id(boxes)))) is None:
                    number, boxes_by_id[id(boxes)] = numbers.setdefault(step, len(numbers)), boxes
                histories[source] = number
    steps = list(numbers)

    @cache
    def judged(history: int, spec: TensorSpec, checks: tuple[Part, ...]) -> tuple[LossKind, ...]:
        reads = []
        while history >= 0:
            history, dtype, boxes_id = steps[history]
            reads.append((dtype, boxes_by_id[boxes_id]))
        return tuple(_lost(Input("", spec, checks), reads[::-1], is_shard=tensor_map.shard[1] > 1))

    return [judged(history, own.spec, own.checks) for history, own in zip(histories, tensor_map.inputs, strict=True)]


def _lost(source: Input, reads: Sequence[tuple[DType, Boxes]], *, is_shard: bool) -> Iterator[LossKind]:
    """`reads` has the dtype of each output that reads the input, with its boxes."""
    if not reads:
        yield LossKind.DROP
        return
    exact = [boxes for dtype, boxes in reads if casts.is_exact(source.spec.dtype, dtype)]
    padding = tuple(part.boxes for part in padding_of(source))
    if not _is_read(source.spec, padding, tuple(boxes for _, boxes in reads)):
        yield LossKind.SHARD if is_shard else LossKind.CUT
    if len(exact) < len(reads) and not _is_read(source.spec, padding, tuple(exact)):
        yield LossKind.CAST


def describe_losses(lost: Sequence[Loss]) -> str:
    """Such as "3 tensors were dropped (a, b, c)"."""
    phrases = []
    for kind in LossKind:
        if names := [loss.source for loss in lost if loss.kind == kind]:
            listed = ", ".join(map(sanitize, names[:3])) + (", ..." if len(names) > 3 else "")
            subject = "1 tensor was" if len(names) == 1 else f"{len(names):,} tensors were"
            phrases.append(f"{subject} {kind.value} ({listed})")
    return "; ".join(phrases)


def _is_read(source: TensorSpec, padding: tuple[Boxes, ...], reads: tuple[Boxes, ...]) -> bool:
    """Whether every element but the padding is read at least once."""
    if sum(box.elements for boxes in (*padding, *reads) for box in boxes) < source.length:
        return False
    if is_read_once(source, padding, reads) or any(is_read_once(source, padding, (boxes,)) for boxes in reads):
        return True
    read = dict.fromkeys(box for boxes in (*padding, *map(inverses, reads)) for box in boxes)
    return not without(run(0, 0, source.length), read, source.length)


def _source_spec(part: Part, inputs: Sequence[Input]) -> TensorSpec | bytes:
    if isinstance(part.source, bytes):
        return part.source
    if not 0 <= part.source < len(inputs):
        raise inconsistent(f"it reads source {part.source}, of {len(inputs)}")
    return inputs[part.source].spec


def _check_part(part: Part, spec: TensorSpec, inputs: Sequence[Input]) -> None:
    source = _source_spec(part, inputs)
    if isinstance(source, bytes):
        source_length, rest = divmod(len(source), spec.dtype.width_bytes)
        if rest:
            raise inconsistent(f"a constant of {len(source)} bytes is no number of its elements")
    else:
        source_length = source.length
        if source.dtype is not spec.dtype:
            spec.check_unpacked("be cast")
            casts.check_cast(source, spec.dtype)
    limits.TENSOR_PIECES.check(len(part.boxes))
    for box in part.boxes:
        if not len(box.shape) == len(box.strides) == len(box.source_strides) <= 64 or min(box.shape, default=1) < 1:
            raise inconsistent("a box needs a size of 1 or more and two strides for each of at most 64 axes")
        if not (_lies_in(box, spec.length) and _lies_in(box.inverse(), source_length)):
            raise inconsistent("a box leaves its tensor")
        if not (is_nested(box) and (isinstance(source, bytes) or is_nested(box.inverse()))):
            raise inconsistent("a box names an element twice")


def _lies_in(box: Box, length: int) -> bool:
    extent = box.extent()
    return extent.start >= 0 and extent.stop <= length


def tile(groups: Sequence[Boxes], length: int) -> bool:
    """Whether nested boxes that lie in a tensor name each of its elements exactly once."""
    boxes = [box for group in groups for box in group]
    if sum(box.elements for box in boxes) != length:
        return False
    if len(boxes) <= 1:
        return True
    total = 0
    for box in boxes:
        term = pow(_X, box.extent().start, _PRIME)
        for size, stride in zip(box.shape, box.strides, strict=True):
            term = term * _series(abs(stride), size) % _PRIME
        total += term
    return total % _PRIME == _series(1, length)


@lru_cache(maxsize=4096)
def _series(stride: int, size: int) -> int:
    """1 + x^stride + x^(2 stride) + ..., with `size` terms."""
    ratio = pow(_X, stride, _PRIME)
    return size if ratio == 1 else (pow(ratio, size, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME) % _PRIME
