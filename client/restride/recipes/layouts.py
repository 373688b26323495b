"""Decides the layouts that a preset gives a model's tensors, from their roles."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from restride.errors import InputError, prefixed, sanitize
from restride.reasons import Reason
from restride.recipes.gates import Cell, gru_cells, target_gates
from restride.recipes.presets import (
    Lacking,
    blocking_of,
    effect,
    load_preset,
    remaining,
    transform_applied,
    transform_for,
)
from restride.recipes.quantized.layers import QUANTIZED, QuantizedLayer, quantized_layers, stray_scales
from restride.recipes.roles.candidates import CandidateRole, InferenceResult, Role, roles_of, unknown
from restride.recipes.roles.conventions import CONVENTIONS
from restride.recipes.roles.inference import RoleInference, weight_rank
from restride.recipes.roles.layers import MAGNITUDES, split_name
from restride.recipes.undecided import (
    Undecided,
    for_blocked,
    for_gates,
    for_quantized,
    for_roles,
    for_stray,
    refusal,
)
from restride.tensors import layout
from restride.tensors.inventory import Inventory, inventory_of
from restride.tensors.layout import shape_of
from restride.v1.evidence_pb2 import TensorOrigin
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Transform
from restride.v1.tensor_pb2 import NamedTensor

_Transforms = Mapping[CandidateRole, Transform | Lacking | None]
"""What the preset would do for each candidate, the likeliest first."""


@dataclass(frozen=True, slots=True)
class StatedRole:
    """A role that the user gave."""

    role: Role
    groups: int | None
    """None leaves a convolution's groups to the evidence."""
    reason: str
    """Where it was given, such as "rule 2 (*.up.weight)". Safe to print."""


@dataclass(frozen=True, slots=True)
class LayoutDecision:
    transform: Transform | None = None
    """None leaves the tensor as it is. Tensors may share one message, so copy it before you change it."""
    role: str = ""
    reason: str = ""
    groups: int = 0
    """Of a convolution that is known to have several."""


def decide_layouts(
    tensors: Sequence[NamedTensor], options: PackOptions, stated: Mapping[int, StatedRole], wanted: Collection[int]
) -> dict[int, LayoutDecision]:
    """A decision for each position in `stated` or `wanted`.

    `tensors` are all of the source's tensors under their original names, since each is evidence for the others.
    If the preset needs a role that the evidence leaves open, ROLE_UNDECIDED lists every such tensor.
    """
    if not options.recipe.preset:
        by_role = {role: LayoutDecision(None, role.role.value, role.reason) for role in set(stated.values())}
        return dict.fromkeys(wanted, LayoutDecision()) | {position: by_role[role] for position, role in stated.items()}
    return _Decider(inventory_of(tensors), options, stated).decide(sorted({*stated, *wanted}))


