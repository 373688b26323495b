"""Runs the steps of a rule that has `from`: resize, order, flip; stack or unstack; join or split, with shard."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from restride.errors import InputError, error_context, sanitize
from restride.mapping.tensor_map import Input
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.recipes.growth import check_growth
from restride.recipes.rules import CheckedRule, invalid, stated_sizes
from restride.recipes.selections import Indices, Piece, Selection, as_ranges, concatenate, take
from restride.tensors.layout_change import logical_sizes


class Steps(NamedTuple):
    """A rule with its sizes worked out, for one rank. Letters are in upper case."""

    rule: CheckedRule
    sizes: Mapping[str, int]
    resize: Mapping[str, int]
    order: Mapping[str, Indices]
    flip: str
    stack: str
    unstack: str
    join: str
    split: str
    parts: Sequence[int]
    shard: str
    """Empty if there is only one rank."""
    rank: int
    world: int

    @property
    def moves_indices(self) -> bool:
        """Whether the rule may do more than a layout change can."""
        letters = self.stack + self.unstack + self.join + self.split + self.shard
        return bool(letters or self.resize or self.order or self.parts)

    def describe(self) -> str:
        phrases = [f"{letter} resized to {size}" for letter, size in self.resize.items()]
        phrases += [f"{letter} reordered" for letter in self.order] + [f"{letter} reversed" for letter in self.flip]
        letters = {"stacked": self.stack, "unstacked": self.unstack, "joined": self.join, "split": self.split}
        phrases += [f"{verb} along {letter}" for verb, letter in {**letters, "sharded": self.shard}.items() if letter]
        phrases += [f"in parts of {' + '.join(map(str, self.parts))}"] * bool(self.parts and self.shard)
        return ", ".join(phrases)


def resolved(rule: CheckedRule, config: ModelConfig, rank: int, world: int) -> Steps:
    message = rule.message
    resize = sorted(message.resize.items())
    return Steps(
        rule,
        stated_sizes(message, config),
        {letter.upper(): config.size(f"resize.{letter}", size.alternatives) for letter, size in resize},
        {letter.upper(): as_ranges(order.indices[:]) for letter, order in sorted(message.order.items())},
        "".join(message.transform.flip).upper(),
        message.stack.upper(),
        message.unstack.upper(),
        message.join.upper(),
        message.split.upper(),
        [config.size("parts", size.alternatives) for size in message.parts],
        message.shard.upper() if world > 1 else "",
        rank,
        world,
    )


def select(steps: Steps, members: Sequence[Sequence[int]], inputs: Sequence[Input]) -> Iterator[Selection]:
    """Each result: for each unstacked index, each part of the split. `members` are indices of `inputs`."""
    parts = []
    for stack in members:
        selections = [_read(steps, index, inputs[index]) for index in stack]
        parts.append(_concatenated(selections, steps.stack, [inputs[index] for index in stack]))
        check_total(steps, steps.stack, parts[-1].size(steps.stack))
    firsts = [inputs[stack[0]] for stack in members]
    with error_context(firsts[0].name):
        if is_divided := bool(steps.join and not steps.parts):
            parts = [_shard(steps, part, first.name) for part, first in zip(parts, firsts, strict=True)]
        whole = _concatenated(parts, steps.join, firsts)
        check_growth(whole.size(steps.unstack) * len(steps.rule.renames))
        for index in range(whole.size(steps.unstack)):
            selection = take(whole, steps.unstack, index, index + 1) if steps.unstack else whole
            yield from [selection] if is_divided else _divided(steps, selection)


def check_total(steps: Steps, letter: str, found: int) -> None:
    if steps.sizes.get(letter, found) != found:
        raise InputError(
            Reason.SHAPE_MISMATCH, f"sizes says that {letter} is {steps.sizes[letter]}, but it is {found}."
        )


def _read(steps: Steps, index: int, source: Input) -> Selection:
    layout = steps.rule.source
    assert layout is not None
    stated = {
        letter: size for letter, size in steps.sizes.items() if letter in layout.letters and letter != steps.stack
    }
    if source.labels and source.labels.layout == layout.text:
        stated = {letter.upper(): size for letter, size in source.labels.sizes.items()} | stated
    with error_context(source.name):
        source_sizes = logical_sizes(layout, source.spec.shape, stated)
        sizes = {**source_sizes, **steps.resize}
        indices: dict[str, Indices] = {letter: [range(size)] for letter, size in sizes.items()}
        for letter, order in steps.order.items():
            if (count := sum(map(len, order))) != sizes[letter]:
                raise InputError(
                    Reason.SHAPE_MISMATCH, f"order.{letter} has {count} indices, but {letter} has {sizes[letter]}."
                )
            indices[letter] = order
    for letter in steps.flip:
        indices[letter] = [each[::-1] for each in reversed(indices[letter])]
    return Selection(sizes, [Piece(index, source_sizes, indices, {})])


def _concatenated(selections: Sequence[Selection], letter: str, sources: Sequence[Input]) -> Selection:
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
    letter = steps.split or steps.rule.message.shard.upper()
    if not steps.split and not steps.parts:
        return [_shard(steps, whole)]
    total, count = whole.size(letter), len(steps.rule.renames)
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
    parts = [_shard(steps, take(whole, letter, *ends)) for ends in pairwise([0, *accumulate(sizes)])]
    return parts if steps.split else [concatenate(parts, letter)]


def _shard(steps: Steps, selection: Selection, part: str = "") -> Selection:
    letter, rank, world = steps.shard, steps.rank, steps.world
    if not letter:
        return selection
    size = selection.size(letter)
    if size % world == 0:
        return take(selection, letter, rank * size // world, (rank + 1) * size // world)
    if world % size == 0 and steps.rule.message.replicate:
        return take(selection, letter, index := rank // (world // size), index + 1)
    advice = f"Use a number of ranks that divides {size}, or "
    advice += "add replicate = true" if world % size == 0 else "pad the axis with resize"
    where = f" in {sanitize(part)}" if part else ""
    raise InputError(
        Reason.UNEVEN_SHARD, f"{letter} has {size} indices{where}, which {world} ranks cannot share equally. {advice}."
    )


def check_unit_letters(steps: Steps, selection: Selection) -> None:
    """A letter that only one of the two layouts has must have one index."""
    source, target = steps.rule.source, steps.rule.target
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
            raise invalid(f"only to has {letter}, so its size is {selection.size(letter)}, not {steps.sizes[letter]}.")
