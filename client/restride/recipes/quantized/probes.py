"""Tests whether a weight and one companion were rearranged alike, without looking at every element.

Each element of the new weight came from some element of an old one, which had a value of the companion. That value must
now lie at the place that the new shapes assign to the element. Both outputs are made of boxes, within which the source
of an element is a linear function of its place. So it is enough to probe the first and last element of each box of
either output, and the second and last along each of the box's axes.

For example, let a weight (256, 256) have scales (2, 2), and let a rule transpose only the weight. Its one box gives the
probe (0, 255), which came from (255, 0) and so needs the old scale (1, 0). The new shapes assign it the place (0, 1),
where the old scale (0, 1) still lies.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride.mapping.boxes import Box, simplified
from restride.recipes.quantized.layers import Axes, block_sizes, is_packing, placements
from restride.recipes.roles.candidates import Shape

_MOST_LOOKUPS = 1 << 24
"""Probes times boxes. Only thousands of parts reach it, and then the probes are thinned out."""

_Integers = NDArray[np.int64]


class Arrangement(NamedTuple):
    """An output. Its sources are numbered by their layers, so that a weight and its companion have the same number."""

    shape: Shape
    source_shapes: tuple[Shape, ...]
    boxes: tuple[tuple[int, Box], ...]


@lru_cache(maxsize=1024)
def are_alike(weight: Arrangement, companion: Arrangement, reading: Axes) -> bool:
    """`reading` is how the companion's sources follow the weight's."""
    if 0 in weight.shape or 0 in companion.shape:
        return True
    return any(
        _agree(weight, companion, reading, placement, prefers_equal)
        for placement in placements(companion.shape, len(weight.shape))
        for prefers_equal in (True, False)
    )


def _agree(weight: Arrangement, companion: Arrangement, reading: Axes, placement: Axes, prefers_equal: bool) -> bool:
    """`prefers_equal` chooses between equal blocks and a partial last one, where the shapes allow both."""
    ratios = _ratios(weight.shape, companion.shape, placement, prefers_equal)
    if ratios is None:
        return False
    probes = _probes(weight, companion, placement, ratios)
    layers, origins = _origins(weight, probes)
    own_layers, own_origins = _origins(companion, _followers(probes, weight.shape, companion.shape, placement, ratios))
    is_data = layers >= 0
    if (layers != own_layers)[is_data].any():
        return False
    pairs = list(zip(weight.source_shapes, companion.source_shapes, strict=True))
    for pair in set(pairs):
        chosen = np.isin(layers, [layer for layer, each in enumerate(pairs) if each == pair])
        ratios = _ratios(*pair, reading, prefers_equal)
        if ratios is None or (_followers(origins[chosen], *pair, reading, ratios) != own_origins[chosen]).any():
            return False
    return True


def _ratios(weight: Shape, companion: Shape, axes: Axes, prefers_equal: bool) -> list[tuple[int, int]] | None:
    """For each of the companion's axes: so many of the weight's indices go with so many of its own."""
    ratios = []
    for axis, count in zip(axes, companion, strict=True):
        length = 1 if axis is None else weight[axis]
        if sizes := block_sizes(length, count):
            ratios.append((sizes[0 if prefers_equal else -1], 1))
        elif length and is_packing(length, count):
            ratios.append((1, count // length))
        else:
            return None
    return ratios


def _followers(
    elements: _Integers, weight: Shape, companion: Shape, axes: Axes, ratios: Sequence[tuple[int, int]]
) -> _Integers:
    """The companion's element for each of the weight's."""
    indices, result = np.unravel_index(elements, weight), np.zeros_like(elements)
    for axis, count, (theirs, own) in zip(axes, companion, ratios, strict=True):
        result = result * count + (0 if axis is None else indices[axis] // theirs * own)
    return result


def _probes(weight: Arrangement, companion: Arrangement, axes: Axes, ratios: Sequence[tuple[int, int]]) -> _Integers:
    corners = np.array([each for _, box in companion.boxes for each in _corners(box)], np.int64)
    indices = [np.zeros_like(corners)] * len(weight.shape)
    own_indices = np.unravel_index(corners, companion.shape) if companion.shape else ()
    for axis, index, (theirs, own) in zip(axes, own_indices, ratios, strict=True):
        if axis is not None:
            indices[axis] = index // own * theirs
    own_corners = np.array([each for _, box in weight.boxes for each in _corners(box)], np.int64)
    probes = np.union1d(own_corners, np.ravel_multi_index(indices, weight.shape))
    return probes[:: 1 + len(probes) * (len(weight.boxes) + len(companion.boxes)) // _MOST_LOOKUPS]


def _corners(box: Box) -> Iterator[int]:
    extent = box.extent()
    yield from (extent[0], extent[-1])
    for size, stride in zip(box.shape, box.strides, strict=True):
        yield from (box.offset + min(size - 1, 1) * stride, box.offset + (size - 1) * stride)


def _origins(output: Arrangement, elements: _Integers) -> tuple[_Integers, _Integers]:
    """The layer and the element that each of these came from. The layer is -1 for padding."""
    layers, origins = np.full_like(elements, -1), np.zeros_like(elements)
    for layer, given in output.boxes:
        box = simplified(given)
        rest, origin = elements - box.offset, np.full_like(elements, box.source_offset)
        is_inside = rest >= 0
        for size, stride, source_stride in zip(box.shape, box.strides, box.source_strides, strict=True):
            index, rest = np.divmod(rest, stride)
            is_inside &= index < size
            origin += index * source_stride
        is_inside &= rest == 0
        layers[is_inside], origins[is_inside] = layer, origin[is_inside]
    return layers, origins
