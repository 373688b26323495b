"""Makes the tensor map that a recipe asks for, from names and shapes alone.

For each group of tensors that a rule takes, and each tensor that none does, it finds the steps: the rule's own, or
those that the preset has for the tensor's role. `arranging.py` turns them into boxes, once for all alike layers.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, error_context, prefixed, sanitize
from restride.mapping.tensor_map import Input, Output, Part, TensorMap, bounded, check_names, with_dtype
from restride.reasons import Reason
from restride.recipes.arithmetic import check_keeps_head, with_arithmetic
from restride.recipes.arranging import Arrangement, Explanation, arrange, stated_sizes, unlike
from restride.recipes.casting import SPARED, Casting
from restride.recipes.config import ModelConfig
from restride.recipes.layouts import LayoutDecision, StatedRole, decide_layouts
from restride.recipes.matching import Group, Renamer, folded, match_rules
from restride.recipes.patterns import filled
from restride.recipes.presets import load_preset
from restride.recipes.quantized.choosing import with_encodings, with_format
from restride.recipes.quantized.companions import Made, check_companions, check_cuts, check_outer_scales
from restride.recipes.quantized.layers import QuantizedLayer, quantized_layers
from restride.recipes.roles import Role
from restride.recipes.rules import CheckedRule, checked_rules, invalid, quantizes, stated_groups, steps_of
from restride.recipes.steps import Steps, changing_layout, check_total
from restride.tensors.layout import logical_sizes
from restride.tensors.spec import spec_of
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor

_NO_STEPS = Steps()
_NO_RULE = "no rule matches it"


class ExplainedMap(NamedTuple):
    tensor_map: TensorMap
    explanations: Sequence[Explanation]
    """One for each output."""
    warnings: Sequence[str] = ()
    """The keys of `[names]` that have no effect."""


def plan_map(tensors: Sequence[NamedTensor], options: PackOptions) -> ExplainedMap:
    limits.TENSORS.check(len(tensors))
    return _Planner(tensors, options).plan()


def inputs_of(tensors: Sequence[NamedTensor]) -> list[Input]:
    """Checks the tensors' names, shapes and ties."""
    names = [named.name for named in tensors]
    check_names(names)
    untied: dict[str, int] = {}
    inputs: list[Input] = []
    for name, named in zip(names, tensors, strict=True):
        try:
            spec = spec_of(named.tensor)
        except InputError as error:
            raise prefixed(name, error) from None
        tied_to = None
        if not named.HasField("tied_to"):
            untied[name] = len(inputs)
        elif (tied_to := untied.get(named.tied_to)) is None or inputs[tied_to].spec != spec:
            raise InputError(
                Reason.INVALID_TIE,
                f"{sanitize(name)}: it is tied to {sanitize(named.tied_to)}, which must be an earlier, untied tensor "
                "of the same dtype and shape.",
            )
        inputs.append(Input(name, spec, (), tied_to))
    return inputs


