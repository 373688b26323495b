"""Refuses a recipe that cuts through a quantized layer's blocks, or changes only some of its tensors.

Each element of the new weight came from some element of an old one, which had a value of the companion. That value must
now lie at the place that the new shapes assign to the element. Both outputs are made of boxes, within which the source
of an element is a linear function of its place. So it is enough to probe the first and last element of each box of
either output, and the second and last along each of the box's axes.

For example, let a weight (256, 256) have scales (2, 2), and let a rule transpose only the weight. Its one box gives the
probe (0, 255), which came from (255, 0) and so needs the old scale (1, 0). The new shapes assign it the place (0, 1),
where the old scale (0, 1) still lies.
"""

import math
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from restride.errors import InputError, sanitize
from restride.mapping.boxes import Box, simplified
from restride.mapping.tensor_map import Input, Output
from restride.reasons import Reason
from restride.recipes.arranging import Explanation
from restride.recipes.quantized.layers import (
    Axes,
    QuantizedLayer,
    block_sizes,
    is_packing,
    lacks_scales,
    placements,
    split_module,
    stray_scales,
)
from restride.recipes.roles import vocabulary
from restride.recipes.rules import CheckedRule
from restride.recipes.selections import Selection, Share
from restride.tensors.layout import Layout, LayoutChange
from restride.tensors.spec import Shape
from restride.v1.tensor_pb2 import NamedTensor

_MOST_LOOKUPS = 1 << 24
"""Probes times boxes. Only thousands of parts reach it, and then the probes are thinned out."""

_OUTPUT_WORDS = frozenset({"q", "k", "v", "kv", "query", "key", "value", "cache", "prob", "output"})
"""They mark a number that belongs to what a layer computes, as k_scale does to the cached keys."""
_FOR_PLAIN_WEIGHTS = "If the recipe is for plain weights, add dequantize."
_SCALE_WORDS = frozenset({"scale", "scales", "biases", "absmax", "scb"})

_Integers = NDArray[np.int64]


class _Probed(NamedTuple):
    """An output. Its sources are numbered by their layers, so that a weight and its companion have the same number."""

    shape: Shape
    source_shapes: tuple[Shape, ...]
    boxes: tuple[tuple[int, Box], ...]


@lru_cache(maxsize=1024)
def are_alike(weight: _Probed, companion: _Probed, reading: Axes) -> bool:
    """`reading` is how the companion's sources follow the weight's."""
    if 0 in weight.shape or 0 in companion.shape:
        return True
    return any(
        _agree(weight, companion, reading, placement, prefers_equal)
        for placement in placements(companion.shape, len(weight.shape))
        for prefers_equal in (True, False)
    )


def _agree(weight: _Probed, companion: _Probed, reading: Axes, placement: Axes, prefers_equal: bool) -> bool:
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
        chosen = np.isin(layers, [layer for layer, shapes in enumerate(pairs) if shapes == pair])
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


