"""Tells ordinary convolutions from transposed ones, and both from other tensors of their rank, without a graph."""

from restride_server.recipes import vocabulary
from restride_server.recipes.checkpoint import Layer
from restride_server.recipes.config import Config
from restride_server.recipes.roles import Finding, Role, either, found

_BOTH = (Role.CONV, Role.CONV_TRANSPOSE)
_WIDEST_WINDOW = 64
"""A longer axis is taken for a window only if a bias or the name shows a convolution."""


def find_kernel(layer: Layer, config: Config) -> Finding:
    """The finding for a weight of 3 to 5 axes, groups aside: a depthwise convolution is a CONV here."""
    first, second, *window = layer.weight
    own, path = vocabulary.kinds("module", layer.own_name), vocabulary.kinds("path", layer.name)
    outputs, witness = layer.outputs
    # A transposed convolution has `second` outputs in each group, and its groups divide `first`.
    may_be_transposed = not outputs or (outputs % second == 0 and first % (outputs // second) == 0)
    if outputs not in (0, first):
        if may_be_transposed:
            return found(Role.CONV_TRANSPOSE, f"{witness} fits its second axis, not its first")
        return either((Role.OTHER, *_BOTH), f"{witness} fits neither of its first two axes")
    by_outputs = found(Role.CONV, f"{witness} is as long as its first axis")
    if not may_be_transposed:
        return by_outputs
    if known := config.family_role(layer.name):
        return known
    is_even = any(size % 2 == 0 for size in window)
    if "transposed" in own:
        return found(Role.CONV_TRANSPOSE, f"its name says {own['transposed']}")
    if "convolution" in own and "t" in vocabulary.words(layer.own_name):
        return either(_BOTH[::-1] if is_even else _BOTH, "the t in its name may stand for transposed or for time")
    if not outputs and max(window) > _WIDEST_WINDOW and "conv" not in layer.own_name.lower():
        if "experts" in path and len(window) == 1:
            return found(Role.OTHER, "one matrix for each expert")
        return either((Role.OTHER, *_BOTH), "it has no bias, and its last axes are long for a window")
    if not outputs and (chained := _by_chain(layer)):
        return chained
    if outputs and first != second and not (is_even and "enlarging" in path):
        return by_outputs
    return _by_name(layer, own, path, is_even)


def _by_chain(layer: Layer) -> Finding | None:
    """In a series such as conv1, conv2, one layer's outputs are the next one's inputs."""
    roles = set()
    for earlier, later in ((layer.earlier, layer), (layer, layer.later)):
        if earlier and later and len(earlier.weight) == len(later.weight) and layer.weight[0] != layer.weight[1]:
            if earlier.weight[0] == later.weight[1]:
                roles.add(Role.CONV)
            if earlier.weight[1] == later.weight[0]:
                roles.add(Role.CONV_TRANSPOSE)
    if roles == {Role.CONV} and not layer.own_name:
        return found(Role.CONV, "its channels chain with those of the layer beside it")
    if roles == {Role.CONV_TRANSPOSE} and layer.weight[-1] % 2 == 0:
        return either(_BOTH[::-1], "it has no bias, and its channels chain as a transposed convolution's do")
    return None


def _by_name(layer: Layer, own: dict[str, str], path: dict[str, str], is_even: bool) -> Finding:
    if layer.is_pointwise and (own or layer.bias_length or len(layer.weight) > 3):
        return found(Role.CONV, "its window is a single point")
    trend = next((kind for kind in reversed(path) if kind in ("reducing", "enlarging", "decoding")), "")
    if is_even and trend == "enlarging":
        return found(Role.CONV_TRANSPOSE, f"its name says {path[trend]}, and its window is even")
    if is_even and trend == "decoding":
        return either(_BOTH[::-1], f"an even window under {path[trend]} may be a transposed convolution's")
    if "upsampling" in own:
        return either(_BOTH, "both kinds of convolution are used to upsample, and no bias tells which this is")
    if word := own.get("convolution") or own.get("depthwise") or own.get("grouped") or path.get("reducing"):
        return found(Role.CONV, f"its name says {word}")
    if "encoding" in path and not is_even and not trend:
        return found(Role.CONV, f"an odd window under {path['encoding']}")
    if layer.outputs[0]:
        return either(_BOTH, f"{layer.outputs[1]} fits both of its first two axes, and its name is not a known one")
    return either((*_BOTH, Role.OTHER), "it has no bias, and its name is not a known one")
