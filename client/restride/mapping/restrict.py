"""Cuts an output of a tensor map down to a range of its elements."""

import math
from collections.abc import Iterator

from restride.mapping.boxes import chained, run
from restride.mapping.tensor_map import Output, Part
from restride.tensors.spec import Shape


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
