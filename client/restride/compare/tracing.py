"""Finds the sources of each target by its values: pieces of them that, with zeros, make it exactly.

A target is covered piece by piece, and each piece is cleared from a copy of it. A piece is found in one of two ways:

- By a *search*. The sources whose extremes agree with those of the rest are tried in turn with `locate`.
- By a *pattern*, which is a placement that a search has found. It has a slot wherever else it fits its two shapes, such
  as one for each expert of a stack. A few values of every slot of every source are indexed, and looked up.

So a model costs a search for each kind of change, and a look-up for each piece. Names only choose among equals.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import islice
from typing import NamedTuple

import numpy as np

from restride.compare.models import (
    EXTREMES,
    Model,
    as_float32,
    bits_of,
    can_become,
    cast,
    extremes,
    has_nan,
    with_one_nan,
)
from restride.compare.names import shared_start, words
from restride.compare.placement import SOURCE, TARGET, Placement, Side, in_order, locate
from restride.tensors import casts
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

_KEY_POINTS, _MOST_SLOTS, _MOST_PATTERNS = 24, 1 << 17, 32
_MOST_SEARCHES, _CANDIDATES, _EQUALS, _SCRAP_ELEMENTS = 48, 4, 16, 1024
# After so many searches in a row have failed for tensors of one kind, or of one shape, ever fewer are made.
_KIND_PATIENCE, _SHAPE_PATIENCE = 4, 64


class Effort(Enum):
    LOOK_UP = auto()
    """Only by the patterns that are known."""
    EVIDENT = auto()
    """Also a search in the sources whose extremes clearly agree."""
    SEARCH = auto()
    """Also in those that only their names suggest."""
    NAMESAKE = auto()
    """The same, but first in the source of the target's name."""


class SourcePiece(NamedTuple):
    source: int
    placement: Placement


class Trace(NamedTuple):
    pieces: Sequence[SourcePiece]
    """In the order of their places in the target."""
    is_proven: bool = True
    """False if the values would fit other pieces as well."""
    scale: float | str = 1
    shift: float = 0

    @property
    def sources(self) -> list[int]:
        return list(dict.fromkeys(piece.source for piece in self.pieces))

    @property
    def size(self) -> int:
        return sum(piece.placement.size for piece in self.pieces)


class Cover:
    """A target, with the pieces that have been found in it."""

    def __init__(self, sources: Model, targets: Model, target: int) -> None:
        self.target, self.shape, self.dtype = target, targets.shapes[target], targets.dtypes[target]
        self._sources, values = sources, targets.values(target)
        self.values_dtype, self._has_nan = values.dtype, has_nan(values, self.dtype)
        self.rest = bits_of(with_one_nan(values) if self._has_nan else values)
        """With zeros in place of the pieces."""
        self.pieces: list[SourcePiece] = []
        self.is_proven = True
        self._left = values.size

    @property
    def is_full(self) -> bool:
        return not self._left

    @property
    def is_done(self) -> bool:
        return self.is_full or (bool(self.pieces) and not self.rest.any())

    def converted(self, values: Array) -> Array:
        values = cast(values, self.dtype)
        return bits_of(with_one_nan(values) if self._has_nan else values)

    def fits(self, piece: SourcePiece) -> bool:
        if not can_become(self._sources.dtypes[piece.source], self.dtype):
            return False
        return not self.rest.size or piece.placement.holds(
            self._sources.values(piece.source), self.rest, self.converted
        )

    def add(self, piece: SourcePiece) -> None:
        if piece.placement.size < self.rest.size:
            self.rest = self.rest if self.pieces else self.rest.copy()
            piece.placement.in_target(self.rest)[...] = 0
        self.pieces.append(piece)
        self._left -= piece.placement.size

    def trace(self) -> Trace | None:
        """None unless the pieces make the target. Zeros in place of a source's own elements are no padding."""
        if not self.is_done:
            return None
        taken, counts = Counter[int](), Counter(piece.source for piece in self.pieces)
        for source, placement in () if self.is_full else self.pieces:
            taken[source] += placement.size
        for source, size in taken.items():
            if size < self._sources.size(source) and (counts[source] > 1 or self._sources.shapes[source] == self.shape):
                return None
        return Trace(sorted(self.pieces, key=lambda piece: piece.placement.target_offset), self.is_proven)


