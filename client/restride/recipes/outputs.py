"""Turns what was decided for a group of tensors into outputs of a tensor map."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, error_context, prefixed, sanitize
from restride.mapping.boxes import run
from restride.mapping.layouts import Padding, block_padding
from restride.mapping.tensor_map import Input, Output, Part, bounded
from restride.reasons import Reason
from restride.recipes.changes import ChangePlanner
from restride.recipes.decide import Use
from restride.recipes.growth import check_growth
from restride.recipes.layouts import LayoutDecision
from restride.recipes.quantized.cuts import Cuts
from restride.recipes.selections import Selection, parts_of
from restride.recipes.steps import Steps, check_total, check_unit_letters, select
from restride.tensors import dtypes
from restride.tensors.layout_change import logical_sizes, shape_of
from restride.tensors.spec import packed_data
from restride.v1.recipe_pb2 import Transform
from restride.v1.tensor_pb2 import Quantization

Members = Sequence[Sequence[int]]


class _Arranged(NamedTuple):
    """What a rule makes of some shapes. Its sources count the members of the group, so that alike layers share it."""

    selections: list[Selection]
    outputs: list[Output]
    padding: dict[int, tuple[Part, ...]]


class OutputPlanner:
    def __init__(self, inputs: Sequence[Input], layouts: Mapping[Use, LayoutDecision], cuts: Cuts) -> None:
        self._inputs, self._layouts, self._cuts = inputs, layouts, cuts
        self._changes = ChangePlanner()
        self._transforms: dict[str, Transform] = {}
        self._arranged: dict[Hashable, _Arranged] = {}
        self._padding: dict[int, tuple[tuple[Part, ...], str]] = {}

    def checked_inputs(self) -> list[Input]:
        """The inputs, with the padding that their layouts have."""
        inputs = list(self._inputs)
        for index, (checks, layout) in self._padding.items():
            if checks:
                inputs[index] = inputs[index]._replace(checks=checks, layout=layout)
        return inputs

    def by_preset(self, index: int, rule_title: str, name: str, default_reason: str) -> Output:
        decided = self._layouts[index, rule_title]
        return self._changed(index, decided.transform, name, decided.role, decided.reason or default_reason)

    def by_rule(self, steps: Steps, members: Members, name: Callable[[int], str]) -> Iterator[Output]:
        """`name` gives the name of each result, by its number."""
        rule, first = steps.rule, members[0][0]
        if rule.source and steps.moves_indices:
            yield from self._rearranged(steps, members, name)
        elif rule.source:
            if rule.title not in self._transforms:
                self._transforms[rule.title] = _transform(steps, steps.sizes)
            if rule.target and not set(rule.source.letters) <= set(rule.target.letters):
                self._arrange(steps, members)  # Its refusal speaks of the rule's keys.
            elif steps.sizes and not rule.message.transform.target_layout:
                with error_context(self._inputs[first].name):  # Equal layouts are copied without a look at the sizes.
                    logical_sizes(rule.source, self._inputs[first].spec.shape, steps.sizes)
            yield self._changed(first, self._transforms[rule.title], name(0), "", rule.title)
        elif steps.unstack:
            yield from self._unstacked(steps, first, name)
        else:
            outputs = [self.by_preset(index, rule.title, name(0), "") for index in members[0]]
            output = self._stacked(steps, outputs) if steps.stack else outputs[0]
            is_cited = output.reason.startswith(rule.title)
            yield output if is_cited else output._replace(reason="; ".join(filter(None, [rule.title, output.reason])))

    def _changed(self, index: int, transform: Transform | None, name: str, role: str, reason: str) -> Output:
        labels = self._inputs[index].labels
        assert labels is not None
        try:
            source, output = self._changes.plan(index, labels, transform, name, role, reason)
        except InputError as error:
            raise prefixed(self._inputs[index].name, error) from None
        self._note_padding(index, source.checks, source.layout)
        return output

    def _note_padding(self, index: int, padding: tuple[Part, ...], layout: str) -> None:
        """Elements are padding only if every rule that reads the tensor says so."""
        if self._padding.setdefault(index, (padding, layout))[0] != padding:
            self._padding[index] = (), ""

    def _stacked(self, steps: Steps, outputs: Sequence[Output]) -> Output:
        first, sources = outputs[0], [self._inputs[output.sources[0]] for output in outputs]
        check_total(steps, steps.stack, len(outputs))
        quantization = _common_quantization(sources)
        parts = []
        for at, (output, source) in enumerate(zip(outputs, sources, strict=True)):
            if (output.spec.shape, output.layout) != (first.spec.shape, first.layout):
                found, expected = (f"{each.spec.shape} {each.layout}".strip() for each in (output, first))
                raise InputError(
                    Reason.SHAPE_MISMATCH,
                    f"{sanitize(source.name)} gives the shape {found}, but {sanitize(sources[0].name)} gives "
                    f"{expected}. Tensors that are stacked must be alike.",
                )
            distance = at * first.spec.length
            parts += [Part(origin, tuple(box.moved(0, distance) for box in boxes)) for origin, boxes in output.parts]
        spec = first.spec.reshaped((len(outputs), *first.spec.shape))
        change = f"{first.change.source.text} to {first.change.target.text}, " if first.change else ""
        words = f"{change}{steps.describe()}"
        return Output(first.name, spec, tuple(parts), None, quantization, "", first.role, first.reason, words)

    def _unstacked(self, steps: Steps, index: int, name: Callable[[int], str]) -> Iterator[Output]:
        source = self._inputs[index]
        quantization = _common_quantization([source])
        with error_context(source.name):
            if not source.spec.shape:
                raise InputError(Reason.RANK_MISMATCH, "it is a scalar, so it has no first axis to unstack.")
            count, spec = source.spec.shape[0], source.spec.reshaped(source.spec.shape[1:])
            check_total(steps, steps.unstack, count)
            check_growth(count)
        self._note_padding(index, (), "")
        for at in range(count):
            parts = (Part(index, run(at * spec.length, 0, spec.length)),)
            yield Output(name(at), spec, parts, None, quantization, "", "", steps.rule.title, steps.describe())

    def _rearranged(self, steps: Steps, members: Members, name: Callable[[int], str]) -> Iterator[Output]:
        rule, indices = steps.rule, [index for stack in members for index in stack]
        assert rule.source is not None
        selections, outputs, padding = self._arrange(steps, members)
        if len(indices) == len(outputs) == 1 and not steps.unstack and _is_layout_change(steps, selections[0]):
            yield self._changed(indices[0], _transform(steps, selections[0].sizes), name(0), "", rule.title)
            return
        for member, index in enumerate(indices):
            self._note_padding(index, padding.get(member, ()), rule.source.text)
        for number, (selection, output) in enumerate(zip(selections, outputs, strict=True)):
            self._cuts.check(selection, indices, rule.source)
            parts = tuple(Part(indices[at] if isinstance(at, int) else at, boxes) for at, boxes in output.parts)
            yield output._replace(name=name(number), parts=parts)

    def _arrange(self, steps: Steps, members: Members) -> _Arranged:
        sources = [self._inputs[index] for stack in members for index in stack]
        key = steps.rule.title, *(source.labels and source.labels.SerializeToString() for source in sources)
        if key not in self._arranged:
            count = len(members[0])
            self._arranged[key] = self._arranged_anew(
                steps, [range(at, at + count) for at in range(0, len(sources), count)], sources
            )
        return self._arranged[key]

    def _arranged_anew(self, steps: Steps, members: Members, sources: Sequence[Input]) -> _Arranged:
        before, after, spec = steps.rule.source, steps.rule.target, sources[0].spec
        assert before is not None
        assert after is not None
        for source in sources:
            assert source.labels is not None
            with error_context(source.name):
                self._changes.plan(0, source.labels, Transform(source_layout=before.text, target_layout=before.text))
                if source.spec.dtype is dtypes.FLOAT4_PAIR:
                    raise packed_data("change its layout")
        quantization = _common_quantization(sources) if steps.moves_indices else None
        zero_point = np.array(quantization.zero_point[:1]) if quantization and any(quantization.zero_point) else None
        padding = bytes(spec.dtype.width_bytes) if zero_point is None else zero_point.astype(spec.dtype.numpy).tobytes()
        selections = list(select(steps, members, sources))
        words = ", ".join(filter(None, [f"{before.text} to {after.text}" * (before != after), steps.describe()]))

        def output(selection: Selection) -> Output:
            check_unit_letters(steps, selection)
            shape = shape_of(after, {letter: selection.size(letter) for letter in after.letters})
            own, parts = spec.reshaped(shape), tuple(parts_of(selection, before, after, padding))
            return Output("", own, parts, None, quantization, after.text, "", steps.rule.title, words)

        with error_context(sources[0].name):
            outputs = list(bounded(map(output, selections), len(selections)))
        sizes = {piece.source: piece.source_sizes for selection in selections for piece in selection.pieces}
        paddings = {at: block_padding(before, each, Padding(padding), padding) for at, each in sizes.items()}
        return _Arranged(selections, outputs, paddings)


def _transform(steps: Steps, sizes: Mapping[str, int]) -> Transform:
    source, target = steps.rule.source, steps.rule.target
    assert source is not None
    assert target is not None
    return Transform(source_layout=source.text, target_layout=target.text, sizes=sizes, flip=list(steps.flip))


def _is_layout_change(steps: Steps, selection: Selection) -> bool:
    """Whether the steps turned out to move no index, as when a tensor already has the size that `resize` gives."""
    return len(selection.pieces) == 1 and all(
        list(selection.pieces[0].indices[letter]) == [range(size)[:: -1 if letter in steps.flip else 1]]
        for letter, size in selection.pieces[0].source_sizes.items()
    )


def _common_quantization(sources: Sequence[Input]) -> Quantization | None:
    """Checks that tensors can be cut apart or put together, and gives the quantization that they share."""
    first, quantizations = sources[0], []
    for source in sources:
        with error_context(source.name):
            source.spec.check_unpacked("be cut or joined")
        if source.spec.dtype is not first.spec.dtype:
            raise InputError(
                Reason.DTYPE_MISMATCH,
                f"{sanitize(source.name)} is {source.spec.dtype.name}, but {sanitize(first.name)} is "
                f"{first.spec.dtype.name}. Tensors that are joined or stacked must share a dtype.",
            )
        own = source.labels.quantization if source.labels and source.labels.HasField("quantization") else None
        quantizations.append(own)
        if own != quantizations[0] or (own and (own.axis or own.HasField("axis_index"))):
            raise InputError(
                Reason.INVALID_QUANTIZATION,
                f"{sanitize(source.name)} carries scales of its own, which cannot be cut or joined with it. Pass its "
                "integers and its scales as separate tensors, with a rule for each.",
            )
    return quantizations[0]
