"""The options of a conversion: as the keywords that its calls share, and as one checked value."""

import os
from dataclasses import dataclass
from typing import Any, TypedDict

from restride import arguments
from restride.arrays.trees import is_pairs
from restride.pipeline.memory import settled
from restride.recipes.parse import RecipeArgument, load_recipe
from restride.tensors import dtypes
from restride.tensors.device import as_device, as_option, is_option, to_option
from restride.v1.pack_pb2 import PackOptions
from restride.values import table


class Options(TypedDict, total=False):
    """The keywords that `convert`, `prepare`, `fetch` and `pull` share. None is the same as leaving one out."""

    preset: str | None
    """The layouts of a target, such as "mlx" or "flax"."""
    recipe: RecipeArgument
    """A TOML file, the name of a shipped recipe, or a dict."""
    dtype: Any
    """Casts the floats of 16 bits and more, in place of the recipe's `dtype`."""
    overflow: str | None
    """What a cast does with a value that is too large: "refuse" (the default), "saturate" or "ieee"."""
    shard: tuple[int, int] | None
    """`(rank, world)`, for that rank's share."""
    like: Any
    """A model, in any form that `convert` takes as its source, whose names and shapes the result must have."""
    dequantize: bool | None
    """Decodes the quantized layers, in place of the recipe's `dequantize`."""
    quantize: str | None
    """Encodes the weights of linear layers in a format such as "fp8-block", in place of the recipe's `quantize`."""


@dataclass(frozen=True, slots=True)
class CheckedOptions:
    message: PackOptions
    """All that the planner needs."""
    given: Options

    @property
    def has_recipe(self) -> bool:
        return self.given.get("preset") is not None or self.given.get("recipe") is not None

    @property
    def like(self) -> Any:
        return self.given.get("like")

    @property
    def recipe_title(self) -> str:
        """For messages. Empty unless the recipe was read from a file."""
        recipe = self.given.get("recipe")
        return os.fspath(recipe) if isinstance(recipe, str | os.PathLike) else ""


def checked_options(
    options: Options, *, device: Any = None, alignment: int | None = None, max_bucket_size: int | None = None
) -> CheckedOptions:
    """The keywords are those of the calls that place tensors in buckets."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}, which is not among restride.Options")
    message = PackOptions(recipe=load_recipe(options.get("preset"), options.get("recipe")))
    if alignment is not None:
        message.alignment_bytes = arguments.as_int("alignment", alignment)
    if max_bucket_size is not None:
        message.max_bucket_bytes = arguments.as_int("max_bucket_size", max_bucket_size)
        if message.max_bucket_bytes < 1:
            raise arguments.wrong_type("max_bucket_size", max_bucket_size, "1 byte or more")
    if device is not None:
        is_message = isinstance(device, bytes) or is_option(device)
        message.device.CopyFrom(as_option(device) if is_message else to_option(as_device(device)))
    if (dtype := options.get("dtype")) is not None:
        message.dtype = dtype if isinstance(dtype, str) and dtype == "keep" else dtypes.as_dtype(dtype).name
    if (overflow := options.get("overflow")) is not None:
        message.overflow = arguments.text("overflow", overflow)
    if (shard := options.get("shard")) is not None:
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise arguments.wrong_type("shard", shard, "a rank and the number of ranks, such as (0, 2)")
        message.shard.rank, message.shard.world = (arguments.as_int("shard", number, bits=32) for number in shard)
    if (dequantize := options.get("dequantize")) is not None:
        if not isinstance(dequantize, bool):
            raise arguments.wrong_type("dequantize", dequantize, "True or False. For the result's dtype, give dtype")
        message.dequantize = dequantize
    if (quantize := options.get("quantize")) is not None:
        is_none = arguments.text("quantize", quantize) == table.NONE
        message.quantize = table.NONE if is_none else table.format_named(quantize).name
    if is_pairs(options.get("like")):  # A generator may reuse its tensors' memory.
        options = {**options, "like": settled("like", options["like"])}
    return CheckedOptions(message, options)
