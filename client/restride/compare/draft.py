"""Drafts the recipe that makes one model of another: traces the targets, writes and folds rules, and runs them."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from restride.compare.folding import DROP, Folded, FoldedRule, Step, fold
from restride.compare.guessing import Guesser
from restride.compare.models import Model, are_equal
from restride.compare.names import grouped, kind_of
from restride.compare.rules import Link, RuleWriter, described
from restride.compare.sizes import SizeNames
from restride.compare.text import recipe_text
from restride.compare.tracing import Effort, Tracer
from restride.errors import InputError
from restride.formats.source import Source
from restride.manifest.write import Plan, plan_tensors
from restride.pipeline.describe import describe
from restride.pipeline.run import Runner
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.recipes.parse import load_recipe
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.pack_pb2 import PackOptions
from restride.values.table import FORMATS

# The loop would run further ahead than a small model's tensors are large.
_BATCH_BYTES = 4 << 20
# How many kinds of a refused layer's tensors are left out in turn, to find the one at fault.
_MOST_SUSPECTS = 16


@dataclass(frozen=True, slots=True)
class Draft:
    """The result of `draft(source, target)`."""

    text: str
    """The recipe as TOML, with comments."""
    recipe: dict[str, Any]
    """The same as a `dict`."""
    unexplained: list[str]
    """The names of the target that the recipe does not make. It makes all others exactly, and nothing else."""
    unproven: list[str]
    """The names of the target whose values would fit another rule too, such as a bias of zeros."""
    nearest: dict[str, str] = field(default_factory=dict)
    """For some of the unexplained, a source that is close to it, or that has its values where no rule reaches."""


class Quantizing(NamedTuple):
    """How to trace a target's quantized layers. Their decoded values are those of sources that were quantized alike."""

    decoded: Source
    parts: Mapping[str, Sequence[str]]
    """The stored tensors of each decoded one."""
    round_trip: Callable[[str, str, DType], Source]
    """Gives the source cast to a dtype or "keep", encoded in a format, and decoded to another dtype."""


def draft_recipe(
    sources: Model, targets: Model, runner: Runner, settings: Mapping[str, Any], quantizing: Quantizing | None
) -> Draft:
    """Drafts a recipe that starts with `settings`, the keys under which `sources` is what the rules see."""
    return _Drafter(sources, targets, runner, settings, quantizing).draft()


