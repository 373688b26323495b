"""Drafts the recipe that makes one model of another: traces the targets, writes and folds rules, and runs them."""

import json
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from restride.compare.folding import DROP, Folded, FoldedRule, Step, fold
from restride.compare.guessing import Guesser
from restride.compare.models import NUMBER, Model, are_equal
from restride.compare.rules import Link, RuleWriter, described
from restride.compare.sizes import SizeNames
from restride.compare.tracing import Tracer
from restride.errors import InputError, printable
from restride.formats.source import Source
from restride.manifest.write import Plan, plan_tensors
from restride.pipeline.describe import describe
from restride.pipeline.run import Runner
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.recipes.parse import load_recipe
from restride.tensors import casts
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import PackOptions

_LISTED_KINDS = 20
# The loop would run further ahead than a small model's tensors are large.
_BATCH_BYTES = 4 << 20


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


def draft_recipe(sources: Model, targets: Model, runner: Runner, settings: Mapping[str, Any]) -> Draft:
    """`settings` are the keys of the recipe under which `sources` is what the rules see."""
    return _Drafter(sources, targets, runner, settings).draft()


class _Drafter:
    def __init__(self, sources: Model, targets: Model, runner: Runner, settings: Mapping[str, Any]) -> None:
        self._sources, self._targets, self._runner, self._settings = sources, targets, runner, dict(settings)
        sizes, everything = SizeNames(ModelConfig(sources.source.config_json).root), range(len(targets.names))
        tracer = Tracer(sources, targets)
        self._traces, guesser = tracer.traces, Guesser(tracer)
        tracer.trace_all(everything)
        guesser.guess_constants(everything)
        self._nearest = guesser.guess_arithmetic([at for at in everything if at not in self._traces], sizes.scales())
        self._writer = RuleWriter(sources, sizes, outputs_last=guesser.outputs_last)
        self._dtypes = self._choose_dtype()
        self._made: dict[Step, Sequence[int]] = {}
        """The steps, with their targets."""

    def draft(self) -> Draft:
        for group in sorted(self._groups(), key=self._unit_axes):
            self._add(group)
        while True:
            steps = sorted(self._made, key=lambda step: self._sources.indices[step.members[0]])
            folded = fold(steps, self._sources.names)
            unexplained = self._names(set(range(len(self._targets.names))).difference(*self._made.values()))
            unproven = self._names(
                at for group in self._made.values() for at in group if not self._traces[at].is_proven
            )
            nearest = {at: trace.sources[0] for at, trace in self._traces.items()} | self._nearest
            indices = self._targets.indices
            near = {
                name: self._sources.names[nearest[indices[name]]] for name in unexplained if indices[name] in nearest
            }
            text = _text(self._settings, folded, unexplained, unproven)
            if not self._made:  # No rule can be wrong, and a name may be beyond any pattern.
                text = _text(
                    self._settings,
                    Folded([FoldedRule({"match": "*", "optional": True, **DROP}, [])], {}, []),
                    unexplained,
                    [],
                )
            recipe = tomllib.loads(text)
            try:
                wrong = [step for step in folded.unspoken if step in self._made] or (
                    self._wrong(recipe) if self._made else []
                )
            except InputError as error:
                if error.reason != Reason.CAST_OVERFLOW or "overflow" in self._settings:
                    raise
                self._settings["overflow"] = "ieee"
                continue
            if not wrong:
                return Draft(text, recipe, unexplained, unproven, near)
            for step in wrong:
                del self._made[step]

    def _names(self, targets: Iterable[int]) -> list[str]:
        return [self._targets.names[at] for at in sorted(targets)]

    def _choose_dtype(self) -> list[str]:
        """Makes the commonest cast the model's, and gives what each source then becomes."""
        sources, targets, counts = self._sources, self._targets, Counter[str]()
        for target, trace in self._traces.items():
            before, after = sources.dtypes[trace.sources[0]], targets.dtypes[target]
            if casts.is_wide_float(before) and casts.is_wide_float(after):
                counts[after.name] += targets.size(target)
        if counts and "dtype" not in self._settings:
            dtype, size = counts.most_common(1)[0]
            if (
                2
                * sum(
                    targets.size(at) for at, own in self._traces.items() if sources.dtypes[own.sources[0]].name == dtype
                )
                < size
            ):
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
            groups[(frozenset(trace.sources), self._targets.dtypes[target]) if is_share else target].append(target)
        return groups.values()

    def _unit_axes(self, group: Sequence[int]) -> int:
        return self._targets.shapes[group[0]].count(1)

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
        keys, trace, dtype = dict(written.keys), traces[0], targets.dtypes[group[0]]
        keys |= {"scale": trace.scale} if trace.scale != 1 else {"shift": trace.shift} if trace.shift else {}
        if self._dtypes[trace.sources[0]] != dtype.name:
            keys["dtype"] = "keep" if sources.dtypes[trace.sources[0]] is dtype else dtype.name
        how = described(sources, targets, group[0], trace, is_shared=len(group) > 1)
        how = (
            how.replace("split", "unstacked and split" if "split" in keys else "unstacked")
            if "unstack" in keys
            else how
        )
        how = how if "dtype" in keys else re.sub(r"(, )?cast to \w+$", "", how)
        members = [sources.names[at] for at in trace.sources]
        step = Step(written.sources, written.targets, keys, members, how, all(own.is_proven for own in traces))
        self._made[step] = group

    def _wrong(self, recipe: Mapping[str, Any]) -> list[Step]:
        """Runs the recipe, and gives the steps that are refused or that do not make their targets."""
        try:
            plan = _planned(self._sources.source, recipe)
        except InputError as error:
            if error.reason == Reason.LIMIT_EXCEEDED:
                raise
            return self._refused() or list(self._made)
        outputs, targets = plan.tensor_map.outputs, self._targets
        claimed = {targets.names[at]: step for step, group in self._made.items() for at in group}
        if any(output.name not in claimed for output in outputs):
            return list(self._made)
        conversion = plan.conversion(self._sources.source.conversion(plan.moves).open)
        right, batch, batch_bytes = set[str](), dict[int, int](), 0
        for position, (name, spec, _) in enumerate(outputs):
            tensor = targets.source.tensors[targets.indices[name]]
            if spec.dtype is tensor.dtype and spec.shape == tuple(tensor.shape):
                batch[position], batch_bytes = targets.indices[name], batch_bytes + spec.size_bytes
            if batch_bytes >= _BATCH_BYTES or position == len(outputs) - 1:
                self._runner.fill(conversion, sink := _Comparing(targets, batch))
                right.update(self._names(sink.right.values()))
                batch, batch_bytes = {}, 0
        return list(dict.fromkeys(step for name, step in claimed.items() if name not in right))

    def _refused(self) -> list[Step]:
        """Plans each kind of layer alone. Its tensors go together, since those of a quantized one must."""
        layers: dict[str, list[Step]] = defaultdict(list)
        for step in self._made:
            layers[NUMBER.sub("0", _layer(step.members[0]))].append(step)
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
        for steps in layers.values():
            if not is_planned(steps):
                kinds = dict.fromkeys(NUMBER.sub("0", step.targets[0]) for step in steps)
                options = (
                    [step for step in steps if NUMBER.sub("0", step.targets[0]) == kind] for kind in list(kinds)[:16]
                )
                refused += next((own for own in options if is_planned(list(set(steps) - set(own)))), steps)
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