class _Planner:
    def __init__(self, tensors: Sequence[NamedTensor], options: PackOptions) -> None:
        self._tensors, self._options = tensors, options
        self._inputs = inputs_of(tensors)
        self._casting = Casting(options, self._inputs, lambda: self._layers)
        self._renamer = Renamer(options.recipe.names)
        self._config = ModelConfig(options.config_json)
        self._decisions = decide(tensors, self._inputs, options, self._config)
        self._shard = _checked_shard(options, self._decisions.work)
        self._made: list[Made] = []
        self._steps: dict[str, Steps] = {}
        self._arrangements: dict[Hashable, Arrangement] = {}
        self._padding: dict[int, tuple[Part, ...]] = {}

    @cached_property
    def _layers(self) -> dict[int, QuantizedLayer]:
        return quantized_layers(self._tensors)

    def plan(self) -> ExplainedMap:
        limits.TENSORS.check(sum(map(self._result_count, self._decisions.work)))
        outputs = list(bounded(self._outputs(), len(self._inputs)))
        if self._options.recipe.rules:
            check_companions(self._inputs, self._made, self._layers)
            check_outer_scales(self._tensors, self._made, self._layers)
            check_keeps_head(self._made, self._inputs, self._config)
        if any(named.tensor.format for named in self._tensors):
            self._made = [with_format(made, self._tensors) for made in self._made]
        if quantizes(self._options):
            self._made = with_encodings(self._made, self._tensors, self._options, self._config)
            outputs = [made.output for made in self._made]
        inputs = [
            source._replace(checks=padding) if (padding := self._padding.get(index)) else source
            for index, source in enumerate(self._inputs)
        ]
        return ExplainedMap(
            TensorMap(inputs, outputs, self._casting.overflow, self._shard),
            [made.explanation for made in self._made],
            self._renamer.check_unused(),
        )

    def _result_count(self, work: Group | int) -> int:
        """From shapes alone, so that a plan that is too large is refused before any of it is made."""
        if isinstance(work, int):
            return 1
        count, tensor = len(work.rule.renames) or 1, self._tensors[work.members[0][0]].tensor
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

    def _outputs(self) -> Iterator[Output]:
        makers: dict[str, Group | int] = {}
        for work in self._decisions.work:
            try:
                results = [self._unmatched(work)] if isinstance(work, int) else list(self._by_rule(work))
            except InputError as error:
                raise error if isinstance(work, int) else prefixed(work.rule.title, error) from None
            for made in results:
                if (name := made.output.name) in makers:
                    raise self._named_twice(name, makers[name], work)
                makers[name] = work
                self._made.append(made)
                yield made.output
            limits.TENSORS.check(len(makers))

    def _unmatched(self, position: int) -> Made:
        decided, recipe = self._decisions.layouts[position, ""], self._options.recipe
        [output], [explanation], *_ = self._by_preset(decided, "", [position])
        if reason := decided.reason or (_NO_RULE if recipe.preset or recipe.rules else ""):
            explanation = explanation._replace(role=decided.role, groups=decided.groups, reason=reason)
        return self._finished(output, self._inputs[position].name, [position], None, explanation)

    def _by_rule(self, group: Group) -> Iterator[Made]:
        rule, members, _, magnitudes = group
        steps, positions = self._steps_of(rule), [position for stack in members for position in stack]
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
        for number, (output, explanation) in enumerate(zip(arrangement.outputs, arrangement.explanations, strict=True)):
            explanation = explanation._replace(role=decided.role, groups=decided.groups, reason=reason)
            made = self._finished(output, self._name(group, number), positions, rule, explanation)
            if rule.message.scale or rule.message.shift or magnitudes:
                made = with_arithmetic(made, magnitudes, self._config, self._inputs, self._layers)
            yield made

    def _common_decision(self, positions: Sequence[int], rule_title: str) -> LayoutDecision:
        first, *others = (self._decisions.layouts[position, rule_title] for position in positions)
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
        positions = [position for stack in members for position in stack]
        key = steps_key, *(self._tensors[position].tensor.SerializeToString() for position in positions)
        if (arrangement := self._arrangements.get(key)) is None:
            tensors = [[self._tensors[position] for position in stack] for stack in members]
            arrangement = self._arrangements[key] = arrange(steps, tensors)
        for position, padding in zip(positions, arrangement.padding, strict=True):
            # Elements are padding only if every rule that reads the tensor says so.
            if self._padding.setdefault(position, padding) != padding:
                self._padding[position] = ()
        return arrangement

    def _name(self, group: Group, number: int) -> str:
        """Of the result with this number, before `[names]`."""
        rule, members, captures, _ = group
        original = self._inputs[members[0][0]].name
        if not rule.renames:
            return original
        index, part = divmod(number, len(rule.renames))
        if rule.message.unstack:
            captures = captures._replace(placeholders={**captures.placeholders, rule.counter: str(index)})
        if not (name := filled(rule.renames[part], captures)):
            raise invalid(f"rename leaves nothing of the name {sanitize(original)}.")
        return name

    def _finished(
        self, arranged: Output, name: str, positions: Sequence[int], rule: CheckedRule | None, explanation: Explanation
    ) -> Made:
        """With its own sources, its last name, and its dtype."""
        name = self._renamer.rename(name)
        limits.NAME_LENGTH.check(len(name))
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
            reasons = filter(None, [explanation.reason.removeprefix(_NO_RULE), SPARED.format(dtype.name)])
            explanation = explanation._replace(reason="; ".join(reasons))
        return Made(with_dtype(output, dtype), explanation, rule)

    def _named_twice(self, name: str, *makers: Group | int) -> InputError:
        origins = []
        for work in makers:
            source = sanitize(self._inputs[work if isinstance(work, int) else work.members[0][0]].name)
            origins.append(source if isinstance(work, int) else f"{source} by {work.rule.title}")
        return InputError(
            Reason.DUPLICATE_NAME,
            f"two tensors would be named {sanitize(name)}: one from {origins[0]}, and one from "
            f"{origins[1]}. Each needs a name of its own: check rename and [names].",
        )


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


