"""Encodes and decodes quantized matrices with the native codecs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.reasons import Reason
from restride.tensors.casts import largest_value
from restride.tensors.dtypes import Array
from restride.values.table import format_named
from restride_server import kernel

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def run_encodings(calls: Sequence[EncodeCall], cancel: kernel.CancelFlag | None) -> None:
    for call, faults in zip(calls, kernel.encode([_encoding(call) for call in calls], cancel), strict=True):
        if faults & kernel.NOT_FINITE:
            raise _refusal(
                Reason.NOT_FINITE,
                call.name,
                f"holds NaN or infinity, which {call.format} cannot encode. Repair the weight, or exempt it with a "
                'rule that has quantize = "none".',
            )
        if faults:
            raise _refusal(
                Reason.CAST_OVERFLOW,
                call.name,
                f"has values too large for the scales of {call.format}. Choose another format, or exempt it with a "
                'rule that has quantize = "none".',
            )


def run_decodings(calls: Sequence[DecodeCall], cancel: kernel.CancelFlag | None) -> None:
    for call, faults in zip(calls, kernel.decode([_decoding(call) for call in calls], cancel), strict=True):
        if faults & kernel.NOT_FINITE:
            raise _damaged(call.name)
        if faults:
            limit = f"{call.dtype.name}, which ends at {largest_value(call.dtype.name):.5g}"
            advice = "Choose a wider dtype." if call.dtype.name == "float16" else "Check its scales."
            raise _refusal(Reason.CAST_OVERFLOW, call.name, f"decodes to a value too large for {limit}. {advice}")


def _encoding(call: EncodeCall) -> tuple[Any, ...]:
    format = format_named(call.format)
    return format.encoder, format.block[1], call.dtype.name, _in_runs(call.values), call.results


def _decoding(call: DecodeCall) -> tuple[Any, ...]:
    if not abs(call.factor) <= _LARGEST_FLOAT32:
        raise _damaged(call.name)
    codes, scales, *others = map(_in_runs, (call.codes, call.scales, call.zeros, call.biases, call.groups))
    scaling = call.block, call.scale_dtype and call.scale_dtype.name, scales, float(call.factor), call.zero
    return call.element, call.bits, codes, call.dtype.name, call.result, *scaling, *others


def _in_runs(array: Array | None) -> Array | None:
    """The kernel takes any step between rows, but none between columns."""
    return array if array is None or array.strides[-1] == array.itemsize else np.ascontiguousarray(array)


def _damaged(name: str) -> InputError:
    cause = "has NaN or infinity in its codes or its scales, so it cannot be decoded. Get an undamaged copy."
    return _refusal(Reason.NOT_FINITE, name, cause)


def _refusal(reason: Reason, name: str, cause: str) -> InputError:
    return InputError(reason, f"{sanitize(name) or 'the tensor'} {cause}")
