"""Tells ordinary convolutions from transposed ones, and both from other tensors of their rank, without a graph."""

from collections.abc import Collection

from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import InferenceResult, Role, by_name, either, roles_of, single
from restride.recipes.roles.config import ConfigFacts
from restride.recipes.roles.layers import Layer
from restride.tensors.spec import Shape

_BOTH = (Role.CONV, Role.CONV_TRANSPOSE)
_RISING = ("enlarging", "decoding")
_USUAL_WINDOW = 16
_WIDEST_WINDOW = 64
"""A longer axis is taken for a window only if a bias or the name shows a convolution."""
_MOST_IMAGE_CHANNELS = 4


class Convolutions:
    def __init__(self, layers: Collection[Layer], config: ConfigFacts, shows_transposed: bool = True) -> None:
        """`shows_transposed` is false where both kinds are stored with their outputs first, as in MLX."""
        self._config = config
        self._shows_transposed = shows_transposed
        self._widths = {layer.weight[0] for layer in layers if layer.weight}
        self._transposed: dict[tuple[str, Shape], str] = {}
        """For each family of namesakes, one that its shapes show to be transposed."""
        self._before_widening: dict[Layer, bool] = {}
        """Runs of layers that keep their channels before a convolution that widens, and whether the window is that of
        the convolutions at both ends."""
        self._suspects: dict[tuple[str, Shape, bool], str] = {}
        """For each kind of layer with an even window, one whose place suggests that it is transposed."""
        for layer in layers:
            if layer.has_even_window:
                path = vocabulary.kinds("path", layer.name)
                if _trend(path) in _RISING or _transposed_parent(layer):
                    self._suspects.setdefault(_twins(layer, path), layer.name)
            if not shows_transposed:
                continue
            if _shown(layer) == Role.CONV_TRANSPOSE:
                self._transposed.setdefault(_namesakes(layer), layer.name)
            elif _shown(layer) == Role.CONV and layer.weight[0] > layer.weight[1]:
                self._before_widening.update(_run_before(layer))

    def infer(self, layer: Layer) -> InferenceResult:
        """The result for a weight of 3 to 5 axes, groups aside: a depthwise convolution is a CONV here."""
        first, second, *window = layer.weight
        own, path = vocabulary.kinds("module", layer.own_name), vocabulary.kinds("path", layer.name)
        outputs, witness = layer.outputs
        # A transposed convolution has `second` outputs in each group, and its groups divide `first`.
        may_be_transposed = not outputs or (outputs % second == 0 and first % (outputs // second) == 0)
        may_be_transposed |= not self._shows_transposed
        if outputs not in (0, first):
            if may_be_transposed and self._shows_transposed:
                return single(Role.CONV_TRANSPOSE, f"{witness} fits its second axis, not its first")
            return either((Role.OTHER, *_BOTH), f"{witness} fits neither of its first two axes")
        by_outputs = single(Role.CONV, f"{witness} is as long as its first axis")
        if not may_be_transposed:
            return by_outputs
        if known := self._config.family_role(layer.name) or _by_own_name(layer, own, path):
            return known
        if not outputs and max(window) > _WIDEST_WINDOW and "conv" not in layer.own_name.lower():
            if "experts" in path and len(window) == 1:
                return by_name(Role.OTHER, f"{path['experts']}, so it has one matrix for each expert")
            return either((Role.OTHER, *_BOTH), "it has no bias, and its last axes are long for a window")
        if self._shows_transposed:
            if not outputs and (chained := _by_chain(layer) or _by_norm(layer, path)):
                return chained
            if doubt := _depthwise_upsampler(layer, own, path):
                return doubt
            if outputs and first != second and not (layer.has_even_window and "enlarging" in path):
                # Only a transposed convolution with groups would have this bias too, and most of those are depthwise.
                is_open = second == 1 and not layer.is_pointwise
                return by_name(Role.CONV, f"nothing of upsampling, and {by_outputs.reason}") if is_open else by_outputs
        return self._doubted(layer, own, path, self._by_name(layer, own, path))

    def _by_name(self, layer: Layer, own: dict[str, str], path: dict[str, str]) -> InferenceResult:
        if layer.is_pointwise and (own or layer.bias_length or len(layer.weight) > 3):
            return single(Role.CONV, "its window is a single point")
        trend, is_even = _trend(path), layer.has_even_window
        if is_even and (word := _transposed_parent(layer)):
            return by_name(Role.CONV_TRANSPOSE, f"{word}, and its window is even")
        if is_even and trend == "enlarging":
            return by_name(Role.CONV_TRANSPOSE, f"{path[trend]}, and its window is even")
        if is_even and trend == "decoding":
            if _is_beside_alike(layer, Role.CONV_TRANSPOSE):
                return single(Role.CONV_TRANSPOSE, "it has the even window of the transposed convolution beside it")
            reason = f"an even window under {path[trend]} may be a transposed convolution's"
            return either((*_BOTH[::-1], *_or_no_convolution(layer, own, path)), reason)
        if "upsampling" in own:
            return either(_BOTH, "both kinds of convolution are used to upsample, and no bias tells which this is")
        if word := own.get("convolution") or own.get("depthwise") or own.get("grouped") or path.get("reducing"):
            return by_name(Role.CONV, word)
        if "encoding" in path and not trend and not is_even:
            return by_name(Role.CONV, f"{path['encoding']}, and its window is odd")
        if not self._shows_transposed:
            if 1 < layer.weight[1] <= _MOST_IMAGE_CHANNELS < layer.weight[0] and not (trend or is_even):
                return by_name(Role.CONV, "nothing of upsampling, and it widens the few channels of an image")
            reason = "its framework stores both kinds of convolution alike, and its name is not a known one"
            return either((*_BOTH, *_or_no_convolution(layer, own, path)), reason)
        if self._before_widening.get(layer) and trend != "enlarging":
            return single(Role.CONV, "it lies between two convolutions with its window, and the second one widens")
        if layer in self._before_widening and not (trend or self._transposed):
            return single(Role.CONV, "it leads to a convolution that widens, and no shape shows a transposed one")
        if layer.outputs[0]:
            return either(_BOTH, f"{layer.outputs[1]} fits both of its first two axes, and its name is not a known one")
        return either(
            (*_BOTH, *_or_no_convolution(layer, own, path)), "it has no bias, and its name is not a known one"
        )

    def _doubted(
        self, layer: Layer, own: dict[str, str], path: dict[str, str], result: InferenceResult
    ) -> InferenceResult:
        """Many models call both kinds conv, so that word counts for nothing against a sign of the other kind."""
        if roles_of(result.candidates) != [Role.CONV] or layer.is_pointwise:
            return result
        first, second = layer.weight[:2]
        if namesake := self._transposed.get(_namesakes(layer)):
            return either(_BOTH[::-1], f"its shapes do not tell, and {namesake} is a transposed convolution")
        if (twin := self._suspects.get(_twins(layer, path))) and not path.keys() & {"reducing", "input"}:
            return either(_BOTH, f"its shapes do not tell, and it has the even window of {twin}")
        if _trend(path) in _RISING and all(other and other.is_pointwise for other in (layer.earlier, layer.later)):
            return either(_BOTH, f"the middle of a bottleneck under {path[_trend(path)]} may be of either kind")
        if word := _transposed_parent(layer):
            return either(_BOTH[::-1], f"its shapes do not tell, and it is under {word}")
        if not self._shows_transposed:
            if "enlarging" in path and first < second:
                return either(_BOTH, f"a layer that narrows under {path['enlarging']} may be of either kind")
            return result
        is_unfed = second <= _MOST_IMAGE_CHANNELS or second not in self._widths
        if "last" in own and not layer.outputs[0] and first != second and is_unfed and "depthwise" not in own:
            return either(_BOTH[::-1], f"its name has {own['last']}, so its {second} channels may be its outputs")
        return result


def _by_own_name(layer: Layer, own: dict[str, str], path: dict[str, str]) -> InferenceResult | None:
    if "transposed" in own:
        return by_name(Role.CONV_TRANSPOSE, own["transposed"])
    if "convolution" not in own or "t" not in vocabulary.words(layer.own_name):
        return None
    if "convT" in layer.own_name or "ConvT" in layer.own_name:
        return by_name(Role.CONV_TRANSPOSE, "convT")
    if layer.has_even_window and _trend(path) in _RISING:
        return by_name(Role.CONV_TRANSPOSE, f"t and {path[_trend(path)]}, and its window is even")
    return either(_BOTH[::-1] if layer.has_even_window else _BOTH, "the t in its name may mean transposed or time")


def _depthwise_upsampler(layer: Layer, own: dict[str, str], path: dict[str, str]) -> InferenceResult | None:
    """A depthwise layer has the same shapes whichever kind it is, so its bias is no evidence."""
    if layer.weight[1] != 1 or layer.weight[0] < 2 or layer.is_pointwise:
        return None
    place = path.get("enlarging") or _transposed_parent(layer)
    if layer.has_even_window:
        if "upsampling" in own or (_trend(path) == "enlarging" and "convolution" not in own):
            return None
        place = place or (path["decoding"] if _trend(path) == "decoding" else None)
    elif "depthwise" in path and "upsampling" not in own:
        return None
    return either(_BOTH, f"a depthwise layer under {place} may be of either kind") if place else None


def _or_no_convolution(layer: Layer, own: dict[str, str], path: dict[str, str]) -> tuple[Role, ...]:
    is_window = max(layer.weight[2:]) <= _USUAL_WINDOW and "experts" not in path and "norm" not in own
    return () if is_window or layer.outputs[0] or "convolution" in own else (Role.OTHER,)


def _by_chain(layer: Layer) -> InferenceResult | None:
    """In a series such as conv1, conv2, one layer's outputs are the next one's inputs."""
    roles = set()
    for earlier, later in ((layer.earlier, layer), (layer, layer.later)):
        if earlier and later and len(earlier.weight) == len(later.weight) and layer.weight[0] != layer.weight[1]:
            if earlier.weight[0] == later.weight[1]:
                roles.add(Role.CONV)
            if earlier.weight[1] == later.weight[0]:
                roles.add(Role.CONV_TRANSPOSE)
    if len(roles) != 1:
        return None
    (role,) = roles
    is_confirmed = layer.is_numbered and _is_beside_alike(layer, role)
    if is_confirmed or (role == Role.CONV and not layer.own_name):
        return single(role, "its channels chain with those of the layer beside it")
    if role == Role.CONV_TRANSPOSE and layer.has_even_window:
        return either(_BOTH[::-1], "it has no bias, and its channels chain as a transposed convolution's do")
    return None


def _by_norm(layer: Layer, path: dict[str, str]) -> InferenceResult | None:
    """The norm that is named with a layer may still come before it, so alone it proves no transposed convolution."""
    first, second = layer.weight[:2]
    if first == second or second == 1 or layer.norm_beside != second or layer.is_pointwise:
        return None
    if layer.has_even_window and _trend(path) in _RISING:
        return single(Role.CONV_TRANSPOSE, "the norm beside it fits its second axis, and its window is even")
    return either(_BOTH[::-1], "the norm beside it fits its second axis, and this model's norms follow their layers")


def _shown(layer: Layer) -> Role | None:
    """The kind of convolution that a layer's outputs show, whatever its name."""
    outputs = layer.outputs[0] or layer.norm_beside
    if len(layer.weight) < 3 or layer.weight[0] == layer.weight[1]:
        return None
    return {layer.weight[0]: Role.CONV, layer.weight[1]: Role.CONV_TRANSPOSE}.get(outputs)


def _is_alike(layer: Layer, other: Layer | None, role: Role) -> bool:
    return other is not None and other.weight[2:] == layer.weight[2:] and _shown(other) == role


def _is_beside_alike(layer: Layer, role: Role) -> bool:
    return _is_alike(layer, layer.earlier, role) or _is_alike(layer, layer.later, role)


def _run_before(layer: Layer) -> dict[Layer, bool]:
    run, earlier = [], layer.earlier
    while earlier and earlier.weight[:2] == (layer.weight[1],) * 2:
        run.append(earlier)
        earlier = earlier.earlier
    one_window = _is_alike(layer, earlier, Role.CONV) and all(member.weight[2:] == layer.weight[2:] for member in run)
    return dict.fromkeys(run, one_window)


def _namesakes(layer: Layer) -> tuple[str, Shape]:
    return vocabulary.without_numbers(layer.name), layer.weight[2:]


def _twins(layer: Layer, path: dict[str, str]) -> tuple[str, Shape, bool]:
    return vocabulary.without_numbers(layer.own_name), layer.weight[2:], "contracting" in path


def _transposed_parent(layer: Layer) -> str | None:
    return vocabulary.kinds("module", layer.parent_name).get("transposed")


def _trend(path: dict[str, str]) -> str:
    return next((kind for kind in reversed(path) if kind in ("reducing", "enlarging", "decoding")), "")
