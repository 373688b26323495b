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
    outputs, witness = _outputs(layer)
    # A transposed convolution has `second` outputs in each group.
    may_be_transposed = outputs is None or (outputs % second == 0 and first % max(outputs // second, 1) == 0)
    if outputs not in (None, first):
        if may_be_transposed:
            return found(Role.CONV_TRANSPOSE, f"{witness} fits its second axis, not its first")
        return either((Role.OTHER, *_BOTH), f"{witness} fits neither of its first two axes")
    if not may_be_transposed:
        return found(Role.CONV, f"{witness} is as long as its first axis")
    if known := config.family_role(layer.name):
        return found(known[0], f"config.json names the family {known[1]}")
    if "transposed" in own:
        return found(Role.CONV_TRANSPOSE, f"its name says {own['transposed']}")
    if outputs is None and max(window) > _WIDEST_WINDOW and "conv" not in layer.own_name.lower():
        if "experts" in path:
            return found(Role.OTHER, "one matrix for each expert")
        return either((Role.OTHER, *_BOTH), "it has no bias, and its last axes are long for a window")
    if outputs is None and (chained := _by_chain(layer)):
        return chained
    even = any(size % 2 == 0 for size in window)
    if outputs == first != second and not (even and "enlarging" in path) and "upsampling" not in own:
        return found(Role.CONV, f"{witness} is as long as its first axis")
    return _by_name(layer, own, path, even)


def _outputs(layer: Layer) -> tuple[int | None, str]:
    """The number of output channels, and what shows it."""
    if layer.bias_length:
        return layer.bias_length, "its bias"
    if layer.is_numbered and layer.after and "running_mean" in layer.after.parameters and layer.after.is_norm:
        return layer.after.weight[0] or None, "the batch norm after it"
    return None, ""


def _by_chain(layer: Layer) -> Finding | None:
    """In a series such as conv1, conv2, one layer's outputs are the next one's inputs."""
    roles = set()
    for earlier, later in ((layer.neighbour(later=False), layer), (layer, layer.neighbour(later=True))):
        if earlier and later and len(earlier.weight) == len(later.weight) and layer.weight[0] != layer.weight[1]:
            if earlier.weight[0] == later.weight[1]:
                roles.add(Role.CONV)
            if earlier.weight[1] == later.weight[0]:
                roles.add(Role.CONV_TRANSPOSE)
    if roles == {Role.CONV} and layer.own_name == "":
        return found(Role.CONV, "its channels chain with those of the layer beside it")
    if roles == {Role.CONV_TRANSPOSE} and layer.weight[-1] % 2 == 0:
        return either(_BOTH[::-1], "it has no bias, and its channels chain as a transposed convolution's do")
    return None


def _by_name(layer: Layer, own: dict[str, str], path: dict[str, str], even: bool) -> Finding:
    window = layer.weight[2:]
    if max(window) == 1 and (own or layer.bias_length or len(window) > 1):
        return found(Role.CONV, "its window is a single point")
    if "upsampling" in own:
        if even:
            return found(Role.CONV_TRANSPOSE, f"its name says {own['upsampling']}, and its window is even")
        return either(_BOTH, "both kinds of convolution are used to upsample, and no bias tells which this is")
    if even and "enlarging" in path and list(path)[-1] != "reducing":
        return either(_BOTH[::-1], f"an even window under {path['enlarging']} may be a transposed convolution's")
    if word := own.get("convolution") or own.get("depthwise") or path.get("reducing"):
        return found(Role.CONV, f"its name says {word}")
    if layer.bias_length:
        return either(_BOTH, "its bias fits both of its first two axes, and its name is not a known one")
    return either((*_BOTH, Role.OTHER), "it has no bias, and its name is not a known one")
