"""Writes the keys of the one rule that makes some targets from their pieces, if a rule can.

Tensors whose names count 0, 1, 2 become one, with a further letter. That leaves one tensor on one side, the *whole*,
and one or more *parts* on the other. The steps of all placements cut the whole's axes into letters, which are known by
those steps. The letter in which the parts' offsets differ is joined or split, and one whose size differs is resized.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from string import ascii_uppercase
from typing import Any, NamedTuple

from restride.compare.models import Model
from restride.compare.names import NUMBER, words
from restride.compare.placement import SOURCE, TARGET, Letter, Placement, axis_of
from restride.compare.sizes import Role, SizeNames
from restride.compare.tracing import Trace
from restride.tensors import layout
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

COUNTER = "\ud800"
"""Stands in a name for the number that counts a stack. No name has it, since it is not valid Unicode."""
_COUNTED = 0
"""The letter of a stack, if the whole is what is counted. Letters that only the parts have are negative."""
# A longer order may well depend on the values, as one by importance does.
_LONGEST_ORDER = 16
_EXPERTS = {"expert", "experts"}
_AXES = {1: "O", 2: "OI", 3: "OIW", 4: "OIHW", 5: "OIDHW"}
_KERNEL_AXES = {1: "O", 2: "IO", 3: "WIO", 4: "HWIO", 5: "DHWIO"}


class Link(NamedTuple):
    """A piece of a source in a target. Each pair is of the source and the target."""

    names: tuple[str, str]
    shapes: tuple[Shape, Shape]
    placement: Placement
    """A letter that counts tensors has the step 0 on their side."""


class Written(NamedTuple):
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    keys: dict[str, Any]
    """All but `match` and `rename`."""


def described(sources: Model, targets: Model, target: int, trace: Trace, *, is_shared: bool) -> list[str]:
    """What was done, apart from a cast. `is_shared` says that other targets come from the same source."""
    used, shape = trace.sources, targets.shapes[target]
    letters = {placement.letters for _, placement in trace.pieces}
    is_permuted = any(first.source_step < second.source_step for own in letters for first, second in pairwise(own))
    is_stack = len({sources.parsed[at].kind for at in used}) < len(used)
    is_reordered = any(letter.is_reordered for own in letters for letter in own)
    source_size = sum(map(sources.size, used))
    facts = {
        "stacked" if is_stack and len(shape) > len(sources.shapes[used[0]]) else "joined": len(used) > 1,
        "split" if is_shared else "cut": trace.size < source_size,
        "transposed" if len(shape) == max(map(len, letters)) == 2 else "permuted": is_permuted,
        "repeated": trace.size > source_size,
        "reordered": is_reordered or (len(trace.pieces) > len(used) and trace.size <= source_size),
        "flipped": any(letter.is_flipped for own in letters for letter in own),
        "padded": trace.size < targets.size(target),
    }
    facts["reshaped"] = not any(facts.values()) and shape != sources.shapes[used[0]]
    facts |= {"scaled": trace.scale != 1, "shifted": bool(trace.shift)}
    facts["renamed"] = not any(facts.values()) and targets.names[target] != sources.names[used[0]]
    return [word for word, holds in facts.items() if holds]


class RuleWriter:
    def __init__(self, sources: Model, sizes: SizeNames, *, outputs_last: bool) -> None:
        self._labels = {tensor.name: tensor.layout for tensor in sources.source.tensors if tensor.layout}
        self._sizes, self._outputs_last = sizes, outputs_last
        self._permutations: list[list[int]] = []
        self._written: dict[Any, tuple[list[int], dict[str, Any]] | None] = {}

    def write(self, links: Sequence[Link]) -> Written | None:
        """Write those with the fewest axes of length 1 first: such axes go where an earlier rule has put others."""
        label = self._labels.get(links[0].names[SOURCE], "")
        links = max(
            (counted for side in (SOURCE, TARGET) for counted in _counted(links, side)), key=_count, default=links
        )
        counts = [len({link.names[side] for link in links}) for side in (SOURCE, TARGET)]
        if min(counts) > 1 or (counts[TARGET] > 1 and counts[TARGET] < len(links)):
            return None
        is_split = counts[TARGET] > 1 or (len(links) == 1 and COUNTER in links[0].names[TARGET])
        hints = words(" ".join(link.names[SOURCE] for link in links[:4]))
        key = hints, label, is_split, *(link[1:] for link in links)
        if len(links) == 1 and 0 in links[0].shapes[SOURCE] and links[0].shapes[SOURCE] == links[0].shapes[TARGET]:
            self._written[key] = [0], {}  # An empty tensor has nothing to move.
        elif key not in self._written:
            moves = (_Move.of(links, SOURCE if is_split else TARGET, is_finer) for is_finer in (False, True))
            move = next(filter(None, moves), None)
            self._written[key] = move and (move.sequence, self._keys(move, hints, label))
        if (written := self._written[key]) is None:
            return None
        names = [tuple(links[at].names[side] for at in written[0]) for side in (SOURCE, TARGET)]
        return Written(names[0][:1] if is_split else names[0], names[1] if is_split else names[1][:1], written[1])

    def _keys(self, move: "_Move", hints: frozenset[str], label: str) -> dict[str, Any]:
        source, target = self._with_unit_axes(move)
        counter = "E" if _EXPERTS & hints else "N"
        does_more = move.along is not None or move.resized or move.flipped or move.orders
        keys: dict[str, Any] = {}
        if not does_more and target == source:
            return keys
        if move.counter is not None:
            keys["stack" if move.is_stack else "unstack"] = counter
            tall, flat = (target, source) if move.is_stack else (source, target)
            if not does_more and tall == [[move.counter], *flat]:
                return keys
        names = self._letter_names(move, source, target, hints, label, counter)
        texts = [
            "".join(names[axis[0]] if len(axis) == 1 else f"({''.join(map(names.__getitem__, axis))})" for axis in axes)
            for axes in (source, target)
        ]
        if move.along is not None:
            keys["split" if move.whole == SOURCE else "join"] = names[move.along]
        if len(set(move.parts)) > 1:
            keys["parts"] = [
                self._sizes.name(size, "total", hints if at else frozenset()) for at, size in enumerate(move.parts)
            ]
        sizes = {names[letter]: size for axis in source for letter, size in self._stated(move, axis, hints)}
        more = {
            "from": texts[0],
            "to": texts[1] if texts[1] != texts[0] else "",
            "sizes": sizes,
            "resize": {names[letter]: self._sizes.name(size, "total", hints) for letter, size in move.resized.items()},
            "order": {names[letter]: list(order) for letter, order in move.orders.items()},
            "flip": sorted(names[letter] for letter in move.flipped),
        }
        return {key: value for key, value in more.items() if value} | keys

    def _with_unit_axes(self, move: "_Move") -> tuple[list[list[int]], list[list[int]]]:
        """The letters of each axis of the source and the target, with one for each axis of length 1 too."""
        source, target = ([list(axis) for axis in axes] for axes in move.axes)
        changed = [*move.resized, *([] if move.along is None else [move.along])]
        for axes in source, target:
            for letter in changed:
                if [] in axes and not any(letter in axis for axis in axes):
                    axes[axes.index([])].append(letter)
        for letter in move.resized:
            if source and not any(letter in axis for axis in source):
                source[0].insert(0, letter)
        if len(source) == len(target) and sorted(source) == sorted(target) and source != target:
            if [] not in source:
                self._permutations.append(list(map(source.index, target)))
            known = (
                own for own in self._permutations if len(own) == len(source) and [source[at] for at in own] == target
            )
            if permutation := next(known, None):
                source = [axis or [_unit(at)] for at, axis in enumerate(source)]
                return source, [source[at] for at in permutation]
        for axes in source, target:
            for number, axis in enumerate([axis for axis in axes if not axis]):
                axis.append(_unit(number))
        return source, target

    def _letter_names(
        self,
        move: "_Move",
        source: list[list[int]],
        target: list[list[int]],
        hints: frozenset[str],
        label: str,
        counter: str,
    ) -> dict[int, str]:
        names = {} if move.counter is None else {move.counter: counter}
        axes = [own for axis in source if (own := [letter for letter in axis if letter not in names])]
        usual = self._usual_letters([math.prod(move.sizes.get(own, 1) for own in axis) for axis in axes], hints, label)
        wishes = {axis[0]: wish for axis, wish in zip(axes, usual, strict=False) if len(axis) == 1}
        for axis in (axis for axis in axes if len(axis) > 1):
            pairs = [letter for letter in axis[1:] if move.sizes.get(letter) == 2 and len(axis) > 2][:1]
            others = [letter for letter in axis if letter not in pairs]
            wished = "GH" if axis[0] in move.orders else "GRD" if move.along in axis[1:] else "GHD"[-len(others) :]
            wishes |= dict(zip(others, wished, strict=False)) | dict.fromkeys(pairs, "P")
        letters = dict.fromkeys(letter for axis in (*source, *target) for letter in axis)
        for letter, wish in wishes.items():
            if wish not in names.values():
                names[letter] = wish
        spare = (own for own in "JKTBCUXYZ" + ascii_uppercase if own not in names.values())
        for letter in letters:
            names[letter] = names.get(letter) or next(spare, "?")
        # The planner refuses the letters of a stated layout in another arrangement.
        stated = layout.parse(label) if label else None
        own_axes = tuple(layout.Axis("".join(names[letter] for letter in axis)) for axis in source)
        if stated and stated.reorders(layout.of_axes(own_axes)):
            names[axes[-1][-1]] = next(spare, "?")
        return names

    def _usual_letters(self, lengths: Sequence[int], hints: frozenset[str], label: str) -> str:
        if len(label) == len(lengths) and label.isalpha():
            return label.upper()
        if len(lengths) == 3 and (lengths[0] == 1 or _EXPERTS & hints):
            return "BTD" if lengths[0] == 1 else "EOI"
        is_kernel = "kernel" in hints or (self._outputs_last and len(lengths) == 2)
        return (_KERNEL_AXES if is_kernel else _AXES).get(len(lengths), "")

    def _stated(self, move: "_Move", axis: list[int], hints: frozenset[str]) -> Iterator[tuple[int, int | str]]:
        """The sizes of all letters of an axis but one, which is the one that most likely differs in another model."""
        sizes = {letter: move.sizes.get(letter, 1) for letter in axis}
        named: dict[int, int | str] = dict(sizes)
        for at, letter in enumerate(axis):
            is_pair = at > 0 and sizes[letter] == 2 and len(axis) > 2
            if not (is_pair or letter in move.orders):
                role: Role = "experts" if letter == move.counter else "width" if at and at == len(axis) - 1 else "count"
                named[letter] = self._sizes.name(sizes[letter], role, hints)
        free = max(
            reversed(axis),
            key=lambda letter: (
                letter == move.along,
                letter in move.resized and sizes[letter] > 1,
                letter not in move.orders and letter != move.counter,
                sizes[letter] > 2,
                isinstance(named[letter], int),
                letter == axis[0] and isinstance(named[letter], int),
            ),
        )
        return ((letter, size) for letter, size in named.items() if letter != free)


def _unit(number: int) -> int:
    return -(1 << 60) - number


def _count(links: Sequence[Link]) -> int:
    return links[0].placement.letters[0].length


def _counted(links: Sequence[Link], side: int) -> Iterator[list[Link]]:
    """For each number that counts this side's tensors: one link in place of those that differ only in it."""
    parts = [NUMBER.split(link.names[side]) for link in links] if len(links) > 1 else [[]]
    for distance in range(2, min(map(len, parts)), 2):
        stacks: dict[tuple[str, str], dict[str, Link]] = defaultdict(dict)
        for link, own in zip(links, parts, strict=True):
            name = "".join([*own[:-distance], COUNTER, *own[1 - distance :]])
            stacks[name, link.names[1 - side]][own[-distance]] = link
        count = len(links) // len(stacks)
        merged = [_as_stack(name, stack, count, side) for (name, _), stack in stacks.items()]
        is_word = re.search(f"[A-Za-z]{COUNTER}", next(iter(stacks))[0])
        if count >= (4 if is_word else 2) and count * len(stacks) == len(links) and all(merged):
            yield list(filter(None, merged))


