"""Hands NumPy results to NumPy, torch, JAX or MLX, bit for bit, and with no copy where the framework allows it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from restride import arguments
from restride.arrays.pytorch import to_torch
from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason
from restride.tensors.device import Device, DeviceType
from restride.tensors.dtypes import Array, DType

# torch knows Metal as mps, and its ROCm builds call their devices cuda.
_TORCH_SPELLINGS = {"metal": "mps", "hip": "cuda"}


def check_framework(framework: str, device: Any = None) -> None:
    """Refuses, before any work is done, a framework that is unknown or not installed, or that cannot use `device`."""
    if not isinstance(framework, str) or framework not in _FRAMEWORKS:
        raise InputError(
            Reason.UNKNOWN_FRAMEWORK, f"framework {sanitize(framework)} is not one of {', '.join(_FRAMEWORKS)}."
        )
    if device is not None and framework != "torch":
        raise InputError(
            Reason.DEVICE_NEEDS_TORCH,
            f'only torch tensors can be moved to the device {sanitize(device)}. Pass framework="torch".',
        )
    _library(framework)
    torch_device(device)


def to_framework(array: Array, dtype: DType, framework: str, device: Any = None) -> Any:
    """The array as a tensor of `framework`, which may share its memory.

    The array has the type `dtype` or its carrier, so a caller need not import ml_dtypes. `device` is for torch alone.
    """
    tensor = _FRAMEWORKS[framework].convert(_library(framework), array, dtype)
    if (target := torch_device(device)) is None:
        return tensor
    with _using(device):
        return tensor.to(target)


def torch_device(device: Any) -> Any:
    """The `torch.device` for a `Device` or for anything that torch takes as one. None stands for the CPU."""
    if device is None:
        return None
    spelling = Device(device) if isinstance(device, DeviceType) else device
    if isinstance(spelling, int):
        spelling = arguments.as_int("device", spelling)
    else:
        kind, colon, index = str(spelling).partition(":")
        spelling = _TORCH_SPELLINGS.get(kind, kind) + colon + index
    with _using(device):
        target = _library("torch").device(spelling)
    return None if target.type == "cpu" else target


@contextmanager
def _using(device: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # What it is depends on torch's build.
        cause = str(error).partition("\n")[0]
        raise Error(
            Reason.DEVICE_UNAVAILABLE, f"torch cannot move tensors to {sanitize(device)}: {sanitize(cause)}"
        ) from None


def _library(framework: str) -> Any:
    module, requirement, _ = _FRAMEWORKS[framework]
    try:
        return sys.modules.get(module) or import_module(module)
    except ImportError:
        raise Error(
            Reason.MISSING_DEPENDENCY, f"framework=\"{framework}\" is not installed. Run: pip install '{requirement}'"
        ) from None


def _to_numpy(numpy: Any, array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype.numpy else array.view(dtype.numpy)


def _to_torch(torch: Any, array: Array, dtype: DType) -> Any:
    """torch has no read-only tensors, negative strides or unaligned elements, so such an array is copied."""
    is_usable = array.flags.aligned and array.flags.writeable and min(array.strides, default=0) >= 0
    return to_torch(array if is_usable else array.copy(), dtype)


def _to_jax(jax: Any, array: Array, dtype: DType) -> Any:
    if not dtype.in_numpy or dtype.name.startswith("float6_"):
        raise _lacks("JAX", dtype)
    # By default, JAX narrows 64-bit values without a word.
    with jax.enable_x64(True):
        return jax.device_put(array.view(dtype.numpy), may_alias=True)


def _to_mlx(mlx: Any, array: Array, dtype: DType) -> Any:
    if dtype.name == "bfloat16":
        return mlx.asarray(array.view(dtype.carrier)).view(mlx.bfloat16)
    element = getattr(mlx, "bool_" if dtype.name == "bool" else dtype.name, None)
    if element is None or not dtype.is_builtin:
        raise _lacks("MLX", dtype)
    # Without the dtype, MLX narrows float64.
    return mlx.asarray(array, dtype=element)


def _lacks(library: str, dtype: DType) -> InputError:
    return InputError(Reason.UNSUPPORTED_DTYPE, f"{library} has no dtype {dtype.name}. Use NumPy for this tensor.")


class _Framework(NamedTuple):
    module: str
    requirement: str
    convert: Callable[[Any, Array, DType], Any]


_FRAMEWORKS = {
    "numpy": _Framework("numpy", "numpy", _to_numpy),
    "torch": _Framework("torch", "torch", _to_torch),
    "jax": _Framework("jax", "jax>=0.8", _to_jax),
    "mlx": _Framework("mlx.core", "mlx>=0.31", _to_mlx),
}
