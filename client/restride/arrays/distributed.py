"""Tensors that lie on several devices: this rank's part of a DTensor, and the shards of a JAX array."""

import sys
from typing import Any

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.crops import Crop, Cut, crop_of
from restride.mapping.interfaces import Reader
from restride.mapping.pieces import Pieces, Region, tiling
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors import dtypes


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> tuple[Any, Crop]:
    """This rank's own tensor, and which of the DTensor's elements it holds. No other rank is asked.

    A rank outside the mesh holds none. A scalar has no empty part, so there it gets a stand-in with no true value.
    """
    mesh, local, shape = tensor.device_mesh, tensor._local_tensor, tuple(tensor.shape)
    coordinate, cuts = mesh.get_coordinate(), []
    for at, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if not (placement.is_shard() or hasattr(placement, "split_factor")):
            raise InputError(
                Reason.UNSUPPORTED_TENSOR,
                f"it is a DTensor with the placement {sanitize(repr(placement))}, so a rank holds no part of its "
                "values. Redistribute it to Shard or Replicate.",
            )
        if coordinate is not None:
            groups = getattr(placement, "split_factor", 1)
            cuts.append(Cut(placement.dim % len(shape), coordinate[at], mesh.size(at), groups))
    crop = Crop(shape, ((),) * len(shape)) if coordinate is None else crop_of(shape, cuts)
    if coordinate is None or (0 in crop.shape and not local.numel()):  # torch gives empty parts several shapes.
        local = local.new_empty(crop.shape)
    if tuple(local.shape) != crop.shape:
        raise InputError(
            Reason.UNSUPPORTED_TENSOR,
            f"it is a DTensor of shape {crop.whole_shape}, whose placements give this rank {crop.shape}, but its local "
            f"tensor has {tuple(local.shape)}. Make it with distribute_tensor, or give from_local the whole shape.",
        )
    return local, crop


def is_on_several_devices(value: object) -> bool:
    jax = sys.modules.get("jax")
    is_array = jax is not None and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and len(value.sharding.device_set) > 1  # type: ignore[attr-defined]


def jax_reader(array: Any) -> Reader:
    """It reads each shard where it lies, and one of each set of replicas."""
    if not array.is_fully_addressable:
        raise InputError(
            Reason.UNSUPPORTED_TENSOR,
            "it is a JAX array that is not fully addressable: other processes hold some of its shards. Gather it "
            "first, as with jax.experimental.multihost_utils.process_allgather.",
        )
    if array.is_deleted():
        raise InputError(Reason.UNSUPPORTED_TENSOR, "it is a JAX array that was deleted or donated. Give a live one.")
    shards = {
        Region(tuple(axis.start or 0 for axis in shard.index), shard.data.shape): shard.data
        for shard in array.addressable_shards
    }
    # An array keeps the host's copy of itself for good, so an accelerator's shard is read through a passing one.
    readers = [ArrayReader(np.asarray(own if own.device.platform == "cpu" else own.copy())) for own in shards.values()]
    if len(readers) == 1:
        return readers[0]
    return Pieces(tiling(array.shape, list(shards)), readers, dtypes.as_dtype(array.dtype).carrier)