def _as_stack(name: str, stack: Mapping[str, Link], count: int, side: int) -> Link | None:
    members = [stack.get(str(number)) for number in range(count)]
    if count < 2 or not (members[0] and members[1]):
        return None
    names, shapes, first = members[0]
    distances = [second - own for own, second in zip(first.offsets, members[1].placement.offsets, strict=True)]
    if distances[side] or distances[1 - side] < 1:
        return None
    for number, member in enumerate(members):
        expected = (
            first.source_offset + number * distances[0],
            first.target_offset + number * distances[1],
            first.letters,
        )
        if member is None or member[1:] != (shapes, expected):
            return None
    placement = first._replace(letters=(Letter(distances[0], distances[1], range(count)), *first.letters))
    return Link((name, names[1]) if side == SOURCE else (names[0], name), shapes, placement)


class _Move(NamedTuple):
    """What a rule does, before its letters have names."""

    whole: int
    axes: tuple[list[list[int]], list[list[int]]]
    """The letters of each axis of the source and of the target. An axis of length 1 has none."""
    sizes: dict[int, int]
    """In the source."""
    resized: dict[int, int]
    flipped: set[int]
    orders: dict[int, tuple[int, ...]]
    counter: int | None
    is_stack: bool
    along: int | None
    sequence: list[int]
    """The links, in the order of the join or the split."""
    parts: list[int]
    """The sizes of a split."""

    @staticmethod
    def of(links: Sequence[Link], whole: int, is_finer: bool) -> "_Move | None":
        """With `is_finer`, the parts are the indices of a letter of their own."""
        part, whole_shape = 1 - whole, links[0].shapes[whole]
        steps = {letter.steps[whole] for link in links for letter in link.placement.letters} - {_COUNTED}
        offsets = [link.placement.offsets[whole] for link in links]
        if is_finer and len(links) > 1:
            steps.add(math.gcd(*(offset - min(offsets) for offset in offsets)))
        if (whole_sizes := _cut(whole_shape, steps)) is None:
            return None
        letters = [dict(_refined(link.placement.letters, whole, whole_sizes)) for link in links]
        starts = [{step: offset // step % size for step, size in whole_sizes.items()} for offset in offsets]
        varying = [letter for letter in whole_sizes if len({own[letter] for own in starts}) > 1]
        if len(varying) != (len(links) > 1):
            return None
        along = varying[0] if varying else None

        fullest = max(range(len(links)), key=lambda at: len(letters[at]))
        by_step = {own.steps[part]: letter for letter, own in letters[fullest].items()}
        if (part_cuts := _cut(links[fullest].shapes[part], by_step.keys() - {_COUNTED})) is None:
            return None
        by_step = {step: -step for step in part_cuts} | by_step
        part_axes = [[by_step[step] for step in axis] for axis in _axes(links[fullest].shapes[part], part_cuts)]
        counter = next((letter for letter, own in letters[fullest].items() if _COUNTED in own.steps), None)
        flipped = {letter for own in letters for letter in own if own[letter].is_flipped}
        orders = {letter: tuple(own.order) for letter, own in letters[fullest].items() if own.is_reordered}
        if any(len(order) > _LONGEST_ORDER for order in orders.values()):
            return None
        if along is not None and (along == counter or (whole == SOURCE and along in orders)):
            return None
        fixed = {by_step[step]: size for step, size in part_cuts.items() if by_step[step] != along}
        part_sizes = [_sizes_in(link.shapes[part], part_axes, fixed) for link in links]
        if counter is not None:
            for own in (whole_sizes,) if counter == _COUNTED else part_sizes:
                own[counter] = letters[fullest][counter].length

        sequence = sorted(range(len(links)), key=lambda at: offsets[at], reverse=along in flipped and whole == SOURCE)
        lengths = [part_sizes[at].get(along, 1) for at in sequence] if along is not None else []
        sizes = (whole_sizes, part_sizes[fullest]) if whole == SOURCE else (part_sizes[fullest], whole_sizes)
        resized = {
            letter: sizes[TARGET].get(letter, 1)
            for letter in sizes[SOURCE] | sizes[TARGET]
            if letter != along and sizes[SOURCE].get(letter, 1) != sizes[TARGET].get(letter, 1)
        }
        if along is not None and sum(lengths) != whole_sizes[along]:
            resized[along] = sum(lengths) if whole == SOURCE else whole_sizes[along] // len(links)
            lengths = lengths if whole == SOURCE else [resized[along]] * len(links)
        if counter in resized and links[0].placement.letters[0].source_step == _COUNTED:
            return None
        # A letter with one index that is padded and then flipped has no direction to show for it.
        place = starts[0] if whole == TARGET else _indices(links[0].placement.target_offset, part_axes, part_sizes[0])
        flipped |= {letter for letter in resized if letter != along and place.get(letter)}
        axes = _axes(whole_shape, whole_sizes), part_axes
        move = _Move(
            whole=whole,
            axes=axes if whole == SOURCE else axes[::-1],
            sizes=sizes[SOURCE],
            resized=resized,
            flipped=flipped,
            orders=orders,
            counter=counter,
            is_stack=counter is not None and letters[fullest][counter].source_step == _COUNTED,
            along=along,
            sequence=sequence,
            parts=lengths if whole == SOURCE else [],
        )
        edges = list(pairwise([0, *accumulate(lengths)])) or [(0, 0)]
        made = (
            move.placement(whole_sizes, part_sizes[at], range(*edge)) for at, edge in zip(sequence, edges, strict=True)
        )
        found = (links[at].placement._replace(letters=_by_steps(letters[at].values())) for at in sequence)
        return move if list(made) == list(found) else None

    def placement(self, whole_sizes: Mapping[int, int], part_sizes: Mapping[int, int], span: range) -> Placement:
        """What the rule does to the part that has this span of the joined or split letter."""
        sizes = (whole_sizes, part_sizes) if self.whole == SOURCE else (part_sizes, whole_sizes)
        steps = [_strides(axes, own) for axes, own in zip(self.axes, sizes, strict=True)]
        source_offset = target_offset = 0
        letters = []
        for letter in {*whole_sizes, *part_sizes}:
            size, begin = sizes[SOURCE].get(letter, 1), 0
            indices = range(self.resized.get(letter, size))[:: -1 if letter in self.flipped else 1]
            if letter == self.along and self.whole == SOURCE:
                indices = indices[span.start : span.stop]
            elif letter == self.along:
                begin = span.start
            padding = max(max(indices[0], indices[-1]) + 1 - size, 0)
            if indices.step < 0:
                indices, begin = indices[padding:], begin + padding
            else:
                indices = indices[: max(len(indices) - padding, 0)]
            own_steps = steps[SOURCE].get(letter, 0), steps[TARGET].get(letter, 0)
            source_offset += min(indices[0], indices[-1]) * own_steps[0] if indices else -1
            target_offset += begin * own_steps[1]
            if len(indices) > 1:
                letters.append(Letter(*own_steps, self.orders.get(letter) or range(len(indices))[:: indices.step]))
        return Placement(source_offset, target_offset, _by_steps(letters))


def _by_steps(letters: Iterable[Letter]) -> tuple[Letter, ...]:
    return tuple(sorted(letters, key=lambda letter: letter.steps))


def _cut(shape: Shape, steps: set[int]) -> dict[int, int] | None:
    """The size of each letter, by its step, if the steps divide the axes evenly."""
    cuts = sorted({1, *steps, *contiguous_strides(shape, 1), math.prod(shape)})
    if not cuts[0] or any(outer % inner for inner, outer in pairwise(cuts)):
        return None
    return {inner: outer // inner for inner, outer in reversed(list(pairwise(cuts)))}


def _axes(shape: Shape, sizes: Mapping[int, int]) -> list[list[int]]:
    return [[step for step in sizes if step and axis_of(shape, step) == axis] for axis in range(len(shape))]


def _refined(letters: Sequence[Letter], whole: int, sizes: Mapping[int, int]) -> Iterator[tuple[int, Letter]]:
    """By their steps in the whole. One that spans several of the whole's letters is cut into those."""
    for source_step, target_step, order in letters:
        while (
            isinstance(order, range)
            and len(order) > (size := sizes.get((source_step, target_step)[whole], len(order)))
            and len(order) % size == 0
        ):
            yield (source_step, target_step)[whole], Letter(source_step, target_step, range(size)[:: order.step])
            source_step, target_step = source_step * size, target_step * size
            order = range(len(order) // size)[:: order.step]
        yield (source_step, target_step)[whole], Letter(source_step, target_step, order)


def _sizes_in(shape: Shape, axes: Sequence[Sequence[int]], fixed: Mapping[int, int]) -> dict[int, int]:
    """The one letter that is not fixed has what is left of the tensor. If the shape is another, it has size 1."""
    free = max(math.prod(shape) // math.prod(fixed.values()), 1)
    return {letter: fixed.get(letter, free) for axis in axes for letter in axis}


def _strides(axes: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> dict[int, int]:
    letters = [letter for axis in axes for letter in axis]
    return dict(zip(letters, contiguous_strides([sizes[letter] for letter in letters], 1), strict=True))


def _indices(position: int, axes: Sequence[Sequence[int]], sizes: Mapping[int, int]) -> dict[int, int]:
    return {letter: position // step % sizes[letter] for letter, step in _strides(axes, sizes).items()}
