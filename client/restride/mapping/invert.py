"""Runs a tensor map backwards."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from restride.errors import InputError
from restride.mapping.boxes import Box, Boxes, chained, in_place, inverses, run, without
from restride.mapping.tensor_map import Input, Output, Part, TensorMap
from restride.mapping.validate import Loss, describe_losses, is_read_once, losses, padding_of, readers
from restride.reasons import Reason
from restride.tensors import casts
from restride.tensors.dtypes import DType
from restride.tensors.spec import TensorSpec
from restride.tensors.ties import Ties, ties_of, untied

_RUN_BACKWARDS = (
    "With the original model at hand, prepare can run the recipe backwards: reverse=True and like=, or --reverse and "
    "--like."
)


def invert(tensor_map: TensorMap, ties: Ties | None = None) -> TensorMap:
    """The map from the outputs back to the inputs, exactly. It refuses a map that lost anything.

    `ties` are those of the memory that holds the outputs.
    """
    if lost := list(losses(tensor_map)):
        raise not_reversible(lost)
    inverse = invert_with_originals(tensor_map)
    inputs = inverse.inputs[: len(tensor_map.outputs)]
    if ties is not None:
        inputs = [held if ties[at] == at else held._replace(tied_to=ties[at]) for at, held in enumerate(inputs)]
    return inverse._replace(inputs=inputs)


def not_reversible(lost: Sequence[Loss], advice: str = _RUN_BACKWARDS) -> InputError:
    message = f"the original tensors cannot be had back exactly: {describe_losses(lost)}. {advice}"
    return InputError(Reason.NOT_REVERSIBLE, message)


def invert_with_originals(
    tensor_map: TensorMap, unread: Mapping[int, Boxes] = {}, inexact: Container[int] = ()
) -> TensorMap:
    """The map from the outputs, followed by the original inputs, to the inputs.

    An original supplies only the elements that no output has. Where several outputs have an element, the one that holds
    it most exactly supplies it, and the others are checked as its replicas. The outputs' padding is discarded.

    `unread` may guess which elements of an input no output has. A guess is checked, and spares a search for them that
    can take the square of the number of boxes. `inexact` are the outputs whose values were also scaled or shifted.
    """
    outputs, reading = tensor_map.outputs, readers(tensor_map)
    undone = cache(_undone)  # Layers that are alike share their boxes.
    checks: dict[int, list[Part]] = defaultdict(list)
    results = []
    for index, source in enumerate(tensor_map.inputs):
        padding, reads = padding_of(source), reading.get(index, [])
        reads.sort(key=partial(_fitness, source.spec.dtype, outputs, inexact), reverse=True)
        supplied, replicas, missing = undone(
            source.spec,
            tuple(part.boxes for part in padding),
            tuple(boxes for _, boxes in reads),
            unread.get(index, ()),
        )
        for read, supplier, same in replicas:
            checks[reads[read][0]].append(Part(reads[supplier][0], same))
        parts = [Part(reads[read][0], boxes) for read, boxes in supplied]
        if missing:
            parts.append(Part(len(outputs) + index, missing))
        results.append(Output(source.name, source.spec, (*parts, *padding)))
    inputs = [Input(output.name, output.spec, tuple(checks.get(at, ()))) for at, output in enumerate(outputs)]
    inputs += [Input(source.name, source.spec) for source in tensor_map.inputs]
    return TensorMap(inputs, results, tensor_map.overflow)


class _Undone(NamedTuple):
    """How one input is put together again. The numbers count its reads."""

    supplied: Sequence[tuple[int, Boxes]]
    replicas: Sequence[tuple[int, int, Boxes]]
    """A read, the earlier one that supplies some of its elements, and the boxes from that one's output to its own."""
    missing: Boxes


def _fitness(
    dtype: DType, outputs: Sequence[Output], inexact: Container[int], read: tuple[int, Boxes]
) -> tuple[int, ...]:
    own = outputs[read[0]].spec.dtype
    return read[0] not in inexact, casts.is_exact(dtype, own), own.width_bytes, _elements(read[1])


def _undone(source: TensorSpec, padding: tuple[Boxes, ...], reads: tuple[Boxes, ...], unread: Boxes) -> _Undone:
    ties = ties_of(reads)
    distinct = untied(ties)
    if is_read_once(source, (*padding, unread), tuple(reads[read] for read in distinct)):
        copies = [(read, first, in_place(reads[read])) for read, first in enumerate(ties) if first != read]
        return _Undone([(read, inverses(reads[read])) for read in distinct], copies, unread)
    supplied, replicas = list[tuple[int, Boxes]](), []
    starts, stops = np.zeros((2, len(reads)), np.int64)
    for read, boxes in enumerate(reads):
        new, count = inverses(boxes), len(supplied)
        extents = [box.extent() for box in new]
        start = min((extent.start for extent in extents), default=0)
        stop = max((extent.stop for extent in extents), default=0)
        near = [supplied[at] for at in np.flatnonzero((starts[:count] < stop) & (start < stops[:count]))]
        met = [(supplier, taken, same) for supplier, taken in near if (same := chained(taken, boxes))]
        replicas += [(read, supplier, same) for supplier, _, same in met]
        if sum(_elements(same) for *_, same in met) < _elements(boxes):
            supplied.append((read, without(new, [box for _, taken, _ in met for box in taken], source.length)))
            starts[count], stops[count] = start, stop
    known = [box for boxes in (*padding, *(boxes for _, boxes in supplied)) for box in boxes]
    is_whole = _elements(known) == source.length
    return _Undone(supplied, replicas, () if is_whole else without(run(0, 0, source.length), known, source.length))


def _elements(boxes: Sequence[Box]) -> int:
    return sum(box.elements for box in boxes)
