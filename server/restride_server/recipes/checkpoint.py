"""Gathers a checkpoint's tensors into the layers that their names imply."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from restride_server.recipes.roles import Shape
from restride_server.recipes.vocabulary import kinds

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

_LAST_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?=\D*$)")


@dataclass(eq=False, slots=True)
class Layer:
    name: str
    parameters: dict[str, Shape] = field(default_factory=dict)
    weight: Shape = ()
    before: "Layer | None" = None
    """The nearest layer whose name differs only by a smaller last number, as conv1 from conv2."""
    after: "Layer | None" = None
    siblings: list["Layer"] = field(default_factory=list)
    """The layers of the same parent, this one included."""

    @property
    def own_name(self) -> str:
        """The last part of its name that is no number."""
        return next((part for part in reversed(self.name.split(".")) if not part.isdigit()), "")

    @property
    def is_numbered(self) -> bool:
        """Whether it is a member of an nn.Sequential or an nn.ModuleList."""
        return self.name.rpartition(".")[2].isdigit()

    @property
    def bias_length(self) -> int | None:
        bias = self.parameters.get("bias", ())
        return bias[0] if len(bias) == 1 else None

    @property
    def is_norm(self) -> bool:
        return len(self.weight) == 1 and ("bias" in self.parameters or "norm" in kinds("module", self.own_name))

    def neighbour(self, *, later: bool) -> "Layer | None":
        """The nearest numbered neighbour whose weight has two axes or more."""
        layer = self.after if later else self.before
        while layer and len(layer.weight) < 2:
            layer = layer.after if later else layer.before
        return layer


def split_name(name: str) -> tuple[str, str]:
    """The name of a tensor's layer, and its own."""
    start = f".{name}".rfind(".parametrizations.")
    if start < 0:
        start = name.rfind(".") + 1
    return name[: max(start - 1, 0)], name[start:]


def gather_layers(shapes: Mapping[str, Shape]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for name, shape in shapes.items():
        layer_name, parameter = split_name(name)
        if layer_name not in layers:
            layers[layer_name] = Layer(layer_name)
        layers[layer_name].parameters[parameter] = shape
    # Files sort their names as text, so only the numbers in the names tell the order of the layers.
    series: dict[tuple[str, str], list[tuple[int, Layer]]] = defaultdict(list)
    children: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers.values():
        layer.weight = next((layer.parameters[name] for name in WEIGHTS if name in layer.parameters), ())
        if not layer.weight:
            continue
        layer.siblings = children[layer.name.rpartition(".")[0]]
        layer.siblings.append(layer)
        if number := _LAST_NUMBER.search(layer.name):
            series[layer.name[: number.start()], layer.name[number.end() :]].append((int(number[0]), layer))
    for members in series.values():
        members.sort(key=lambda member: member[0])
        for (_, earlier), (_, later) in pairwise(members):
            earlier.after, later.before = later, earlier
    return layers
