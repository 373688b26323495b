"""The calls that copy one tensor: into another layout, or into another view."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from restride import arguments, limits
from restride.arrays import operands
from restride.arrays.operands import Operand, Wrapping
from restride.errors import InputError, sanitize
from restride.io.aliases import is_mapped
from restride.pipeline.sinks import apart_from
from restride.reasons import Reason
from restride.remote.protocol.operations import CONVERT_LAYOUT, RELAYOUT, Operation
from restride.remote.transport.interface import Session
from restride.tensors import casts, dtypes, layout, views
from restride.tensors.device import Device, as_device, to_message
from restride.tensors.dtypes import Array
from restride.tensors.tensor import Tensor, labelled, write_labels
from restride.v1.layout_pb2 import Cast, ConvertLayoutRequest, Factors, RelayoutRequest


def convert_layout(
    session: Session,
    x: Any,
    source: str | None,
    target: str,
    *,
    sizes: Mapping[str, int] | None = None,
    target_device: Device | str | None = None,
    out: Any = None,
    dtype: Any = None,
    overflow: str | None = None,
    scale: Any = None,
    shift: Any = None,
    axis: str | int | None = None,
) -> Any:
    """Copies a tensor into another layout, and casts it in the same pass if asked.

    Args:
        x: The tensor, with any strides.
        source: Its layout, such as "NCHW". It may be None for a `Tensor` that has one.
        target: The layout of the result. A letter that only one of the layouts has must have length 1.
        sizes: The logical sizes that a blocked or merged `source` hides, such as `{"C": 7}`.
        target_device: A label for the result. It must be a CPU.
        out: Where to write the result. It must have the result's shape and dtype.
        dtype: The float type to cast to, as a name, or as a dtype of NumPy, torch, JAX or MLX.
        overflow: What a cast does with a finite value that is too large: "refuse" (the default), "saturate" or "ieee".
        scale: A number, or a vector along `axis`. The result is `x * scale + shift`, computed in float32.
        shift: A number, or a vector along `axis`.
        axis: The letter of `source`, or the position in `x`, that the vectors run along.

    Returns:
        `out`, or else a new C-contiguous tensor: a torch tensor for torch, and a NumPy array for anything else.

    Raises:
        restride.InputError: The layouts do not fit the tensor, the cast is not supported, or a value overflows.

    Example:
        >>> import numpy as np, restride
        >>> pixels = np.array([[[0, 10, 20], [2, 12, 22]]], np.uint8)
        >>> restride.connect().convert_layout(pixels, "HWC", "CHW", dtype="float32", scale=0.5).tolist()
        [[[0.0, 1.0]], [[5.0, 6.0]], [[10.0, 11.0]]]
    """
    sizes = arguments.sizes(sizes)
    request = ConvertLayoutRequest(cast=_cast_message(dtype, overflow, scale, shift, axis))
    operand = operands.as_array(x)
    array = operands.describe(operand, request.tensor, session.transport.can_carry)
    destination = None if out is None else operands.writable(out)
    if operand.labels is not None and operand.labels.layout:
        source = _agreed("the tensor", operand.labels.layout, source or operand.labels.layout)
    source, target = arguments.text("the source layout", source), arguments.text("the target layout", target)
    limits.LAYOUT_LENGTH.check(max(len(source), len(target)))
    request.tensor.layout, request.target_layout = source, target
    request.tensor.sizes.update(sizes)
    if target_device is not None:
        request.target_device.CopyFrom(to_message(as_device(target_device)))
    if isinstance(out, Tensor) and out.layout:
        _agreed("out", out.layout, target)
    return _copy(session, CONVERT_LAYOUT, request, operand._replace(array=array), out, destination)


def relayout(
    session: Session,
    view: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    overflow: str | None = None,
    scale: Any = None,
    shift: Any = None,
    axis: str | int | None = None,
) -> Any:
    """Copies any view into any other, in element order, and casts it in the same pass if asked.

    Args:
        view: The tensor, with any strides.
        out: Where to write the result: any writable view with the result's dtype and number of elements.
        dtype: The float type to cast to, as in `convert_layout`.
        overflow: As in `convert_layout`.
        scale: A number, or a vector along `axis`. The result is `view * scale + shift`, computed in float32.
        shift: A number, or a vector along `axis`.
        axis: The position in `view` that the vectors run along, or a letter if it is a `Tensor` with a layout.

    Returns:
        `out`, or else a new C-contiguous tensor: a torch tensor for torch, and a NumPy array for anything else.

    Raises:
        restride.InputError: `out` does not fit the view, the cast is not supported, or a value overflows.

    Example:
        >>> import numpy as np, restride
        >>> restride.connect().relayout(np.arange(6.0).reshape(2, 3).T, out=np.empty(6, np.float16), dtype="float16")
        array([0., 3., 1., 4., 2., 5.], dtype=float16)
    """
    request = RelayoutRequest(cast=_cast_message(dtype, overflow, scale, shift, axis))
    operand = operands.as_array(view)
    array = operands.describe(operand, request.source, session.transport.can_carry)
    destination = None if out is None else operands.writable(out)
    return _copy(session, RELAYOUT, request, operand._replace(array=array), out, destination)


def empty(session: Session, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
    """Allocates an array that this client moves at the least cost: in shared memory, if the server can map it.

    Args:
        shape: The size of each axis.
        dtype: Anything that `numpy.dtype` takes, or the name of a type of ml_dtypes, such as "bfloat16".

    Returns:
        An uninitialised, C-contiguous NumPy array.

    Raises:
        restride.Error: The shape or the dtype is invalid, or there is not enough memory.

    Example:
        >>> import restride
        >>> restride.connect().empty((2, 3), "float16").shape
        (2, 3)
    """
    shape = arguments.shape([shape] if isinstance(shape, int | np.integer) else shape)
    try:
        numpy = dtypes.as_numpy_dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise arguments.wrong_type("dtype", dtype, "a NumPy dtype") from None
    element = dtypes.from_numpy(numpy)
    size_bytes = limits.checked_count(shape, element.width_bytes) * element.width_bytes
    return np.ndarray(shape, element.numpy, session.transport.allocate(size_bytes))


def _agreed(subject: str, label: str, stated: str) -> str:
    if layout.parse(label) != layout.parse(arguments.text("the layout", stated)):
        raise InputError(
            Reason.LAYOUT_MISMATCH, f"{subject} is labelled {sanitize(label)}, but the call says {sanitize(stated)}."
        )
    return stated


def _copy(
    session: Session,
    operation: Operation[Any, Any],
    request: ConvertLayoutRequest | RelayoutRequest,
    source: Operand,
    out: Any,
    destination: Operand | None,
) -> Any:
    """Sends a request that describes its source. `destination` is `out` as an operand."""
    if destination is None:
        response, buffers = session.invoke(operation, request, [source.array])
        return operands.wrap_result(operands.typed(buffers[0], response.tensor), response.tensor, source.wrapping)
    array = destination.array
    is_direct = session.transport.can_carry(array) and array.dtype.isnative
    is_direct = is_direct and not np.may_share_memory(source.array, array)
    if is_direct and is_mapped(array) and is_mapped(source.array):
        is_direct = apart_from([array], [source.array])[0] is source.array
    if is_direct:
        views.describe(array, request.destination, destination.dtype)
    else:
        views.describe_view(destination.dtype, array.shape, None, request.destination)
    if isinstance(out, Tensor):
        write_labels(out, request.destination)
    operands.mark_written(out)
    response, buffers = session.invoke(operation, request, [source.array], [array] if is_direct else None)
    if not is_direct:
        np.copyto(array, operands.typed(buffers[0], response.tensor), casting="equiv")
    return (
        labelled(out, response.tensor)
        if source.labels is not None and Wrapping.LABELLED not in destination.wrapping
        else out
    )


def _cast_message(dtype: Any, overflow: str | None, scale: Any, shift: Any, axis: str | int | None) -> Cast | None:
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
