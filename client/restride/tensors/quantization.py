"""Checks a tensor's quantization, and carries it through a layout change."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.dtypes import DType
from restride.tensors.layout import Axis, Layout, LayoutChange, letters_in, parse
from restride.tensors.spec import Shape
from restride.v1.tensor_pb2 import Quantization


def axis_letters(quantization: Quantization, layout: Layout, labelled: Layout | None = None) -> str:
    """The letters of `layout` that the vectors run along. `labelled` is the tensor's own, if it has other letters."""
    position = _position(quantization, layout.rank)
    if position is None:
        own = labelled or layout
        letters = letters_in(own, quantization.axis, "the quantization's axis")
        if own == layout or not letters:
            return letters
        if Axis(letters) not in own.axes or any(map(own.blocks, letters)):
            raise _invalid(f"its axis {letters} is no whole axis of {own.text}, so {layout.text} cannot name it")
        position = own.axes.index(Axis(letters))
    return layout.axes[position].letters


def whole_axis(letters: str, layout_text: str) -> int | None:
    """The position of the axis that is exactly these letters. None if they are blocked, or merged with others."""
    axes = parse(layout_text).axes
    holders = [position for position, axis in enumerate(axes) if set(axis.letters) & set(letters)]
    return holders[0] if [axes[position] for position in holders] == [Axis(letters)] else None


def stated_length(quantization: Quantization) -> int:
    return max(len(quantization.scale), len(quantization.zero_point))


def check_along(quantization: Quantization, dtype: DType, letters: str, sizes: Mapping[str, int]) -> None:
    _check(quantization, dtype, math.prod(sizes[letter] for letter in letters) if letters else None)


def check_without_layout(quantization: Quantization, dtype: DType, shape: Shape) -> None:
    if quantization.axis:
        raise _invalid(f"its axis is {sanitize(quantization.axis)}, but the tensor has no layout to name it")
    position = _position(quantization, len(shape))
    _check(quantization, dtype, None if position is None else shape[position])


def carried(quantization: Quantization, letters: str, change: LayoutChange) -> Quantization:
    """The quantization after the change."""
    shape = [change.sizes[letter] for letter in letters]
    flipped = tuple(position for position, letter in enumerate(letters) if letter in change.flip)

    def reordered(vector: list[Any]) -> Any:
        return np.flip(np.reshape(vector, shape), flipped).ravel().tolist() if flipped and len(vector) > 1 else vector

    scale, zero_point = reordered(quantization.scale[:]), reordered(quantization.zero_point[:])
    kept = "".join(letter for letter in letters if letter in change.target.letters)
    return Quantization(scale=scale, zero_point=zero_point, axis=kept)


def _position(quantization: Quantization, rank: int) -> int | None:
    if not quantization.HasField("axis_index"):
        return None
    if quantization.axis or not -rank <= quantization.axis_index < rank:
        raise _invalid(f"its axis must be either letters or the position of one of {rank} axes")
    return quantization.axis_index % rank


def _check(quantization: Quantization, dtype: DType, length: int | None) -> None:
    for name, count in (("scales", len(quantization.scale)), ("zero points", len(quantization.zero_point) or 1)):
        if count not in (1, length):
            expected = "no axis is named" if length is None else f"its axis has {length} indices"
            raise _invalid(f"it has {count} {name}, but {expected}")
    if any(quantization.zero_point):
        zero_points = np.array(quantization.zero_point[:])
        with np.errstate(all="ignore"):
            lost = zero_points[zero_points.astype(dtype.numpy).astype(np.complex128) != zero_points]
        if lost.size:
            raise _invalid(f"zero point {lost[0]} is no value of {dtype.name}")


def _invalid(fault: str) -> InputError:
    return InputError(Reason.INVALID_QUANTIZATION, f"the quantization does not fit the tensor: {fault}.")