class _Drafter:
    def __init__(
        self, sources: Model, targets: Model, runner: Runner, settings: Mapping[str, Any], quantizing: Quantizing | None
    ) -> None:
        self._sources, self._stored, self._runner, self._settings = sources, targets, runner, dict(settings)
        self._targets = targets = Model(quantizing.decoded, targets.stop, targets.progress) if quantizing else targets
        self._parts = quantizing.parts if quantizing else {}
        self._formats = [tensor.decoded_from for tensor in targets.source.tensors]
        self._dtypes = [dtype.name for dtype in targets.dtypes]
        """What each target is cast to, before any encoding."""
        sizes, tracer = SizeNames(ModelConfig(sources.source.config_json).root), Tracer(sources, targets)
        self._traces, guesser = tracer.traces, Guesser(tracer)
        plain = [at for at, format in enumerate(self._formats) if not format]
        tracer.trace_all(dict.fromkeys(plain, Effort.SEARCH))
        if quantizing:
            self._trace_quantized(tracer, quantizing)
        guesser.doubt_regular(plain)
        guesser.unify_layers()
        guesser.guess_constants(plain)
        self._nearest = guesser.guess_arithmetic([at for at in plain if at not in self._traces], sizes.scales())
        guesser.doubt_twins()
        self._writer = RuleWriter(sources, sizes, outputs_last=guesser.outputs_last)
        self._cast_sources = self._choose_dtype()
        self._made: dict[Step, Sequence[int]] = {}
        """The steps, with their targets."""

    def draft(self) -> Draft:
        for group in sorted(self._groups(), key=lambda group: self._targets.shapes[group[0]].count(1)):
            self._add(group)
        while self._made:
            steps = sorted(self._made, key=lambda step: self._sources.indices[step.members[0]])
            folded = fold(steps, self._sources.names)
            result = self._result(folded)
            try:
                wrong = [step for step in folded.unspoken if step in self._made] or self._wrong(result.recipe)
            except InputError as error:
                if error.reason != Reason.CAST_OVERFLOW or "overflow" in self._settings:
                    raise
                self._settings["overflow"] = "ieee"
                continue
            if not wrong:
                return result
            for step in wrong:
                del self._made[step]
        return self._result(Folded([FoldedRule({"match": "*", "optional": True, **DROP}, [])], {}, []))

    def _result(self, folded: Folded) -> Draft:
        made = {name: self._traces[at] for group in self._made.values() for at in group for name in self._names(at)}
        unexplained = [name for name in self._stored.names if name not in made]
        unproven = [name for name in self._stored.names if name in made and not made[name].is_proven]
        sources = {at: trace.sources[0] for at, trace in self._traces.items()} | self._nearest
        names = ((name, source) for at, source in sources.items() for name in self._names(at))
        nearest = {name: self._sources.names[source] for name, source in names if name not in made}
        text = recipe_text(self._settings, folded, unexplained, unproven)
        return Draft(text, tomllib.loads(text), unexplained, unproven, nearest)

    def _names(self, target: int) -> Sequence[str]:
        """As it is stored."""
        name = self._targets.names[target]
        return self._parts.get(name, [name])

    def _trace_quantized(self, tracer: Tracer, quantizing: Quantizing) -> None:
        """A cast before the encoding is likely to the dtype of the tensors that are not encoded."""
        kinds, targets = defaultdict(list), self._targets
        for target, format in enumerate(self._formats):
            kinds[format, targets.dtypes[target]].append(target)
        usual = [dtype.name for format, dtype in kinds if not format and casts.is_wide_float(dtype)]
        for ((format, dtype), members), cast in product(kinds.items(), [*usual, "keep"]):
            if format.partition(":")[0] in FORMATS and (left := [at for at in members if at not in tracer.traces]):
                own = Tracer(Model(quantizing.round_trip(cast, format, dtype), targets.stop), targets)
                own.trace_all(dict.fromkeys(left, Effort.SEARCH))
                for target, trace in own.traces.items():
                    tracer.record(target, trace)
                    self._dtypes[target] = self._sources.dtypes[trace.sources[0]].name if cast == "keep" else cast

    def _choose_dtype(self) -> list[str]:
        """Makes a cast the model's if most elements have it, and gives the dtype that each source then gets."""
        sources, counts = self._sources, Counter[str]()
        for target, trace in self._traces.items():
            before = sources.dtypes[trace.sources[0]]
            after = dtypes.from_name(self._dtypes[target].removeprefix("packed "))
            if casts.is_wide_float(before) and casts.is_wide_float(after):
                counts["" if before is after else after.name] += trace.size
        if dtype := max(counts, key=counts.__getitem__, default=""):
            self._settings = {"dtype": dtype} | self._settings
        if "dtype" not in self._settings:
            return [dtype.name for dtype in sources.dtypes]
        return [output.spec.dtype.name for output in _planned(sources.source, self._settings).tensor_map.outputs]

    def _groups(self) -> Iterable[list[int]]:
        """The targets that each have only a share of the same sources may be the parts of a split."""
        groups = defaultdict(list)
        for target in filter(self._traces.__contains__, self._targets.by_kind):
            trace = self._traces[target]
            is_share = trace.size < sum(map(self._sources.size, trace.sources))
            groups[(frozenset(trace.sources), self._dtypes[target]) if is_share else target].append(target)
        return groups.values()

    def _add(self, group: Sequence[int]) -> None:
        """As one step if a rule can do that, and else each target alone."""
        sources, targets, traces = self._sources, self._targets, [self._traces[target] for target in group]
        links = [
            Link((sources.names[at], targets.names[target]), (sources.shapes[at], targets.shapes[target]), placement)
            for target, trace in zip(group, traces, strict=True)
            for at, placement in trace.pieces
        ]
        if (written := self._writer.write(links)) is None:
            for target in group if len(group) > 1 else ():
                self._add([target])
            return
        keys, trace, dtype, format = dict(written.keys), traces[0], self._dtypes[group[0]], self._formats[group[0]]
        keys |= {"scale": trace.scale} if trace.scale != 1 else {"shift": trace.shift} if trace.shift else {}
        done = described(sources, targets, group[0], trace, is_shared=len(group) > 1)
        how = [word for word in done if word != "renamed"]
        if "unstack" in keys:
            how = ["unstacked", *(own for own in how if own != "split" or "split" in keys)]
        if self._cast_sources[trace.sources[0]] != dtype:
            keys["dtype"] = "keep" if sources.dtypes[trace.sources[0]].name == dtype else dtype
            how.append(f"{'left in' if keys['dtype'] == 'keep' else 'cast to'} {dtype}")
        if format:
            keys["quantize"] = format
            how.append("quantized")
        members, is_proven = [sources.names[at] for at in trace.sources], all(own.is_proven for own in traces)
        self._made[Step(written.sources, written.targets, keys, members, ", ".join(how), is_proven)] = group

    def _wrong(self, recipe: Mapping[str, Any]) -> list[Step]:
        """Runs the recipe, and gives the steps that are refused or that do not make their targets."""
        try:
            plan = _planned(self._sources.source, recipe)
        except InputError as error:
            if error.reason == Reason.LIMIT_EXCEEDED:
                raise
            return self._refused() or list(self._made)
        outputs, stored = plan.tensor_map.outputs, self._stored
        claimed = {name: step for step, group in self._made.items() for at in group for name in self._names(at)}
        if strays := {output.name.rpartition(".")[0] for output in outputs if output.name not in claimed}:
            # A library may name the scales of a format otherwise.
            return list({step for name, step in claimed.items() if name.rpartition(".")[0] in strays} or self._made)
        conversion = plan.conversion(self._sources.source.conversion(plan.moves).open)
        right, batch, batch_bytes = set[str](), dict[int, int](), 0
        for position, (name, spec, _) in enumerate(outputs):
            tensor = stored.source.tensors[stored.indices[name]]
            if spec.dtype is tensor.dtype and spec.shape == tuple(tensor.shape):
                batch[position], batch_bytes = stored.indices[name], batch_bytes + spec.size_bytes
            if batch_bytes >= _BATCH_BYTES or position == len(outputs) - 1:
                self._runner.fill(conversion, sink := _Comparing(stored, batch))
                right.update(stored.names[at] for at in sink.right.values())
                batch, batch_bytes = {}, 0
        return list(dict.fromkeys(step for name, step in claimed.items() if name not in right))

    def _refused(self) -> list[Step]:
        """Plans each kind of layer alone. Its tensors go together, since those of a quantized one must."""
        by_layer = defaultdict(list)
        for tensor in self._sources.source.tensors:
            by_layer[_layer(tensor.name)].append(tensor._replace(tied_to=None))

        def is_planned(steps: Sequence[Step]) -> bool:
            names = dict.fromkeys(_layer(name) for step in steps for name in step.members)
            source = replace(self._sources.source, tensors=[tensor for name in names for tensor in by_layer[name]])
            rules, table, _ = fold(steps, [tensor.name for tensor in source.tensors])
            with suppress(InputError):
                return bool(_planned(source, {**self._settings, "rule": [rule.keys for rule in rules], "names": table}))
            return False

        refused = []
        for steps in grouped(self._made, lambda step: kind_of(_layer(step.members[0]))):
            if not is_planned(steps):
                kinds = grouped(steps, lambda step: kind_of(step.targets[0]))[:_MOST_SUSPECTS]
                refused += next((own for own in kinds if is_planned(list(set(steps) - set(own)))), steps)
        return refused


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name


def _planned(source: Source, recipe: Mapping[str, Any]) -> Plan:
    options = PackOptions(recipe=load_recipe(None, recipe), config_json=source.config_json)
    return plan_tensors(describe(source).tensors, options)


class _Comparing:
    """A sink that compares outputs with their targets."""

    def __init__(self, model: Model, targets: Mapping[int, int]) -> None:
        self._model, self.order = model, list(targets)
        self.right = dict(targets)
        """The targets of the outputs that have shown no difference."""

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> None:
        return None

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        if index in self.right:
            expected = self._model.values(self.right[index]).view(np.uint8)[offset_bytes : offset_bytes + len(data)]
            if not are_equal(np.ascontiguousarray(data), expected):
                del self.right[index]