def _text(settings: Mapping[str, Any], folded: Folded, unexplained: Sequence[str], unproven: Sequence[str]) -> str:
    lines = ["# Drafted by restride from the values of two models."]
    lines += _listed("The recipe does not make these tensors of the target:", unexplained)
    lines += _listed("These are unproven, since their values would fit another source or layout too:", unproven)
    if not (settings or folded.rules or folded.names):
        settings = {"dtype": "keep"}  # A file with no key is refused.
    lines += [f"{key} = {_toml(value)}" for key, value in settings.items()]
    for keys, steps in folded.rules:
        lines += [
            "",
            f"[[rule]]  # {_comment(keys, steps)}",
            *(f"{key} = {_toml(value)}" for key, value in keys.items()),
        ]
    if folded.names:
        lines += ["", "[names]", *(f"{_key(key)} = {_toml(value)}" for key, value in folded.names.items())]
    return "\n".join([*lines, ""])


def folded_names(names: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """The names of each kind, after a pattern with a * for each number in which they differ."""
    kinds = defaultdict(list)
    for name in names:
        kinds[NUMBER.sub("0", name)].append(name)
    for group in kinds.values():
        columns = zip(*map(NUMBER.split, group), strict=True)
        yield "".join(column[0] if len(set(column)) == 1 else "*" for column in columns), group


def _listed(title: str, names: Sequence[str]) -> list[str]:
    patterns = [printable(pattern) for pattern, _ in folded_names(names)]
    more = [f"and {len(patterns) - _LISTED_KINDS} more"] if len(patterns) > _LISTED_KINDS else []
    return [f"# {title}", *(f"#   {line}" for line in (*patterns[:_LISTED_KINDS], *more))] if names else []


def _comment(keys: Mapping[str, Any], steps: Sequence[Step]) -> str:
    if "drop" in keys:
        return "Nothing more comes from these." if len(steps) != 1 else "Nothing more comes from this."
    if "role" in keys:
        return "An exception to a later rule."
    how = Counter(step.how for step in steps).most_common(1)[0][0] or "renamed"
    doubts = sum(not step.is_proven for step in steps)
    sentences = [f"{how[0].upper()}{how[1:]}."]
    sentences += ["The source is used again."] if "keep" in keys else []
    sentences += [f"{'It is' if doubts == len(steps) else f'{doubts} of {len(steps)} are'} unproven."] if doubts else []
    return " ".join(sentences)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(own)}' for key, own in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        escaped = (own if own.isprintable() else f"\\U{ord(own):08x}" for own in re.sub(r'(["\\])', r"\\\1", value))
        return f'"{"".join(escaped)}"'
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)
