"""Reads and writes a torch tensor on any device, one window at a time, through the host's memory."""

from typing import Any

import numpy as np

from restride.arrays.pytorch import from_torch, is_torch, to_torch
from restride.errors import InputError, sanitize
from restride.mapping.interfaces import Window
from restride.mapping.windows import copied
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.overlaps import AddressedView


def is_on_device(value: Any) -> bool:
    """Whether this is a plain torch tensor outside the host's memory."""
    return is_torch(value) and not value.is_cpu and not (value.is_quantized or value.is_sparse or value.is_nested)


class StagedTensor:
    """A `Reader`, which can also be written to."""

    def __init__(self, name: str, tensor: Any) -> None:
        if tensor.is_meta:
            raise InputError(
                Reason.UNSUPPORTED_TENSOR, f"{sanitize(name)}: it is a meta tensor, which has a shape but no data."
            )
        self._tensor = tensor.detach()
        self._dtype = dtypes.as_dtype(tensor.dtype)
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.itemsize = self._dtype.width_bytes
        self.strides_elements: tuple[int, ...] | None = None if tensor.is_contiguous() else tuple(tensor.stride())

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        tensor = self._tensor if window is None else self._view(window)
        return copied(from_torch(tensor.to("cpu", copy=True))[0], out)

    def write(self, window: Window, values: Array) -> None:
        carrier = np.require(values, requirements=["C", "W"]).view(self._dtype.carrier)
        self._view(window).copy_(to_torch(carrier, self._dtype))

    def addressed(self, name: str) -> AddressedView:
        tensor, width = self._tensor, self.itemsize
        strides_bytes = tuple(stride * width for stride in tensor.stride())
        return AddressedView(name, str(tensor.device), tensor.data_ptr(), self.shape, strides_bytes, width)

    def snapshot(self) -> "StagedTensor":
        return StagedTensor("", self._tensor.clone())

    def _view(self, window: Window) -> Any:
        return self._tensor.as_strided(window.shape, window.strides, self._tensor.storage_offset() + window.offset)
