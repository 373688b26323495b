"""Encodes and decodes quantized matrices with the native codecs, and the handlers of Encode and Decode."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from restride.errors import InputError, error_context, sanitize
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.reasons import Reason
from restride.remote.protocol.operations import DECODING_INPUTS
from restride.tensors import views
from restride.tensors.casts import largest_value
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec, spec_of
from restride.v1 import codec_pb2 as messages
from restride.v1.tensor_pb2 import Tensor
from restride.values.table import format_named
from restride_server import kernel
from restride_server.service.job import Job

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_FLOATS = ("float32", "bfloat16", "float16")
_SCALES = (*_FLOATS, "float8_e4m3fn", "float8_e8m0fnu")
_BITS = {"e4m3": [8], "e2m1": [4], "int8": [8], "uint": range(1, 9)}
_GGUF_ELEMENTS = ("q8_0", "q4_0")
# What the kernel may keep for a call that decodes: tables of values, and the place of each column's scale.
_TABLE_BYTES, _PLACE_BYTES = 8 << 10, 4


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


def encode(request: messages.EncodeRequest) -> Job[messages.EncodeResponse]:
    planned = []
    for call in request.calls:
        with error_context(call.name):
            format, values = format_named(call.format), _checked(call.values, "values", _FLOATS)
            if format.name != "fp8-block" and not format.divides(values.shape):
                cause = f"{format.name} has blocks of {format.block[1]} columns, which do not divide {values.shape[1]}."
                raise InputError(Reason.INVALID_SHAPE, cause)
            planned.append((call.name, format.name, values, format.coded_specs(values)))

    def run(inputs: Sequence[Array], outputs: Sequence[Array], cancel: kernel.CancelFlag | None) -> None:
        results = iter(outputs)
        calls = [
            EncodeCall(name, format, values.dtype, _viewed(buffer, values), [next(results) for _ in specs])
            for (name, format, values, specs), buffer in zip(planned, inputs, strict=True)
        ]
        run_encodings(calls, cancel)

    tensors = [spec.message() for *_, specs in planned for spec in specs]
    return Job(messages.EncodeResponse(tensors=tensors), [tensor.size_bytes for tensor in tensors], run)


def decode(request: messages.DecodeRequest) -> Job[messages.DecodeResponse]:
    planned = []
    for call in request.calls:
        with error_context(call.name):
            result = _checked(call.result, "result", _FLOATS, has_buffer=False)
            planned.append((call, result, _decoding_inputs(call, *result.shape)))

    def run(inputs: Sequence[Array], outputs: Sequence[Array], cancel: kernel.CancelFlag | None) -> None:
        buffers = iter(inputs)
        calls = [_bound(*plan, buffers, output) for plan, output in zip(planned, outputs, strict=True)]
        try:
            run_decodings(calls, cancel)
        except InputError:
            raise
        except ValueError as error:
            # The values of `groups` come with the data, so only the kernel checks them.
            raise InputError(Reason.INVALID_ARGUMENT, f"a call cannot be decoded: {error}.") from None

    tensors = [result.message() for _, result, _ in planned]
    scratch_bytes = sum(_TABLE_BYTES + _PLACE_BYTES * result.shape[1] for _, result, _ in planned)
    return Job(messages.DecodeResponse(tensors=tensors), [tensor.size_bytes for tensor in tensors], run, scratch_bytes)


def _decoding_inputs(call: messages.DecodeCall, rows: int, columns: int) -> dict[str, TensorSpec]:
    """Checks a call, and gives the tensors that it has, in the order of their buffers."""
    given = [field for field in DECODING_INPUTS[1:] if call.HasField(field)]
    if call.element in _GGUF_ELEMENTS:
        format = format_named(call.element)
        _require(not given and not columns % format.block[1], f"{format.name} takes whole blocks, and only codes")
        row_bytes = int(columns * format.bits) // 8
    else:
        known = ", ".join([*_BITS, *_GGUF_ELEMENTS])
        _require(call.element in _BITS, f"element is {sanitize(call.element)}, which is not one of {known}")
        _require(call.bits in _BITS[call.element], f"a code of {call.element} cannot have {call.bits} bits")
        row_bytes = -(-columns * call.bits // 8)
    _require(-(1 << 15) <= call.zero < 1 << 15, f"zero is {call.zero}, which does not fit 16 bits")
    specs = {"codes": _checked(call.codes, "codes", ["uint8"])}
    shapes: dict[str, tuple[int, ...]] = {"codes": (rows, max(row_bytes, specs["codes"].shape[1]))}
    if given:
        _require(given[0] == "scales", f"{given[0]} needs scales")
        _require(min(call.block_rows, call.block_columns) > 0, "block_rows and block_columns must be 1 or more")
        scales = _checked(call.scales, "scales", _SCALES)
        names = {"scales": _SCALES, "zeros": ["int16"], "biases": [scales.dtype.name], "groups": ["int32"]}
        specs |= {field: _checked(getattr(call, field), field, names[field]) for field in given}
        grid = -(-rows // call.block_rows), scales.shape[1] if "groups" in given else -(-columns // call.block_columns)
        shapes |= {"scales": grid, "zeros": grid, "biases": grid, "groups": (columns,)}
    for field, spec in specs.items():
        if spec.shape != shapes[field]:
            cause = f"{field} has the shape {spec.shape}, but a result of {(rows, columns)} needs {shapes[field]}."
            raise InputError(Reason.INVALID_SHAPE, cause)
    return specs


def _bound(
    call: messages.DecodeCall, result: TensorSpec, specs: dict[str, TensorSpec], buffers: Iterator[Array], output: Array
) -> DecodeCall:
    arrays: dict[str, Any] = {field: _viewed(next(buffers), spec) for field, spec in specs.items()}
    if "scales" in specs:
        arrays |= {"scale_dtype": specs["scales"].dtype, "block": (call.block_rows, call.block_columns)}
    return DecodeCall(
        call.name,
        call.element,
        call.bits,
        dtype=result.dtype,
        result=_viewed(output, result),
        factor=call.factor if call.HasField("factor") else 1.0,
        zero=call.zero,
        **arrays,
    )


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise InputError(Reason.INVALID_ARGUMENT, f"{rule}.")


def _checked(tensor: Tensor, field: str, dtype_names: Sequence[str], *, has_buffer: bool = True) -> TensorSpec:
    with error_context(field):
        spec, rank = spec_of(tensor), 1 if field == "groups" else 2
        if spec.dtype.name not in dtype_names:
            cause = f"the dtype is {spec.dtype.name}, but it must be {' or '.join(dtype_names)}."
            raise InputError(Reason.UNSUPPORTED_DTYPE, cause)
        if len(spec.shape) != rank or not spec.length:
            raise InputError(
                Reason.INVALID_SHAPE, f"the shape is {spec.shape}. Expected rank {rank}, and no size of 0."
            )
        _require(not (tensor.strides_elements or tensor.offset_bytes), "it must have no strides and no offset")
        if has_buffer and tensor.size_bytes != spec.size_bytes:
            cause = f"the data has {tensor.size_bytes} bytes, but its dtype and shape take {spec.size_bytes}."
            raise InputError(Reason.DATA_SIZE_MISMATCH, cause)
        return spec


def _viewed(buffer: Array, spec: TensorSpec) -> Array:
    return np.ndarray(spec.shape, spec.dtype.carrier, views.span(buffer))
