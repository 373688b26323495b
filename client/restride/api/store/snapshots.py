"""Casts a model for publishing, and copies this process's pieces of it so that training can go on.

The casts need no engine: a trainer may have only the client, and sending float32 away to be cast would cost more than
the publish.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np
import xxhash

from restride.arrays import gate
from restride.arrays.distributed import is_dtensor, local_part
from restride.arrays.pytorch import is_torch, to_torch
from restride.errors import error_context
from restride.formats.source import Source, StoredTensor
from restride.mapping.interfaces import Conversion, Window
from restride.mapping.pieces import Region
from restride.mapping.tensor_map import Input, TensorMap, identity
from restride.pipeline.describe import describe, plan_model
from restride.pipeline.memory import memory_source
from restride.pipeline.run import Runner
from restride.pipeline.sinks import BytesSink
from restride.recipes.config import main_float, stating_dtype
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import TensorSpec
from restride.tensors.views import aligned, round_up
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import Tensor

_ALIGNMENT_BYTES = 64


class Caster:
    """Applies a model-wide dtype as `convert` does. It plans again only when the model's tensors are others."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._known: tuple[object, list[DType], str] = None, [], ""

    def __call__(self, model: Source) -> Source:
        if not self._dtype:
            return model
        key = model.config_json, [(own.name, own.dtype, own.shape, own.tied_to) for own in model.tensors]
        if key != self._known[0]:
            described = describe(model)
            outputs = plan_model(described, PackOptions(dtype=self._dtype)).tensor_map.outputs
            before = main_float(named.tensor for named in described.tensors)
            after = main_float(Tensor(shape=own.spec.shape, **own.spec.dtype.fields) for own in outputs)
            config = stating_dtype(model.config_json, after if after != before else "")
            self._known = key, [output.spec.dtype for output in outputs], config
        _, targets, config = self._known
        if all(own.dtype is target for own, target in zip(model.tensors, targets, strict=True)):
            return model
        tensors = list(map(_cast, model.tensors, targets))
        return replace(model, tensors=tensors, config_json=config, safetensors_header=None)


def _cast(tensor: StoredTensor, dtype: DType) -> StoredTensor:
    return tensor if tensor.dtype is dtype else tensor._replace(dtype=dtype, open=partial(_CastReader, tensor, dtype))


class _CastReader:
    def __init__(self, tensor: StoredTensor, dtype: DType) -> None:
        self._tensor, self._reader, self._dtype = tensor, tensor.open(), dtype
        self.shape, self.strides_elements = self._reader.shape, self._reader.strides_elements

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        values = self._reader.read(window).view(self._tensor.dtype.numpy)
        out = np.empty(values.shape, self._dtype.carrier) if out is None else out
        result = out.view(self._dtype.numpy)
        with np.errstate(all="ignore"):
            is_rounded_twice = (self._tensor.dtype.name, self._dtype.name) == ("float64", "bfloat16")
            np.copyto(result, _rounded_to_odd(values) if is_rounded_twice else values, "unsafe")
            if _may_overflow(self._tensor.dtype, self._dtype, out) and (np.isinf(result) & np.isfinite(values)).any():
                raise casts.overflowed(self._tensor.name, self._dtype.name, has_modes=False)
        return out


def _rounded_to_odd(values: Array) -> Array:
    """In float32, such that rounding it further gives what rounding once would."""
    narrow = np.array(values, np.float32)
    bits, is_inexact = narrow.view(np.uint32), narrow != values
    bits -= np.abs(narrow) > np.abs(values)
    bits |= is_inexact
    return narrow


def _may_overflow(source: DType, target: DType, result: Array) -> bool:
    """Whether a cast that rounds gave infinity or NaN. Integers tell that several times faster than floats."""
    if casts.is_exact(source, target) or not result.size:
        return False
    signed, unsigned = (np.dtype(f"{kind}{target.width_bytes}") for kind in "iu")
    infinity, negative = np.array([np.inf, -np.inf], target.numpy).view(unsigned)
    return bool(result.view(signed).max() >= infinity or result.view(unsigned).max() >= negative)


