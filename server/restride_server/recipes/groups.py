"""Finds a convolution's groups, which its weight's shape hides, without a graph."""

from collections.abc import Iterable

from restride_server.recipes import vocabulary
from restride_server.recipes.checkpoint import Layer
from restride_server.recipes.config import Config
from restride_server.recipes.roles import Finding, Reading, Role


class Groups:
    def __init__(self, layers: Iterable[Layer], config: Config) -> None:
        self._config = config

    def refine(self, layer: Layer, finding: Finding) -> Finding:
        """The finding, with each of its convolutions replaced by the groupings that it may have."""
        readings: list[Reading] = []
        for reading in finding.readings:
            if reading.role == Role.CONV and layer.weight[1] == 1 and layer.weight[0] > 1:
                depthwise = Reading(Role.DEPTHWISE, layer.weight[0])
                readings += (
                    [depthwise] if "depthwise" in vocabulary.kinds("module", layer.own_name) else [depthwise, reading]
                )
            else:
                readings.append(reading)
        return Finding(tuple(readings), finding.reason)
