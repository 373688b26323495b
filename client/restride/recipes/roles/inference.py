"""Weighs what a rule, a stated layout, a module, an earlier conversion, a graph and the names say, in that order."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes import presets
from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import (
    CONVOLUTIONS,
    RANKS,
    WINDOW_LETTERS,
    CandidateRole,
    InferenceResult,
    Role,
    having,
    pytorch_order,
    roles_of,
    single,
    unknown,
)
from restride.recipes.roles.config import facts_of
from restride.recipes.roles.conventions import ForeignWeights
from restride.recipes.roles.graphs import GraphInference
from restride.recipes.roles.layers import PARAMETERS, split_name
from restride.recipes.roles.names import NameInference
from restride.tensors import layout as grammar
from restride.tensors.spec import Shape
from restride.v1.evidence_pb2 import KnownLayer, TensorOrigin
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Transform

_RANK_BY_LETTERS = {frozenset(pytorch_order(Role.CONV, rank)): rank for rank in WINDOW_LETTERS}
_ROLES = {role.value: role for role in Role}
_MOST_PREFIX_PARTS = 3


def weight_rank(layout: str) -> int | None:
    """The number of logical axes, if the layout has the letters of a layer's weight."""
    return _RANK_BY_LETTERS.get(frozenset(grammar.parse(layout).letters))


