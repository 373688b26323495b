"""The checks of a tensor map that only the data can answer: padding holds no data, and replicas are equal."""

from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.boxes import Box, Boxes, chained, run
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.tensor_map import slabs
from restride.mapping.windows import SLAB_ELEMENTS, ArrayReader, gather
from restride.reasons import Reason
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.views import contiguous_strides


def check_inputs(conversion: Conversion) -> None:
    inputs = conversion.tensor_map.inputs

    def held(index: int) -> _Held:
        return _Held(
            conversion.open(conversion.tensor_map.untied(index)), inputs[index].spec.dtype, inputs[index].error
        )

    for index, checked in enumerate(inputs):
        if not checked.checks:
            continue
        found = held(index)
        for source, boxes in checked.checks:
            if isinstance(source, int):
                if not _agree(found, held(source), boxes):
                    raise _differ(checked.name, inputs[source].name)
            elif not _agree(found, _Held(ArrayReader(np.frombuffer(source, found.dtype.carrier)), found.dtype), boxes):
                raise _holds_data(checked.name)


class _Held(NamedTuple):
    reader: Reader
    dtype: DType
    error: tuple[float, float] = (0, 0)

    def values(self, box: Box, elements: range) -> Array:
        """Some of the box's sources, counted in C order of its shape."""
        in_order = box._replace(offset=0, strides=contiguous_strides(box.shape, 1))
        boxes = chained([in_order], run(elements.start, 0, len(elements)))
        return gather(self.reader, boxes, np.empty(len(elements), self.dtype.carrier))

    @np.errstate(all="ignore")
    def bounds(self, values: Array) -> tuple[Array, Array]:
        """The least and the greatest number that each of these values may stand for."""
        (low, high), (share, more) = _unrounded(values.view(self.dtype.numpy)), self.error
        return (low - share * abs(low) - more, high + share * abs(high) + more) if share else (low, high)


def _agree(found: _Held, expected: _Held, boxes: Boxes) -> bool:
    """Compares the targets of the boxes in `found` with their sources in `expected`, bit for bit.

    Replicas of two dtypes were each rounded on their own, so they agree if one number can give both.
    """
    for box in boxes:
        for elements in slabs(box.shape, SLAB_ELEMENTS):
            first, second = found.values(box.inverse(), elements), expected.values(box, elements)
            if found.dtype is expected.dtype and not any((*found.error, *expected.error)):
                if first.tobytes() != second.tobytes():
                    return False
            elif not _could_be_equal(found.bounds(first), expected.bounds(second)):
                return False
    return True


def _could_be_equal(first: tuple[Array, Array], second: tuple[Array, Array]) -> bool:
    (low, high), (other_low, other_high) = first, second
    both_nan = np.isnan(low) & np.isnan(other_low)
    return bool((both_nan | ((low <= other_high) & (other_low <= high))).all())


def _unrounded(array: Array) -> tuple[Array, Array]:
    """The least and the greatest number that a cast may have turned into each value, also by overflowing."""
    values, dtype = array.astype(np.float64), dtypes.from_numpy(array.dtype)
    if not casts.is_float(dtype):
        return values, values
    largest = casts.largest_value(dtype.name)
    finite = np.clip(values, -largest, largest)
    error = casts.rounding_errors(finite, dtype.name)
    return np.where(finite == -largest, -np.inf, finite - error), np.where(finite == largest, np.inf, finite + error)


def _holds_data(name: str) -> InputError:
    return InputError(
        Reason.PADDING_HOLDS_DATA,
        f"{sanitize(name)}: it has values beyond the stated sizes of its layout, which would be lost. Expected padding "
        "there. Check the rule's sizes.",
    )


def _differ(name: str, original: str) -> InputError:
    return InputError(
        Reason.REPLICAS_DIFFER,
        f"{sanitize(name)} and {sanitize(original)} are replicas of one tensor, but their values differ. Make them "
        "equal, or check that the shards come from the same step and are in rank order.",
    )
