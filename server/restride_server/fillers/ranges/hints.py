"""Guesses from a tensor's name and its neighbours, for where the graph says nothing. They prove nothing."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride_server.fillers.domain.constraints import MOST_COLUMNS, Interval, between
from restride_server.fillers.domain.expressions import Size, value_of
from restride_server.fillers.domain.steps import AbstractValue
from restride_server.fillers.domain.symbols import DEFAULTS, Symbols
from restride_server.fillers.model_inputs import ModelInput

_MASK = re.compile(r"(?<![a-z])masks?(?![a-z])")
_LENGTH = re.compile(r"(?<![a-z])(len|lens|lengths?|seqlens?)(?![a-z])")
_POSITIONS = re.compile(r"^(.*_)?(position_ids|cache_position|positions)$")
_SAMPLE_RATE = re.compile(r"^(sr|sampl(e|ing)_rate)$")


class Neighbours(NamedTuple):
    """What the other inputs say of the sequence."""

    length: float | None
    past: float


def neighbours(
    model_inputs: Sequence[ModelInput], abstract_values: Mapping[str, AbstractValue], symbols: Symbols
) -> Neighbours:
    past = symbols.with_role("past")
    lengths = (
        _length(abstract_values[model_input.name], symbols)
        for model_input in model_inputs
        if len(model_input.axes or ()) > 1
    )
    return Neighbours(next(lengths, None), past.size.value if past else 0)


def _length(abstract: AbstractValue, symbols: Symbols) -> float:
    free = [dim for dim in abstract.dims[1:] if isinstance(dim, Size)]
    free = [dim for dim in free if getattr(symbols.of(dim), "role", "") != "batch"]
    return value_of(free[0]) if free else min(value_of(abstract.dims[1]), value_of(abstract.dims[-1]))


def mask_value(model_input: ModelInput) -> float | None:
    name = model_input.name.lower()
    if not _MASK.search(name) or (not model_input.integer and len(model_input.axes or ()) > 3):
        return None
    return 0.0 if "padding" in name else 1.0


def guess(model_input: ModelInput, shape: Sequence[int], around: Neighbours) -> Interval | None:
    name = model_input.name.lower()
    if (value := mask_value(model_input)) is not None:
        return between(value, value, "a mask, by its name")
    if not model_input.integer:
        return None
    if _LENGTH.search(name) and len(shape) <= 1 and around.length is not None and math.isfinite(around.length):
        return between(around.length, around.length, "the length of the first sequence, by its name")
    if _POSITIONS.match(name) and shape and 0 < shape[-1] <= MOST_COLUMNS:
        positions = np.arange(shape[-1]) + around.past
        return between(positions, positions, "positions in order, by its name")
    if _SAMPLE_RATE.match(name):
        return between(DEFAULTS["samples"], DEFAULTS["samples"], "a sample rate, by its name")
    return None
