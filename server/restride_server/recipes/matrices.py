"""Tells dense layers of either order from embedding tables, without a graph."""

from collections.abc import Iterable

from restride_server.recipes import vocabulary
from restride_server.recipes.checkpoint import Layer
from restride_server.recipes.config import Config
from restride_server.recipes.roles import Finding, Role, either, found

_BY_KIND = {"dense": Role.DENSE, "embedding": Role.EMBEDDING, "norm": Role.OTHER}


class Matrices:
    def __init__(self, layers: Iterable[Layer], config: Config) -> None:
        self._config = config
        # For GPT-2's names and for all others: the orders that this model shows, each with a layer that shows it.
        self._orders: dict[bool, dict[Role, str]] = {True: {}, False: {}}
        for layer in layers:
            if len(layer.weight) == 2 and (shown := _order_by_shape(layer)):
                self._orders[layer.own_name in vocabulary.EITHER_ORDER].setdefault(shown.readings[0].role, layer.name)

    def find(self, layer: Layer) -> Finding:
        if shown := _order_by_shape(layer):
            return shown
        if known := self._config.family_role(layer.name):
            return found(known[0], f"config.json names the family {known[1]}")
        if layer.own_name in vocabulary.EITHER_ORDER:
            return self._like_its_namesakes(layer)
        finding = _by_name(layer)
        example = self._orders[False].get(Role.DENSE_IO)
        if example is not None and finding.readings[0].role == Role.DENSE:
            roles = (Role.DENSE_IO, *(reading.role for reading in finding.readings))
            return either(roles, f"no bias tells its order, and {example} is stored (in, out)")
        return finding

    def _like_its_namesakes(self, layer: Layer) -> Finding:
        orders = self._orders[True]
        if len(orders) != 1:
            reason = f"{layer.own_name} is stored (in, out) in GPT-2 and (out, in) in other models"
            return either((Role.DENSE_IO, Role.DENSE), reason)
        ((role, example),) = orders.items()
        return found(role, f"stored in the same order as {example}")


def _order_by_shape(layer: Layer) -> Finding | None:
    rows, columns = layer.weight
    if rows == columns:
        return None
    if layer.bias_length == rows:
        return found(Role.DENSE, "its bias is as long as its first axis")
    if layer.bias_length == columns:
        return found(Role.DENSE_IO, "its bias is as long as its second axis")
    if layer.own_name in vocabulary.WIDENING:
        role = Role.DENSE if rows > columns else Role.DENSE_IO
        return found(role, f"{layer.own_name} widens, so its longer axis is the output")
    return None


def _by_name(layer: Layer) -> Finding:
    if layer.bias_length == layer.weight[0]:
        return found(Role.DENSE, "a square matrix with a bias, in PyTorch's order")
    if "bias" in layer.parameters:
        return either((Role.OTHER, Role.DENSE, Role.DENSE_IO), "its bias fits neither of its axes")
    words = vocabulary.kinds("module", layer.own_name)
    for kind in reversed(words):
        if kind in _BY_KIND:
            return found(_BY_KIND[kind], f"its name says {words[kind]}")
    if _is_chained(layer):
        return found(Role.DENSE, "its axes chain with those of the layer beside it")
    return either((Role.DENSE, Role.EMBEDDING, Role.DENSE_IO), "it has no bias, and its name is not a known one")


def _is_chained(layer: Layer) -> bool:
    """Whether it feeds the next numbered layer, or is fed by the last, as only a dense layer would."""
    rows, columns = layer.weight
    if not layer.is_numbered:
        return False
    earlier, later = layer.neighbour(later=False), layer.neighbour(later=True)
    if later and later.weight[1:] == (rows,) and rows != columns:
        return True
    return earlier is not None and earlier.weight != layer.weight and earlier.weight[0] == columns