class _Decider:
    def __init__(self, tensors: Inventory, options: PackOptions, stated: Mapping[int, StatedRole]) -> None:
        self._preset = load_preset(options.recipe.preset)
        self._tensors = tensors
        self._stated = stated
        self._evidence = options.evidence
        self._has_graph = bool(options.graph.nodes)
        self._names = tensors.names
        origins, shapes = dict(options.evidence.origins), [tuple(tensor.shape) for tensor in tensors.descriptions]
        self._blockings = {
            named.name: blocking
            for named in (tensors if origins else ())
            if named.name in origins and (blocking := blocking_of(origins[named.name], named.tensor))
        }
        self._shapes = dict(zip(self._names, map(shapes.__getitem__, tensors.kinds), strict=True))
        for name, blocking in self._blockings.items():
            self._shapes[name] = shape_of(layout.parse(blocking.source_layout), blocking.sizes)
        self._layouts = {
            named.name: named.tensor.layout
            for named in (tensors if any(tensor.layout for tensor in tensors.descriptions) else ())
            if named.tensor.layout and (named.name not in origins or _is_weights_layout(origins[named.name], named))
        }
        self._inference = RoleInference(self._shapes, self._layouts, options, self._blockings)
        self._quantized = quantized_layers(tensors)
        self._decisions: dict[int, LayoutDecision] = {}
        self._undecided: dict[int, Undecided] = {}

    def decide(self, positions: Sequence[int]) -> dict[int, LayoutDecision]:
        gated = self._gated()
        followers, alike = [], dict[Hashable, LayoutDecision]()
        for position in positions:
            name, layer = self._names[position], self._quantized.get(position)
            likeness = None if layer or name in gated else self._inference.likeness(name)
            if decision := alike.get(key := (likeness, self._tensors.kinds[position], id(self._stated.get(position)))):
                self._decisions[position] = decision
                continue
            try:
                if done := self._already_done(position):
                    self._decisions[position] = done
                elif name in gated and position not in self._stated:
                    shape, cell = self._shapes[name], gated[name]
                    self._undecided[position] = for_gates(position, shape, cell, name in cell.biases, self._preset)
                elif position not in self._stated and self._inference.is_blocked(name):
                    self._undecided[position] = for_blocked(position, self._shapes[name])
                elif layer and position in layer.companions and position not in self._stated and not self._has_graph:
                    followers.append(position)
                else:
                    self._decide(position)
            except InputError as error:
                raise prefixed(name, error) from None
            if likeness is not None and position in self._decisions:
                alike[key] = self._decisions[position]
        for position in followers:
            self._follow(position, self._quantized[position])
        if not self._has_graph and any(tensor.dtype in QUANTIZED for tensor in self._tensors.descriptions):
            self._doubt_strays()
        if self._undecided:
            raise refusal([tensor for _, tensor in sorted(self._undecided.items())], self._names, self._preset.name)
        return self._decisions

    def _already_done(self, position: int) -> LayoutDecision | None:
        """For a tensor that is laid out for this preset. A rule can still say that a matrix is stored (in, out)."""
        name, stated = self._names[position], self._stated.get(position)
        origin = self._evidence.origins.get(name)
        if origin is None:
            is_done = self._evidence.stored_for == self._preset.name and name not in self._layouts
            if not is_done or (stated and stated.role == Role.DENSE_IO):
                return None
        elif origin.preset != self._preset.name:
            return None
        if stated or (origin and (origin.role or origin.by_rule)):
            role = stated.role.value if stated else sanitize(self._evidence.origins[name].role)
        elif position in self._quantized and self._quantized[position].is_packed:
            role = Role.OTHER.value
        else:
            role = " or ".join(dict.fromkeys(roles_of(self._inference.infer(name).candidates)))
        return LayoutDecision(
            None, role, f"it is laid out for {self._preset.name} already", origin.groups if origin else 0
        )

    def _gated(self) -> dict[str, Cell]:
        """The tensors whose gates the target keeps in another order, unless the user gave their weights a role."""
        gates = target_gates(self._preset)
        if not gates or self._has_graph:
            return {}
        stated = {self._names[position] for position in self._stated}
        return {
            name: cell
            for cell in gru_cells(self._shapes)
            if cell.gates != gates
            for name in cell.weights + (cell.biases if stated.isdisjoint(cell.weights) else [])
        }

    def _decide(self, position: int) -> None:
        name, stated = self._names[position], self._stated.get(position)
        layer = self._quantized.get(position)
        if layer and layer.weight != position:
            layer = None
        if stated:
            result = self._inference.with_role(name, stated.role, stated.groups, stated.reason)
        else:
            result = self._quantized_result(name) if layer and not self._has_graph else self._inference.infer(name)
        transforms = {candidate: self._transform(name, candidate) for candidate in result.candidates}
        is_settled = _is_settled(transforms)
        if layer and not stated and (obstacle := self._obstacle(layer, transforms, is_settled)):
            self._undecided[position] = for_quantized(position, self._shapes[name], obstacle)
        elif layer and not stated and layer.is_packed and not self._has_graph:
            self._decisions[position] = LayoutDecision(None, Role.OTHER.value, "the packed weight of a quantized layer")
        elif is_settled:
            self._decisions[position] = self._by_preset(name, result, transforms)
        else:
            self._undecided[position] = for_roles(position, self._shapes[name], result)

    def _quantized_result(self, name: str) -> InferenceResult:
        """A quantized matrix is some layer's weight, whatever its name."""
        result, shape = self._inference.infer(name), self._shapes[name]
        if (
            len(shape) == 2
            and result.candidates == (CandidateRole(Role.OTHER),)
            and not self._evidence.origins.get(name)
        ):
            return unknown(shape, "it is quantized, and its name does not tell the order of its axes")
        return result

    def _obstacle(self, layer: QuantizedLayer, transforms: _Transforms, is_settled: bool) -> str:
        """Why the preset cannot move this quantized layer as a whole, if it cannot."""
        if not any(transforms.values()) or (self._has_graph and is_settled):
            return ""
        if layer.is_packed:
            return "its elements may each pack several values"
        if any(companion.is_opaque for companion in layer.companions.values()):
            return "the shapes do not show how its scales follow it"
        has_grid = any(companion.is_grid for companion in layer.companions.values())
        if has_grid and not all(map(_is_permutation, transforms.values())):
            return "its scales cannot be split or blocked with it"
        return ""

    def _follow(self, position: int, layer: QuantizedLayer) -> None:
        """Gives a companion its weight's change."""
        shape, weight = self._shapes[self._names[position]], self._decisions.get(layer.weight)
        reason = f"it belongs to the quantized weight {sanitize(self._names[layer.weight])}"
        companion = layer.companions[position]
        if weight and weight.transform and companion.is_opaque:
            self._undecided[position] = for_quantized(
                position, shape, "the shapes do not show how it follows its weight"
            )
        elif weight is None or not companion.is_grid:  # The planner compares it with a weight that a rule changes.
            self._decisions[position] = LayoutDecision(None, Role.OTHER.value, reason)
        elif not _is_permutation(weight.transform):
            self._undecided[position] = for_quantized(position, shape, "it cannot be split or blocked as its weight is")
        else:
            self._decisions[position] = LayoutDecision(weight.transform, weight.role, reason)

    def _doubt_strays(self) -> None:
        """A tensor that is left as it is, with no rule to say so, may be a part of a weight that changes."""
        changed = (position for position, decision in self._decisions.items() if decision.transform)
        left = (
            position
            for position, decision in self._decisions.items()
            if decision.role == Role.OTHER and position not in self._stated
        )
        for position, weight in stray_scales(self._tensors, self._quantized, changed, left):
            shape, role = self._shapes[self._names[position]], self._decisions[weight].role
            self._undecided[position] = for_stray(position, shape, self._names[weight], role)

    def _transform(self, name: str, candidate: CandidateRole) -> Transform | Lacking | None:
        shape, source = self._shapes[name], self._inference.stored_for(name)
        wanted = transform_for(self._preset, candidate, len(shape))
        if name in self._blockings and candidate.role != Role.OTHER and not isinstance(wanted, Lacking):
            return remaining(self._blockings[name], wanted)
        if source not in CONVENTIONS or isinstance(wanted, Lacking):
            return wanted
        return remaining(transform_applied(load_preset(source), candidate, shape), wanted)

    def _by_preset(self, name: str, result: InferenceResult, transforms: _Transforms) -> LayoutDecision:
        reason, preset = result.reason, self._preset.name
        transform = transforms[result.candidates[0]]
        if isinstance(transform, Lacking):
            raise InputError(
                Reason.UNSUPPORTED_BY_PRESET,
                f"it is a {transform.layer} ({reason}), and the preset {preset} has no layer for that. "
                'Give it a rule with from and to, or with role = "other" to leave it alone.',
            )
        roles = dict.fromkeys(own.role for own, change in transforms.items() if not isinstance(change, Lacking))
        if len(roles) > 1:
            reason += f"; {preset} treats {' and '.join(roles)} alike"
        if transform and (source := self._inference.stored_for(name)):
            reason += f"; it was laid out for {sanitize(source)}"
        if transform and transform.sizes and split_name(name)[1] in MAGNITUDES and self._shapes[name][0] == 1:
            transform = Transform(  # One value serves all groups.
                source_layout=transform.source_layout,
                target_layout=transform.target_layout,
                sizes=dict.fromkeys(transform.sizes, 1),
                flip=transform.flip,
            )
        groups = {candidate.groups for candidate in result.candidates}
        known_groups = groups.pop() if len(groups) == 1 and groups != {1} else 0
        return LayoutDecision(transform, " or ".join(roles), reason, known_groups)