class _Pattern:
    def __init__(self, source_shape: Shape, target_shape: Shape, placement: Placement) -> None:
        self.source_shape, self.placement = source_shape, placement
        self.source_points, self.target_points = Placement(0, 0, placement.letters).points(_KEY_POINTS)
        self.source_slots = _slots(source_shape, placement, SOURCE)
        self.target_slots = _slots(target_shape, placement, TARGET)
        self.indexes: dict[DType, dict[bytes, list[tuple[int, int]]]] = {}
        """From a slot's values in a dtype, to the sources and offsets that have them."""


def _slots(shape: Shape, placement: Placement, side: int) -> Array:
    """The offsets at which copies of a placement lie side by side with it."""
    offset, size = placement.offsets[side], placement.size
    if size < 2 or not 1 < math.prod(shape) / size <= _MOST_SLOTS:
        return np.array([offset])
    lengths = dict.fromkeys(contiguous_strides(shape, 1), 1) | {
        own.steps[side]: own.length for own in placement.letters
    }
    slots, outer = np.zeros(1, np.intp), math.prod(shape)
    for step, length in sorted(lengths.items(), reverse=True):
        index, offset = divmod(offset, step)
        starts = np.arange(index % length, outer // step - length + 1, length) if outer % step == 0 else [index]
        slots, outer = (slots[:, None] + np.multiply(starts, step)).ravel(), step
    return slots


def _keys(values: Array, slots: Array, points: Array, dtype: DType) -> Iterator[tuple[int, bytes]]:
    """The values of each slot, unless they are all the same."""
    sample = cast(values[slots[:, None] + points], dtype)
    bits = bits_of(with_one_nan(sample) if casts.is_float(dtype) else sample)
    is_telling = (bits != bits[:, :1]).any(1)
    return zip(slots[is_telling].tolist(), map(bytes, bits[is_telling]), strict=True)


class _Summaries(NamedTuple):
    """Of each source: its extremes, how many of its values are not zero, and whether they vary."""

    ends: Array
    nonzero: Array
    varies: Array


class Tracer:
    def __init__(self, sources: Model, targets: Model) -> None:
        self.sources, self.targets = sources, targets
        self.traces: dict[int, Trace] = {}
        self.used = Counter[int]()
        """How many elements the targets have of each source that any comes from."""
        self._taken = set[tuple[int, int]]()
        """The sources and offsets of all pieces."""
        self._patterns: dict[Shape, list[_Pattern]] = {}
        self._skipped: dict[int, int] = defaultdict(int)
        """For each list of equal slots, how many at its start are taken."""
        self._failures = Counter[Hashable]()
        self._in_vain = 0
        """How many searches have been made since the last piece was found."""
        self._ends: dict[DType, Array] = {}

    def record(self, target: int, trace: Trace) -> None:
        self.traces[target] = trace
        for source, placement in trace.pieces:
            self.used[source] += placement.size
            self._taken.add((source, placement.source_offset))

    def forget(self, target: int) -> Trace:
        trace = self.traces.pop(target)
        for source, placement in trace.pieces:
            self.used[source] -= placement.size
            if not self.used[source]:
                del self.used[source]
        return trace

    def trace_all(self, efforts: Mapping[int, Effort]) -> None:
        """Takes targets, each with what to spend on it. Constants are left out, since their values tell nothing."""
        tried = {}
        for target in filter(efforts.__contains__, self.targets.by_kind):
            if not self.targets.is_constant(target):
                tried[target] = self._trace(target, efforts[target])
            self.targets.note_examined(target)
        for target, count in tried.items():
            if target not in self.traces and count < len(self.patterns(self.targets.shapes[target])):
                self._trace(target, Effort.LOOK_UP)

    def placements(self, source: int, target: int) -> list[Placement]:
        """The known ways to make a target of all of a source."""
        shapes = self.sources.shapes[source], self.targets.shapes[target]
        known = (pattern.placement for pattern in self.patterns(shapes[1]) if pattern.source_shape == shapes[0])
        return [in_order(*shapes), *(placement for placement in known if placement.size == math.prod(shapes[0]))]

    def patterns(self, shape: Shape) -> list[_Pattern]:
        if shape not in self._patterns:
            self._patterns[shape] = [_Pattern(shape, shape, in_order(shape, shape))]
        return self._patterns[shape]

    def _trace(self, target: int, effort: Effort) -> int:
        """Gives the number of patterns that it knew."""
        cover = Cover(self.sources, self.targets, target)
        known = list(self.patterns(cover.shape))
        patience = {(effort, self.targets.parsed[target].kind): _KIND_PATIENCE, (effort, cover.shape): _SHAPE_PATIENCE}
        for pattern in known:
            if not cover.is_full:
                self._look_up(cover, pattern)
        if effort != Effort.LOOK_UP and not cover.is_done:
            self._failures.update(patience.keys())
            excess = max(self._failures[key] if self._failures[key] > most else 1 for key, most in patience.items())
            for _ in range(_MOST_SEARCHES) if excess.bit_count() == 1 else ():
                if not self._search(cover, effort) or cover.is_done:
                    break
        if trace := cover.trace():
            self.record(target, trace)
            for key in patience:
                del self._failures[key]
        else:
            self._patterns[cover.shape] = known
            self._taken -= {(at, placement.source_offset) for at, placement in cover.pieces if at not in self.used}
        return len(known)

    @cached_property
    def _by_shape(self) -> dict[Shape, list[int]]:
        by_shape = defaultdict(list)
        for source in self.sources.by_kind:
            by_shape[self.sources.shapes[source]].append(source)
        return by_shape

    def _look_up(self, cover: Cover, pattern: _Pattern) -> bool:
        """Adds the pieces that have this pattern, and tells if there were any."""
        if (index := pattern.indexes.get(cover.dtype)) is None:
            index = pattern.indexes[cover.dtype] = {}
            for source in self._by_shape.get(pattern.source_shape, ()):
                if can_become(self.sources.dtypes[source], cover.dtype):
                    values = self.sources.values(source)
                    for offset, key in _keys(values, pattern.source_slots, pattern.source_points, cover.dtype):
                        index.setdefault(key, []).append((source, offset))
        count, rest = len(cover.pieces), cover.rest.view(cover.values_dtype)
        for place, key in _keys(rest, pattern.target_slots, pattern.target_points, cover.dtype) if index else ():
            pieces = (
                SourcePiece(source, Placement(offset, place, pattern.placement.letters))
                for source, offset in self._preferred(index.get(key, []), cover.target)
            )
            fitting = filter(cover.fits, pieces)
            if piece := next(fitting, None):
                untied = self.sources.untied
                rivals = (
                    own
                    for own in pieces
                    if untied(own.source) != untied(piece.source) or own.placement != piece.placement
                )
                cover.is_proven = cover.is_proven and not any(map(cover.fits, islice(rivals, 2)))
                self._add(cover, piece)
        return len(cover.pieces) > count

    def _add(self, cover: Cover, piece: SourcePiece) -> None:
        cover.add(piece)
        self._in_vain = 0
        self._taken.add((piece.source, piece.placement.source_offset))

    def _preferred(self, slots: list[tuple[int, int]], target: int) -> list[tuple[int, int]]:
        """Of slots with equal values, a few: the namesake, then those that are free, by their names."""
        if len(slots) < 2:
            return slots
        while (start := self._skipped[id(slots)]) < len(slots) and slots[start] in self._taken:
            self._skipped[id(slots)] += 1
        few = [*slots[start : start + _EQUALS], *slots[: min(start, _EQUALS if start == len(slots) else 1)]]
        namesake = self.sources.indices.get(self.targets.names[target])
        return sorted(
            few,
            key=lambda slot: (slot[0] == namesake, slot not in self._taken, self._affinity(slot[0], target)),
            reverse=True,
        )

    def _affinity(self, source: int, target: int) -> tuple[int, int, float]:
        (own, own_numbers), (theirs, their_numbers) = self.sources.parsed[source], self.targets.parsed[target]
        return shared_start(own_numbers, their_numbers), len(words(own) & words(theirs)), _similarity(own, theirs)

    def _search(self, cover: Cover, effort: Effort) -> bool:
        """Adds at least one piece, if it finds any. A small one that covers neither side is the last resort."""
        rest, scraps = Side(cover.rest, cover.shape, int(np.count_nonzero(cover.rest))), []
        self._in_vain += 1
        for source in islice(self._candidates(cover, effort), 3 if self._in_vain > 2 * _CANDIDATES else None):
            bits, shape = cover.converted(self.sources.values(source)), self.sources.shapes[source]
            if placement := locate(Side(bits, shape, int(np.count_nonzero(bits))), rest, cover.values_dtype):
                if placement.size < min(bits.size, rest.bits.size, _SCRAP_ELEMENTS):
                    scraps.append(SourcePiece(source, placement))
                elif self._accept(cover, SourcePiece(source, placement)):
                    return True
        return any(self._accept(cover, piece) for piece in sorted(scraps, key=lambda own: -own.placement.size))

    def _accept(self, cover: Cover, piece: SourcePiece) -> bool:
        if not cover.fits(piece):
            return False
        patterns = self.patterns(cover.shape)
        pattern = _Pattern(self.sources.shapes[piece.source], cover.shape, piece.placement)
        if len(patterns) < _MOST_PATTERNS:
            patterns.append(pattern)
            patterns.sort(key=lambda own: -own.placement.size)
        # The look-up chooses among equal sources. It finds nothing if the few values of its key are all the same.
        if not self._look_up(cover, pattern):
            self._add(cover, piece)
        return True

    def _candidates(self, cover: Cover, effort: Effort) -> Iterator[int]:
        """The sources that most likely have a piece of the rest."""
        namesake = self.sources.indices[self.targets.names[cover.target]] if effort == Effort.NAMESAKE else None
        if namesake is not None and can_become(self.sources.dtypes[namesake], cover.dtype):
            yield namesake
        ends, nonzero = _ends_of(cover.rest.view(cover.values_dtype))
        hits, misses = _agreement(self._source_ends(cover.dtype), self._summaries.nonzero <= nonzero, ends)
        castable = {dtype: can_become(dtype, cover.dtype) for dtype in set(self.sources.dtypes)}
        is_possible = self._summaries.varies & np.array([castable[dtype] for dtype in self.sources.dtypes], bool)
        agreeing = np.flatnonzero(is_possible & (misses <= hits.sum(1) // 8))
        by_values = agreeing[np.argsort(-(hits[agreeing] @ [2, 1]), kind="stable")[:_CANDIDATES]].tolist()
        found = [at for at in by_values if hits[at].sum() > (EXTREMES // 8 if effort == Effort.EVIDENT else 0)]

        def by_names(sources: Iterable[int], count: int) -> list[int]:
            return nlargest(count, sources, lambda at: (at not in self.used, self._affinity(at, cover.target)[:2]))

        if effort != Effort.EVIDENT:
            found += by_names(agreeing.tolist(), _CANDIDATES)
            # Where neither lies wholly in the other, they still share more of their least values than chance allows.
            found += [at for at in np.argsort(-hits[:, 0])[:2].tolist() if is_possible[at] and hits[at, 0] > 4]
            found += by_names(
                (at for at, size in self.used.items() if is_possible[at] and size < self.sources.size(at)), 2
            )
        yield from (source for source in dict.fromkeys(found) if source != namesake)

    @cached_property
    def _summaries(self) -> _Summaries:
        count = len(self.sources.names)
        ends, nonzero, varies = np.empty((count, 2, EXTREMES), np.float32), np.zeros(count, int), np.zeros(count, bool)
        for source in range(count):
            ends[source], nonzero[source] = _ends_of(self.sources.values(source))
            varies[source] = not self.sources.is_constant(source) or self.sources.size(source) == 1
        return _Summaries(ends, nonzero, varies)

    def _source_ends(self, dtype: DType) -> Array:
        if dtype not in self._ends:
            ends = self._summaries.ends
            self._ends[dtype] = as_float32(cast(ends, dtype)) if casts.is_float(dtype) else ends
        return self._ends[dtype]


@lru_cache(4096)
def _similarity(first: str, second: str) -> float:
    return SequenceMatcher(None, first[-100:], second[-100:]).ratio()


def _ends_of(values: Array) -> tuple[Array, int]:
    """The least and the greatest extremes, filled up with NaN, and how many values are not zero."""
    positions, nonzero = extremes(values)
    ends = np.full((2, EXTREMES), np.nan, np.float32)
    ends[:, : len(positions) // 2] = as_float32(values[positions]).reshape(2, -1)
    return ends, nonzero


def _agreement(sources: Array, is_smaller: Array, target: Array) -> tuple[Array, Array]:
    """How many extremes each source shares with the target at each end, and how many of the smaller's the other lacks.

    Only the magnitudes count for which both have all their values listed.
    """
    hits, misses = np.zeros((len(sources), 2), int), np.zeros(len(sources), int)
    for end, sign in enumerate((1, -1)):
        own, theirs = sources[:, end], target[end]
        own_ranks, their_ranks = sign * np.abs(own), sign * np.abs(theirs)
        bounds = np.fmin(np.fmin(own_ranks[:, -1], their_ranks[-1]), np.inf)[:, None]
        listed, is_equal = (own_ranks < bounds) & (own != 0), own[:, :, None] == theirs
        shared = (listed & is_equal.any(2)).sum(1), ((their_ranks < bounds) & is_equal.any(1)).sum(1)
        hits[:, end] = np.minimum(*shared)
        misses += np.where(is_smaller, listed.sum(1) - shared[0], (their_ranks < bounds).sum(1) - shared[1])
    return hits, misses
