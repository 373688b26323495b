"""Turns the keywords of a conversion into its `PackOptions`."""

from typing import Any

from restride import arguments
from restride.api.devices import as_option, device_to_option, is_option
from restride.recipes.parse import RecipeArgument, load_recipe
from restride.remote.transport.interface import Session
from restride.tensors import dtypes
from restride.tensors.device import Device
from restride.v1.device_pb2 import DeviceOption
from restride.v1.pack_pb2 import PackOptions


def pack_options(
    session: Session,
    *,
    preset: str | None,
    recipe: RecipeArgument,
    alignment: int = 64,
    device: Device | DeviceOption | str | None = None,
    max_bucket_size: int | None = None,
    dtype: Any = None,
    overflow: str | None = None,
    shard: tuple[int, int] | None = None,
) -> PackOptions:
    options = PackOptions(alignment_bytes=arguments.as_int("alignment", alignment), recipe=load_recipe(preset, recipe))
    if max_bucket_size is not None:
        options.max_bucket_bytes = arguments.as_int("max_bucket_size", max_bucket_size)
        if options.max_bucket_bytes < 1:
            raise arguments.wrong_type("max_bucket_size", max_bucket_size, "1 byte or more")
    if isinstance(device, DeviceOption | bytes) or is_option(device):
        options.device.CopyFrom(as_option(device))
    elif device is not None:
        options.device.CopyFrom(device_to_option(session, device))
    if dtype is not None:
        options.dtype = dtype if isinstance(dtype, str) and dtype == "keep" else dtypes.as_dtype(dtype).name
    if overflow is not None:
        options.overflow = arguments.text("overflow", overflow)
    if shard is not None:
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise arguments.wrong_type("shard", shard, "a rank and the number of ranks, such as (0, 2)")
        options.shard.rank, options.shard.world = (arguments.as_int("shard", each, bits=32) for each in shard)
    return options