class RoleInference:
    def __init__(
        self,
        shapes: Mapping[str, Shape],
        layouts: Mapping[str, str],
        options: PackOptions,
        blockings: Mapping[str, Transform],
    ) -> None:
        """A tensor with a blocking has the shape that it had before that."""
        self._shapes, self._blockings = shapes, blockings
        evidence = options.evidence
        self._origins = dict(evidence.origins)
        self._layouts = {**_layouts_by_rule(self._origins, shapes), **layouts}
        self._presets = {
            name: preset
            for name in (shapes if evidence.stored_for else self._origins)
            if name in shapes
            and name not in self._layouts
            and (preset := self._origins[name].preset if name in self._origins else evidence.stored_for)
        }
        self._foreign = ForeignWeights(shapes, self._presets)
        spelled = [self._spelled(name) for name in shapes] if evidence.layers else []
        self._module = ModuleInference(evidence.layers, spelled) if evidence.layers else None
        self._config = facts_of(options.config_json)
        self._graph = GraphInference(options.graph, shapes) if options.graph.nodes else None

    @cached_property
    def _names(self) -> NameInference:
        conventions = set(self._foreign.conventions.values())
        is_changed = conventions or self._layouts
        return NameInference(
            {self._spelled(name): self.in_pytorch_order(name) for name in self._shapes} if is_changed else self._shapes,
            self._config.without_orders() if conventions else self._config,
            shows_transposed=all(convention.shows_transposed for convention in conventions),
            has_module=self._module is not None,
        )

    def likeness(self, name: str) -> Hashable | None:
        """Equal for tensors of one shape about which all else is the same too. None where that is not known."""
        if self._graph or self._module or name in self._origins or name in self._presets or name in self._layouts:
            return None
        if (rank := len(self._shapes[name])) not in WINDOW_LETTERS:
            return ()
        return self._names.likeness(name) if rank == 2 else None

    def stored_for(self, name: str) -> str:
        """The preset that the tensor is laid out for, unless it has PyTorch's layout or states its own."""
        return self._presets.get(name, "")

    def is_blocked(self, name: str) -> bool:
        """Whether an earlier conversion split a weight's channels into more axes than any layer's weight has."""
        if len(self._shapes[name]) <= max(WINDOW_LETTERS) or name in self._layouts:
            return False
        origin = self._origins.get(name)
        if origin and origin.by_rule:
            return {"O", "I"} <= {*origin.layout}
        is_unread = name in self._presets and name not in self._foreign.conventions
        return is_unread and not (origin and origin.role == Role.OTHER)

    def infer(self, name: str) -> InferenceResult:
        if name in self._layouts:
            return self._from_layout(name, grammar.parse(self._layouts[name]).text)
        return self._from_model(name)

    def with_role(self, name: str, role: Role, groups: int | None, reason: str) -> InferenceResult:
        """A rule gives the role. The order of the axes and the groups may still come from the evidence."""
        if role not in RANKS:
            return single(role, reason)
        shape, layout = self.in_pytorch_order(name), self._layouts.get(name, "")
        if layout and not weight_rank(layout):
            raise _foreign_layout(layout)
        if layout and (axes := len(grammar.parse(layout).axes)) != len(shape):
            raise InputError(
                Reason.RANK_MISMATCH,
                f"its layout {sanitize(layout)} has {axes} axes, but its shape {shape} has {len(shape)}.",
            )
        rank = (layout and weight_rank(layout)) or len(shape)
        if rank not in RANKS[role]:
            raise InputError(
                Reason.RANK_MISMATCH,
                f"{reason} gives it the role {role}, which has {' or '.join(map(str, RANKS[role]))} axes, but its "
                f"shape is {shape}. Narrow the rule's pattern.",
            )
        candidates = self.infer(name).candidates
        alike = having(candidates, role)
        if self._graph and role in CONVOLUTIONS:
            alike = alike or having(candidates, *CONVOLUTIONS)
        known = alike[0] if alike else CandidateRole(role)
        if groups is None and role == Role.DEPTHWISE:
            groups = known.groups if known.groups > 1 else shape[0]
        elif groups is None:
            groups = min((candidate.groups for candidate in alike), default=1)
        layout = grammar.parse(layout).text if layout else known.layout
        if role == Role.DEPTHWISE and not layout and shape[1] != 1 and known not in candidates:
            raise InputError(
                Reason.SHAPE_MISMATCH,
                f"{reason} calls it depthwise, so its second axis must be 1, but its shape is {shape}. "
                'For a grouped convolution, use role = "conv" with sizes = { G = groups }.',
            )
        return InferenceResult((CandidateRole(role, groups, layout, name in self._layouts),), reason)

    def _from_model(self, name: str) -> InferenceResult:
        shape = self.in_pytorch_order(name)
        if len(shape) not in WINDOW_LETTERS:
            return single(Role.OTHER, "fewer than two axes" if len(shape) < 2 else "more axes than any layer's weight")
        origin = self._origins.get(name)
        if origin and origin.by_rule and name not in self._layouts:
            return unknown(shape, "a rule has changed it before, so the order of its axes is not known")
        if origin and name in self._blockings:
            groups = self._blockings[name].sizes.get("G", 1)
            return InferenceResult((CandidateRole(Role(origin.role), groups),), sanitize(origin.reason))
        # A preset with no convention changes only the convolutions, so any other role is in PyTorch's order.
        is_untouched = origin and origin.preset in presets.NAMES and origin.role and origin.role not in CONVOLUTIONS
        if name in self._presets and name not in self._foreign.conventions and not is_untouched:
            return unknown(shape, f"it was laid out by {sanitize(self._presets[name])}, which only restore can undo")
        if known := self._from_module(name, shape):
            return known
        if self._graph:
            return self._graph.infer(name, shape) or single(Role.OTHER, "no operator reads it")
        result = self._names.infer(self._spelled(name), shape)
        if name in self._foreign.conventions:
            result = self._foreign.corrected(name, result)
        return _recalled(origin, result) if origin and name in self._presets else result

    def _from_module(self, name: str, shape: Shape) -> InferenceResult | None:
        if self._module is None:
            return None
        # The order of a tensor that has left PyTorch says nothing against the module, so only its rank is compared.
        has_moved = name in self._presets or name in self._layouts
        result = self._module.infer(self._spelled(name), (0,) * len(shape) if has_moved else shape)
        if result and self._presets.get(name) == "mlx" and result.candidates == (CandidateRole(Role.DENSE_IO),):
            return single(Role.DENSE, result.reason)
        return result

    def _spelled(self, name: str) -> str:
        return self._foreign.names.get(name, name)

    def _from_layout(self, name: str, layout: str) -> InferenceResult:
        reason, rank = f"its layout is {layout}", weight_rank(layout)
        is_plain = grammar.parse(layout).is_plain
        candidates = self._from_model(name).candidates if is_plain or rank is None else ()
        if rank is None:
            if is_plain and all(candidate.role in RANKS for candidate in candidates):
                raise _foreign_layout(layout)
            return single(Role.OTHER, f"{reason}, which has other letters than a layer's weight")
        inputs_first = layout.index("I") < layout.index("O")
        if rank == 2:
            if roles_of(candidates) == [Role.EMBEDDING]:
                return self._from_model(name)
            return InferenceResult(
                (CandidateRole(Role.DENSE_IO if inputs_first else Role.DENSE, layout=layout),), reason
            )
        ordinary, transposed = having(candidates, Role.CONV, Role.DEPTHWISE), having(candidates, Role.CONV_TRANSPOSE)
        is_named = "transposed" in vocabulary.kinds("module", name) and not self._from_module(name, self._shapes[name])
        if is_named or layout.startswith("I") or (transposed and not ordinary):
            kept = transposed or [CandidateRole(Role.CONV_TRANSPOSE)]
        else:
            kept = ordinary or [CandidateRole(Role.CONV)]
        return InferenceResult(tuple(candidate._replace(layout=layout, is_stated=True) for candidate in kept), reason)

    def in_pytorch_order(self, name: str) -> Shape:
        """The shape that the names are read with: a convolution's, if a stated layout allows one."""
        if name in self._foreign.conventions:
            return self._foreign.shape(name)
        shape, layout = self._shapes[name], self._layouts.get(name, "").upper()
        if len(shape) not in WINDOW_LETTERS or layout.startswith("I"):
            return shape
        order = pytorch_order(Role.CONV, len(shape))
        return tuple(shape[layout.index(letter)] for letter in order) if sorted(layout) == sorted(order) else shape


