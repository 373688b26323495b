"""A caller's tensor as a call works on it, and a result wrapped as the caller's was."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import gate
from restride.arrays.distributed import is_dtensor
from restride.arrays.pytorch import from_torch, is_torch, to_quantized, to_torch, torch_quantization
from restride.errors import Error, InputError, prefixed, sanitize
from restride.reasons import Reason
from restride.tensors import dtypes, views
from restride.tensors.dtypes import Array, DType
from restride.tensors.quantization import whole_axis
from restride.tensors.tensor import Tensor, labelled, write_labels
from restride.v1 import tensor_pb2

# kDLCPU, kDLCUDAHost, kDLROCMHost and kDLCUDAManaged.
_HOST_DEVICES = (1, 3, 11, 13)
_UNSIGNED = 1
_BY_CODE_AND_BITS = {
    (4, 16): "bfloat16",
    (7, 8): "float8_e3m4",
    (8, 8): "float8_e4m3",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


class Wrapping(Flag):
    NUMPY = 0
    TORCH = auto()
    TORCH_QUANTIZED = auto()
    LABELLED = auto()


class Operand(NamedTuple):
    array: Array
    """A view of the caller's memory wherever there can be one, in either byte order."""
    dtype: DType
    wrapping: Wrapping = Wrapping.NUMPY
    labels: Tensor | None = None


def as_array(value: Any) -> Operand:
    if type(value) is np.ndarray:
        return Operand(value, dtypes.from_numpy(value.dtype))
    if isinstance(value, Tensor):
        inner = as_array(value.array)
        if (own := inner.labels) is not None:
            value = Tensor(
                value.array,
                value.layout or own.layout,
                value.device or own.device,
                value.quantization or own.quantization,
                sizes=value.sizes or own.sizes,
            )
        return Operand(inner.array, inner.dtype, inner.wrapping | Wrapping.LABELLED, value)
    try:
        if not is_torch(value):
            return as_array(_as_numpy(value))
        if value.is_cpu and (refusal := gate.lack_of_data(value)):
            raise refusal
        if not value.is_quantized:
            return Operand(*from_torch(value), Wrapping.TORCH)
        labels = Tensor(value, quantization=torch_quantization(value))
        return Operand(*from_torch(value), Wrapping.TORCH | Wrapping.TORCH_QUANTIZED, labels)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(
            Reason.NOT_A_TENSOR, f"this {type(value).__name__} cannot be read: {sanitize(error)}"
        ) from error


def _as_numpy(value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    mlx = sys.modules.get("mlx.core")
    if mlx and isinstance(value, mlx.array) and value.dtype == mlx.bfloat16:
        # NumPy cannot read the format that MLX states for this type.
        return _as_numpy(value.view(mlx.uint16)).view(dtypes.from_name("bfloat16").numpy)
    with suppress(TypeError, ValueError, RuntimeError, BufferError):
        return np.asarray(memoryview(value))
    _check_on_host(value)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    raise InputError(
        Reason.NOT_A_TENSOR,
        f"this {type(value).__name__} is not a dense tensor. Expected DLPack, the buffer protocol or __array__, "
        "as a NumPy array or a torch tensor has.",
    )


def writable(value: Any, subject: str = "out") -> Operand:
    """A caller's destination, once it is known that writing to the array writes to it. Refusals call it `subject`."""
    if type(value) is np.ndarray:
        target = as_array(value)
    else:
        try:
            target = as_array(value)
        except InputError as error:
            raise prefixed(subject, error) from None
        if is_torch(value):
            is_copy = gate.is_copied_by_torch(value)
        else:
            is_copy = not np.may_share_memory(target.array, as_array(value).array)
        if is_copy and target.array.size:
            raise InputError(
                Reason.OUT_NOT_WRITABLE, f"{subject}, a {type(value).__name__}, gives only copies of its values."
            )
    array = target.array
    flags = array.flags
    if not flags.c_contiguous:
        views.check_no_overlap(array.shape, array.strides, array.itemsize)
    if not flags.writeable:
        raise InputError(Reason.OUT_NOT_WRITABLE, f"{subject} is read-only. Give a writable array.")
    return target


def describe(operand: Operand, message: tensor_pb2.Tensor, can_carry: Callable[[Array], bool]) -> Array:
    """Writes the operand and its labels into `message`, and returns the array to send: where it lies, if it can."""
    array = operand.array
    if not (array.dtype.isnative and can_carry(array)):
        array = views.compacted(array)
    views.describe(array, message, operand.dtype)
    if operand.labels is not None:
        write_labels(operand.labels, message)
    return array


def mark_written(value: Any) -> None:
    """Tells autograd that a torch tensor's memory has changed, so that it refuses a gradient from the old values."""
    while isinstance(value, Tensor):
        value = value.array
    if is_torch(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)
        if is_dtensor(value):
            mark_written(value._local_tensor)


def typed(buffer: Array, message: tensor_pb2.Tensor) -> Array:
    """The C-contiguous result that `message` describes."""
    dtype = dtypes.of_message(message)
    return buffer if dtype.has_blocks else np.ndarray(message.shape[:], dtype.numpy, buffer)


def wrap_result(array: Array, message: tensor_pb2.Tensor, wrapping: Wrapping) -> Any:
    if wrapping is Wrapping.NUMPY:
        return array
    result = to_torch(array, dtypes.from_code(message.dtype)) if Wrapping.TORCH in wrapping else array
    if Wrapping.LABELLED in wrapping:
        return labelled(result, message)
    return _requantized(labelled(result, message)) if Wrapping.TORCH_QUANTIZED in wrapping else result


def _requantized(tensor: Tensor) -> Any:
    """A quantized torch tensor, or the `Tensor` itself where its axis is blocked or merged, which torch cannot say."""
    assert tensor.quantization is not None
    axis = tensor.quantization.axis
    if isinstance(axis, str) and (axis := whole_axis(axis, tensor.layout or "")) is None:
        return tensor
    return to_quantized(tensor.array, tensor.quantization, axis)


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Exported(NamedTuple):
    capsule: object

    def __dlpack__(self, **options: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def _check_on_host(value: Any) -> None:
    if hasattr(value, "__dlpack_device__") and (code := int(value.__dlpack_device__()[0])) not in _HOST_DEVICES:
        raise InputError(Reason.DEVICE_NOT_CPU, f"the tensor is on a device of DLPack type {code}. Copy it to the CPU.")


def _from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        capsule = value.__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        name = _BY_CODE_AND_BITS.get((head.code, head.bits))
        if name is None:
            raise
    # The capsule is ours alone, so NumPy may be told that it holds unsigned integers of the same width.
    head.code = _UNSIGNED
    return np.from_dlpack(_Exported(capsule)).view(dtypes.from_name(name).numpy)  # type: ignore[arg-type]
