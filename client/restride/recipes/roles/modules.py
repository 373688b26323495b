"""Finds roles from the classes of a model's layers, as the client read them from its torch.nn.Module."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes.roles.candidates import RANKS, CandidateRole, InferenceResult, Role, Shape, unknown
from restride.recipes.roles.layers import MAGNITUDES, WEIGHTS, split_name
from restride.v1.evidence_pb2 import KnownLayer

_PARAMETERS = {*WEIGHTS, *MAGNITUDES, "weight_mask"}
_ROLES = {role.value: role for role in Role}
_MOST_PREFIX_PARTS = 3


class ModuleInference:
    def __init__(self, layers: Sequence[KnownLayer], names: Collection[str]) -> None:
        limits.TENSORS.check(len(layers))
        for layer in layers:
            limits.NAME_LENGTH.check(len(layer.name))
            if layer.role not in _ROLES or not 0 <= layer.groups < 2**31:
                raise InputError(
                    Reason.UNKNOWN_ROLE, f"the module's layer {sanitize(layer.name)} has no valid role and groups."
                )
        stored = {layer for layer, parameter in map(split_name, names) if parameter in _PARAMETERS}
        known = {layer.name: layer for layer in layers}
        own, other = _prefixes(known.keys(), stored, {split_name(name)[0] for name in names})
        self._layers = {other + name[len(own) :]: layer for name, layer in known.items() if name.startswith(own)}

    def infer(self, name: str, shape: Shape) -> InferenceResult | None:
        """None for a tensor that is not the weight of a known layer."""
        layer_name, parameter = split_name(name)
        layer = self._layers.get(layer_name)
        if layer is None or parameter not in _PARAMETERS:
            return None
        role, own_shape = _ROLES[layer.role], tuple(layer.shape)
        reason = f"its layer is of class {sanitize(layer.class_name)}"
        # Other sizes are no contradiction, since a shard or a larger vocabulary has them. Another order is.
        is_permuted = shape != own_shape and sorted(shape) == sorted(own_shape)
        if is_permuted or len(shape) not in RANKS.get(role, (len(shape),)):
            return unknown(shape, f"{reason}, whose weight has another shape{f', {own_shape}' if own_shape else ''}")
        groups = max(layer.groups, 1)
        return InferenceResult((CandidateRole(role, groups),), reason + f" with {groups} groups" * (groups > 1))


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
