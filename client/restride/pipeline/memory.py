"""Tensors that are already in memory, as a `Source`."""

import sys
import weakref
from collections.abc import ItemsView, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from restride.arrays import gate, operands
from restride.arrays.distributed import is_on_several_devices, jax_reader
from restride.arrays.pytorch import is_on_device, is_torch
from restride.arrays.trees import flattened, is_module, is_pairs, unwrapped
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.formats.opening import noting_placeholders
from restride.formats.source import Source, StoredTensor, with_ties
from restride.io.watching import watch_with
from restride.mapping.interfaces import Reader
from restride.mapping.windows import ArrayReader
from restride.pipeline.evidence import remembered_labels, remembered_marks
from restride.pipeline.heads import are_equal
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.tensor import Tensor, quantization_message

# torch's own generators give tensors that stay as they are.
_LASTING = ("Module.named_parameters", "Module.named_buffers")


def tree_source(tree: Any) -> Source:
    """A module, or mappings and lists of tensors. It is checked and labelled as its file would be."""
    left_out: list[str] = []
    source = checked_source(settled("the model", tree, left_out))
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


def watch_tensors(source: Source) -> None:
    """Has the job raise SOURCE_CHANGED if a tensor in memory is written to from now on, as by an optimizer's step.

    torch counts the writes to each tensor. NumPy does not, and neither does torch through `.data` or in inference mode.
    """
    given = ((name, value.array if isinstance(value, Tensor) else value) for name, value in source.given.items())
    counted = [(name, value, value._version) for name, value in given if is_torch(value) and not value.is_inference()]

    def check() -> None:
        for name, tensor, writes in counted:
            if tensor._version != writes:
                raise Error(
                    Reason.SOURCE_CHANGED,
                    f"{sanitize(name)} was written to while the model was being read, so the result would mix two "
                    "states of it. Wait for the call before the next optimizer step, or pass a copy.",
                    "ABORTED",
                )

    watch_with(check)


def settled(subject: str, tree: Any, left_out: list[str] | None = None) -> dict[str, Any]:
    """As `flattened`, with the values that the tensors had when they came.

    A generator may reuse or free a tensor's memory for the next, so each is copied as it comes. One that proves to
    last unchanged then takes its place back, with its ties and all that is remembered of it.
    """
    if not is_pairs(tree) or isinstance(tree, Sequence | ItemsView) or getattr(tree, "__qualname__", "") in _LASTING:
        return flattened(subject, tree, left_out)
    references: dict[str, weakref.ref[Any]] = {}

    def taken(name: str, value: Any) -> Any:
        if (copy := _copy(value)) is not value and type(value).__weakrefoffset__:
            references[name] = weakref.ref(value)
        return copy

    tensors = flattened(subject, tree, left_out, taken)
    lasting = {name: value for name, reference in references.items() if (value := reference()) is not None}
    changed = {id(value) for name, value in lasting.items() if not _are_same(value, tensors[name])}
    return tensors | {name: value for name, value in lasting.items() if id(value) not in changed}


def _copy(value: Any) -> Any:
    """On the host. What cannot change, or cannot be read, is given back as it is."""
    if isinstance(value, Tensor):
        return replace(value, array=_copy(value.array))
    if is_torch(value):
        return value if gate.lack_of_data(value) else value.detach().to("cpu", copy=True)
    with suppress(InputError):
        if not (type(value) is bytes or hasattr(value, "sharding")):
            return np.array(operands.as_array(value).array)
    return value


def _are_same(first: Any, second: Any) -> bool:
    with suppress(InputError):
        return are_equal(_stored("", first)[0], _stored("", second)[0])
    return False


def checked_source(tensors: Mapping[str, Any]) -> Source:
    """A state dict of ZeRO-3 has lost the marks of its parameters, so only its shapes tell, as in a file."""
    is_state_dict = len(tensors) > 1 and all(map(is_torch, tensors.values()))
    return noting_placeholders(memory_source(tensors), "the model", is_checkpoint=is_state_dict)


def memory_source(tensors: Mapping[str, Any]) -> Source:
    """Nothing is copied. A tensor of another library than NumPy, torch or MLX is not looked at until it is read."""
    stored, tie_keys = [], []
    for name, value in tensors.items():
        try:
            tensor, array = _stored(name, value)
            stored.append(tensor)
            tie_keys.append(gate.tie_key(value, array))
        except InputError as error:
            raise prefixed(name, error) from None
    return Source(with_ties(stored, tie_keys), given=tensors)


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


def _open(name: str, value: Any) -> Reader:
    with error_context(name):
        return jax_reader(value) if is_on_several_devices(value) else ArrayReader(operands.as_array(value).array)
