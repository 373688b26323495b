"""Makes the tensor map that a recipe asks for, from names and shapes alone.

For each group of tensors that a rule takes, and each tensor that none does, it finds the steps: the rule's own, or
those that the preset has for the tensor's role. `arranging.py` turns them into boxes. That is done once for all
alike layers: the later ones only get their own names and sources.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, repeat
from operator import attrgetter
from typing import NamedTuple

from restride import limits
from restride.bulk import records
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.mapping.tensor_map import (
    Input,
    Output,
    Part,
    TensorMap,
    check_names,
    spare_boxes,
    too_many_pieces,
    with_dtype,
)
from restride.reasons import Reason
from restride.recipes.arithmetic import check_keeps_head, with_arithmetic
from restride.recipes.arranging import Arrangement, Explanation, arrange, stated_sizes, unlike
from restride.recipes.casting import Casting
from restride.recipes.config import ModelConfig
from restride.recipes.layouts import LayoutDecision, StatedRole, decide_layouts
from restride.recipes.matching import Group, Renamer, folded, match_rules, template_of
from restride.recipes.patterns import Template, as_glob, has_wildcard
from restride.recipes.phrases import NO_RULE, SPARED
from restride.recipes.presets import load_preset
from restride.recipes.quantized.choosing import with_encodings, with_format
from restride.recipes.quantized.companions import Made, check_companions, check_cuts, check_outer_scales
from restride.recipes.quantized.layers import QUANTIZED, QuantizedLayer, quantized_layers
from restride.recipes.roles.candidates import Role
from restride.recipes.rules import CheckedRule, checked_rules, invalid, quantizes, stated_groups, steps_of
from restride.recipes.steps import Steps, changing_layout, check_total
from restride.tensors.inventory import Inventory, inventory_of
from restride.tensors.layout import logical_sizes
from restride.tensors.spec import TensorSpec, spec_of
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor

_NO_STEPS = Steps()


class ExplainedMap(NamedTuple):
    tensor_map: TensorMap
    explanations: Sequence[Explanation]
    """One for each output."""
    warnings: Sequence[str] = ()
    """The keys of `[names]` that have no effect."""
    kinds: Sequence[Hashable] = ()
    """One for each output, if known. Outputs of one kind differ only in their names, and in which inputs they read."""


def plan_map(tensors: Sequence[NamedTensor], options: PackOptions) -> ExplainedMap:
    limits.TENSORS.check(len(tensors))
    return _Planner(inventory_of(tensors), options).plan()


def inputs_of(tensors: Sequence[NamedTensor]) -> list[Input]:
    """Checks the tensors' names, shapes and ties."""
    inventory = inventory_of(tensors)
    names, kinds, specs = inventory.names, inventory.kinds, list[TensorSpec]()
    check_names(names)
    fault, count = None, len(names)
    try:
        specs.extend(map(spec_of, inventory.descriptions))
    except InputError as error:
        fault, count = error, kinds.index(len(specs))
    inputs = records(Input, names[:count], map(specs.__getitem__, kinds))
    positions = dict(zip(names, range(count), strict=False)) if inventory.tied_to else {}
    for position, name in inventory.tied_to.items():
        if position >= count:
            break
        first = positions.get(name, position)
        if first >= position or first in inventory.tied_to or inputs[first].spec != inputs[position].spec:
            raise InputError(
                Reason.INVALID_TIE,
                f"{sanitize(names[position])}: it is tied to {sanitize(name)}, which must be an earlier, untied tensor "
                "of the same dtype and shape.",
            )
        inputs[position] = inputs[position]._replace(tied_to=first)
    if fault:
        raise prefixed(names[count], fault)
    return inputs


class _Result(NamedTuple):
    """What is made of some tensors. It counts them from 0, so alike layers share it."""

    spec: TensorSpec
    parts: Sequence[Part]
    explanation: Explanation
    rule: CheckedRule | None
    destination: int | None
    """The dtype that the options give for its name."""
    spare_boxes: int
    padding: Sequence[tuple[Part, ...]]
    """Of each of the tensors. Empty if none has any."""


