"""The part of a tensor that one rank holds, and an output that makes only that part."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple

from restride.mapping.boxes import Box, Boxes, cartesian_product, chained
from restride.mapping.pieces import Region
from restride.mapping.tensor_map import Output, Part
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides


class Crop(NamedTuple):
    whole_shape: Shape
    runs: tuple[tuple[range, ...], ...]
    """For each axis, the indices that are kept: ascending, and with no empty run. Most crops have one run an axis."""

    @property
    def shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    def rectangles(self) -> Iterator[tuple[Shape, Region]]:
        """For each rectangle that is kept: where it starts in the cropped tensor, and where it lies in the whole."""
        for choice in product(*map(_placed, self.runs)):
            region = Region(tuple(run.start for run, _ in choice), tuple(len(run) for run, _ in choice))
            yield tuple(place for _, place in choice), region


class Cut(NamedTuple):
    """A rank takes its chunk of what is left of an axis, as `torch.chunk` cuts it, or its chunk of each of `groups`."""

    axis: int
    rank: int
    ranks: int
    groups: int = 1


def crop_of(shape: Shape, cuts: Sequence[Cut]) -> Crop:
    """What a DTensor's placements leave to one rank. There is a cut for each that shards, in the mesh's order."""
    runs: list[tuple[range, ...]] = [(range(size),) if size else () for size in shape]
    for axis, rank, ranks, groups in _reordered(cuts) or cuts:
        left = range(sum(map(len, runs[axis])))
        spans = [_chunk(_chunk(left, group, groups), rank, ranks) for group in range(groups)]
        runs[axis] = tuple(run for span in spans for run in _within(runs[axis], span))
    return Crop(shape, tuple(runs))


def _reordered(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Groups that are the chunks of later cuts mean that those came first, as tensor parallelism does before FSDP2."""
    orders: dict[int, list[Cut]] = {}
    for cut in reversed(cuts):
        order = orders.setdefault(cut.axis, [])
        counts = list(accumulate((earlier.ranks for earlier in order), mul, initial=1))
        if cut.groups not in counts:
            return None
        order.insert(counts.index(cut.groups), cut._replace(groups=1))
    return [cut for order in orders.values() for cut in order]


def cropped(output: Output, crop: Crop) -> Output:
    """The output has the crop's whole shape. If nothing is left of it, an empty part still shows what it is tied to."""
    output.spec.check_unpacked("be divided among ranks")
    parts = [Part(source, _cropped(boxes, crop)) for source, boxes in output.parts]
    kept = [part for part in parts if part.boxes] or parts[:1]
    return Output(output.name, output.spec.reshaped(crop.shape), tuple(kept))


@lru_cache(maxsize=1024)
def _cropped(boxes: Boxes, crop: Crop) -> Boxes:
    """Layers that are alike share the result."""
    axes = zip(crop.runs, contiguous_strides(crop.whole_shape, 1), contiguous_strides(crop.shape, 1), strict=True)
    factors = [
        [Box((len(run),), run.start * whole, (whole,), place * own, (own,)) for run, place in _placed(runs)]
        for runs, whole, own in axes
    ]
    return chained(boxes, cartesian_product(factors))


def _chunk(span: range, index: int, count: int) -> range:
    length = -(-len(span) // count)
    return span[index * length : (index + 1) * length]


def _within(runs: Sequence[range], span: range) -> Iterator[range]:
    """The indices that have these places among those of the runs."""
    return filter(None, (run[max(span.start - place, 0) : max(span.stop - place, 0)] for run, place in _placed(runs)))


def _placed(runs: Sequence[range]) -> Iterator[tuple[range, int]]:
    return zip(runs, accumulate(map(len, runs), initial=0), strict=False)
