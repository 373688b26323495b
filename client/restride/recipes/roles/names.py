"""Finds roles from names, sibling tensors and config.json, for a model that has no graph.

Such a name promises no order of the axes, so only shapes can show one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property

from restride.recipes.patterns import skeleton_of
from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import InferenceResult, Role, by_name, either, roles_of, single, unknown
from restride.recipes.roles.config import ConfigFacts
from restride.recipes.roles.convolutions import Convolutions
from restride.recipes.roles.groups import Groups
from restride.recipes.roles.layers import PARAMETERS, Layer, gather_layers, link_layers, split_name
from restride.tensors.spec import Shape

_TORCH_MATRICES = re.compile(r"(in|q|k|v)_proj_weight|weight_(ih|hh|hr)(_l\d+)?(_reverse)?")
"""The matrices of MultiheadAttention and of the recurrent layers, which PyTorch applies as Linear does."""
_PARAMETER = re.compile(
    r"(?<![a-z])(?:(?P<weight>w|weights?|convolutions?|filters?)|(?P<bias>b|bias|biases))(?![a-z])", re.IGNORECASE
)
_SEPARATORS = re.compile(r"[./]+")
_USUAL_WINDOW = 7
_BY_KIND = {"dense": Role.DENSE, "embedding": Role.EMBEDDING, "norm": Role.OTHER}


class NameInference:
    def __init__(
        self, shapes: Mapping[str, Shape], config: ConfigFacts, *, shows_transposed: bool, has_module: bool
    ) -> None:
        self._has_module = has_module
        self._shapes = shapes
        self._layers = gather_layers(shapes)
        self._config = config
        self._shows_transposed = shows_transposed
        self._matrices = Matrices(self._layers.values(), config)
        self._is_pytorch = any(layer.weight for layer in self._layers.values())

    def infer(self, name: str, shape: Shape) -> InferenceResult:
        """For a tensor of 2 to 5 axes."""
        layer_name, parameter = split_name(name)
        layer = self._layers[layer_name]
        if parameter in PARAMETERS and len(shape) == len(layer.weight):
            return self._weight(layer)
        if len(shape) == 2 and _TORCH_MATRICES.fullmatch(parameter):
            return by_name(Role.DENSE, "that it is a matrix of PyTorch's attention or recurrent layers")
        words = vocabulary.kinds("parameter", parameter)
        if ("quantized" in words and "other" not in words) or (layer.weight and parameter.startswith("weight_scale")):
            return unknown(shape, "it is part of a quantized layer")
        if vocabulary.EXACT.get(parameter) == (Role.OTHER,) or list(words)[-1:] == ["other"]:
            return by_name(Role.OTHER, words["other"])
        is_bare = (layer_name or self._has_module) and "suspect" not in words
        if self._is_pytorch and (self._config.given or is_bare):
            return by_name(Role.OTHER, "that it is no layer's weight, which PyTorch would call 'weight'")
        return self._spellings.infer(name, shape)

    def likeness(self, name: str) -> Hashable | None:
        """Equal for matrices of one shape that `infer` treats alike. None if one's neighbours may count."""
        layer_name, parameter = split_name(name)
        layer = self._layers[layer_name]
        if parameter != "weight" or _has_neighbours(layer) or name in self._layers:
            return None
        family_role = self._config.family_role(layer_name) if self._config.families else None
        return skeleton_of(layer_name), layer.own_name, layer.weight, layer.parameters.get("bias"), family_role

    @cached_property
    def _linked(self) -> Collection[Layer]:
        link_layers(self._layers.values())
        return self._layers.values()

    @cached_property
    def _convolutions(self) -> Convolutions:
        return Convolutions(self._linked, self._config, self._shows_transposed)

    @cached_property
    def _groups(self) -> Groups:
        return Groups(self._linked, self._config, self._shows_transposed)

    def _matrix(self, layer: Layer) -> InferenceResult:
        if _has_neighbours(layer):
            _ = self._linked
        return self._matrices.infer(layer)

    @cached_property
    def _spellings(self) -> "Spellings":
        return Spellings(self._shapes, self._config)

    def _weight(self, layer: Layer) -> InferenceResult:
        if f"{layer.name}.weight" in self._layers:
            return unknown(layer.weight, "its weight has parts of its own, as a quantized one has")
        if 0 in layer.weight:
            return self._empty(layer)
        if layer.parameters.get("bias") == layer.weight:
            return single(Role.OTHER, "its bias has the same shape, as in a layer norm")
        if len(layer.weight) == 2:
            return self._matrix(layer)
        return self._groups.refine(layer, self._convolutions.infer(layer))

    def _empty(self, layer: Layer) -> InferenceResult:
        if len(layer.weight) == 2:
            return self._matrix(layer)
        if "convolution" in vocabulary.kinds("module", layer.own_name):
            return by_name(Role.CONV, "that it is a convolution")
        return either((Role.OTHER, Role.CONV), "it is empty, and its name is not a known one")