def _probes(weight: _Probed, companion: _Probed, axes: Axes, ratios: Sequence[tuple[int, int]]) -> _Integers:
    corners = np.array([corner for _, box in companion.boxes for corner in _corners(box)], np.int64)
    indices = [np.zeros_like(corners)] * len(weight.shape)
    own_indices = np.unravel_index(corners, companion.shape) if companion.shape else ()
    for axis, index, (theirs, own) in zip(axes, own_indices, ratios, strict=True):
        if axis is not None:
            indices[axis] = index // own * theirs
    own_corners = np.array([corner for _, box in weight.boxes for corner in _corners(box)], np.int64)
    probes = np.union1d(own_corners, np.ravel_multi_index(indices, weight.shape))
    return probes[:: 1 + len(probes) * (len(weight.boxes) + len(companion.boxes)) // _MOST_LOOKUPS]


def _corners(box: Box) -> Iterator[int]:
    extent = box.extent()
    yield from (extent[0], extent[-1])
    for size, stride in zip(box.shape, box.strides, strict=True):
        yield from (box.offset + min(size - 1, 1) * stride, box.offset + (size - 1) * stride)


def _origins(output: _Probed, elements: _Integers) -> tuple[_Integers, _Integers]:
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


def check_cuts(
    selection: Selection,
    members: Sequence[int],
    layout: Layout,
    inputs: Sequence[Input],
    layers: Mapping[int, QuantizedLayer],
) -> None:
    """The shares' sources are indices of `members`."""
    for share in selection.shares:
        position = members[share.source]
        if position not in layers:
            continue
        for number, axis in enumerate(layout.axes):
            block = layers[position].blocks[position][number]
            for cut in () if axis.block else _cuts(selection, share, axis.letters):
                if cut % block:
                    raise InputError(
                        Reason.QUANTIZED_LAYER_CUT,
                        f"{sanitize(inputs[position].name)}: axis {number} would be cut at index {cut}, but in this "
                        f"quantized layer each {block} indices share a scale or a packed word. Cut at multiples of "
                        f"{block}, or along another axis. {_FOR_PLAIN_WEIGHTS}",
                    )


def _cuts(selection: Selection, share: Share, letters: str) -> Iterator[int]:
    """The indices of an array axis at which neighbours are parted, or get a new neighbour."""
    for at, letter in enumerate(letters):
        size, indices = share.source_sizes[letter], share.indices[letter]
        inner = math.prod(share.source_sizes[later] for later in letters[at + 1 :])
        if list(indices) == [range(size)] and selection.size(letter) == size:
            continue
        if at or share.offsets.get(letter, 0) + sum(map(len, indices)) < selection.size(letter):
            yield size * inner
        for run in indices:
            borders = (run.start, run.start + len(run)) if run.step == 1 or len(run) == 1 else (1,)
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


def check_outer_scales(
    tensors: Sequence[NamedTensor], made: Sequence[Made], layers: Mapping[int, QuantizedLayer]
) -> None:
    """A wrapper can keep `q.scale` beside `q.linear.weight`. If a rule moves that weight, one must name the scales."""
    moved = {
        source: result
        for result in made
        if result.is_by_rule and (result.explanation.steps or result.explanation.change)
        for source in result.output.sources
        if lacks_scales(tensors[source], layers.get(source))
    }
    wrappers: dict[str, list[int]] = defaultdict(list)
    for source in moved:
        wrappers[split_module(split_module(tensors[source].name)[0])[0]].append(source)
    wrappers.pop("", None)
    for result in made if wrappers else ():
        for source in () if result.is_by_rule or result.has_role else result.output.sources:
            weights = wrappers.get(split_module(tensors[source].name)[0], ())
            for _, weight in stray_scales(tensors, layers, weights, [source]):
                raise _refusal(
                    moved[weight],
                    f"it changes {sanitize(tensors[weight].name)}, but not {sanitize(tensors[source].name)}, which has "
                    'the shape of its scales. Give that tensor a like rule if it holds them, and else role = "other".',
                )


def check_companions(inputs: Sequence[Input], made: Sequence[Made], layers: Mapping[int, QuantizedLayer]) -> None:
    if not layers:
        return
    results: dict[int, list[Made]] = defaultdict(list)
    for result in made:
        for source in layers.keys() & result.output.sources:
            results[source].append(result)
    for layer in (layers[position] for position in results if layers[position].weight == position):
        _check_keeps_scales(layer, inputs, results)
    if not any(result.is_by_rule for own in results.values() for result in own):
        return
    checker = _Checker(inputs, layers, results)
    checked: set[str] = set()
    for position, own in results.items():
        for number, result in enumerate(own) if layers[position].weight == position else ():
            if result.output.name not in checked:
                checked.add(result.output.name)
                checker.check(result, number)


def _check_keeps_scales(layer: QuantizedLayer, inputs: Sequence[Input], kept: Container[int]) -> None:
    weight = inputs[layer.weight].name
    for position in layer.companions:
        name = inputs[position].name
        words = set(vocabulary.words(name[_common_length(weight, name) :]))
        is_about_weight = "input" not in words and words.isdisjoint(_OUTPUT_WORDS)
        if position not in kept and is_about_weight and not words.isdisjoint(_SCALE_WORDS):
            raise InputError(
                Reason.QUANTIZED_LAYER_CUT,
                f"the recipe drops {sanitize(name)} and keeps {sanitize(weight)}, whose codes mean nothing without it. "
                "For plain weights, use dequantize. For another format, use quantize.",
            )


class _Checker:
    def __init__(
        self, inputs: Sequence[Input], layers: Mapping[int, QuantizedLayer], results: Mapping[int, Sequence[Made]]
    ) -> None:
        self._inputs, self._layers, self._results = inputs, layers, results
        self._by_name = {at: sorted(own, key=lambda result: result.output.name) for at, own in results.items()}

    def check(self, weight: Made, number: int) -> None:
        """`number` counts the outputs of the weight's source."""
        sources = weight.output.sources
        members = [self._companions(source) for source in sources]
        shared = set(members[0]).intersection(*members)
        members = [
            {key: at for key, at in own.items() if key in shared or not self._is_about_output(key, at)}
            for own in members
        ]
        for source, own in zip(sources, members, strict=True):
            if own.keys() != members[0].keys():
                raise _refusal(
                    weight,
                    f"it puts {self._name(sources[0])} together with {self._name(source)}, which is quantized in "
                    "another way, or not at all. Leave them apart, or add dequantize.",
                )
        for key in members[0]:
            positions = [own[key] for own in members]
            kept = [at for at in positions if at in self._results]
            # Flags and group numbers are the same for layers that share their input, so one may stand for all.
            if kept and (kept == positions or self._has_values(positions[0])):
                self._check_companion(weight, self._nearest(weight, number, kept[0]), positions)

    def _check_companion(self, weight: Made, companion: Made, positions: Sequence[int]) -> None:
        if not (weight.is_by_rule or companion.is_by_rule):
            return
        kinds = [self._layers[at].companions[at] for at in positions]
        readings = [reading for reading in kinds[0].readings if all(reading in kind.readings for kind in kinds)]
        readings = [reading for reading in readings if _shares_letters(weight, companion, reading)] or readings
        is_stated = companion.has_role or bool(companion.rule and companion.rule.source)
        if not (weight.explanation.steps or companion.explanation.steps):
            # Only layouts change. A rule may give a companion whichever one a kernel wants.
            if companion.has_role or (not readings and (is_stated or weight.explanation.change is None)):
                return
            is_in_order = readings and all(_keeps_order(weight.explanation.change, reading) for reading in readings)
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
                self._probed(weight.output, weight.output.sources),
                self._probed(companion.output, positions),
            )
            verdicts = [are_alike(*pair, reading) for reading in readings]
        if all(verdicts) or (any(verdicts) and is_stated):
            return
        if any(verdicts):
            advice = 'Give it a like rule if it follows the axis that changes, and else a rule with role = "other"'
            raise self._mismatch(weight, companion, positions, "more than one of its axes fits", "", advice)
        advice = "Give the two tensors like rules"
        if len(positions) > 1 and is_single:
            advice = "Each part has a value of its own, so join or stack those too"
        raise self._mismatch(weight, companion, positions, "the same is not done to", "", advice)

    def _companions(self, weight: int) -> dict[str, int]:
        """By what their names have that the weight's has not, which is the same in layers that are alike."""
        layer, name = self._layers.get(weight), self._inputs[weight].name
        positions = layer.companions if layer and layer.weight == weight else ()
        return {self._inputs[at].name[_common_length(name, self._inputs[at].name) :]: at for at in positions}

    def _nearest(self, weight: Made, number: int, companion: int) -> Made:
        """The companion's output that a loader would pair with this one: by name, and else by their order."""
        own, by_name, name = self._results[companion], self._by_name[companion], weight.output.name
        at = bisect_left(by_name, name, key=lambda result: result.output.name)
        choices = [own[min(number, len(own) - 1)], *by_name[max(at - 1, 0) : at + 1]]
        return max(choices, key=lambda result: _common_length(name, result.output.name))

    def _is_about_output(self, key: str, position: int) -> bool:
        """Such a number says nothing of the weight's values, so it stays true when the weight is joined to others."""
        words = set(vocabulary.words(key))
        is_named_so = "weight" not in words and not words.isdisjoint(_OUTPUT_WORDS)
        return is_named_so and self._layers[position].companions[position].is_single

    def _has_values(self, position: int) -> bool:
        return self._layers[position].companions[position].is_grid or "float" in self._inputs[position].spec.dtype.name

    def _is_only_stacked(self, output: Output) -> bool:
        shapes = {(len(output.sources), *self._inputs[source].spec.shape) for source in output.sources}
        return shapes == {output.spec.shape} and all(box.is_run for part in output.parts for box in part.boxes)

    def _keeps_groups(self, output: Output, positions: Sequence[int]) -> bool:
        lengths = {self._inputs[at].spec.length for at in positions}
        return lengths == {*output.spec.shape[-1:]} and math.prod(output.spec.shape[:-1]) == len(output.sources)

    def _probed(self, output: Output, positions: Sequence[int]) -> _Probed:
        numbers = {position: number for number, position in enumerate(positions)}
        boxes = tuple((numbers[at], box) for at, own in output.parts if isinstance(at, int) for box in own)
        return _Probed(output.spec.shape, tuple(self._inputs[at].spec.shape for at in positions), boxes)

    def _mismatch(
        self, weight: Made, companion: Made, positions: Sequence[int], before: str, after: str, advice: str
    ) -> InputError:
        changed, other = self._name(weight.output.sources[0]), self._name(positions[0])
        if not weight.is_by_rule:
            changed, other, weight = other, changed, companion
        fault = f"{before} {other} {after}".rstrip()
        cause = f"it changes {changed}, but {fault}. They are parts of one quantized layer."
        return _refusal(weight, f"{cause} {advice}. {_FOR_PLAIN_WEIGHTS}")

    def _name(self, position: int) -> str:
        return sanitize(self._inputs[position].name)


def _shares_letters(weight: Made, companion: Made, reading: Axes) -> bool:
    """Whether the two rules name the axes alike that this reading pairs."""
    if not (weight.rule and weight.rule.source and companion.rule and companion.rule.source):
        return False
    theirs, own = weight.rule.source.axes, companion.rule.source.axes
    return all(
        axis is None or {*named.letters} & {*theirs[axis].letters} for axis, named in zip(reading, own, strict=True)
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
