"""Tells dense layers of either order from embedding tables, without a graph."""

from collections import Counter
from collections.abc import Iterable

from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import InferenceResult, Role, by_name, either, single
from restride.recipes.roles.config import Config
from restride.recipes.roles.layers import Layer

_BY_KIND = {"dense": Role.DENSE, "embedding": Role.EMBEDDING, "norm": Role.OTHER}


class Matrices:
    def __init__(self, layers: Iterable[Layer], config: Config) -> None:
        self._config = config
        # For GPT-2's names and for all others: the orders that this model shows, each with a layer that shows it.
        self._orders: dict[bool, dict[Role, str]] = {True: {}, False: {}}
        self._inputs: Counter[int] = Counter()
        """How many layers read each number of channels."""
        for layer in layers:
            self._inputs.update(layer.weight[1:2] or layer.weight)
            if len(layer.weight) == 2 and (shown := order_by_shape(layer)):
                self._orders[layer.own_name in vocabulary.EITHER_ORDER].setdefault(shown.candidates[0].role, layer.name)

    def infer(self, layer: Layer) -> InferenceResult:
        if shown := order_by_shape(layer):
            return shown
        if known := self._config.family_role(layer.name):
            return known
        if layer.own_name in vocabulary.EITHER_ORDER:
            return self._like_its_namesakes(layer)
        result = self._by_name(layer)
        example = self._orders[False].get(Role.DENSE_IO)
        if example is not None and result.candidates[0].role == Role.DENSE:
            roles = (Role.DENSE_IO, *(candidate.role for candidate in result.candidates))
            return either(roles, f"no bias tells its order, and {example} is stored (in, out)")
        return result

    def _by_name(self, layer: Layer) -> InferenceResult:
        if layer.bias_length == layer.weight[0]:
            return single(Role.DENSE, "a square matrix with a bias, in the usual order")
        if "bias" in layer.parameters:
            return either((Role.OTHER, Role.DENSE, Role.DENSE_IO), "its bias fits neither of its axes")
        if layer.own_name in vocabulary.EXACT:
            exact = vocabulary.EXACT[layer.own_name]
            return either(exact, f"its name is {layer.own_name}") if exact[1:] else by_name(exact[0], layer.own_name)
        own, path = vocabulary.kinds("module", layer.own_name), vocabulary.kinds("path", layer.name)
        kind = next((kind for kind in reversed(own) if kind in _BY_KIND or kind == "unclear"), None)
        if kind == "unclear":
            return either((Role.EMBEDDING, Role.DENSE), f"both tables and dense layers are named {own[kind]}")
        if kind == "dense" and "embedding" in own and own.get("vague") == own[kind]:
            return either((Role.EMBEDDING, Role.DENSE), f"its name has both {own['embedding']} and {own[kind]}")
        if kind == "embedding" and "subject" not in own and self._may_project(layer):
            return either((Role.DENSE, Role.EMBEDDING), f"its name has {own[kind]}, but it is shaped as a projection")
        if kind:
            return by_name(_BY_KIND[kind], own[kind])
        if "positional" not in path and (word := own.get("attending") or path.get("block")):
            return by_name(Role.DENSE, word)
        if _is_chained(layer):
            return single(Role.DENSE, "its axes chain with those of the layer beside it")
        rows, columns = layer.weight
        later = layer.later
        if (
            not layer.own_name
            and not layer.earlier
            and later
            and later.bias_length
            and rows != columns == later.weight[1]
        ):
            return single(Role.EMBEDDING, "it begins a series whose next layer reads one of its rows")
        is_tall = "subject" in own or (rows > columns and self._inputs[columns] > 1 > self._inputs[rows])
        roles = (Role.EMBEDDING, Role.DENSE) if is_tall else (Role.DENSE, Role.EMBEDDING)
        return either((*roles, Role.DENSE_IO), "it has no bias, and its name is not a known one")

    def _may_project(self, layer: Layer) -> bool:
        """A table's rows are as long as what other layers read. A projection has that many rows instead."""
        rows, columns = layer.weight
        if len(vocabulary.words(layer.own_name)) == 1:
            return False
        return _is_chained(layer) or self._inputs[rows] > self._inputs[columns]

    def _like_its_namesakes(self, layer: Layer) -> InferenceResult:
        orders = self._orders[True]
        if len(orders) != 1:
            reason = f"{layer.own_name} is stored (in, out) in GPT-2 and (out, in) in other models"
            return either((Role.DENSE_IO, Role.DENSE), reason)
        ((role, example),) = orders.items()
        return single(role, f"stored in the same order as {example}")


def order_by_shape(layer: Layer) -> InferenceResult | None:
    rows, columns = layer.weight
    if rows == columns:
        return None
    if layer.bias_length == rows:
        return single(Role.DENSE, "its bias is as long as its first axis")
    if layer.bias_length == columns:
        return single(Role.DENSE_IO, "its bias is as long as its second axis")
    if layer.own_name in vocabulary.WIDENING:
        role = Role.DENSE if rows > columns else Role.DENSE_IO
        return by_name(role, f"{layer.own_name}, which widens, so its longer axis is the output")
    return None


def _is_chained(layer: Layer) -> bool:
    """Whether it feeds the next numbered layer, or is fed by the last, as only a dense layer would."""
    rows, columns = layer.weight
    if not layer.is_numbered:
        return False
    earlier, later = layer.earlier, layer.later
    if later and later.weight[1:] == (rows,) and rows != columns:
        return True
    return earlier is not None and earlier.weight != layer.weight and earlier.weight[0] == columns
