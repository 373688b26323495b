"""Makes the tensor map that a recipe asks for, from names and shapes alone."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, prefixed, sanitize
from restride.mapping.tensor_map import Output, TensorMap, bounded, count_boxes, with_dtype
from restride.reasons import Reason
from restride.recipe_versions import has_only_released_keys
from restride.recipes.casting import Casting
from restride.recipes.config import ModelConfig
from restride.recipes.decide import decide
from restride.recipes.growth import check_growth
from restride.recipes.inputs import inputs_of
from restride.recipes.matching import Group
from restride.recipes.outputs import OutputPlanner
from restride.recipes.patterns import filled
from restride.recipes.quantized.companions import Made, check_companions
from restride.recipes.quantized.cuts import Cuts
from restride.recipes.quantized.layers import QuantizedLayer, quantized_layers
from restride.recipes.renaming import Renamer
from restride.recipes.rules import invalid
from restride.recipes.steps import Steps, resolved
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor


class Planned(NamedTuple):
    tensor_map: TensorMap
    warnings: list[str]


def plan_map(tensors: Sequence[NamedTensor], options: PackOptions) -> Planned:
    check_growth(len(tensors))
    return _Planner(tensors, options).plan()


class _Planner:
    def __init__(self, tensors: Sequence[NamedTensor], options: PackOptions) -> None:
        self._tensors, self._options = tensors, options
        self._inputs = inputs_of(tensors)
        self._shard = _checked_shard(options)
        self._casting, self._renamer = Casting(options), Renamer(options.recipe.names)
        self._config = ModelConfig(options.config_json)
        self._decisions = decide(tensors, options, self._config)
        self._planner = OutputPlanner(self._inputs, self._decisions.layouts, Cuts(self._inputs, lambda: self._layers))
        self._made: dict[str, tuple[Output, Group | int]] = {}
        self._steps: dict[str, Steps] = {}

    @cached_property
    def _layers(self) -> dict[int, QuantizedLayer]:
        return quantized_layers(self._tensors)

    def plan(self) -> Planned:
        outputs = list(bounded(self._outputs(), len(self._inputs)))
        if self._options.recipe.rules and self._layers:
            made = [Made(each, None if isinstance(work, int) else work.rule) for each, work in self._made.values()]
            check_companions(self._inputs, made, self._layers)
        tensor_map = TensorMap(self._planner.checked_inputs(), outputs, self._casting.overflow, shard=self._shard)
        return Planned(tensor_map, self._decisions.warnings + self._renamer.warnings())

    def _outputs(self) -> Iterator[Output]:
        recipe = self._options.recipe
        default_reason = "no rule matches it" if recipe.preset or recipe.rules else ""
        made, piece_count = self._made, 0
        for work in self._decisions.work:
            try:
                if isinstance(work, int):
                    output = self._planner.by_preset(work, "", self._inputs[work].name, default_reason)
                    outputs = [self._finished(output, "")]
                else:
                    outputs = [self._finished(output, work.rule.message.dtype) for output in self._by_rule(work)]
            except InputError as error:
                raise error if isinstance(work, int) else prefixed(work.rule.title, error) from None
            for output in outputs:
                if output.name in made:
                    raise self._named_twice((output, work), made[output.name])
                made[output.name] = output, work
                piece_count += count_boxes(output.parts)
                yield output
            check_growth(len(made), piece_count)

    def _by_rule(self, group: Group) -> Iterator[Output]:
        rule, members, captures = group
        if rule.title not in self._steps:
            self._steps[rule.title] = resolved(rule, self._config, *self._shard)
        steps = self._steps[rule.title]
        if not rule.renames:
            yield from self._planner.by_rule(steps, members, lambda _: self._inputs[members[0][0]].name)
            return
        lenient = has_only_released_keys(rule.message) and not captures.placeholders

        def name(number: int) -> str:
            index, part = divmod(number, len(rule.renames))
            counter = {rule.counter: str(index)} if steps.unstack else {}
            known = captures._replace(placeholders={**captures.placeholders, **counter})
            if not (text := filled(rule.renames[part], known, lenient=lenient)):
                raise invalid(f"rename leaves nothing of the name {sanitize(self._inputs[members[0][0]].name)}.")
            return text

        yield from self._planner.by_rule(steps, members, name)

    def _finished(self, output: Output, rule_dtype: str) -> Output:
        """With its last name, and its dtype."""
        if (name := self._renamer.rename(output.name)) != output.name:
            output = output._replace(name=name)
        limits.NAME_LENGTH.check(len(name))
        if not self._casting.is_needed:
            return output
        try:
            return with_dtype(output, self._casting.dtype_of(output, rule_dtype, self._layers))
        except InputError as error:
            raise prefixed(name, error) from None

    def _named_twice(self, *made: tuple[Output, Group | int]) -> InputError:
        origins = []
        for _, work in made[::-1]:
            source = sanitize(self._inputs[work if isinstance(work, int) else work.members[0][0]].name)
            origins.append(source if isinstance(work, int) else f"{source} by {work.rule.title}")
        return InputError(
            Reason.DUPLICATE_NAME,
            f"two tensors would be named {sanitize(made[0][0].name)}: one from {origins[0]}, and one from "
            f"{origins[1]}. Each needs a name of its own: check rename and [names].",
        )


def _checked_shard(options: PackOptions) -> tuple[int, int]:
    if not options.HasField("shard"):
        return 0, 1
    rank, world = options.shard.rank, options.shard.world
    if not 0 <= rank < world:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"shard is rank {rank} of {world}, but ranks count from 0 to one less than their number.",
        )
    if not any(rule.shard for rule in options.recipe.rules):
        raise invalid('there are shards, but no rule says how to divide a tensor. Use a rule such as shard = "O".')
    return rank, world
