"""Views a DLPack tensor, with the element types that NumPy itself cannot import."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array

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


def check_on_host(value: Any) -> None:
    if hasattr(value, "__dlpack_device__") and (code := int(value.__dlpack_device__()[0])) not in _HOST_DEVICES:
        raise InputError(Reason.DEVICE_NOT_CPU, f"the tensor is on a device of DLPack type {code}. Copy it to the CPU.")


def view(value: Any) -> Array:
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