@dataclass
class Piece:
    """A rectangle of a tensor, as it was at one moment."""

    name: str
    spec: TensorSpec
    """Of the whole tensor."""
    region: Region
    data: Array

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.data.data)


class Snapshot(NamedTuple):
    pieces: list[Piece]
    memory: Array
    """Holds them all. A later snapshot may take it over."""


def take_snapshot(model: Source, runner: Runner, spare: Callable[[], Array | None]) -> Snapshot:
    """Of the untied tensors that have bytes. `spare` gives up memory that may be used again."""
    model.check_has_data(_copying(model.tensors))
    held = [(own, *piece) for own in model.tensors if not own.tied_to for piece in _pieces_of(own, model)]
    sizes_bytes = [math.prod(region.shape) * own.spec.addressable().dtype.width_bytes for own, region, _ in held]
    starts = [0, *accumulate(round_up(size, _ALIGNMENT_BYTES) for size in sizes_bytes)]
    if (memory := spare()) is None or len(memory) != starts[-1]:
        del memory
        memory = aligned(np.empty(starts[-1] + _ALIGNMENT_BYTES, np.uint8), starts[-1], _ALIGNMENT_BYTES)
    pieces, others = list[Piece](), list[tuple[StoredTensor, int]]()
    for (tensor, region, value), start, size_bytes in zip(held, starts, sizes_bytes, strict=False):
        data = memory[start : start + size_bytes]
        pieces.append(Piece(tensor.name, tensor.spec, region, data))
        if value is None:
            others.append((tensor, start))
        elif not _copied_by_torch(value, tensor.dtype, data):
            others.append((_cast(memory_source({tensor.name: value}).tensors[0], tensor.dtype), start))
    if others:
        conversion = Conversion(_copying(own for own, _ in others), lambda index: others[index][0].open())
        sink = BytesSink(range(len(others)), [memory] * len(others), [start for _, start in others])
        runner.fill(conversion, sink)
    return Snapshot(pieces, memory)


def _copying(tensors: Iterable[StoredTensor]) -> TensorMap:
    return identity([Input(tensor.name, tensor.spec) for tensor in tensors])


def _pieces_of(tensor: StoredTensor, model: Source) -> Iterator[tuple[Region, Any]]:
    """Each with the torch tensor that has its values before any cast, if one has."""
    value, shape = None if tensor.is_merged else model.given.get(tensor.name), tensor.spec.addressable().shape
    if 0 in shape:
        return
    if not is_dtensor(value):
        yield Region((0,) * len(shape), shape), value if is_torch(value) else None
        return
    with error_context(tensor.name):
        local, crop = local_part(value)
    if value is not None and value.device_mesh.get_coordinate() is not None:
        for start, region in crop.rectangles():
            yield region, local.detach()[tuple(map(slice, start, map(add, start, region.shape)))]


def _copied_by_torch(value: Any, dtype: DType, data: Array) -> bool:
    """torch casts on the tensor's own device, and with all its threads. False leaves the tensor to its reader."""
    torch = sys.modules["torch"]
    if gate.lack_of_data(value) or value.layout is not torch.strided or value.is_quantized or value.is_nested:
        return False
    source = dtypes.as_dtype(value.dtype)
    if not casts.is_wide_float(source) or (source.name == "float64" and source is not dtype):
        return False
    out = to_torch(
        data.view(dtype.carrier).reshape(value.shape).view(dtype.numpy if dtype.is_builtin else dtype.carrier), dtype
    )
    result = out.copy_(value.detach()) if value.is_cpu else value.detach().to(out.dtype)
    if result is not out:
        out.copy_(result)
    return casts.is_exact(source, dtype) or math.isfinite(result.sum().item()) or not _may_overflow(source, dtype, data)
