"""Turns a caller's overrides into FillOptions. The engine checks what they mean."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.v1.fill_pb2 import FillOptions


def fill_options(
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    dtypes: Mapping[str, Any] | None,
    ranges: Mapping[str, tuple[float, float]] | None,
    input_dims: Sequence[Sequence[Sequence[int]]] | None,
    input_types: Sequence[Sequence[Any]] | None,
    seed: int,
) -> FillOptions:
    options = FillOptions()
    with _expecting("seed", seed, "an integer from 0 to 2**64 - 1"):
        options.seed = operator.index(seed)
    for name, shape in _items("shapes", shapes):
        with _expecting(f"the shape of {sanitize(name)}", shape, "a list of integers"):
            options.shapes[name].sizes.extend(_sizes(shape))
    for name, size in _items("dims", dims):
        with _expecting(f"the dimension {sanitize(name)}", size, "an integer"):
            options.dims[name] = operator.index(size)
    for name, dtype in _items("dtypes", dtypes):
        with _expecting(f"the dtype of {sanitize(name)}", dtype, "a NumPy or torch dtype, or its name"):
            options.dtypes[name] = _type_name(dtype)
    for name, bounds in _items("ranges", ranges):
        with _expecting(f"the range of {sanitize(name)}", bounds, "two numbers, (low, high)"):
            low, high = _listed(bounds)
            options.ranges[name].low, options.ranges[name].high = _inward(low, math.inf), _inward(high, -math.inf)
        if options.ranges[name].low > options.ranges[name].high and float(low) <= float(high):
            raise InputError(
                Reason.INVALID_OVERRIDE,
                f"the range of {sanitize(name)} is {sanitize(bounds)}, but no float64 lies in it to bound it. Widen "
                "it.",
            )
    with _expecting("input_dims", input_dims, "a list of shapes for each operator"):
        for listed in () if input_dims is None else input_dims:
            entry = options.input_dims.add()
            for shape in listed:
                entry.inputs.add(sizes=_sizes(shape))
    with _expecting("input_types", input_types, "a list of type names for each operator"):
        for types in () if input_types is None else input_types:
            options.input_types.add(inputs=map(_type_name, _listed(types)))
    return options


@contextmanager
def _expecting(subject: str, found: object, expected: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            Reason.INVALID_OVERRIDE, f"{subject} is {sanitize(repr(found))}. Expected {expected}."
        ) from None


def _items(argument: str, given: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    with _expecting(argument, given, "a dict by name"):
        return [] if given is None else [(str.__str__(name), value) for name, value in dict(given).items()]


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str | bytes):
        raise TypeError
    return list(values)


def _inward(bound: Any, direction: float) -> float:
    """The nearest float64 may lie outside a range of large integers. The engine knows each type's greatest value."""
    rounded = float(bound)
    if not isinstance(bound, Integral) or abs(rounded) > 2**64 or int(bound) in (2**63 - 1, 2**64 - 1):
        return rounded
    is_outside = rounded < int(bound) if direction > 0 else rounded > int(bound)
    return math.nextafter(rounded, direction) if is_outside else rounded


def _sizes(shape: Any) -> list[int]:
    return [operator.index(size) for size in _listed(shape)]


def _type_name(dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    if dtype is None:
        raise TypeError
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else str(np.dtype(dtype).name)
