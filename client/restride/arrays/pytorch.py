"""torch's tensors, bit for bit: as NumPy arrays and back, or a window at a time if they are on a device."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from restride.errors import InputError
from restride.mapping.interfaces import Window
from restride.mapping.windows import copied
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.overlaps import AddressedView
from restride.tensors.spec import TensorSpec
from restride.tensors.tensor import Quantization

_CARRIERS = {1: "uint8", 2: "int16", 4: "int32"}
_QUANTIZED = ("torch.qint8", "torch.quint8", "torch.qint32")
_dtype_of = cache(dtypes.as_dtype)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> tuple[Array, DType]:
    """The tensor's values: a view, unless it is quantized, or lazily negated or conjugated."""
    import torch

    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise InputError(Reason.NOT_A_TENSOR, f"a {kind} tensor has no strides. Make it dense first.")
    if not tensor.is_cpu:
        raise InputError(Reason.DEVICE_NOT_CPU, f"the tensor is on {tensor.device}. Copy it to the CPU.")
    if tensor.is_quantized and str(tensor.dtype) in _QUANTIZED:
        tensor = tensor.int_repr()
    dtype = _dtype_of(tensor.dtype)
    if dtype.is_builtin:
        return tensor.numpy(force=True), dtype
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.view(getattr(torch, _CARRIERS[dtype.width_bytes])).numpy().view(dtype.numpy), dtype


def to_torch(array: Array, dtype: DType) -> Any:
    """A view of a writable array, which has the type `dtype` or its carrier."""
    import torch

    if dtype.is_builtin:
        return torch.from_numpy(array)
    if not hasattr(torch, dtype.name):
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"torch has no dtype {dtype.name}. Use NumPy for this tensor.")
    return torch.from_numpy(array.view(_CARRIERS[dtype.width_bytes])).view(getattr(torch, dtype.name))


def torch_view(block: Any, offset_bytes: int, spec: TensorSpec) -> Any:
    """The tensor that lies at an offset in a torch tensor of one axis, which holds its elements or its bytes."""
    width_bytes = block.element_size()
    data = block[offset_bytes // width_bytes : (offset_bytes + spec.size_bytes) // width_bytes]
    if _dtype_of(block.dtype) is not spec.dtype:
        # A plain file's elements may not be aligned, which torch needs.
        data = data.clone() if offset_bytes % spec.dtype.width_bytes else data
        data = data.view(to_torch(np.empty(0, spec.dtype.carrier), spec.dtype).dtype)
    return data.view(spec.shape)


def torch_quantization(tensor: Any) -> Quantization:
    import torch

    if tensor.qscheme() == torch.per_tensor_affine:
        return Quantization(tensor.q_scale(), tensor.q_zero_point())
    return Quantization(tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis())


def to_quantized(integers: Any, quantization: Quantization, position: int | None) -> Any:
    """A quantized torch tensor, with its vectors along the axis at `position`."""
    import torch

    if position is None:
        return torch._make_per_tensor_quantized_tensor(integers, quantization.scale, quantization.zero_point)
    scales, zero_points = torch.from_numpy(quantization.scale), torch.from_numpy(quantization.zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scales, zero_points, position)


def is_on_device(value: Any) -> bool:
    """Whether this is a plain torch tensor outside the host's memory."""
    if not is_torch(value) or value.is_cpu:
        return False
    return value.layout is sys.modules["torch"].strided and not (value.is_quantized or value.is_nested)


class StagedTensor:
    """A `Reader`, which can also be written to. `gate.stager` makes one, and each copy runs inside `caller()`."""

    def __init__(self, tensor: Any, caller: Callable[[], AbstractContextManager[None]]) -> None:
        self._tensor, self._caller = tensor.detach(), caller
        self._dtype = dtypes.as_dtype(tensor.dtype)
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.itemsize = self._dtype.width_bytes
        self.strides_elements: tuple[int, ...] | None = None if tensor.is_contiguous() else tuple(tensor.stride())

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        with self._caller():
            tensor = self._tensor if window is None else self._view(window)
            return copied(from_torch(tensor.to("cpu", copy=True))[0], out)

    def write(self, window: Window, values: Array) -> None:
        carrier = np.require(values, requirements=["C", "W"]).view(self._dtype.carrier)
        # Only in this mode may a tensor that was made in it be written. Any other may be too.
        with self._caller(), sys.modules["torch"].inference_mode():
            self._view(window).copy_(to_torch(carrier, self._dtype))

    def addressed(self, name: str) -> AddressedView:
        tensor, width = self._tensor, self.itemsize
        strides_bytes = tuple(stride * width for stride in tensor.stride())
        return AddressedView(name, str(tensor.device), tensor.data_ptr(), self.shape, strides_bytes, width)

    def snapshot(self) -> "StagedTensor":
        with self._caller():
            return StagedTensor(self._tensor.clone(), self._caller)

    def _view(self, window: Window) -> Any:
        return self._tensor.as_strided(window.shape, window.strides, self._tensor.storage_offset() + window.offset)
