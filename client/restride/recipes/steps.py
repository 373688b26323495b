"""What a rule or a preset does to its tensors: resize, order, flip; stack or unstack; join or split, with shard."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.reasons import Reason
from restride.recipes.selections import Indices, Selection, Share, concatenate, cut
from restride.tensors import layout
from restride.tensors.layout import Layout, letters_in
from restride.v1.recipe_pb2 import Transform


class Steps(NamedTuple):
    """With their sizes worked out, for one rank. Letters are in upper case. The default changes nothing."""

    source: Layout | None = None
    target: Layout | None = None
    sizes: Mapping[str, int] = {}
    flip: str = ""
    resize: Mapping[str, int] = {}
    order: Mapping[str, Indices] = {}
    stack: str = ""
    unstack: str = ""
    on_first_axis: bool = False
    """Set if the layouts lack the letter of `stack` or `unstack`, which then adds or removes a first axis."""
    join: str = ""
    split: str = ""
    split_count: int = 1
    parts: Sequence[int] = ()
    shard: str = ""
    replicate: bool = False
    rank: int = 0
    world: int = 1

    @property
    def moves_indices(self) -> bool:
        """Whether they may do more than a layout change can."""
        letters = self.stack + self.unstack + self.join + self.split
        return bool(letters or self.resize or self.order or self.parts or self.is_sharded)

    @property
    def is_sharded(self) -> bool:
        return bool(self.shard) and self.world > 1

    def describe(self) -> list[str]:
        """All but the change of layout, in words."""
        phrases = [f"{letter} resized to {size}" for letter, size in self.resize.items()]
        phrases += [f"{letter} reordered" for letter in self.order] + [f"{letter} reversed" for letter in self.flip]
        letters = {"stacked": self.stack, "unstacked": self.unstack, "joined": self.join, "split": self.split}
        phrases += [f"{verb} along {letter}" for verb, letter in letters.items() if letter]
        if self.is_sharded:
            phrases.append(f"sharded along {self.shard}")
            if self.parts:
                phrases.append(f"in parts of {' + '.join(map(str, self.parts))}")
        return phrases


def changing_layout(transform: Transform) -> Steps:
    source, target = layout.parse(transform.source_layout), layout.parse(transform.target_layout)
    sizes = {letter.upper(): size for letter, size in transform.sizes.items()}
    return Steps(source, target, sizes, letters_in(source, transform.flip, "flip"))


class Member(NamedTuple):
    """One of the tensors that the steps take."""

    number: int
    name: str
    sizes: Mapping[str, int]
    """Of each letter of the source layout."""


def select(steps: Steps, members: Sequence[Sequence[Member]]) -> Iterator[Selection]:
    """Each result: for each unstacked index, each part of the split. `members` has a stack for each part of a join."""
    parts = []
    for stack in members:
        parts.append(_concatenated([_selected(steps, member) for member in stack], steps.stack, stack))
        check_total(steps, steps.stack, parts[-1].size(steps.stack))
    firsts = [stack[0] for stack in members]
    with error_context(firsts[0].name):
        if is_divided := bool(steps.join and not steps.parts):
            parts = [_shard(steps, part, first.name) for part, first in zip(parts, firsts, strict=True)]
        whole = _concatenated(parts, steps.join, firsts)
        if steps.unstack or steps.split:
            limits.TENSORS.check(whole.size(steps.unstack) * steps.split_count)
        for selection in cut(whole, steps.unstack, range(whole.size(steps.unstack) + 1)) if steps.unstack else [whole]:
            yield from [selection] if is_divided else _divided(steps, selection)


def check_total(steps: Steps, letter: str, found: int) -> None:
    if steps.sizes.get(letter, found) != found:
        raise InputError(
            Reason.SHAPE_MISMATCH, f"sizes says that {letter} is {steps.sizes[letter]}, but it is {found}."
        )


def _selected(steps: Steps, member: Member) -> Selection:
    sizes = {**member.sizes, **steps.resize}
    indices: dict[str, Indices] = {letter: [range(size)] for letter, size in sizes.items()}
    for letter, order in steps.order.items():
        if (count := sum(map(len, order))) != sizes[letter]:
            raise InputError(
                Reason.SHAPE_MISMATCH,
                f"{sanitize(member.name)}: order.{letter} has {count} indices, but {letter} has {sizes[letter]}.",
            )
        indices[letter] = order
    for letter in steps.flip:
        indices[letter] = [run[::-1] for run in reversed(indices[letter])]
    return Selection(sizes, [Share(member.number, member.sizes, indices, {})])


def _concatenated(selections: Sequence[Selection], letter: str, sources: Sequence[Member]) -> Selection:
    first = selections[0]
    for selection, source in zip(selections, sources, strict=True):
        for other, size in selection.sizes.items():
            if other != letter and size != first.size(other):
                raise InputError(
                    Reason.SHAPE_MISMATCH,
                    f"{sanitize(source.name)} has {other} = {size}, but {sanitize(sources[0].name)} has {other} = "
                    f"{first.size(other)}. Tensors that are joined or stacked may differ only in {letter}.",
                )
    return concatenate(selections, letter) if letter else first


def _divided(steps: Steps, whole: Selection) -> list[Selection]:
    """The parts of a split, or the one tensor. Each part is sharded on its own."""
    letter = steps.split or steps.shard
    if not steps.split and not steps.parts:
        return [_shard(steps, whole)]
    total, count = whole.size(letter), steps.split_count
    sizes = steps.parts or [total // count] * count
    if sum(sizes) != total:
        fault = (
            f"parts add up to {' + '.join(map(str, sizes))} = {sum(sizes)}"
            if steps.parts
            else f"rename has {count} equal parts"
        )
        raise InputError(
            Reason.SHAPE_MISMATCH, f"{fault}, but {letter} has {total} indices. Give their sizes in parts."
        )
    parts = [_shard(steps, part) for part in cut(whole, letter, [0, *accumulate(sizes)])]
    return parts if steps.split else [concatenate(parts, letter)]


def _shard(steps: Steps, selection: Selection, part: str = "") -> Selection:
    letter, rank, world = steps.shard, steps.rank, steps.world
    if not steps.is_sharded:
        return selection
    size = selection.size(letter)
    if size % world == 0:
        return cut(selection, letter, (rank * size // world, (rank + 1) * size // world))[0]
    if world % size == 0 and steps.replicate:
        return cut(selection, letter, (index := rank // (world // size), index + 1))[0]
    advice = f"Use a number of ranks that divides {size}, or "
    advice += "add replicate = true" if world % size == 0 else "pad the axis with resize"
    where = f" in {sanitize(part)}" if part else ""
    raise InputError(
        Reason.UNEVEN_SHARD, f"{letter} has {size} indices{where}, which {world} ranks cannot share equally. {advice}."
    )


def check_unit_letters(steps: Steps, selection: Selection) -> None:
    """A letter that only one of the two layouts has must have one index."""
    source, target = steps.source, steps.target
    assert source is not None
    assert target is not None
    for letter in sorted({*selection.sizes} - {*target.letters}):
        if selection.size(letter) != 1:
            raise InputError(
                Reason.LAYOUT_MISMATCH,
                f"from = {source.text} and to = {target.text} must name the same letters, except those of length 1, "
                f"but {letter} has length {selection.size(letter)}.",
            )
    for letter in sorted({*target.letters} - {*source.letters, steps.stack}):
        if letter in steps.sizes and steps.sizes[letter] != selection.size(letter):
            message = f"only to has {letter}, so its size is {selection.size(letter)}, not {steps.sizes[letter]}."
            raise InputError(Reason.INVALID_RECIPE, message)