class _Planner:
    def __init__(self, tensors: Inventory, options: PackOptions) -> None:
        self._tensors, self._options = tensors, options
        self._inputs = inputs_of(tensors)
        self._casting = Casting(options, self._inputs, lambda: self._layers)
        self._renamer = Renamer(options.recipe.names)
        self._config = ModelConfig(options.config_json)
        self._decisions = decide(tensors, self._inputs, options, self._config)
        self._shard = _checked_shard(options, self._decisions.work)
        self._steps: dict[str, Steps] = {}
        self._templates: dict[str, list[Template]] = {}
        self._arrangements: dict[Hashable, Arrangement] = {}

    @cached_property
    def _layers(self) -> dict[int, QuantizedLayer]:
        return quantized_layers(self._tensors)

    def plan(self) -> ExplainedMap:
        work, options, descriptions = self._decisions.work, self._options, self._tensors.descriptions
        multiplies = any(rule.unstack or rule.split for rule in options.recipe.rules)
        limits.TENSORS.check(sum(map(self._result_count, work)) if multiplies else len(work))
        outputs, results, makers = self._outputs()
        inputs = self._with_padding(makers.values(), results)
        explanations: list[Explanation] = [result.explanation for result in results]
        kinds: list[Hashable] = list(map(id, results))
        has_codes = options.recipe.rules and any(tensor.dtype in QUANTIZED for tensor in descriptions)
        has_arithmetic = any(rule.scale or rule.shift or rule.fold for rule in options.recipe.rules)
        has_formats = any(tensor.format for tensor in descriptions)
        if has_codes or has_arithmetic or has_formats or quantizes(options):
            made = records(Made, outputs, explanations, [result.rule for result in results])
            if has_codes:
                check_companions(self._inputs, made, self._layers)
                check_outer_scales(self._tensors, made, self._layers)
            check_keeps_head(made, self._inputs, self._config)
            if has_formats:
                made = [with_format(one, self._tensors) for one in made]
            if quantizes(options):
                made = with_encodings(made, self._tensors, options, self._config)
            by_name = dict(zip(makers, kinds, strict=True))
            outputs, explanations = [one.output for one in made], [one.explanation for one in made]
            kinds = [(by_name[output.name], own.quantize, own.left_alone) for output, own, _ in made]
        tensor_map = TensorMap(inputs, outputs, self._casting.overflow, self._shard)
        return ExplainedMap(tensor_map, explanations, self._renamer.check_unused(), kinds)

    def _result_count(self, work: Group | int) -> int:
        """From shapes alone, so that a plan that is too large is refused before any of it is made."""
        if isinstance(work, int):
            return 1
        count, tensor = len(work.rule.renames) or 1, self._tensors.description(work.positions[0])
        if not work.rule.message.unstack:
            return count
        with suppress(InputError):  # Arranging it gives the same error, with the names of the rule and the tensor.
            steps = self._steps_of(work.rule)
            if steps.source is None:
                return count * sum(tensor.shape[:1])
            sizes = logical_sizes(steps.source, tuple(tensor.shape), stated_sizes(tensor, steps))
            return count * {**sizes, **steps.resize}[steps.unstack]
        return 0

    def _steps_of(self, rule: CheckedRule) -> Steps:
        if rule.title not in self._steps:
            self._steps[rule.title] = steps_of(rule, self._config, *self._shard)
        return self._steps[rule.title]

    def _kinds(self) -> Sequence[Hashable]:
        """Of each tensor: all that planning it depends on, besides its name, its rule and its role."""
        if not ((self._casting.is_needed or self._options.recipe.rules) and self._layers):
            return self._tensors.kinds
        kinds: list[Hashable] = list(self._tensors.kinds)
        for position, layer in self._layers.items():
            kinds[position] = kinds[position], layer.weight == position, layer.blocks[position]
        return kinds

    def _outputs(self) -> tuple[list[Output], list[_Result], dict[str, Group | int]]:
        """Each output, the result that it is a case of, and by its name the work that made it."""
        outputs, results, makers = list[Output](), list[_Result](), dict[str, Group | int]()
        known: dict[Hashable, Sequence[_Result]] = {}
        kinds, layouts, destinations = self._kinds(), self._decisions.layouts, self._casting.destinations
        names, has_names, new, spare = self._tensors.names, bool(self._options.recipe.names), tuple.__new__, 0
        for work in self._decisions.work:
            key: Hashable
            if isinstance(work, int):
                positions: Sequence[int] = (work,)
                key = kinds[work], id(layouts[""][work])
            else:
                positions, title = work.positions, work.rule.title
                key = title, *map(kinds.__getitem__, positions)
                if title in layouts:
                    key = key, *[id(layouts[title][position]) for position in positions]
                if work.magnitudes or len(set(positions)) < len(positions):
                    key = title, positions
            try:
                if (alike := known.get(key)) is not None:
                    if isinstance(work, int) or not work.rule.renames:
                        own_names = [self._last_name(names[positions[0]]) if has_names else names[positions[0]]]
                    else:
                        own_names = [*map(self._last_name, self._names(work, len(alike)))]
                    if destinations and [*map(destinations.get, own_names)] != [one.destination for one in alike]:
                        alike = None
                if alike is None:
                    planned = [self._unmatched(work)] if isinstance(work, int) else list(self._by_rule(work))
                    own_names, alike = [name for name, _ in planned], [result for _, result in planned]
                    known[key] = alike
            except InputError as error:
                raise error if isinstance(work, int) else _blaming(work.rule, error) from None
            for name, result in zip(own_names, alike, strict=False):
                if name in makers:
                    raise self._named_twice(name, makers[name], work)
                makers[name] = work
                if result.spare_boxes and (spare := spare + result.spare_boxes) > limits.MAP_PIECES.most:
                    raise too_many_pieces(len(names), limits.MAP_PIECES.most)
                parts = []
                for at, boxes in result.parts:
                    parts.append(new(Part, (positions[at] if type(at) is int else at, boxes)))
                outputs.append(new(Output, (name, result.spec, tuple(parts))))
            results += alike
        return outputs, results, makers

    def _with_padding(self, makers: Iterable[Group | int], results: Sequence[_Result]) -> list[Input]:
        """Elements are padding only if every rule that reads the tensor says so."""
        found: dict[int, tuple[Part, ...]] = {}
        for work, result in zip(makers, results, strict=True) if any(result.padding for result in results) else ():
            positions = [work] if isinstance(work, int) else work.positions
            for position, padding in zip(positions, result.padding or repeat(()), strict=False):
                if found.setdefault(position, padding) != padding:
                    found[position] = ()
        inputs = list(self._inputs)
        for position, padding in found.items():
            if padding:
                inputs[position] = inputs[position]._replace(checks=padding)
        return inputs

    def _unmatched(self, position: int) -> tuple[str, _Result]:
        decided, recipe = self._decisions.layouts[""][position], self._options.recipe
        arrangement = self._by_preset(decided, "", [position])
        [output], [explanation] = arrangement.outputs, arrangement.explanations
        if reason := decided.reason or (NO_RULE if recipe.preset or recipe.rules else ""):
            explanation = explanation._replace(role=decided.role, groups=decided.groups, reason=reason)
        made = self._finished(output, self._inputs[position].name, [position], None, explanation)
        return self._shared(made, output, arrangement)

    def _by_rule(self, group: Group) -> Iterator[tuple[str, _Result]]:
        rule, positions, _, magnitudes = group
        steps, members = self._steps_of(rule), group.members
        if rule.source or steps.unstack:
            decided, arrangement = LayoutDecision(), self._arranged(steps, rule.title, members)
        else:
            decided = self._common_decision(positions, rule.title)
            check_total(steps, steps.stack, len(positions))
            arrangement = self._by_preset(decided, steps.stack, positions)
        if rule.source and arrangement.selections and self._layers:
            for selection in arrangement.selections:
                check_cuts(selection, positions, rule.source, self._inputs, self._layers)
        is_cited = decided.reason.startswith(rule.title)
        reason = decided.reason if is_cited else "; ".join(filter(None, [rule.title, decided.reason]))
        names = self._names(group, len(arrangement.outputs))
        for name, output, explanation in zip(names, arrangement.outputs, arrangement.explanations, strict=True):
            explanation = explanation._replace(role=decided.role, groups=decided.groups, reason=reason)
            made = self._finished(output, name, positions, rule, explanation)
            if rule.message.scale or rule.message.shift or magnitudes:
                made = with_arithmetic(made, magnitudes, self._config, self._inputs, self._layers)
            yield self._shared(made, output, arrangement)

    def _shared(self, made: Made, arranged: Output, arrangement: Arrangement) -> tuple[str, _Result]:
        """Its name, and the rest."""
        (name, spec, own_parts), explanation, rule = made
        # A cast changes only the constants.
        parts = [
            part if isinstance(part.source, int) else own for part, own in zip(arranged.parts, own_parts, strict=True)
        ]
        padding = arrangement.padding if any(arrangement.padding) else ()
        destination = self._casting.destinations.get(name)
        return name, _Result(spec, parts, explanation, rule, destination, spare_boxes(parts), padding)

    def _common_decision(self, positions: Sequence[int], rule_title: str) -> LayoutDecision:
        first, *others = (self._decisions.layouts[rule_title][position] for position in positions)
        for position, other in zip(positions[1:], others, strict=True):
            if other.transform != first.transform:
                names = (self._inputs[at].name for at in (position, positions[0]))
                raise unlike(next(names), f"the role {other.role}", next(names), f"the role {first.role}")
        return first

    def _by_preset(self, decided: LayoutDecision, stack: str, positions: Sequence[int]) -> Arrangement:
        """Of a rule's own steps, only a stack goes with the preset's."""
        own = _NO_STEPS if decided.transform is None else changing_layout(decided.transform)
        if stack:
            own = own._replace(stack=stack, on_first_axis=True)
        return self._arranged(own, (stack, decided.transform and decided.transform.SerializeToString()), [positions])

    def _arranged(self, steps: Steps, steps_key: Hashable, members: Sequence[Sequence[int]]) -> Arrangement:
        key = steps_key, *(self._tensors.kinds[position] for stack in members for position in stack)
        if key not in self._arrangements:
            self._arrangements[key] = arrange(steps, [list(map(self._tensors.named, stack)) for stack in members])
        return self._arrangements[key]

    def _names(self, group: Group, count: int) -> Iterator[str]:
        """Of its results, before `[names]`."""
        rule, positions, captures, _ = group
        original = self._tensors.names[positions[0]]
        if (templates := self._templates.get(rule.title)) is None:
            templates = self._templates[rule.title] = [template_of(rule, text) for text in rule.renames]
        if not templates:
            yield original
            return
        for index in range(count // len(templates)):
            for template in templates:
                if not (name := template.filled((*captures, str(index)) if rule.counter else captures)):
                    raise invalid(f"rename leaves nothing of the name {sanitize(original)}.")
                yield name

    def _last_name(self, name: str) -> str:
        limits.NAME_LENGTH.check(len(name := self._renamer.rename(name)))
        return name

    def _finished(
        self, arranged: Output, name: str, positions: Sequence[int], rule: CheckedRule | None, explanation: Explanation
    ) -> Made:
        """With its own sources, its last name, and its dtype."""
        name = self._last_name(name)
        parts = tuple(Part(positions[at] if isinstance(at, int) else at, boxes) for at, boxes in arranged.parts)
        output = Output(name, arranged.spec, parts)
        if not self._casting.is_needed:
            return Made(output, explanation, rule)
        rule_dtype, has_scales = rule.message.dtype if rule else "", explanation.quantization is not None
        try:
            dtype = self._casting.dtype_of(output, rule_dtype, has_scales=has_scales)
        except InputError as error:
            raise prefixed(name, error) from None
        if dtype is output.spec.dtype and not rule_dtype and self._casting.spares(output):
            reasons = filter(None, [explanation.reason.removeprefix(NO_RULE), f"kept in {dtype.name}, {SPARED}"])
            explanation = explanation._replace(reason="; ".join(reasons))
        return Made(with_dtype(output, dtype), explanation, rule)

    def _named_twice(self, name: str, *makers: Group | int) -> InputError:
        origins = []
        for work in makers:
            source = sanitize(self._inputs[work if isinstance(work, int) else work.positions[0]].name)
            origins.append(source if isinstance(work, int) else f"{source} by {work.rule.title}")
        return InputError(
            Reason.DUPLICATE_NAME,
            f"two tensors would be named {sanitize(name)}: one from {origins[0]}, and one from "
            f"{origins[1]}. Each needs a name of its own: check rename and [names].",
        )


def _blaming(rule: CheckedRule, error: InputError) -> Error:
    """A pattern such as *.weight easily takes more than was meant, such as the weights of norms."""
    if error.reason == Reason.RANK_MISMATCH and any(has_wildcard(as_glob(pattern)) for pattern in rule.patterns):
        advice = "If the rule is not meant for this tensor, narrow its pattern, or give the tensor an earlier rule."
        error = InputError(error.reason, f"{error.message} {advice}")
    return prefixed(rule.title, error)


def _checked_shard(options: PackOptions, work: Sequence[Group | int]) -> tuple[int, int]:
    if not options.HasField("shard"):
        return 0, 1
    rank, world = options.shard.rank, options.shard.world
    if not 0 <= rank < world:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"shard is rank {rank} of {world}, but ranks count from 0 to one less than their number.",
        )
    if not any(isinstance(group, Group) and group.rule.message.shard for group in work):
        raise invalid(
            "there are shards, but no rule says how to divide a tensor of this model, so every rank would get all of "
            'it. Use a rule such as shard = "O", and see that no earlier rule takes its tensors.'
        )
    return rank, world


