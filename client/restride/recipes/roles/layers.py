"""Gathers a checkpoint's tensors into the layers that their names imply."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from restride.recipes.roles import vocabulary
from restride.tensors.spec import Shape

WEIGHTS = (
    "weight",
    "weight_orig",
    "parametrizations.weight.original",
    "weight_v",
    "parametrizations.weight.original1",
)
"""The names of a layer's weight: plain, under pruning or spectral norm, and under weight norm."""
MAGNITUDES = ("weight_g", "parametrizations.weight.original0")
"""Weight norm's other half, which must keep its axes in step with the weight."""
PARAMETERS = frozenset((*WEIGHTS, *MAGNITUDES, "weight_mask"))
"""All that have the axes of a layer's weight."""

_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(\D*)$")


@dataclass(eq=False, slots=True)
class Layer:
    name: str
    own_name: str
    """The last part of its name that is no number."""
    parameters: dict[str, Shape] = field(default_factory=dict)
    weight: Shape = ()
    earlier: "Layer | None" = None
    """The nearest dense layer or convolution whose name differs only by a smaller last number: conv1 for conv2."""
    later: "Layer | None" = None
    norm_length: int = 0
    """The length of the batch norm that comes next in an nn.Sequential."""
    norm_beside: int = 0
    """The length of the norm that is named with it, as bn2 is with conv2, where norms follow their layers."""
    norm_before: int = 0
    """The same in a model whose norms come first."""

    @property
    def is_numbered(self) -> bool:
        """Whether it is a member of an nn.Sequential or an nn.ModuleList."""
        return self.name.rpartition(".")[2].isdigit()

    @property
    def parent_name(self) -> str:
        """The last part but one of its name that is no number."""
        return "".join([part for part in self.name.split(".") if not part.isdigit()][-2:-1])

    @property
    def is_pointwise(self) -> bool:
        return all(size == 1 for size in self.weight[2:])

    @property
    def has_even_window(self) -> bool:
        return any(size % 2 == 0 for size in self.weight[2:])

    @property
    def bias_length(self) -> int | None:
        bias = self.parameters.get("bias", ())
        return bias[0] if len(bias) == 1 else None

    @property
    def outputs(self) -> tuple[int, str]:
        """The number of output channels and what shows it, or 0."""
        return (self.bias_length, "its bias") if self.bias_length else (self.norm_length, "the batch norm after it")


def split_name(name: str) -> tuple[str, str]:
    """The name of a tensor's layer, and its own."""
    if "parametrizations" not in name:
        layer_name, _, own = name.rpartition(".")
        return layer_name, own
    start = f".{name}".rfind(".parametrizations.")
    if start < 0:
        start = name.rfind(".") + 1
    return name[: max(start - 1, 0)], name[start:]


def gather_layers(shapes: Mapping[str, Shape]) -> dict[str, Layer]:
    """They know nothing of each other until `link_layers`."""
    layers: dict[str, Layer] = {}
    for name, shape in shapes.items():
        layer_name, parameter = split_name(name)
        if (layer := layers.get(layer_name)) is None:
            if (own_name := layer_name.rpartition(".")[2]).isdigit():
                own_name = next((part for part in reversed(layer_name.split(".")) if not part.isdigit()), "")
            layer = layers[layer_name] = Layer(layer_name, own_name, {})
        layer.parameters[parameter] = shape
        if parameter == WEIGHTS[0]:
            layer.weight = shape
        elif parameter in WEIGHTS:
            layer.weight = next(layer.parameters[own] for own in WEIGHTS if own in layer.parameters)
    return layers


def link_layers(layers: Collection[Layer]) -> None:
    """Gives each layer its neighbours and its norms."""
    # Files sort their names as text, so only the numbers in the names tell the order of the layers.
    series: dict[tuple[str, str], list[tuple[int, Layer]]] = defaultdict(list)
    for layer in layers:
        if layer.weight and (number := _LAST_NUMBER.search(layer.name)):
            series[layer.name[: number.start()], number[2]].append((int(number[1]), layer))
    for members in series.values():
        _link([layer for _, layer in sorted(members, key=lambda member: member[0])])
    if any(len(layer.weight) > 2 for layer in layers):
        _pair_norms(layers)


def _link(series: list[Layer]) -> None:
    for layer, following in pairwise(series):
        if layer.is_numbered and "running_mean" in following.parameters:
            layer.norm_length = following.weight[0]
    for earlier, later in pairwise(layer for layer in series if len(layer.weight) > 1):
        earlier.later, later.earlier = later, earlier


def _pair_norms(layers: Iterable[Layer]) -> None:
    siblings: dict[tuple[str, str], list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.weight and not layer.is_numbered:
            number = _LAST_NUMBER.search(layer.own_name)
            siblings[layer.name.rpartition(".")[0], number[1] if number else ""].append(layer)
    pairs = defaultdict(list)
    for members in siblings.values():
        convolution, norm = (
            max(members, key=lambda member: len(member.weight)),
            min(members, key=lambda member: len(member.weight)),
        )
        if len(members) == 2 and len(convolution.weight) > 2 and len(norm.weight) == 1:
            pairs[vocabulary.without_numbers(norm.own_name)].append((convolution, norm.weight[0]))
    for alike in pairs.values():
        telling = [
            (convolution, length)
            for convolution, length in alike
            if convolution.weight[1] not in (1, convolution.weight[0])
        ]
        follows = Counter(length == convolution.weight[0] for convolution, length in telling)
        # No pointwise layer is transposed, so one whose norm does not fit its first axis has the norm before it.
        comes_first = any(
            convolution.is_pointwise and length != convolution.weight[0] for convolution, length in telling
        )
        for convolution, length in alike:
            if follows[True] > follows[False] and not comes_first:
                convolution.norm_beside = length
            elif comes_first and follows[False] > follows[True]:
                convolution.norm_before = length
