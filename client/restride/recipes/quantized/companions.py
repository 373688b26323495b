"""Refuses a recipe that cuts through a quantized layer's blocks, or changes only some of its tensors."""

import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from restride.errors import InputError, sanitize
from restride.mapping.tensor_map import Input, Output
from restride.reasons import Reason
from restride.recipes.arranging import Explanation
from restride.recipes.quantized.layers import Axes, QuantizedLayer
from restride.recipes.quantized.probes import Arrangement, are_alike
from restride.recipes.rules import CheckedRule
from restride.recipes.selections import Piece, Selection
from restride.tensors.layout import Layout, LayoutChange


def check_cuts(
    selection: Selection,
    members: Sequence[int],
    layout: Layout,
    inputs: Sequence[Input],
    layers: Mapping[int, QuantizedLayer],
) -> None:
    """The pieces' sources are indices of `members`."""
    for piece in selection.pieces:
        position = members[piece.source]
        if position not in layers:
            continue
        for number, axis in enumerate(layout.axes):
            block = layers[position].blocks[position][number]
            for cut in () if axis.block else _cuts(selection, piece, axis.letters):
                if cut % block:
                    raise InputError(
                        Reason.QUANTIZED_LAYER_CUT,
                        f"{sanitize(inputs[position].name)}: axis {number} would be cut at index {cut}, but in this "
                        f"quantized layer each {block} indices share a scale or a packed word. Cut at multiples of "
                        f"{block}, or along another axis.",
                    )


def _cuts(selection: Selection, piece: Piece, letters: str) -> Iterator[int]:
    """The indices of an array axis at which neighbours are parted, or get a new neighbour."""
    for at, letter in enumerate(letters):
        size, indices = piece.source_sizes[letter], piece.indices[letter]
        inner = math.prod(piece.source_sizes[each] for each in letters[at + 1 :])
        if list(indices) == [range(size)] and selection.size(letter) == size:
            continue
        if at or piece.offsets.get(letter, 0) + sum(map(len, indices)) < selection.size(letter):
            yield size * inner
        for each in indices:
            borders = (each.start, each.start + len(each)) if each.step == 1 or len(each) == 1 else (1,)
            yield from (border * inner for border in borders if border < size)


class Made(NamedTuple):
    output: Output
    explanation: Explanation
    rule: CheckedRule | None

    @property
    def is_by_rule(self) -> bool:
        """Whether a rule places its elements. A preset moves a quantized layer as a whole by itself."""
        return bool(self.rule and (self.rule.source or self.rule.counter))

    @property
    def has_role(self) -> bool:
        return bool(self.rule and self.rule.message.role)


def check_companions(inputs: Sequence[Input], made: Sequence[Made], layers: Mapping[int, QuantizedLayer]) -> None:
    results: dict[int, list[Made]] = defaultdict(list)
    for each in made:
        for source in layers.keys() & each.output.sources:
            results[source].append(each)
    if not any(each.is_by_rule for own in results.values() for each in own):
        return
    checker = _Checker(inputs, layers, results)
    checked: set[str] = set()
    for position, own in results.items():
        for number, each in enumerate(own) if layers[position].weight == position else ():
            if each.output.name not in checked:
                checked.add(each.output.name)
                checker.check(each, number)