class Decisions(NamedTuple):
    work: list[Group | int]
    """The groups of the rules, and the positions of the other tensors, in the order of the model."""
    layouts: dict[str, Mapping[int, LayoutDecision]]
    """By the title of each rule that leaves the layout to the preset, or "" for no rule, and then by position."""


class _Uses(NamedTuple):
    """The tensors of a rule that leaves their layout to the preset. With `keep`, a tensor has several uses."""

    role: StatedRole | None
    positions: list[int]


def decide(tensors: Inventory, inputs: Sequence[Input], options: PackOptions, config: ModelConfig) -> Decisions:
    recipe = options.recipe
    if recipe.preset:
        load_preset(recipe.preset)  # A misspelled preset is reported before any rule.
    groups, unmatched = match_rules(checked_rules(recipe), tensors.names)
    if any(rule.fold for rule in recipe.rules):
        groups = [folded(group, inputs) if group.rule.message.fold else group for group in groups]
    uses: dict[str, _Uses] = {}
    work: list[Group | int] = []
    for title, own_groups in groupby(groups, key=attrgetter("rule.title")):
        own = list(own_groups)
        if not (rule := own[0].rule).message.drop:
            work += own
            if not (rule.source or rule.message.unstack):
                uses[title] = _Uses(_stated(rule, config), [position for group in own for position in group.positions])
    uses[""] = _Uses(None, unmatched)
    if work:
        work = sorted([*work, *unmatched], key=lambda one: one if isinstance(one, int) else min(one.positions))
    return Decisions(work or list(unmatched), _layouts(tensors, options, uses))


