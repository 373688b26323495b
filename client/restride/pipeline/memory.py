"""Tensors that are already in memory, as a `Source`."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from restride.arrays import gate, operands
from restride.arrays.pytorch import is_on_device, is_torch
from restride.arrays.trees import flattened, is_module, unwrapped
from restride.errors import InputError, error_context, prefixed
from restride.formats.opening import noting_placeholders
from restride.formats.source import Source, StoredTensor
from restride.mapping.windows import ArrayReader
from restride.pipeline.evidence import remembered_labels, remembered_marks
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.tensor import quantization_message


def tree_source(tree: Any) -> Source:
    """A module, or mappings and lists of tensors. It is checked and labelled as its file would be."""
    left_out: list[str] = []
    source = checked_source(flattened("the model", tree, left_out))
    labels = remembered_labels(source.given.items())
    return replace(
        source,
        tensors=[
            tensor._replace(**labels[tensor.name]) if tensor.name in labels else tensor for tensor in source.tensors
        ],
        metadata=remembered_marks(source.given),
        left_out=left_out,
        module=unwrapped(tree) if is_module(tree) else None,
    )


def checked_source(tensors: Mapping[str, Any]) -> Source:
    """A state dict of ZeRO-3 has lost the marks of its parameters, so only its shapes tell, as in a file."""
    is_state_dict = len(tensors) > 1 and all(map(is_torch, tensors.values()))
    return noting_placeholders(memory_source(tensors), "the model", is_checkpoint=is_state_dict)


def memory_source(tensors: Mapping[str, Any]) -> Source:
    """Nothing is copied. A tensor of another library than NumPy, torch or MLX is not looked at until it is read."""
    stored = []
    firsts: dict[Hashable, str] = {}
    for name, value in tensors.items():
        try:
            tensor, array = _stored(name, value)
            first = firsts.setdefault(gate.tie_key(value, array), name)
            stored.append(tensor if first == name else tensor._replace(tied_to=first))
        except InputError as error:
            raise prefixed(name, error) from None
    return Source(stored, given=tensors)


def _stored(name: str, value: Any) -> tuple[StoredTensor, Array | None]:
    """With its array, if it has been looked at."""
    if is_torch(value):
        if refusal := gate.partitioned(value):
            raise refusal
        if (gate.lack_of_data(value) or is_on_device(value)) and not value.is_nested:
            return StoredTensor(name, dtypes.as_dtype(value.dtype), tuple(value.shape), gate.stager(name, value)), None
    # MLX can evaluate a lazy array only in the thread that made it.
    elif hasattr(value, "shape") and hasattr(value, "dtype") and not _is_mlx(value):
        dtype = dtypes.as_dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))
        return StoredTensor(name, dtype, tuple(value.shape), partial(_open, name, value)), None
    array, dtype, _, labels = operands.as_array(value)
    return StoredTensor(
        name,
        dtype,
        array.shape,
        partial(ArrayReader, array),
        quantization=quantization_message(labels.quantization) if labels and labels.quantization else None,
        layout=(labels and labels.layout) or "",
        sizes=labels.sizes if labels else {},
    ), array


def _is_mlx(value: Any) -> bool:
    return "mlx.core" in sys.modules and isinstance(value, sys.modules["mlx.core"].array)


def _open(name: str, value: Any) -> ArrayReader:
    with error_context(name):
        return ArrayReader(operands.as_array(value).array)