def _is_weights_layout(origin: TensorOrigin, named: NamedTensor) -> bool:
    """Whether an earlier rule left a tensor in a layout that says all: a weight's letters, with their sizes if blocked.

    A preset's layout does not: it may hide a flip, and the role is recorded beside it.
    """
    stated = layout.parse(named.tensor.layout)
    is_readable = weight_rank(stated.text) and not stated.has_merged_axes and (stated.is_plain or named.tensor.sizes)
    return bool(is_readable and not origin.role)


def _is_settled(transforms: _Transforms) -> bool:
    """Whether the preset would move the bytes in the same way, whichever candidate is the true one."""
    if len(transforms) == 1:
        return True
    if next(iter(transforms)) == CandidateRole(Role.CONV):
        # Groups that the target has no layer for cannot go unnoticed there, so a mere doubt about them stops nothing.
        transforms = {
            candidate: transform
            for candidate, transform in transforms.items()
            if candidate.role == Role.CONV_TRANSPOSE or candidate.groups == 1 or not isinstance(transform, Lacking)
        }
    return len({effect(change) if isinstance(change, Transform) else change for change in transforms.values()}) == 1


def _is_permutation(transform: Transform | Lacking | None) -> bool:
    return not isinstance(transform, Transform) or (transform.source_layout + transform.target_layout).isalpha()
