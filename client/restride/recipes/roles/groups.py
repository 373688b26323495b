"""Finds a convolution's groups without a graph.

A weight holds only the input channels of one group, so the groups follow from how many channels the layer is fed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import CandidateRole, InferenceResult, Role
from restride.recipes.roles.config import ConfigFacts
from restride.recipes.roles.layers import Layer

_COLOUR_CHANNELS = 3

_Groupings = tuple[list[int], str]
"""The numbers of groups that are possible, the likeliest first, and the evidence."""


class Groups:
    def __init__(self, layers: Collection[Layer], config: ConfigFacts, shows_transposed: bool = True) -> None:
        self._config = config
        self._shows_transposed = shows_transposed
        self._stated = {n for key, values in config.numbers.items() if "groups" in key for n in values if n > 1}
        self._widths = {number for values in config.numbers.values() for number in values}
        self._convolutions: Counter[int] = Counter()
        """How many convolutions have each number of outputs."""
        self._pointwise: dict[tuple[str, int], set[int]] = defaultdict(set)
        """The outputs of the pointwise layers in each place."""
        self._pointwise_inputs: set[int] = set()
        self._outputs: set[int] = set()
        self._window_inputs: set[int] = set()
        self._narrow = 0
        """How many convolutions have one input in each group."""
        self._reads_images = False
        for layer in layers:
            self._widths.update(layer.weight[:1])
            self._narrow += len(layer.weight) > 2 and layer.weight[1] == 1 and layer.bias_length != 1
            if len(layer.weight) < 2 or layer.weight[1] == 1:
                continue
            self._outputs.add(layer.weight[0])
            if len(layer.weight) > 2:
                self._convolutions[layer.weight[0]] += 1
                self._reads_images |= layer.weight[1] == _COLOUR_CHANNELS
            if layer.is_pointwise:
                self._pointwise_inputs.add(layer.weight[1])
                for place in _places(layer):
                    self._pointwise[place].add(layer.weight[0])
            else:
                self._window_inputs.add(layer.weight[1])
        fewest = min((layer.weight[1] for layer in layers if len(layer.weight) > 2 and layer.weight[1] > 1), default=0)
        self._image_channels = min(fewest, _COLOUR_CHANNELS + 1)
        """Four channels are an image's too, in a model where no layer reads fewer."""
        self._grouped_namesakes: dict[str, tuple[int, str]] = {}
        for layer in layers:
            if len(layer.weight) > 2 and min(layer.weight) > 0 and layer.weight[1] > 1:
                counts, _ = self._grouped(layer) or ([1], "")
                if groups := next((count for count in counts if count > 1), 0):
                    self._grouped_namesakes.setdefault(_namesakes(layer), (groups, layer.name))

    def refine(self, layer: Layer, result: InferenceResult) -> InferenceResult:
        """The result, with each convolution in it replaced by the groupings that it may have."""
        candidates: list[CandidateRole] = []
        reason = result.reason
        for candidate in result.candidates:
            if candidate.role == Role.CONV:
                is_narrow = layer.weight[1] == 1
                counts, evidence = (
                    self._depthwise(layer) if is_narrow else self._grouped(layer) or self._like_namesakes(layer)
                )
                candidates += (CandidateRole(Role.DEPTHWISE if is_narrow and n > 1 else Role.CONV, n) for n in counts)
            elif candidate.role == Role.CONV_TRANSPOSE:
                counts, evidence = _transposed(layer) if self._shows_transposed else ([1], "")
                candidates += (CandidateRole(Role.CONV_TRANSPOSE, n) for n in counts)
            else:
                candidates.append(candidate)
                continue
            if evidence and candidate is result.candidates[0]:
                reason += f"; {evidence}"
        return InferenceResult(tuple(candidates), reason)

    def _depthwise(self, layer: Layer) -> _Groupings:
        """For one input channel in each group: the layer is depthwise, or is fed a single channel."""
        outputs = layer.weight[0]
        if outputs == 1:
            return [1], ""
        path = vocabulary.kinds("path", layer.name)
        parent = vocabulary.kinds("module", "".join(layer.name.split(".")[-2:-1]))
        is_named = "depthwise" in path | vocabulary.kinds("module", layer.own_name)
        is_named |= "depthwise" in parent and "convolution" in parent
        earlier, later = layer.earlier, layer.later
        if earlier and earlier.weight[1] > 1 and earlier.weight[0] and outputs % earlier.weight[0] == 0:
            return [earlier.weight[0]], f"the layer before it has {earlier.weight[0]} outputs"
        if is_named:
            fewer = [] if outputs in self._outputs else self._divisors(layer)
            return [outputs, *fewer], "depthwise by its name"
        if layer.is_pointwise:
            return [1], "it is fed one channel"
        if not earlier and later and later.weight[1] == outputs and not later.is_pointwise:
            return [1], "it begins a series of ordinary convolutions"
        place = next((kind for kind in reversed(path) if kind in ("input", "mixing")), "")
        if not earlier and place == "input" and not self._reads_images:
            return [1], f"under {path['input']} it reads a single channel"
        if place == "mixing":
            return [outputs], f"under {path['mixing']} it is fed many channels, so it is depthwise"
        if self._narrow == 1 and not earlier and outputs in self._window_inputs:
            if self._reads_images:
                return [outputs, 1], "it may be depthwise, or be fed a single channel"
            return [1], "it alone can read the model's input, and ordinary convolutions read its outputs"
        is_separable = self._reads_images and self._convolutions[outputs] and outputs in self._pointwise_inputs
        if (not place or earlier or path["input"] == "stem") and (is_separable or self._is_beside_pointwise(layer)):
            return [outputs], f"depthwise, since pointwise layers of {outputs} channels go with it"
        return [outputs, 1], "it may be depthwise, or be fed a single channel"

    def _grouped(self, layer: Layer) -> _Groupings | None:
        """None where nothing speaks for groups or against them."""
        outputs, inputs = layer.weight[:2]
        if stated := self._config.family_groups(layer.name):
            return [stated], f"config.json gives it {stated} groups" if stated > 1 else ""
        groups, rest = divmod(layer.norm_before, inputs)
        if groups > 1 and not rest and outputs % groups == 0 and layer.norm_before != outputs:
            return [groups, 1], f"the norm before it has {layer.norm_before} channels, enough for {groups} groups"
        keeping_width = outputs // inputs if outputs % inputs == 0 else 1
        path = vocabulary.kinds("path", layer.name)
        if "positional" in path and "conv" in layer.name and keeping_width > 1:
            if keeping_width in self._stated:
                return [keeping_width], f"config.json gives it {keeping_width} groups"
            return [keeping_width, 1], "a positional convolution often has groups"
        earlier = layer.earlier
        fed = earlier.weight[0] if earlier and len(earlier.weight) == len(layer.weight) else 0
        if fed == inputs:
            return [1], ""
        if earlier and fed > inputs and fed % inputs == 0 and outputs % (groups := fed // inputs) == 0:
            evidence = f"the layer before it has {fed} outputs, enough for {groups} groups"
            is_bottleneck = fed == outputs and earlier.is_pointwise and not layer.is_pointwise
            if not layer.own_name or (is_bottleneck and (earlier.weight[1] != inputs or inputs not in self._widths)):
                return [groups], evidence
            if (earlier.is_pointwise and not layer.is_pointwise) or inputs not in self._widths:
                return [groups, 1], evidence
        if "grouped" in vocabulary.kinds("module", layer.own_name):
            return [max(keeping_width, 2), 1], "its name speaks of groups"
        is_first = not earlier and (
            "input" in path or inputs == self._image_channels or ("." not in layer.name and layer.later is not None)
        )
        if inputs > _COLOUR_CHANNELS and inputs not in self._widths and not is_first and inputs != 2 * outputs:
            counts = [n for n in _factors(outputs) if self._convolutions[inputs * n] > (inputs * n == outputs)]
            if counts:
                return [1, *counts], f"no layer has {inputs} outputs, so it may have groups"
        return None

    def _like_namesakes(self, layer: Layer) -> _Groupings:
        groups, namesake = self._grouped_namesakes.get(_namesakes(layer), (1, ""))
        if groups > 1 and layer.weight[0] % groups == 0:
            return [1, groups], f"it may have groups, as {namesake} may"
        return [1], ""

    def _is_beside_pointwise(self, layer: Layer) -> bool:
        return any(layer.weight[0] in self._pointwise.get(place, ()) for place in _places(layer))

    def _divisors(self, layer: Layer) -> list[int]:
        """The widths of other convolutions that a depth multiplier would take to this one's."""
        outputs = layer.weight[0]
        return [outputs // n for n in _factors(outputs) if self._convolutions[outputs // n] and n < outputs]


def _transposed(layer: Layer) -> _Groupings:
    inputs, outputs_in_group = layer.weight[:2]
    outputs, witness = layer.outputs
    if outputs:
        groups = max(outputs // outputs_in_group, 1)
        return [groups], f"{witness} makes that {groups} groups" if groups > 1 else ""
    if outputs_in_group == 1 and inputs > 1:
        if layer.is_numbered and layer.earlier and not layer.later and layer.earlier.weight[1] == inputs:
            return [1], ""
        counts = [inputs, 1] if "enlarging" in vocabulary.kinds("path", layer.name) else [1, inputs]
        return counts, "it may have one output, or one for each input"
    return [1], ""


def _namesakes(layer: Layer) -> str:
    """The same for the layers that have one place in different blocks."""
    parent, dot, last = layer.name.rpartition(".")
    return f"{vocabulary.without_numbers(parent)}{dot}{last}{layer.weight[2:]}"


def _factors(number: int) -> list[int]:
    """Those that are in use as groups or as depth multipliers."""
    return [n for n in range(2, 65) if number % n == 0]


def _places(layer: Layer) -> list[tuple[str, int]]:
    """Keys that a layer shares with its siblings, and with its cousins."""
    parts = layer.name.split(".")
    return [(".".join(parts[:-up]), up) for up in (1, 2) if up <= len(parts)]
