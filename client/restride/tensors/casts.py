"""Which dtypes can be cast to which, and which of those casts lose nothing."""

import math
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import TensorSpec, packed_data

OVERFLOW_MODES = ("refuse", "saturate", "ieee")


class _Float(NamedTuple):
    exponent_bits: int
    mantissa_bits: int


_FLOATS = {
    "float64": _Float(11, 52),
    "float32": _Float(8, 23),
    "bfloat16": _Float(8, 7),
    "float16": _Float(5, 10),
    "float8_e4m3fn": _Float(4, 3),
    "float8_e5m2": _Float(5, 2),
}
_INTEGERS = ("int8", "uint8", "int16", "uint16")


def is_float(dtype: DType) -> bool:
    """Whether this is one of the floats that can be cast."""
    return dtype.name in _FLOATS


def is_wide_float(dtype: DType) -> bool:
    """Whether this is a float of 16 bits or more, which a model-wide dtype applies to."""
    return dtype.name in _FLOATS and dtype.width_bytes > 1


def is_exact(source: DType, target: DType) -> bool:
    """Whether casting back gives every value again."""
    before, after = _FLOATS.get(source.name), _FLOATS.get(target.name)
    if before is None or after is None:
        return source is target
    return before.exponent_bits <= after.exponent_bits and before.mantissa_bits <= after.mantissa_bits


def check_target(target: DType) -> None:
    if target.name not in _FLOATS:
        advice = " For a model's weights in few bits, use quantize." if target.width_bytes == 1 else ""
        raise InputError(
            Reason.UNSUPPORTED_CAST, f"there is no cast to {target.name}. The targets are {', '.join(_FLOATS)}.{advice}"
        )


def check_cast(source: TensorSpec, target: DType) -> None:
    if source.dtype.holds_several:
        raise packed_data("be cast")
    check_target(target)
    if source.dtype.name not in (*_FLOATS, *_INTEGERS):
        raise InputError(
            Reason.UNSUPPORTED_CAST,
            f"there is no cast from {source.dtype.name}. The sources are {', '.join([*_FLOATS, *_INTEGERS])}.",
        )


def checked_overflow(mode: str) -> str:
    """The mode, with "refuse" for none."""
    if mode and mode not in OVERFLOW_MODES:
        raise InputError(
            Reason.INVALID_ARGUMENT, f"overflow is {sanitize(mode)}, but it must be one of {', '.join(OVERFLOW_MODES)}."
        )
    return mode or "refuse"


def largest_value(name: str) -> float:
    """Of a float that can be cast."""
    exponent_bits, mantissa_bits = _FLOATS[name]
    # float8_e4m3fn has no infinities, so its top exponent holds numbers too.
    return 448.0 if name == "float8_e4m3fn" else math.ldexp(2 - 2**-mantissa_bits, 2 ** (exponent_bits - 1) - 1)


def rounding_errors(values: Array, name: str) -> Array:
    """Half the step from each of these finite values to the next larger in magnitude, in the float of this name."""
    exponent_bits, mantissa_bits = _FLOATS[name]
    least_normal = math.ldexp(1, 2 - 2 ** (exponent_bits - 1))
    errors: Array = np.ldexp(1.0, np.frexp(np.maximum(np.abs(values), least_normal))[1] - mantissa_bits - 2)
    return errors


def overflowed(subject: str, target: str, *, is_scaled: bool = False, has_modes: bool = True) -> InputError:
    """`subject` is the tensor's name, if it has one. `has_modes` says whether the call takes `overflow`."""
    limit = f"{target}, which ends at {largest_value(target):.5g}"
    if is_scaled and target != "float32":
        limit += ", or for the float32 in which scale and shift are computed"
    value = "an infinity or a finite value" if target == "float8_e4m3fn" else "a finite value"
    modes = ', or set overflow to "saturate" to clamp it, or to "ieee"' if has_modes else ""
    return InputError(
        Reason.CAST_OVERFLOW,
        f"{sanitize(subject) or 'the tensor'} has {value} that is too large for {limit}. Choose a wider dtype{modes}.",
    )
