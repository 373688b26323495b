"""Reads and writes a torch tensor on any device, one window at a time, through the host's memory."""

from typing import Any

import numpy as np

from restride.arrays.pytorch import from_torch, is_torch, to_torch
from restride.errors import InputError, sanitize
from restride.mapping.windows import Window
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.overlaps import AddressedView


def is_on_device(value: Any) -> bool:
    """Whether this is a plain torch tensor outside the host's memory."""
    return is_torch(value) and not value.is_cpu and not (value.is_quantized or value.is_sparse or value.is_nested)


class StagedTensor:
    def __init__(self, name: str, tensor: Any) -> None:
        if tensor.is_meta:
            raise InputError(
                Reason.UNSUPPORTED_TENSOR, f"{sanitize(name)}: it is a meta tensor, which has a shape but no data."
            )
        self._tensor = tensor.detach()
        self._dtype = dtypes.as_dtype(tensor.dtype)
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.strides_elements: tuple[int, ...] = tuple(tensor.stride())

    def read(self, window: Window) -> Array:
        return from_torch(self._view(window).to("cpu", copy=True))[0]

    def write(self, window: Window, values: Array) -> None:
        carrier = np.require(values, requirements=["C", "W"]).view(self._dtype.carrier)
        self._view(window).copy_(to_torch(carrier, self._dtype))

    def whole(self) -> Array:
        return from_torch(self._tensor.to("cpu", copy=True))[0]

    def addressed(self, name: str) -> AddressedView:
        tensor, width = self._tensor, self._tensor.element_size()
        strides_bytes = tuple(stride * width for stride in self.strides_elements)
        return AddressedView(name, str(tensor.device), tensor.data_ptr(), self.shape, strides_bytes, width)

    def snapshot(self) -> "StagedTensor":
        return StagedTensor("", self._tensor.clone())

    def _view(self, window: Window) -> Any:
        return self._tensor.as_strided(window.shape, window.strides, self._tensor.storage_offset() + window.offset)