def _layouts_by_rule(origins: Mapping[str, TensorOrigin], shapes: Mapping[str, Shape]) -> dict[str, str]:
    """The plain weight layouts that the rules of an earlier conversion gave."""
    return {
        name: origin.layout
        for name, origin in origins.items()
        if name in shapes and origin.layout and weight_rank(origin.layout) == len(origin.layout) == len(shapes[name])
    }


def _recalled(origin: TensorOrigin, result: InferenceResult) -> InferenceResult:
    """An earlier conversion had more evidence for the role. Where it did not know the groups, today's may tell."""
    if origin.role not in list(Role):
        return result
    role = Role.DENSE if (origin.preset, origin.role) == ("mlx", Role.DENSE_IO) else Role(origin.role)
    if origin.groups > 1:
        return InferenceResult((CandidateRole(role, origin.groups),), sanitize(origin.reason))
    alike = tuple(candidate for candidate in result.candidates if candidate.role == role and not candidate.layout)
    if role == Role.DEPTHWISE and not alike:
        return result
    return InferenceResult(alike or (CandidateRole(role),), sanitize(origin.reason))


def _foreign_layout(layout: str) -> InputError:
    return InputError(
        Reason.LAYOUT_MISMATCH,
        f"it is a layer's weight, but its layout {sanitize(layout)} lacks the letters that presets use: O, I and "
        "W, HW or DHW. Spell it with those, or give it a rule with from and to.",
    )


class ModuleInference:
    def __init__(self, layers: Sequence[KnownLayer], names: Collection[str]) -> None:
        limits.TENSORS.check(len(layers))
        for layer in layers:
            limits.NAME_LENGTH.check(len(layer.name))
            if layer.role not in _ROLES or not 0 <= layer.groups < 2**31:
                raise InputError(
                    Reason.UNKNOWN_ROLE, f"the module's layer {sanitize(layer.name)} has no valid role and groups."
                )
        stored = {layer for layer, parameter in map(split_name, names) if parameter in PARAMETERS}
        known = {layer.name: layer for layer in layers}
        own, other = _prefixes(known.keys(), stored, {split_name(name)[0] for name in names})
        self._layers = {other + name[len(own) :]: layer for name, layer in known.items() if name.startswith(own)}

    def infer(self, name: str, shape: Shape) -> InferenceResult | None:
        """None for a tensor that is not the weight of a known layer."""
        layer_name, parameter = split_name(name)
        layer = self._layers.get(layer_name)
        if layer is None or parameter not in PARAMETERS:
            return None
        role, own_shape = _ROLES[layer.role], tuple(layer.shape)
        reason = f"its layer is of class {sanitize(layer.class_name)}"
        # Other sizes are no contradiction, since a shard or a larger vocabulary has them. Another order is.
        is_permuted = shape != own_shape and sorted(shape) == sorted(own_shape)
        if is_permuted or len(shape) not in RANKS.get(role, (len(shape),)):
            return unknown(shape, f"{reason}, whose weight has another shape{f', {own_shape}' if own_shape else ''}")
        if layer.groups > 1:
            reason += f" with {layer.groups} groups"
        return InferenceResult((CandidateRole(role, max(layer.groups, 1)),), reason)


def _prefixes(known: Collection[str], weighted: Collection[str], stored: Collection[str]) -> tuple[str, str]:
    """What to take off the module's names and what to put on, to make the source's. A wrapper adds a prefix."""
    counts = Counter({("", ""): sum(name in stored for name in known)})
    counts.update((prefix, "") for name in known for prefix, rest in _cuts(name) if rest in weighted)
    counts.update(("", prefix) for name in weighted for prefix, rest in _cuts(name) if rest in known)
    (best, most), *others = counts.most_common(2)
    if most and (best == ("", "") or not others or others[0][1] < most):
        return best
    raise InputError(
        Reason.MODULE_MISMATCH,
        f"the module does not fit the source: it has layers such as {sanitize(min(known))}, and the source "
        + (f"has layers such as {sanitize(min(weighted))}" if weighted else "has no tensor named weight")
        + ". Pass the module whose state_dict has the source's names.",
    )


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    parts = name.split(".", _MOST_PREFIX_PARTS)
    for count in range(1, len(parts)):
        yield ".".join(parts[:count]) + ".", ".".join(parts[count:])
