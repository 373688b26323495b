"""The one search: where do the elements of a source lie in a target?

It starts from an *anchor*, a place in each tensor at which they have the same value, and grows *letters* from there. A
letter is a step in the source, a step in the target, and a number of indices over which the values agree. A step is an
axis's stride times a divisor of its length. For example, if a 4 x 3 matrix was transposed, one letter has the steps 1
and 4 and three indices, and another has the steps 3 and 1 and four.

The values next to the anchor show which letters are possible. Those that make the placement larger, and that hold on a
sample of it, are taken one by one, and a letter replaces those that it overlaps. Neither tensor need be covered, so the
same search finds the part of a join, of a split, and what is left by a cut.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from restride.compare.models import chunks, extremes
from restride.mapping.windows import view
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

_SAMPLE_POINTS, _TILE_ELEMENTS = 256, 1 << 16
_NEIGHBOURS, _FEW_DIRECTIONS, _MOST_TESTS = 8, 48, 300
_MOST_ANCHORS, _MOST_RIVALS, _MOST_ORDERS = 8, 1 << 16, 64
_BOTH_SIDES, _ONE_SIDE, _NO_SIDE = range(3)

SOURCE, TARGET = 0, 1
"""The two sides, as indices into a pair such as `steps` or `offsets`."""


class Letter(NamedTuple):
    source_step: int
    target_step: int
    order: range | tuple[int, ...]
    """The source's index for each of the target's."""

    @property
    def steps(self) -> tuple[int, int]:
        return self.source_step, self.target_step

    @property
    def length(self) -> int:
        return len(self.order)

    @property
    def is_flipped(self) -> bool:
        return isinstance(self.order, range) and self.order.step < 0

    @property
    def is_reordered(self) -> bool:
        return isinstance(self.order, tuple)

    def overlaps(self, other: "Letter") -> bool:
        steps = zip(self.steps, other.steps, strict=True)
        return any(own < theirs * other.length and theirs < own * self.length for own, theirs in steps)


class Placement(NamedTuple):
    """Elements are counted in C order. Each offset is that of the first element on its side."""

    source_offset: int
    target_offset: int
    letters: tuple[Letter, ...]

    @property
    def offsets(self) -> tuple[int, int]:
        return self.source_offset, self.target_offset

    @property
    def size(self) -> int:
        return math.prod(letter.length for letter in self.letters)

    def points(self, count: int = _SAMPLE_POINTS) -> tuple[Array, Array]:
        """Where the same elements lie on each side: all of them, or a sample that favours the edges."""
        lengths = [letter.length for letter in self.letters]
        if self.size <= count:
            indices = np.indices(lengths).reshape(len(lengths), self.size)
        else:
            indices = (_fractions(len(lengths), count) * np.array(lengths)[:, None]).astype(np.intp)
        source, target = (np.full(indices.shape[1], offset) for offset in self.offsets)
        for (source_step, target_step, order), own in zip(self.letters, indices, strict=True):
            source += source_step * (
                order.start + own * order.step if isinstance(order, range) else np.take(order, own)
            )
            target += target_step * own
        return source, target

    def in_target(self, target: Array) -> Array:
        lengths, steps = [letter.length for letter in self.letters], [letter.target_step for letter in self.letters]
        return view(target, lengths, self.target_offset, steps)

    def holds(self, source: Array, target: Array, convert: Callable[[Array], Array]) -> bool:
        """Compares every element. `convert` gives the target's bits for values of the source."""
        lengths, steps = [letter.length for letter in self.letters], [letter.source_step for letter in self.letters]
        taken, placed = view(source, lengths or [1], self.source_offset, steps or [1]), self.in_target(target)
        for tile in self._tiles([slice(0, length) for length in lengths]):
            orders = [letter.order[own] for letter, own in zip(self.letters, tile, strict=True)]
            own = taken[tuple(_slice(order) if isinstance(order, range) else slice(None) for order in orders)]
            for axis, order in enumerate(orders):
                own = own if isinstance(order, range) else np.moveaxis(np.moveaxis(own, axis, 0)[list(order)], 0, axis)
            if not (convert(own) == placed[tuple(tile)]).all():
                return False
        return True

    def _tiles(self, tile: list[slice]) -> Iterator[list[slice]]:
        """Blocks that are compact on both sides, since NumPy walks a transposition in the order of one."""
        lengths = [own.stop - own.start for own in tile]
        if math.prod(lengths) <= _TILE_ELEMENTS:
            yield tile
            return
        spans = [(length - 1) * min(letter.steps) for letter, length in zip(self.letters, lengths, strict=True)]
        axis = spans.index(max(spans))
        middle = tile[axis].start + lengths[axis] // 2
        for half in slice(tile[axis].start, middle), slice(middle, tile[axis].stop):
            yield from self._tiles([*tile[:axis], half, *tile[axis + 1 :]])


