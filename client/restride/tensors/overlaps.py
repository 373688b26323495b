"""Finds two strided views that share memory, from their addresses alone, in time linear in their sizes.

Views whose byte extents are apart share nothing, and that settles most. The rest, such as the column ranges of one
matrix, are marked one after another on a bitmap of their common extent. A cell of it is as large as their addresses,
strides and contiguous runs allow. For example, the left and right halves of a float32 matrix (3, 8) have runs of 16
bytes that lie 32 apart. So the bitmap has six cells of 16 bytes, and the halves mark 0, 2, 4 and 1, 3, 5.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride.tensors.views import byte_extent

Extent = tuple[str, int, int]
"""A device, and the addresses there at which a view begins and ends."""


class AddressedView(NamedTuple):
    """It has at least one element."""

    name: str
    device: str
    address: int
    """Of element (0, ..., 0)."""
    shape: Sequence[int]
    strides_bytes: Sequence[int]
    width_bytes: int

    @property
    def extent(self) -> Extent:
        begin, end = byte_extent(self.shape, self.strides_bytes, self.width_bytes)
        return self.device, self.address + begin, self.address + end


def are_apart(extents: Iterable[Extent]) -> bool:
    return all(first[0] != second[0] or first[2] <= second[1] for first, second in pairwise(sorted(extents)))


def nearness(extents: Iterable[Extent]) -> Callable[[Extent], bool]:
    """Tells whether another extent meets one of these."""
    ordered = sorted(extents)
    reaches = list(accumulate(((device, end) for device, _, end in ordered), max))

    def is_near(extent: Extent) -> bool:
        device, begin, end = extent
        return bool(before := bisect_left(ordered, (device, end))) and reaches[before - 1] > (device, begin)

    return is_near


def overlapping_pair(views: Iterable[AddressedView]) -> tuple[str, str] | None:
    """The names of two views that share a byte, if any do."""
    for cluster in _clusters(views):
        if len(cluster) > 1 and (pair := _collision(cluster)):
            return pair
    return None


def _clusters(views: Iterable[AddressedView]) -> Iterator[list[AddressedView]]:
    """Groups whose extents intersect, each in the order of its addresses."""
    cluster, reach = list[AddressedView](), ("", 0)
    for (device, begin, end), view in sorted((view.extent, view) for view in views):
        if (device, begin) >= reach:
            yield cluster
            cluster = []
        cluster.append(view)
        reach = max(reach, (device, end))
    yield cluster


def _collision(cluster: Sequence[AddressedView]) -> tuple[str, str] | None:
    start, stop = cluster[0].extent[1], max(view.extent[2] for view in cluster)
    geometries = [(view.extent[1] - start, *_runs(view)) for view in cluster]
    cell = math.gcd(*(math.gcd(offset, run, *strides) for offset, run, _, strides in geometries))
    bitmap = np.zeros((stop - start) // cell, bool)
    marks: list[NDArray[np.bool_]] = [
        np.ndarray((*shape, run // cell), bool, bitmap, offset // cell, (*(stride // cell for stride in strides), 1))
        for offset, run, shape, strides in geometries
    ]
    for later, own in enumerate(marks):
        if own.any():
            own[...] = False
            earlier = next(index for index in range(later) if not marks[index].all())
            return cluster[earlier].name, cluster[later].name
        own[...] = True
    return None


def _runs(view: AddressedView) -> tuple[int, list[int], list[int]]:
    """The bytes in each contiguous run, and the shape and strides at which the runs repeat."""
    run, shape, strides = view.width_bytes, list[int](), list[int]()
    for stride, size in sorted(zip(map(abs, view.strides_bytes), view.shape, strict=True)):
        if stride == run:
            run *= size
        elif size > 1:
            shape.insert(0, size)
            strides.insert(0, stride)
    return run, shape, strides