def _stated(rule: CheckedRule, config: ModelConfig) -> StatedRole | None:
    if not rule.message.role:
        return None
    with error_context(rule.title):
        return StatedRole(Role(rule.message.role), stated_groups(rule.message, config), rule.title)


def _layouts(
    tensors: Inventory, options: PackOptions, uses: Mapping[str, _Uses]
) -> dict[str, Mapping[int, LayoutDecision]]:
    """A role holds only for its own rule's result. So each tensor's last use is decided first, then the one before."""
    rounds: list[dict[int, str]] = [{}]
    later_uses: Counter[int] = Counter()
    for title, (_, positions) in reversed(list(uses.items())):
        if rounds[0].keys().isdisjoint(positions):
            rounds[0].update(dict.fromkeys(positions, title))
            continue
        for position in positions:
            later_uses[position] += position in rounds[0]
            if later_uses[position] == len(rounds):
                rounds.append({})
            rounds[later_uses[position]][position] = title
    layouts: dict[str, dict[int, LayoutDecision]] = {title: {} for title in uses}
    roles: dict[int, StatedRole | None] = {}
    decided: dict[int, LayoutDecision] = {}
    for titles in rounds:
        if not roles or any(roles[position] != uses[title].role for position, title in titles.items()):
            by_title = {title: uses[title].role for title in set(titles.values())}
            roles.update(zip(titles, map(by_title.get, titles.values()), strict=True))
            stated = {position: role for position, role in roles.items() if role}
            decided = decide_layouts(tensors, options, stated, roles.keys() - stated.keys() if stated else roles)
        if len(rounds) == 1:
            return dict.fromkeys(uses, decided)
        for position, title in titles.items():
            layouts[title][position] = decided[position]
    return dict(layouts)
