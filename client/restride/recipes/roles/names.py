"""Finds roles from names, sibling tensors and config.json, for a model that has no graph."""

import re
from collections.abc import Mapping
from functools import cached_property

from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import InferenceResult, Role, Shape, by_name, either, single, unknown
from restride.recipes.roles.config import Config
from restride.recipes.roles.convolutions import Convolutions
from restride.recipes.roles.groups import Groups
from restride.recipes.roles.layers import MAGNITUDES, WEIGHTS, Layer, gather_layers, split_name
from restride.recipes.roles.matrices import Matrices
from restride.recipes.roles.spellings import Spellings

_TORCH_MATRICES = re.compile(r"(in|q|k|v)_proj_weight|weight_(ih|hh|hr)(_l\d+)?(_reverse)?")
"""The matrices of MultiheadAttention and of the recurrent layers, which PyTorch applies as Linear does."""


class NameInference:
    def __init__(
        self, shapes: Mapping[str, Shape], config: Config, *, shows_transposed: bool = True, has_module: bool = False
    ) -> None:
        self._has_module = has_module
        self._shapes = shapes
        self._layers = gather_layers(shapes)
        self._config = config
        self._matrices = Matrices(self._layers.values(), config)
        self._convolutions = Convolutions(self._layers.values(), config, shows_transposed)
        self._groups = Groups(self._layers.values(), config, shows_transposed)
        self._is_pytorch = any(layer.weight for layer in self._layers.values())

    def infer(self, name: str, shape: Shape) -> InferenceResult:
        """For a tensor of 2 to 5 axes."""
        layer_name, parameter = split_name(name)
        layer = self._layers[layer_name]
        if parameter in (*WEIGHTS, *MAGNITUDES, "weight_mask") and len(shape) == len(layer.weight):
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

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._shapes, self._config)

    def _weight(self, layer: Layer) -> InferenceResult:
        if f"{layer.name}.weight" in self._layers:
            return unknown(layer.weight, "its weight has parts of its own, as a quantized one has")
        if 0 in layer.weight:
            return self._empty(layer)
        if layer.parameters.get("bias") == layer.weight:
            return single(Role.OTHER, "its bias has the same shape, as in a layer norm")
        if len(layer.weight) == 2:
            return self._matrices.infer(layer)
        return self._groups.refine(layer, self._convolutions.infer(layer))

    def _empty(self, layer: Layer) -> InferenceResult:
        if len(layer.weight) == 2:
            return self._matrices.infer(layer)
        if "convolution" in vocabulary.kinds("module", layer.own_name):
            return by_name(Role.CONV, "that it is a convolution")
        return either((Role.OTHER, Role.CONV), "it is empty, and its name is not a known one")