class _Checker:
    def __init__(
        self, inputs: Sequence[Input], layers: Mapping[int, QuantizedLayer], results: Mapping[int, Sequence[Made]]
    ) -> None:
        self._inputs, self._layers, self._results = inputs, layers, results
        self._by_name = {at: sorted(own, key=lambda each: each.output.name) for at, own in results.items()}

    def check(self, weight: Made, number: int) -> None:
        """`number` counts the outputs of the weight's source."""
        sources = weight.output.sources
        members = [self._companions(source) for source in sources]
        for source, own in zip(sources, members, strict=True):
            if own.keys() != members[0].keys():
                raise _refusal(
                    weight,
                    f"it puts {self._name(sources[0])} together with {self._name(source)}, which is quantized in "
                    "another way, or not at all. Leave them apart, or dequantize the model first.",
                )
        for key in members[0]:
            positions = [each[key] for each in members]
            kept = [at for at in positions if at in self._results]
            # Flags and group numbers are the same for layers that share their input, so one may stand for all.
            if kept and (kept == positions or self._has_values(positions[0])):
                self._check_companion(weight, self._nearest(weight, number, kept[0]), positions)

    def _check_companion(self, weight: Made, companion: Made, positions: Sequence[int]) -> None:
        if not (weight.is_by_rule or companion.is_by_rule):
            return
        kinds = [self._layers[at].companions[at] for at in positions]
        readings = [each for each in kinds[0].readings if all(each in kind.readings for kind in kinds)]
        readings = [each for each in readings if _shares_letters(weight, companion, each)] or readings
        is_stated = companion.has_role or bool(companion.rule and companion.rule.source)
        if not (weight.explanation.steps or companion.explanation.steps):
            # Only layouts change. A rule may give a companion whichever one a kernel wants.
            if companion.has_role or (not readings and (is_stated or weight.explanation.change is None)):
                return
            is_in_order = readings and all(_keeps_order(weight.explanation.change, each) for each in readings)
            if is_in_order and (is_stated or not kinds[0].is_grid):
                return
        has_all = companion.output.sources == positions
        is_single = all(kind.is_single for kind in kinds)
        if has_all and (is_single or (not readings and self._is_only_stacked(weight.output))):
            return
        if not readings:
            advice = "Leave the layer whole, or drop that tensor if the target does without it"
            if not weight.explanation.steps:
                advice = 'Give it a rule too, with from and to, or with role = "other"'
            raise self._mismatch(weight, companion, positions, "the shapes do not show how", "follows it", advice)
        if kinds[0].holds_groups and not self._keeps_groups(companion.output, positions):
            advice = "Cut along another axis, or drop that tensor if the groups are in order"
            raise self._mismatch(weight, companion, positions, "the group numbers in", "would be false", advice)
        verdicts = [False]
        if set(companion.output.sources) == set(positions):
            pair = (
                self._arrangement(weight.output, weight.output.sources),
                self._arrangement(companion.output, positions),
            )
            verdicts = [are_alike(*pair, each) for each in readings]
        if all(verdicts) or (any(verdicts) and is_stated):
            return
        if any(verdicts):
            advice = 'Give it a like rule if it follows the axis that changes, and else a rule with role = "other"'
            raise self._mismatch(weight, companion, positions, "more than one of its axes fits", "", advice)
        advice = "Give the two tensors like rules"
        if len(positions) > 1 and is_single:
            advice = "Each part has a value of its own, so join or stack those too, or dequantize the model first"
        raise self._mismatch(weight, companion, positions, "the same is not done to", "", advice)

    def _companions(self, weight: int) -> dict[str, int]:
        """By what their names have that the weight's has not, which is the same in layers that are alike."""
        layer, name = self._layers.get(weight), self._inputs[weight].name
        positions = layer.companions if layer and layer.weight == weight else ()
        return {self._inputs[at].name[_common_length(name, self._inputs[at].name) :]: at for at in positions}

    def _nearest(self, weight: Made, number: int, companion: int) -> Made:
        """The companion's output that a loader would pair with this one: by name, and else by their order."""
        own, by_name, name = self._results[companion], self._by_name[companion], weight.output.name
        at = bisect_left(by_name, name, key=lambda each: each.output.name)
        choices = [own[min(number, len(own) - 1)], *by_name[max(at - 1, 0) : at + 1]]
        return max(choices, key=lambda each: _common_length(name, each.output.name))

    def _has_values(self, position: int) -> bool:
        return self._layers[position].companions[position].is_grid or "float" in self._inputs[position].spec.dtype.name

    def _is_only_stacked(self, output: Output) -> bool:
        shapes = {(len(output.sources), *self._inputs[source].spec.shape) for source in output.sources}
        return shapes == {output.spec.shape} and all(box.is_run for part in output.parts for box in part.boxes)

    def _keeps_groups(self, output: Output, positions: Sequence[int]) -> bool:
        lengths = {self._inputs[at].spec.length for at in positions}
        return lengths == {*output.spec.shape[-1:]} and math.prod(output.spec.shape[:-1]) == len(output.sources)

    def _arrangement(self, output: Output, positions: Sequence[int]) -> Arrangement:
        numbers = {position: number for number, position in enumerate(positions)}
        boxes = tuple((numbers[at], box) for at, own in output.parts if isinstance(at, int) for box in own)
        return Arrangement(output.spec.shape, tuple(self._inputs[at].spec.shape for at in positions), boxes)

    def _mismatch(
        self, weight: Made, companion: Made, positions: Sequence[int], before: str, after: str, advice: str
    ) -> InputError:
        changed, other = self._name(weight.output.sources[0]), self._name(positions[0])
        if not weight.is_by_rule:
            changed, other, weight = other, changed, companion
        fault = f"{before} {other} {after}".rstrip()
        return _refusal(weight, f"it changes {changed}, but {fault}. They are parts of one quantized layer. {advice}.")

    def _name(self, position: int) -> str:
        return sanitize(self._inputs[position].name)


def _shares_letters(weight: Made, companion: Made, reading: Axes) -> bool:
    """Whether the two rules name the axes alike that this reading pairs."""
    if not (weight.rule and weight.rule.source and companion.rule and companion.rule.source):
        return False
    theirs, own = weight.rule.source.axes, companion.rule.source.axes
    return all(
        axis is None or {*each.letters} & {*theirs[axis].letters} for axis, each in zip(reading, own, strict=True)
    )


def _keeps_order(change: LayoutChange | None, reading: Axes) -> bool:
    """Whether the layout change leaves the indices of these axes in their order, wherever it puts the axes."""
    if change is None:
        return True
    for letters in (change.source.axes[axis].letters for axis in reading if axis is not None):
        kept = [letter for letter in letters if letter in change.target.letters]
        if kept != [letter for letter in change.target.letters if letter in letters] or {*letters} & {*change.flip}:
            return False
    return True


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _refusal(changed: Made, message: str) -> InputError:
    assert changed.rule is not None
    return InputError(Reason.QUANTIZED_LAYER_CUT, f"{changed.rule.title}: {message}")