class Spellings:
    def __init__(self, shapes: Mapping[str, Shape], config: ConfigFacts) -> None:
        claims = defaultdict(list)
        for name in shapes:
            if respelled := _in_pytorchs_spelling(name):
                claims[respelled].append(name)
        unique = {names[0]: respelled for respelled, names in claims.items() if len(names) == 1}
        layers = gather_layers({respelled: shapes[name] for name, respelled in unique.items()})
        link_layers(layers.values())
        self._layers = {
            name: layers[respelled.removesuffix("weight").removesuffix(".")]
            for name, respelled in unique.items()
            if respelled.endswith("weight")
        }
        self._convolutions = Convolutions(layers.values(), config)
        self._groups = Groups(layers.values(), config)
        self._orders: dict[Role, str] = {}
        """The orders that this model's matrices show, each with one that shows it."""
        for name, layer in self._layers.items():
            if len(layer.weight) == 2 and (shown := order_by_shape(layer)):
                self._orders.setdefault(shown.candidates[0].role, name)

    def infer(self, name: str, shape: Shape) -> InferenceResult:
        layer = self._layers.get(name)
        if layer is None and len(shape) > 2 and shape.count(1) >= len(shape) - 1:
            return single(Role.OTHER, "a vector that is shaped to broadcast")
        if layer is None or 0 in shape:
            return unknown(shape, "its name is not that of a layer's weight")
        if len(shape) == 2:
            return self._matrix(layer)
        if _may_begin_with_window(layer):
            roles = (Role.OTHER, Role.CONV, Role.CONV_TRANSPOSE)
            return either(roles, "its window may come first, as in TensorFlow. If so, give from and to")
        return self._groups.refine(layer, self._convolutions.infer(layer))

    def _matrix(self, layer: Layer) -> InferenceResult:
        if shown := order_by_shape(layer):
            return shown
        if layer.bias_length == layer.weight[0] and len(self._orders) == 1:
            ((role, example),) = self._orders.items()
            return single(role, f"stored in the same order as {example}")
        own = vocabulary.kinds("module", layer.own_name)
        if not layer.bias_length and list(own)[-1:] == ["embedding"]:
            return by_name(Role.EMBEDDING, own["embedding"])
        return unknown(layer.weight, "neither its name nor a bias tells the order of its axes")


def _in_pytorchs_spelling(name: str) -> str | None:
    """conv1.weight for conv1_w, conv1/W:0, w_conv1 or a bare conv1, and 2.bias for b2."""
    path, _, last = _SEPARATORS.sub(".", name.removesuffix(":0")).rpartition(".")
    if words := list(_PARAMETER.finditer(last)):
        word = words[-1]
        last, parameter = (last[: word.start()] + last[word.end() :]).strip("_"), word.lastgroup
    elif any(word.startswith(("conv", "deconv")) for word in vocabulary.words(last)[-1:]):
        parameter = "weight"
    else:
        return None
    return ".".join(filter(None, (path, last, parameter))) if "parametrizations" not in name else None


def _may_begin_with_window(layer: Layer) -> bool:
    *leading, inputs, outputs = shape = layer.weight
    if layer.bias_length == outputs and outputs not in shape[:2]:
        return True
    if len(leading) > 1 and len(set(leading)) == 1 and inputs != outputs:
        return True
    return max(shape[2:]) > max(_USUAL_WINDOW, *leading)


class Matrices:
    def __init__(self, layers: Collection[Layer], config: ConfigFacts) -> None:
        self._config = config
        # For GPT-2's names and for all others: the orders that this model shows, each with a layer that shows it.
        self._orders: dict[bool, dict[Role, str]] = {True: {}, False: {}}
        self._inputs = Counter([layer.weight[:2][-1] for layer in layers if layer.weight])
        """How many layers read each number of channels."""
        matrices = [layer for layer in layers if len(layer.weight) == 2]
        firsts: dict[Hashable, Layer] = {}
        for layer in matrices:
            firsts.setdefault((layer.own_name, layer.weight, layer.parameters.get("bias")), layer)
        for layer in firsts.values():
            if shown := order_by_shape(layer):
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
            roles = (Role.DENSE_IO, *roles_of(result.candidates))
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
        later, is_first = layer.later, not (layer.own_name or layer.earlier)
        if is_first and later and later.bias_length and rows != columns and later.weight[1] == columns:
            return single(Role.EMBEDDING, "it begins a series whose next layer reads one of its rows")
        is_tall = "subject" in own or (rows > columns and self._inputs[columns] > 1 and not self._inputs[rows])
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


def _has_neighbours(layer: Layer) -> bool:
    """Whether the role of a matrix may depend on the layers before and after it."""
    return not layer.own_name or (layer.name[-1].isdigit() and layer.is_numbered)


def _is_chained(layer: Layer) -> bool:
    """Whether it feeds the next numbered layer, or is fed by the last, as only a dense layer would."""
    rows, columns = layer.weight
    if not layer.is_numbered:
        return False
    earlier, later = layer.earlier, layer.later
    if later and later.weight[1:] == (rows,) and rows != columns:
        return True
    return earlier is not None and earlier.weight != layer.weight and earlier.weight[0] == columns