Use = tuple[int, str]
"""A tensor's position, and the title of a rule that takes it, if any. With `keep`, a tensor has several uses."""


class Decisions(NamedTuple):
    work: list[Group | int]
    """The groups of the rules, and the positions of the other tensors, in the order of the model."""
    layouts: dict[Use, LayoutDecision]
    """For each use whose layout is left to the preset."""


def decide(
    tensors: Sequence[NamedTensor], inputs: Sequence[Input], options: PackOptions, config: ModelConfig
) -> Decisions:
    recipe = options.recipe
    if recipe.preset:
        load_preset(recipe.preset)  # A misspelled preset is reported before any rule.
    groups, unmatched = match_rules(checked_rules(recipe), [named.name for named in tensors])
    groups = [folded(group, inputs) if group.rule.message.fold else group for group in groups]
    uses: dict[Use, StatedRole | None] = {}
    for rule, members, *_ in groups:
        if not (rule.source or rule.message.drop or rule.message.unstack):
            uses.update(dict.fromkeys(((position, rule.title) for position in members[0]), _stated(rule, config)))
    uses.update(dict.fromkeys((position, "") for position in unmatched))
    work: list[Group | int] = [*(group for group in groups if not group.rule.message.drop), *unmatched]
    work.sort(key=lambda each: each if isinstance(each, int) else min(map(min, each.members)))
    return Decisions(work, dict(_layouts(tensors, options, uses)))


def _stated(rule: CheckedRule, config: ModelConfig) -> StatedRole | None:
    if not rule.message.role:
        return None
    with error_context(rule.title):
        return StatedRole(Role(rule.message.role), stated_groups(rule.message, config), rule.title)


def _layouts(
    tensors: Sequence[NamedTensor], options: PackOptions, uses: dict[Use, StatedRole | None]
) -> Iterator[tuple[Use, LayoutDecision]]:
    """A role holds only for its own rule's result. So each tensor's last use is decided first, then the one before."""
    rounds: list[list[Use]] = [[]]
    counts: Counter[int] = Counter()
    for use in reversed(uses):
        if counts[use[0]] == len(rounds):
            rounds.append([])
        rounds[counts[use[0]]].append(use)
        counts[use[0]] += 1
    roles: dict[int, StatedRole | None] = {}
    decided: dict[int, LayoutDecision] = {}
    for each in rounds:
        if not roles or any(roles[use[0]] != uses[use] for use in each):
            roles.update({use[0]: uses[use] for use in each})
            stated = {position: role for position, role in roles.items() if role}
            decided = decide_layouts(tensors, options, stated, roles.keys() - stated.keys())
        yield from ((use, decided[use[0]]) for use in each)
