"""The arithmetic of a rule: weight norm, then a scale and a shift.

The tensor map only copies and casts. So an output with arithmetic reads a further input, which is computed in float32
as it is read. The map's cast is then the one rounding, and the padding that it adds stays zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.interfaces import Reader
from restride.mapping.tensor_map import Input, Part, TensorMap
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.values.rectangles import ComputedReader, rectangle

FLOAT32 = dtypes.from_name("float32")
_PIECE_ELEMENTS = 1 << 16


class Arithmetic(NamedTuple):
    scale: float = 1
    shift: float = 0
    magnitudes: tuple[int, ...] = ()
    """For weight norm: the input that holds g, for each of an output's sources."""


class Computed(NamedTuple):
    """An input whose values come from others."""

    source: int
    scale: float
    shift: float
    magnitudes: int | None = None
    is_undone: bool = False
    """Set for (x - shift) / scale."""


def with_arithmetic(
    tensor_map: TensorMap, arithmetic: Mapping[int, Arithmetic]
) -> tuple[TensorMap, dict[int, Computed]]:
    """The map in which the outputs with these indices read computed inputs, and those inputs by their indices."""
    inputs, outputs, indices = list(tensor_map.inputs), list(tensor_map.outputs), dict[Computed, int]()
    for position, (scale, shift, magnitudes) in arithmetic.items():
        output, replaced = outputs[position], dict[int | bytes, int]()
        for number, source in enumerate(output.sources):
            norm = tensor_map.untied(magnitudes[number]) if magnitudes else None
            replaced[source] = indices.setdefault(Computed(tensor_map.untied(source), scale, shift, norm), len(inputs))
            if replaced[source] == len(inputs):
                inputs.append(Input(inputs[source].name, inputs[source].spec.as_dtype(FLOAT32)))
        parts = tuple(Part(replaced.get(source, source), boxes) for source, boxes in output.parts)
        outputs[position] = output._replace(parts=parts)
    computed = {index: recipe for recipe, index in indices.items()}
    return tensor_map._replace(inputs=inputs, outputs=outputs) if computed else tensor_map, computed


def computed_reader(computed: Computed, inputs: Sequence[Input], open_input: Callable[[int], Reader]) -> Reader:
    """It gives float32."""
    source, scale, shift = inputs[computed.source], np.float32(computed.scale), np.float32(computed.shift)
    values, shape = _Values(source, open_input(computed.source)), source.spec.shape
    factors = None
    if computed.magnitudes is not None:
        factors = _weight_norm_factors(values, _Values(inputs[computed.magnitudes], open_input(computed.magnitudes)))

    def compute(rows: range, columns: range, out: Array) -> None:
        for piece in _pieces(rows, len(columns)):
            own = values.read(piece, columns, out[piece.start - rows.start : piece.stop - rows.start].view(np.float32))
            try:
                with np.errstate(over="raise", invalid="ignore"):
                    if factors is not None:
                        across = slice(columns.start, columns.stop) if factors.shape[-1] > 1 else slice(None)
                        own *= factors.reshape(-1, factors.shape[-1])[_rows_in(factors.shape, shape, piece), across]
                    if computed.is_undone:
                        np.divide(own - shift, scale, own)
                    else:
                        own *= scale
                        if shift:  # Adding zero would lose the sign of -0.
                            own += shift
            except FloatingPointError:
                raise _too_large(source.name) from None

    return ComputedReader(shape, FLOAT32, compute)


class _Values(NamedTuple):
    source: Input
    reader: Reader

    def read(self, rows: range, columns: range, out: Array) -> Array:
        dtype = self.source.spec.dtype
        try:
            with np.errstate(over="raise", invalid="ignore"):
                np.copyto(out, rectangle(self.reader, dtype, rows, columns).view(dtype.numpy), "unsafe")
        except FloatingPointError:
            raise _too_large(self.source.name) from None
        return out


def _pieces(rows: range, width: int) -> list[range]:
    """Runs of rows that fit the cache."""
    step = max(1, _PIECE_ELEMENTS // max(1, width))
    return [rows[begin : begin + step] for begin in range(0, len(rows), step)]


def _rows_in(small: tuple[int, ...], shape: tuple[int, ...], rows: range) -> Array:
    """For each of these rows of a tensor, the row of one that is broadcast to it."""
    indices = np.unravel_index(np.arange(rows.start, rows.stop), (1, *shape[:-1]))
    return np.asarray(np.ravel_multi_index(indices, (1, *small[:-1]), "clip"))


def _weight_norm_factors(direction: _Values, magnitudes: _Values) -> Array:
    """g / |v|, with as many axes as v."""
    shape = direction.source.spec.shape
    small = magnitudes.source.spec.shape or (1,) * len(shape)
    squares, columns = np.zeros((math.prod(small[:-1]), small[-1])), range(shape[-1])
    for piece in _pieces(range(math.prod(shape[:-1])), len(columns)):
        own = np.square(direction.read(piece, columns, np.empty((len(piece), len(columns)))))
        np.add.at(squares, _rows_in(small, shape, piece), own if small[-1] > 1 else own.sum(1, keepdims=True))
    lengths = magnitudes.read(range(len(squares)), range(small[-1]), np.empty_like(squares))
    with np.errstate(all="ignore"):
        factors: Array = (lengths / np.sqrt(squares)).astype(np.float32)
    if not (np.isfinite(factors).all() and np.isfinite(squares).all()):
        raise InputError(
            Reason.NOT_FINITE,
            f"{sanitize(direction.source.name)}: weight norm gives NaN or infinity, since it has a slice of zeros, or "
            f"it or {sanitize(magnitudes.source.name)} is not finite. Check how the model was saved.",
        )
    return factors.reshape(small)


def _too_large(name: str) -> InputError:
    return InputError(
        Reason.CAST_OVERFLOW,
        f"{sanitize(name)}: a value is too large for float32, in which scale, shift and fold are computed.",
    )
