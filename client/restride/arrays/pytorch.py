"""Views torch's tensors as NumPy arrays and back, bit for bit. Only a caller who has torch gets here."""

import sys
from typing import Any

from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.tensor import Quantization

_CARRIERS = {1: "uint8", 2: "int16", 4: "int32"}
_QUANTIZED = ("torch.qint8", "torch.quint8", "torch.qint32")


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
    if str(tensor.dtype) in _QUANTIZED:
        tensor = tensor.int_repr()
    dtype = dtypes.from_name(str(tensor.dtype).removeprefix("torch."))
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if dtype.is_builtin:
        return tensor.numpy(), dtype
    return tensor.view(getattr(torch, _CARRIERS[dtype.width_bytes])).numpy().view(dtype.numpy), dtype


def to_torch(array: Array, dtype: DType) -> Any:
    """A view of a writable array, which has the type `dtype` or its carrier."""
    import torch

    if dtype.is_builtin:
        return torch.from_numpy(array)
    if not hasattr(torch, dtype.name):
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"torch has no dtype {dtype.name}. Use NumPy for this tensor.")
    return torch.from_numpy(array.view(_CARRIERS[dtype.width_bytes])).view(getattr(torch, dtype.name))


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
