"""Traces by their names the targets whose values cannot tell: constants, and what arithmetic has changed.

Every guess must still give the target's values.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import combinations, islice, permutations, product

import numpy as np

from restride.compare.models import Model, as_float32, bits_of, can_become, cast
from restride.compare.names import NUMBER, shared_start, words
from restride.compare.placement import Letter, Placement, Side, axis_of, in_order, locate
from restride.compare.tracing import Cover, SourcePiece, Trace, Tracer
from restride.tensors import casts
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

_PART = re.compile(r"[^./]*[./]")
_MOST_NEIGHBOURS, _FIT_POINTS = 32, 1024


def _prefixes(name: str) -> list[str]:
    """From "" to the name of the tensor's layer."""
    return ["", *(name[: found.end()] for found in _PART.finditer(name))]


def _by_layer(model: Model, indices: Iterable[int]) -> dict[str, list[int]]:
    layers = defaultdict(list)
    for index in indices:
        layers[_prefixes(model.names[index])[-1]].append(index)
    return layers


class Guesser:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._traces = tracer, tracer.traces
        self._sources, self._targets = tracer.sources, tracer.targets
        self._last_arithmetic: list[tuple[float | str, float, float]] = []

    def guess_constants(self, targets: Sequence[int]) -> None:
        """Zeros that look like padding may be a constant too, as when a fused bias has none for the keys."""
        models, traces = self._targets, self._traces
        pending = [at for at in targets if at not in traces or traces[at].size < models.size(at)]
        examples = {
            (models.parsed[at].kind, models.shapes[at]): at
            for at, trace in sorted(traces.items(), key=lambda item: (item[1].size, item[1].is_proven))
        }
        for target in pending:
            example = examples.get((models.parsed[target].kind, models.shapes[target]), target)
            if not any(self._try(target, pieces) for pieces in self._as_in_layer(example, target)):
                self._follow_weight(target)
        constants = [at for at in pending if at not in traces and models.is_constant(at)]
        wanted = set(constants)
        for source, target in self._by_names(constants):
            if target in traces or source in self._tracer.used:
                continue
            if self._try(
                target, [SourcePiece(source, _by_shapes(self._sources.shapes[source], models.shapes[target]))]
            ):
                for sibling in self._target_layers[_prefixes(models.names[target])[-1]][:_MOST_NEIGHBOURS]:
                    if sibling not in traces and sibling in wanted:
                        self._follow_weight(sibling)
        self._guess_stacks([at for at in constants if at not in traces])

    def doubt_regular(self, targets: Iterable[int]) -> None:
        """An identity matrix, or an LSTM's bias with ones for one gate, fits more than what was done to it."""
        for target in filter(self._traces.__contains__, targets):
            sources = self._traces[target].sources
            if self._targets.is_regular(target) or (len(sources) > 1 and all(map(self._sources.is_regular, sources))):
                found = self._tracer.forget(target)
                self._follow_weight(target)
                trace = self._tracer.forget(target) if target in self._traces else found
                self._tracer.record(target, trace._replace(is_proven=False))

    def doubt_twins(self) -> None:
        """A source that is left over may hold the values of a used one in another layout, as a tied head does."""
        sources, used = self._sources, self._tracer.used
        spare = [at for at in range(len(sources.names)) if sources.untied(at) not in used and at not in used]
        sizes = {sources.size(at) for at in spare} & {sources.size(at) for at in used}
        sums = {sources.checksum(at) for at in spare if sources.size(at) in sizes}
        twins = {at for at in used if sources.size(at) in sizes and sources.checksum(at) in sums}
        for target, trace in self._traces.items():
            if not twins.isdisjoint(trace.sources):
                self._traces[target] = trace._replace(is_proven=False)

    def unify_layers(self) -> None:
        """Values may fit more than was done to them, as a symmetric matrix does. Then the other layers decide."""
        kinds: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        for target, trace in self._traces.items():
            way = tuple((self._sources.parsed[at].kind, placement) for at, placement in trace.pieces)
            kinds[self._targets.parsed[target].kind, self._targets.shapes[target]][way].append(target)
        for ways in (sorted(own.values(), key=len, reverse=True) for own in kinds.values() if 1 < len(own) <= 8):
            for followed, others in permutations(ways, 2):
                for target in list(others) if followed else ():
                    fitting = (self._traced(target, pieces) for pieces in self._as_in_layer(followed[0], target))
                    if found := next(filter(None, fitting), None):
                        self._traces[target] = found._replace(is_proven=False)
                        others.remove(target)

    def _traced(self, target: int, pieces: Sequence[SourcePiece]) -> Trace | None:
        cover = Cover(self._sources, self._targets, target)
        for piece in pieces:
            if not cover.fits(piece):
                return None
            cover.add(piece)
        return cover.trace()

    def _try(self, target: int, pieces: Sequence[SourcePiece]) -> bool:
        """Records the pieces if they make the target, and more of it than is known."""
        known = self._traces.get(target)
        if not pieces or (known and sum(piece.placement.size for piece in pieces) <= known.size):
            return False
        if trace := self._traced(target, pieces):
            is_proven = not any(map(self._sources.is_constant, trace.sources)) and not self._targets.is_constant(target)
            self._tracer.record(target, trace._replace(is_proven=is_proven))
        return trace is not None

    def _as_in_layer(self, example: int, target: int) -> Iterator[list[SourcePiece]]:
        """The example's pieces, with numbers in their names moved as far as those of the target's name are."""
        if example == target:
            return
        pairs = zip(self._targets.parsed[example].numbers, self._targets.parsed[target].numbers, strict=True)
        shifts, pieces = [own - theirs for theirs, own in pairs if own != theirs], self._traces[example].pieces
        count = len(self._sources.parsed[pieces[0].source].numbers)
        for columns in islice(combinations(range(count), len(shifts)), _MOST_NEIGHBOURS):
            moved = []
            for source, placement in pieces:
                parts = NUMBER.split(self._sources.names[source])
                for column, shift in zip(columns, shifts, strict=True):
                    if (at := 2 * column + 1) < len(parts):
                        parts[at] = str(int(parts[at]) + shift)
                other = self._sources.indices.get("".join(parts))
                if other is None or self._sources.shapes[other] != self._sources.shapes[source]:
                    break
                moved.append(SourcePiece(other, placement))
            else:
                yield moved

    @cached_property
    def _source_layers(self) -> dict[str, list[int]]:
        return _by_layer(self._sources, range(len(self._sources.names)))

    @cached_property
    def _target_layers(self) -> dict[str, list[int]]:
        return _by_layer(self._targets, range(len(self._targets.names)))

    @cached_property
    def outputs_last(self) -> bool:
        """Whether the source's vectors more often fit the last axis of their layer's matrix than the first."""
        votes, shapes = 0, self._sources.shapes
        for layer in self._source_layers.values():
            own = [shapes[at] for at in layer[:_MOST_NEIGHBOURS]]
            votes += sum((shape[-1:] in own) - (shape[:1] in own) for shape in own if len(shape) == 2)
        return votes > 0

    def _follow_weight(self, target: int) -> None:
        """A bias comes from the layers that its weight does, and its elements move as the weight's outputs do."""
        name, shape = self._targets.names[target], self._targets.shapes[target]
        own_words = words(self._targets.parsed[target].kind)
        siblings = self._target_layers[_prefixes(name)[-1]][:_MOST_NEIGHBOURS]
        weights = [at for at in siblings if at != target and at in self._traces]
        weights.sort(key=lambda at: -len(own_words & words(self._targets.parsed[at].kind)))
        for weight in weights[:4] if self._targets.size(target) else ():
            if self._targets.size(weight) < self._targets.size(target):
                continue
            cover, pieces = Cover(self._sources, self._targets, target), list[SourcePiece]()
            for source, placement in self._traces[weight].pieces:
                hints = own_words | words(self._sources.parsed[source].kind)
                layer = self._source_layers[_prefixes(self._sources.names[source])[-1]][:_MOST_NEIGHBOURS]
                ranks = {
                    at: (self._sources.names[at] != name, at in self._tracer.used, -len(hints & words(own.kind)))
                    for at in layer
                    if at != source and (own := self._sources.parsed[at])
                }
                large = self._sources.shapes[source], self._targets.shapes[weight]
                is_reused = target in self._traces or self._tracer.used[source] > self._sources.size(source)
                options = (
                    SourcePiece(at, own)
                    for at in sorted(ranks, key=ranks.__getitem__)
                    for own in _projections(placement, large, (self._sources.shapes[at], shape), self.outputs_last)
                    if is_reused or self._tracer.used[at] < self._sources.size(at)
                )
                pieces += islice(filter(cover.fits, options), 1)
            if self._try(target, pieces):
                return

    def _by_names(self, targets: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of an unused source and a target of its size, the likeliest first.

        The tensors of one block, such as `layers.3.`, come from one block of the source, whatever its name is. Within
        it, shared words decide, but for those that the source is known to spell otherwise, and then the order.
        """
        blocks, translated = dict[str, str](), set[str]()
        for target, trace in self._traces.items() if targets else ():
            translated |= words(self._targets.parsed[target].kind) - words(self._sources.parsed[trace.sources[0]].kind)
            origins = [self._sources.names[source] for source in trace.sources]
            origin = origins[0][: shared_start(min(origins), max(origins))]
            for prefix in _prefixes(self._targets.names[target]):
                blocks[prefix] = origin[: shared_start(blocks.get(prefix, origin), origin)]
        unused: dict[tuple[str, int], list[int]] = defaultdict(list)
        for source, name in enumerate(self._sources.names if targets else ()):
            for prefix in () if source in self._tracer.used else _prefixes(name):
                unused[prefix, self._sources.size(source)].append(source)
        ranked, seen = [], Counter[tuple[str, int]]()
        for target in targets:
            name, size = self._targets.names[target], self._targets.size(target)
            kind, numbers = self._targets.parsed[target]
            block = next((blocks[prefix] for prefix in reversed(_prefixes(name)) if prefix in blocks), "")
            found = dict[int, int]()
            for prefix in _prefixes(block):
                if len(own := unused.get((prefix, size), [])) > 2 * _MOST_NEIGHBOURS:  # Those at the same place.
                    begin = min(max(seen[prefix, size] - _MOST_NEIGHBOURS, 0), len(own) - 2 * _MOST_NEIGHBOURS)
                    own = own[begin : begin + 2 * _MOST_NEIGHBOURS]
                seen[prefix, size] += 1
                found |= dict.fromkeys(own, len(prefix))
            namesake = self._sources.indices.get(name)
            if namesake is not None and self._sources.size(namesake) == size and name.startswith(_prefixes(block)[-1]):
                found[namesake] = len(block) + len(name)
            ranks = [
                (-depth, -len(words(kind) & words(other.kind) - translated), other.numbers != numbers, target, source)
                for source, depth in found.items()
                if (other := self._sources.parsed[source])
            ]
            ranked += sorted(ranks)[:_MOST_NEIGHBOURS]
        return [(source, target) for *_, target, source in sorted(ranked)]

    def _guess_stacks(self, targets: Sequence[int]) -> None:
        """All tensors of one kind may be a stack on the other side."""
        unused = [at for at in self._sources.by_kind if at not in self._tracer.used] if targets else []
        origins = _kinds(self._sources, unused)
        pairs = [
            (own, theirs)
            for shape, group in _kinds(self._targets, sorted(targets, key=self._targets.parsed.__getitem__)).items()
            for own, theirs in product(origins.get(shape, [])[:_MOST_NEIGHBOURS], group[:_MOST_NEIGHBOURS])
            if min(len(own), len(theirs)) == 1
        ]
        pairs.sort(key=lambda pair: -self._shared_words(pair[0][0], pair[1][0]))
        for sources, stack in pairs:
            if sources[0] in self._tracer.used or stack[0] in self._traces:
                continue
            shape = min(self._sources.shapes[sources[0]], self._targets.shapes[stack[0]], key=len)
            letters, size = in_order(shape, shape).letters, math.prod(shape)
            for index, target in enumerate(stack):
                placements = (Placement(index * size, place * size, letters) for place in range(len(sources)))
                if not self._try(target, list(map(SourcePiece, sources, placements))):
                    break

    def _shared_words(self, source: int, target: int) -> int:
        return len(words(self._sources.parsed[source].kind) & words(self._targets.parsed[target].kind))

    def guess_arithmetic(self, targets: Sequence[int], scales: Mapping[str, float]) -> dict[int, int]:
        """Finds a scale or a shift, and prefers the named `scales`. For other targets, gives a source that is close."""
        nearest, tries = dict[int, int](), Counter[Hashable]()
        floats = [at for at in targets if casts.is_float(self._targets.dtypes[at]) and self._targets.size(at) > 2]
        by_signs: dict[tuple[Shape, Shape], list[Placement]] = defaultdict(list)
        for source, target in self._by_names(floats):
            is_possible = can_become(self._sources.dtypes[source], self._targets.dtypes[target])
            if target in self._traces or target in nearest or not is_possible or tries[target] >= 8:
                continue
            shapes = self._sources.shapes[source], self._targets.shapes[target]
            kind = self._targets.parsed[target].kind
            tries.update([target, kind])
            if tries[kind] <= 2:
                by_signs[shapes] += self._by_signs(source, target)
            placements = dict.fromkeys([*self._tracer.placements(source, target), *by_signs[shapes]])
            if any(self._fit(SourcePiece(source, placement), target, scales) for placement in placements):
                nearest[target] = source
        return {target: source for target, source in nearest.items() if target not in self._traces}

    def _by_signs(self, source: int, target: int) -> list[Placement]:
        """A positive scale keeps the signs, so they show where the elements went."""
        sides = []
        for model, index in (self._sources, source), (self._targets, target):
            signs = (bits_of(values := model.values(index)) >> (8 * values.itemsize - 1)).astype(np.uint8)
            sides.append(Side(signs, model.shapes[index], int(np.count_nonzero(signs))))
        is_alike = sides[0].nonzero == sides[1].nonzero > 0
        found = locate(sides[0], sides[1], np.dtype(np.uint8)) if is_alike else None
        return [found] if found and found.size == self._targets.size(target) else []

    def _fit(self, piece: SourcePiece, target: int, scales: Mapping[str, float]) -> bool:
        """Tells whether the values are close to a line, and records it if a plain scale or shift is exact."""
        values, (taken, placed) = self._sources.values(piece.source), piece.placement.points(_FIT_POINTS)
        x, y = (as_float32(own).astype(float) for own in (values[taken], self._targets.values(target)[placed]))
        with np.errstate(all="ignore"):
            if not x.dot(y) or not abs(np.corrcoef(x, y)[0, 1]) > (0.8 if x.size > 16 else 0.99):
                return False
        slope, gap = x @ y / (x @ x), (y - x).mean()
        named = [(name, scale) for name, scale in scales.items() if math.isclose(scale, slope, rel_tol=0.01)]
        roots = (round(slope ** (2 * power)) ** (power / 2) for power in (1, -1) if 1 < slope**power < 1e4)
        narrowed = float(cast(np.array(slope), self._targets.dtypes[target]))
        plain = [*_roundings(slope)[:3], *roots, narrowed, *_roundings(slope)[3:]]
        options: list[tuple[float | str, float, float]] = [(1, 1, shift) for shift in _roundings(gap)]
        options += [
            *((name, scale, 0) for name, scale in named),
            *((own, own, 0) for own in plain if 0 < abs(own) < 1e30),
        ]
        cover = Cover(self._sources, self._targets, target)
        for name, scale, shift in [*self._last_arithmetic, *options]:

            def computed(own: Array, scale: float = scale, shift: float = shift) -> Array:
                with np.errstate(all="ignore"):
                    scaled = as_float32(own) * np.float32(scale)
                    return cover.converted(scaled + np.float32(shift) if shift else scaled)

            is_likely = (computed(values[taken]) == cover.rest[placed]).all()
            if is_likely and piece.placement.holds(values, cover.rest, computed):
                self._tracer.record(target, Trace([piece], True, name, shift))
                self._last_arithmetic = [(name, scale, shift)]
                break
        return True


def _roundings(number: float) -> list[float]:
    return list(dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, 9)))


def _kinds(model: Model, indices: Iterable[int]) -> dict[Shape, list[list[int]]]:
    """By their shapes: each tensor, each kind as a stack, and those of a kind that differ in their last number."""
    kinds, stacks = defaultdict(list), defaultdict(list)
    for index in indices:
        kind, numbers = model.parsed[index]
        for outer in {(), numbers[:-1]}:
            kinds[(kind, outer), model.shapes[index]].append(index)
        stacks[model.shapes[index]].append([index])
    for (_, shape), members in kinds.items():
        if len(members) > 1:
            stacks[len(members), *shape].insert(0, members)
    return stacks


def _by_shapes(source: Shape, target: Shape) -> Placement:
    """A transposition if the lengths of the axes show one, and else the same order."""
    axes = [
        [(length, step) for length, step in zip(own, contiguous_strides(own, 1), strict=True) if length > 1]
        for own in (source, target)
    ]
    lengths = [[length for length, _ in own] for own in axes]
    if 0 in source or lengths[0] == lengths[1] or sorted(lengths[0]) != sorted(lengths[1]):
        return in_order(source, target)
    pairs = zip(*(sorted(own, key=lambda axis: axis[0]) for own in axes), strict=True)
    letters = [Letter(source_step, target_step, range(length)) for (length, source_step), (_, target_step) in pairs]
    return Placement(0, 0, tuple(sorted(letters, key=lambda letter: -letter.target_step)))


def _projections(
    placement: Placement, large: tuple[Shape, Shape], small: tuple[Shape, Shape], prefers_last: bool
) -> Iterator[Placement]:
    """The same placement between tensors that have only some of the axes. Each pair is of a source and a target."""
    choices = []
    for shape, own in zip(large, small, strict=True):
        lengths = [length for length in own if length != 1]
        subsets = islice(combinations(range(len(shape)), len(lengths)), 4 * _MOST_NEIGHBOURS)
        choices.append([axes for axes in subsets if [shape[axis] for axis in axes] == lengths])
    for source_axes in choices[0][:: -1 if prefers_last else 1]:
        kept = [letter for letter in placement.letters if axis_of(large[0], letter.source_step) in source_axes]
        for target_axes in choices[1]:
            if kept == [own for own in placement.letters if axis_of(large[1], own.target_step) in target_axes]:
                in_source, in_target = partial(_within, large[0], source_axes), partial(_within, large[1], target_axes)
                letters = tuple(
                    Letter(in_source(own.source_step), in_target(own.target_step), own.order) for own in kept
                )
                yield Placement(in_source(placement.source_offset), in_target(placement.target_offset), letters)


def _within(shape: Shape, axes: Sequence[int], position: int) -> int:
    """The position among the elements that differ only along these axes."""
    strides, result = contiguous_strides(shape, 1), 0
    for axis in axes:
        result = result * shape[axis] + position // strides[axis] % shape[axis]
    return result
