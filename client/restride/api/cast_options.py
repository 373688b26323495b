"""Turns the cast keywords of a layout call into their message. The service checks what the message means."""

from typing import Any

import numpy as np

from restride import arguments
from restride.arrays import operands
from restride.errors import InputError
from restride.tensors import casts, dtypes
from restride.v1.layout_pb2 import Cast, Factors


def cast_message(dtype: Any, overflow: str | None, scale: Any, shift: Any, axis: str | int | None) -> Cast | None:
    """None if the keywords ask for no cast, so that the call also works with a server that has no casts."""
    mode = "" if overflow is None else casts.checked_overflow(arguments.text("overflow", overflow))
    if dtype is None and scale is None and shift is None:
        return None
    cast = Cast(overflow=mode, scale=_factors("scale", scale), shift=_factors("shift", shift))
    if dtype is not None:
        cast.dtype = dtypes.as_dtype(dtype).code
    if isinstance(axis, str):
        cast.axis = arguments.text("axis", axis)
    elif axis is not None:
        cast.axis_index = arguments.as_int("axis", axis, bits=32)
    return cast


def _factors(name: str, value: Any) -> Factors | None:
    if value is None:
        return None
    try:
        array = np.asarray(value) if isinstance(value, int | float | list | tuple) else operands.as_array(value).array
        is_real = np.can_cast(array.dtype, np.float64, "same_kind") and not isinstance(value, bytes | bytearray)
    except (InputError, TypeError, ValueError, RuntimeError):
        is_real = False
    if not is_real or array.ndim > 1:
        raise arguments.wrong_type(name, value, "a number, or a vector of numbers with one axis")
    with np.errstate(over="ignore"):
        values = array.astype(np.float32).tolist()
    return Factors(vector=values) if array.ndim else Factors(number=values)
