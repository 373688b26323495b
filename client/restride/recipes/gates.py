"""Finds the tensors of GRUs, whose three gates lie side by side, in an order that differs between frameworks."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from restride.recipes.presets import Preset
from restride.recipes.roles.candidates import Role
from restride.tensors.spec import Shape

_PYTORCH_GATES = "rzn"
_PYTORCH = re.compile(r"(.*\.|)weight_hh((?:_l\d+)?(?:_reverse)?)", re.DOTALL)
_KERAS = re.compile(r"(.*[./]|)recurrent_kernel(:\d+|)", re.DOTALL)


class Cell(NamedTuple):
    """One layer and direction of a GRU."""

    weights: list[str]
    biases: list[str]
    gates: str
    """Their order."""
    layout: str
    """Of the weights."""


def gru_cells(shapes: Mapping[str, Shape]) -> Iterator[Cell]:
    """An LSTM has four gates, and a plain RNN one."""
    fitting = {shape for shape in set(shapes.values()) if len(shape) == 2 and 0 < 3 * min(shape) == max(shape)}
    if not fitting:
        return
    for name, shape in shapes.items():
        if shape not in fitting:
            continue
        if found := _PYTORCH.fullmatch(name):
            module, suffix = found.groups()
            if f"{module}weight_hr{suffix}" not in shapes:  # An LSTM's projection can give it this shape.
                weights, biases = (
                    [own for side in ("ih", "hh") if (own := f"{module}{kind}_{side}{suffix}") in shapes]
                    for kind in ("weight", "bias")
                )
                yield Cell(weights, biases, _PYTORCH_GATES, "(GH)I" if shape[0] > shape[1] else "I(GH)")
        elif (found := _KERAS.fullmatch(name)) and shape[0] < shape[1]:
            module, suffix = found.groups()
            kernel, bias = (list(shapes.keys() & {f"{module}{own}{suffix}"}) for own in ("kernel", "bias"))
            yield Cell([*kernel, name], bias, "zrn", "I(GH)")


def target_gates(preset: Preset) -> str:
    """Empty for a preset that is no framework's, and so leaves recurrent layers alone."""
    gates: str = preset.entries.get("gru_gates", "")
    return gates


def target_layout(preset: Preset) -> str:
    return "I(GH)" if Role.DENSE in preset.entries else "(GH)I"