def _slice(order: range) -> slice:
    return slice(order.start, None if order.stop < 0 else order.stop, order.step)


@lru_cache(64)
def _fractions(letters: int, count: int) -> Array:
    return np.random.default_rng(0).uniform(-0.05, 1.05, (letters, count)).clip(0, 1 - 1e-12)


def in_order(source_shape: Shape, target_shape: Shape) -> Placement:
    """Of two tensors with the same elements in the same order."""
    size = math.prod(source_shape)
    cuts = sorted({size, 1, *contiguous_strides(source_shape, 1), *contiguous_strides(target_shape, 1)})
    if not size:
        return Placement(0, 0, (Letter(1, 1, range(0)),))
    if any(outer % inner for inner, outer in pairwise(cuts)):
        cuts = [1, size]
    return Placement(0, 0, tuple(Letter(inner, inner, range(outer // inner)) for inner, outer in pairwise(cuts))[::-1])


def axis_of(shape: Shape, step: int) -> int:
    """The axis along which a step goes."""
    return next(axis for axis, stride in enumerate(contiguous_strides(shape, 1)) if stride <= step)


class Side(NamedTuple):
    bits: Array
    shape: Shape
    nonzero: int


def locate(source: Side, target: Side, dtype: np.dtype[Any]) -> Placement | None:
    """The largest placement that is found to hold on a sample. Both sides have the bits of `dtype`."""
    if source.bits.size == target.bits.size and _agree(source, target, plain := in_order(source.shape, target.shape)):
        return plain
    odds, best, fruitless = _odds(source, target, dtype), None, 0
    for anchor in islice(_anchors(source, target, dtype), 2 * _MOST_ANCHORS if odds.other_bits > 4 else 3):
        if (found := _Growth(source, target, anchor).grown(odds)) is None:
            continue
        if found.size == min(source.bits.size, target.bits.size):
            best = found
            break
        if best is None or found.size > best.size:
            best = found
        elif (fruitless := fruitless + 1) == (2 if found.size == best.size > _SAMPLE_POINTS else 6):
            break
    if best is None or best.size == source.bits.size:
        return best
    # Any few values lie somewhere in a large tensor.
    evidence_bits = best.size * odds.bits_of(source.bits[best.points()[0]]).mean()
    margin_bits = 4 if best.size == target.bits.size else 24 + math.log2(target.bits.size)
    return best if evidence_bits >= math.log2(source.bits.size) + margin_bits else None


class _Odds(NamedTuple):
    """How unlikely it is that a value of one tensor equals a value of another by chance, in bits."""

    zero_bits: float
    other_bits: float
    needed_bits: float
    """For one line to stand out among all that are tried."""

    def bits_of(self, values: Array) -> Array:
        return np.where(values == 0, self.zero_bits, self.other_bits)


def _odds(source: Side, target: Side, dtype: np.dtype[Any]) -> _Odds:
    size = source.bits.size
    sample = (
        source.bits
        if size <= _SAMPLE_POINTS
        else source.bits[np.random.default_rng(0).integers(size, size=_SAMPLE_POINTS)]
    )
    counts, density = np.unique(sample[sample != 0], return_counts=True)[1], source.nonzero / source.bits.size
    total = int(counts.sum()) + 2
    other_bits = math.log2(total * total / (counts @ (counts - 1) + 1) / max(density, 1e-9))
    if dtype.kind == "f" and dtype.itemsize > 2 and counts.size == counts.sum() and (sample & 0xFFFF).any():
        other_bits += 12  # A sample is too small to show how rarely wide floats repeat.
    # All letters of a small tensor may be short, and so may all runs of one that was only shuffled.
    is_small = max(source.bits.size, target.bits.size) <= (2 * _SAMPLE_POINTS if other_bits > 5 else 32)
    is_shuffled = source.nonzero == target.nonzero and other_bits > 5 and source.bits.sum() == target.bits.sum()
    lines = 2 * len(_steps(source.shape)[0]) * len(_steps(target.shape)[0])
    needed_bits = 0 if is_small or is_shuffled else math.log2(lines + 1) + 8 + other_bits
    return _Odds(-math.log2(1 - min(density, 0.5)), other_bits, needed_bits)


def _agree(source: Side, target: Side, placement: Placement) -> bool:
    for at, side in enumerate((source, target)):
        if placement.offsets[at] + sum(own.steps[at] * (own.length - 1) for own in placement.letters) >= side.bits.size:
            return False
    taken, placed = placement.points()
    return min(placement.offsets) >= 0 and bool((source.bits[taken] == target.bits[placed]).all())


def _anchors(source: Side, target: Side, dtype: np.dtype[Any]) -> Iterator[tuple[int, int]]:
    """The first elements, which most changes leave in their place. Then extremes of the smaller side."""
    firsts = _first_nonzero(source.bits), _first_nonzero(target.bits)
    for anchor in dict.fromkeys([firsts, (0, 0)]):
        if source.bits[anchor[0]] == target.bits[anchor[1]]:
            yield anchor
    part, whole = (source, target) if source.nonzero <= target.nonzero else (target, source)
    own, theirs = (extremes(side.bits.view(dtype)).positions for side in (part, whole))
    values, rivals = part.bits[own], whole.bits[theirs]
    repeats, is_shared = (values[:, None] == values).sum(1), (values[:, None] == rivals).any(1)
    # The first would do if the part lies wholly in the other. Each costs a pass over that.
    count = _MOST_ANCHORS if whole.bits.size <= _TILE_ELEMENTS else min(max(int(is_shared.sum()), 2), _MOST_ANCHORS)
    order = np.lexsort((np.arange(len(own)) % max(len(own) // 2, 1), repeats, ~is_shared))
    for position in list(dict.fromkeys(own[order].tolist()))[:count]:
        for place in _likeliest(part, position, whole):
            yield (position, place) if part is source else (place, position)


def _first_nonzero(bits: Array) -> int:
    return next((chunk.start + int((bits[chunk] != 0).argmax()) for chunk in chunks(bits.size) if bits[chunk].any()), 0)


def _likeliest(part: Side, position: int, whole: Side) -> list[int]:
    """Of the places in the whole that have this value of the part, those from which the longest runs agree."""
    found, count = [], 0
    for chunk in chunks(whole.bits.size):
        found.append(np.flatnonzero(whole.bits[chunk] == part.bits[position]) + chunk.start)
        if (count := count + found[-1].size) > _MOST_RIVALS:
            return []
    places = np.concatenate(found)
    if places.size <= 2:
        return list(map(int, places))
    steps, scores = _steps(whole.shape)[0], np.zeros(places.size)
    steps = np.append(steps, -steps)
    own_steps = {step * sign for step in (2, *contiguous_strides(part.shape, 1)) for sign in (1, -1)}
    for begin in range(0, places.size, 4096):
        own = places[begin : begin + 4096]
        around = whole.bits.take(own[:, None] + steps, mode="clip")
        for step in own_steps:
            run = part.bits.take(position + step * np.arange(1, _NEIGHBOURS + 1), mode="clip")
            rows, columns = np.nonzero(around == run[0])
            for distance, value in enumerate(run[1:], 2):
                agrees = whole.bits.take(own[rows] + distance * steps[columns], mode="clip") == value
                rows, columns = rows[agrees], columns[agrees]
                scores[begin + rows] += distance * bool(value)
    return list(map(int, places[np.argsort(-scores, kind="stable")[:2]]))


@lru_cache(256)
def _divisors(number: int) -> list[int]:
    low = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*low, *(number // divisor for divisor in low)})


@lru_cache(256)
def _steps(shape: Shape) -> tuple[Array, Array]:
    """Every step that a letter may have, and how many of each its axis has room for."""
    axes = zip(contiguous_strides(shape, 1), shape, strict=True)
    pairs = [(stride * factor, length // factor) for stride, length in axes for factor in _divisors(length)[:-1]]
    steps, counts = np.array(pairs, np.intp).reshape(-1, 2).T
    return steps, counts


class _Option(NamedTuple):
    """A letter that holds along the line through the anchor, which has these indices in it."""

    letter: Letter
    source_index: int
    target_index: int


class _Lines:
    """The lines through one element of a tensor, one for each step."""

    def __init__(self, side: Side, position: int) -> None:
        self.bits, self.position = side.bits, position
        steps, counts = _steps(side.shape)
        indices = position // steps % counts
        distances = np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
        self.is_inside = (indices[:, None] + distances >= 0) & (indices[:, None] + distances < counts[:, None])
        self.near = side.bits.take(position + steps[:, None] * distances, mode="clip")
        self.steps, self.counts, self.indices = steps.tolist(), counts.tolist(), indices.tolist()

    def ray(self, line: int, sign: int) -> Array:
        """From the element to the end of its axis."""
        room = self.counts[line] - self.indices[line] if sign > 0 else self.indices[line] + 1
        return self.bits[self.position :: sign * self.steps[line]][:room]

    def letters(self, line: int) -> Iterator[tuple[int, int]]:
        """Each length that divides the axis there, with the element's index."""
        return ((length, self.indices[line] % length) for length in _divisors(self.counts[line])[1:])

    def sums(self) -> Iterator[tuple[tuple[int, int], int, int]]:
        """For each such letter: its length with the sum of its bits, its step, and the element's index."""
        for line, step in enumerate(self.steps):
            for length, index in self.letters(line):
                yield (length, int(self.bits[self.position - index * step :: step][:length].sum())), step, index


class _Direction(NamedTuple):
    """A line on each side, along which some values agree with those next to the anchor."""

    source_line: int
    target_line: int
    sign: int
    before: int
    after: int


class _Growth:
    def __init__(self, source: Side, target: Side, anchor: tuple[int, int]) -> None:
        self._sides = source, target
        self._source, self._target = _Lines(source, anchor[0]), _Lines(target, anchor[1])
        self._options: list[list[_Option]] = [[], [], []]
        """By the sides on which they divide an axis evenly."""
        self._tests = 0

    def grown(self, odds: _Odds) -> Placement | None:
        """None if what agrees next to the anchor may well do so by chance."""
        directions, evidence_bits = self._directions(odds)
        if evidence_bits < odds.needed_bits:
            return None
        for direction in directions:
            self._add_options(*direction)
        even = self._climbed([], self._options[_BOTH_SIDES])
        best = self._climbed(even, self._options[_ONE_SIDE] + self._options[_BOTH_SIDES])
        if _size(best) < min(side.bits.size for side in self._sides):
            uneven = [option for options in self._options for option in options]
            best = max(self._climbed(best, uneven), self._climbed(self._reordered(even), uneven), key=_size)
        return self._placement(best)

    def _directions(self, odds: _Odds) -> tuple[list[_Direction], float]:
        """With the evidence of the best. Where there are many, only those that also hold along the best are kept."""
        source, target = self._source, self._target
        near, is_inside = (np.stack([own, own[:, ::-1]], 1) for own in (target.near, target.is_inside))
        agrees = (source.near[:, None, None] == near) & source.is_inside[:, None, None] & is_inside
        own, theirs, flips = np.nonzero(agrees[..., _NEIGHBOURS - 1] | agrees[..., _NEIGHBOURS + 1])
        if not own.size:
            return [], 0
        agrees, weights = agrees[own, theirs, flips], odds.bits_of(source.near[own])
        halves = np.s_[:, _NEIGHBOURS - 1 :: -1], np.s_[:, _NEIGHBOURS + 1 :]
        runs = [np.logical_and.accumulate(agrees[half], 1) for half in halves]
        order = np.argsort(
            -sum((run * weights[half]).sum(1) for run, half in zip(runs, halves, strict=True)), kind="stable"
        )
        found = np.stack([own, theirs, 1 - 2 * flips, runs[0].sum(1), runs[1].sum(1)], 1)[order]

        def line(direction: _Direction) -> tuple[Array, Array]:
            distances = np.arange(-direction.before, direction.after + 1)
            steps = source.steps[direction.source_line], target.steps[direction.target_line] * direction.sign
            return source.position + distances * steps[0], target.position + distances * steps[1]

        likeliest = [self._extended(_Direction(*row)) for row in found[: _FEW_DIRECTIONS // 4].tolist()]
        evidence = [float(odds.bits_of(source.bits[line(direction)[0]]).sum()) for direction in likeliest]
        if max(evidence) < odds.needed_bits:
            return [], 0
        if len(found) > _FEW_DIRECTIONS:
            taken, placed = line(likeliest[evidence.index(max(evidence))])
            probes = np.lexsort((abs(taken - source.position), source.bits[taken] == 0))[: 2 * _NEIGHBOURS]
            ways = np.where(found[:, 4] > 0, 1, -1)
            steps = np.take(source.steps, found[:, 0]) * ways, np.take(target.steps, found[:, 1]) * ways * found[:, 2]
            first = source.bits.take(taken[probes] + steps[0][:, None], mode="clip")
            second = target.bits.take(placed[probes] + steps[1][:, None], mode="clip")
            support = np.where(first == second, odds.bits_of(first), -1).sum(1)
            found = found[np.argsort(-support, kind="stable")[:_FEW_DIRECTIONS]]
        others = (self._extended(_Direction(*row)) for row in found.tolist())
        return list(dict.fromkeys([*likeliest, *others])), max(evidence)

    def _extended(self, direction: _Direction) -> _Direction:
        """As far as its values agree, beyond the anchor's neighbours."""
        runs = []
        for way, run in (-1, direction.before), (1, direction.after):
            if run == _NEIGHBOURS:
                first = self._source.ray(direction.source_line, way)
                second = self._target.ray(direction.target_line, way * direction.sign)
                run = int(np.append(first[: len(second)] != second[: len(first)], True).argmax()) - 1
            runs.append(run)
        return direction._replace(before=runs[0], after=runs[1])

    def _holds(self, options: Sequence[_Option]) -> bool:
        self._tests += 1
        return self._tests <= _MOST_TESTS and _agree(*self._sides, self._placement(options))

    def _add_options(self, own: int, theirs: int, sign: int, before: int, after: int) -> None:
        def other_index(length: int, index: int) -> int:
            return index if sign > 0 else length - 1 - index

        in_source = set(self._source.letters(own))
        in_target = {(length, other_index(length, index)) for length, index in self._target.letters(theirs)}
        for length, index in sorted({*in_source, *in_target, (before + after + 1, before)}):
            if index <= before and length - 1 - index <= after:
                letter = Letter(self._source.steps[own], self._target.steps[theirs], range(length)[::sign])
                sides = _NO_SIDE - ((length, index) in in_source) - ((length, index) in in_target)
                self._options[sides].append(_Option(letter, index, other_index(length, index)))

    def _climbed(self, taken: list[_Option], options: Sequence[_Option]) -> list[_Option]:
        """Takes the longest option that makes the placement larger, until none is left."""
        waiting = sorted(options, key=lambda option: (-option.letter.length, option.letter.is_flipped))
        failed = set[int]()
        while True:
            size = _size(taken)
            for number, option in enumerate(waiting):
                if number in failed or _size(larger := _with(taken, option)) <= size:
                    continue
                if self._holds(larger):
                    taken = larger
                    break
                if option.letter.length > size > 1 and self._holds([option]):  # The others agreed by chance.
                    taken, failed = [option], set()
                    break
                failed.add(number)
            else:
                return taken

    def _reordered(self, taken: list[_Option]) -> list[_Option]:
        """Adds letters whose indices come in any order, the shortest first. Such lines have equal sums."""
        in_target: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for key, step, index in self._target.sums():
            in_target.setdefault(key, []).append((step, index))
        lines = [
            _Option(Letter(source_step, target_step, range(key[0])), source_index, target_index)
            for key, source_step, source_index in self._source.sums()
            for target_step, target_index in in_target.get(key, ())
            if key[0] > 2
        ]
        tries = 0
        for line in sorted(lines, key=lambda option: option.letter.length):
            *kept, _ = _with(taken, line)
            if _size(kept) * line.letter.length == _size(taken) or not (option := self._sorted_out(kept, line)):
                continue
            if self._holds([*kept, option]):
                fixed = [own.letter for own in (*kept, option) if own.letter.is_reordered]
                beside = [own for own in self._options[_BOTH_SIDES] if not any(map(own.letter.overlaps, fixed))]
                taken = max(taken, self._climbed([*kept, option], beside), key=_size)
            if (tries := tries + 1) == _MOST_ORDERS:
                break
        return taken

    def _sorted_out(self, kept: Sequence[_Option], line: _Option) -> _Option | None:
        """Pairs the indices of two lines by their values, and by those of a few lines beside them."""
        (source_step, target_step, indices), source_index, target_index = line
        ranks, values = [], []
        for side, points, step, index in zip(
            self._sides, self._placement(kept).points(8), line.letter.steps, (source_index, target_index), strict=True
        ):
            own = side.bits.take(points[:, None] + (np.arange(len(indices)) - index) * step, mode="clip")
            ranks.append(np.lexsort(own))
            values.append(own[:, ranks[-1]])
        order = tuple(ranks[0][np.argsort(ranks[1])].tolist())
        if not np.array_equal(values[0], values[1]) or order in (tuple(indices), tuple(indices[::-1])):
            return None
        return line._replace(letter=Letter(source_step, target_step, order))

    def _placement(self, options: Sequence[_Option]) -> Placement:
        return Placement(
            self._source.position - sum(index * letter.source_step for letter, index, _ in options),
            self._target.position - sum(index * letter.target_step for letter, _, index in options),
            tuple(sorted((option.letter for option in options), key=lambda letter: -letter.target_step)),
        )


def _with(taken: Sequence[_Option], option: _Option) -> list[_Option]:
    return [*(other for other in taken if not other.letter.overlaps(option.letter)), option]


def _size(options: Sequence[_Option]) -> int:
    return math.prod(option.letter.length for option in options)
