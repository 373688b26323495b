"""Tensors that are already in memory, as a `Source`."""

import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from restride.arrays import operands
from restride.arrays.pytorch import StagedTensor, is_on_device, is_torch
from restride.arrays.trees import flattened, is_module
from restride.errors import InputError, error_context, prefixed
from restride.formats.source import Source, StoredTensor
from restride.mapping.windows import ArrayReader
from restride.pipeline.evidence import remembered_marks
from restride.tensors import dtypes
from restride.tensors.tensor import Tensor, quantization_message


def tree_source(tree: Any) -> Source:
    """A module, or mappings and lists of tensors."""
    source = memory_source(flattened("the model", tree))
    return replace(source, metadata=remembered_marks(source.given), module=tree if is_module(tree) else None)


def memory_source(tensors: Mapping[str, Any]) -> Source:
    """Nothing is copied. A tensor of another library than NumPy, torch or MLX is not looked at until it is read."""
    stored = []
    firsts: dict[Hashable, str] = {}
    for name, value in tensors.items():
        try:
            first = firsts.setdefault(tie_key(value), name)
            stored.append(_stored(name, value, None if first == name else first))
        except InputError as error:
            raise prefixed(name, error) from None
    return Source(stored, given=tensors)


def tie_key(value: Any) -> Hashable:
    """Equal for tied tensors, as long as they live."""
    value = value.array if isinstance(value, Tensor) else value
    if is_on_device(value) and value.numel():
        place = (value.untyped_storage()._cdata, value.storage_offset()) if value.is_meta else value.data_ptr()
        return value.device, place, value.dtype, value.shape, value.stride()
    if isinstance(value, np.ndarray) or (is_torch(value) and value.is_cpu):
        with suppress(InputError):  # Of `like`, only the shape need be readable.
            return operands.tie_key(value, operands.as_array(value))
    # One description of a shape may well serve several tensors.
    return id(value) if hasattr(value, "__array__") or hasattr(value, "__dlpack__") else object()


def _stored(name: str, value: Any, tied_to: str | None) -> StoredTensor:
    if is_on_device(value):
        dtype, shape = dtypes.as_dtype(value.dtype), tuple(value.shape)
        return StoredTensor(name, dtype, shape, partial(StagedTensor, name, value), tied_to=tied_to)
    # MLX can evaluate a lazy array only in the thread that made it.
    is_mlx = "mlx.core" in sys.modules and isinstance(value, sys.modules["mlx.core"].array)
    if not (is_torch(value) or is_mlx) and hasattr(value, "shape") and hasattr(value, "dtype"):
        dtype = dtypes.as_dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))
        return StoredTensor(name, dtype, tuple(value.shape), partial(_open, name, value), tied_to=tied_to)
    array, dtype, _, labels = operands.as_array(value)
    return StoredTensor(
        name,
        dtype,
        array.shape,
        partial(ArrayReader, array),
        quantization=quantization_message(labels.quantization) if labels and labels.quantization else None,
        tied_to=tied_to,
        layout=(labels and labels.layout) or "",
        sizes=labels.sizes if labels else {},
    )


def _open(name: str, value: Any) -> ArrayReader:
    with error_context(name):
        return ArrayReader(operands.as_array(value).array)
