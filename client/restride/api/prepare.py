"""Prepares a model: one PlanPack call with no data, then ApplyMap in bounded batches."""

import os
from collections.abc import Iterator
from typing import Any

from restride.errors import error_context
from restride.formats import folder
from restride.formats.opening import irreplaceable_files
from restride.formats.source import within_memory
from restride.io.watching import watching_sources
from restride.pipeline.destination import Destination, destination_of
from restride.pipeline.open import ConfigArgument
from restride.pipeline.options import pack_options
from restride.pipeline.plan import Planned, plan_conversion
from restride.pipeline.writing import Progress, Writer
from restride.recipes.config import ModelConfig, cast_dtype
from restride.recipes.parse import RecipeArgument
from restride.remote.transport.interface import Session
from restride.tensors.device import Device
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe


def prepare(
    session: Session,
    source: Any,
    output: str | os.PathLike[str],
    *,
    preset: str | None = None,
    recipe: RecipeArgument = None,
    dtype: Any = None,
    overflow: str | None = None,
    shard: tuple[int, int] | None = None,
    like: Any = None,
    reverse: bool = False,
    config: ConfigArgument = None,
    module: Any = None,
    device: Device | str | None = None,
    alignment: int = 64,
    format: str = "bundle",
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    key: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """Converts a model as `convert` does, and writes it as a file or a folder. Memory stays bounded at any size.

    Args:
        source: A file, a folder, `hf:owner/name[/file]`, or tensors in memory as `convert` takes them.
        output: The file or folder to write. It appears whole or not at all.
        preset: The layouts of a target, such as "mlx" or "flax".
        recipe: A TOML file, the name of a shipped recipe, or a dict.
        dtype: Casts the floats of 16 bits and more, in place of the recipe's `dtype`.
        overflow: What a cast does with a value that is too large: "refuse" (the default), "saturate" or "ieee".
        shard: `(rank, world)`, for that rank's share.
        like: A model, in any form of `source`, whose names and shapes the result must have.
        reverse: Runs the recipe backwards. `like` is then the original model, and a list as `source` its shards.
        config: A dict or a path, in place of the model's config.json.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        device: The device to record in the manifest. It moves nothing.
        alignment: In a bundle, each tensor starts on a multiple of this many bytes.
        format: "bundle" for aligned buckets, "safetensors" for one entry per tensor, or "folder" for a model folder.
        max_bucket_size: A bucket ends before it would outgrow this many bytes.
        max_file_size: A folder's weights are written as shards above this many bytes. The default is 5 GB.
        key: The entry of a PyTorch checkpoint that holds the model.
        dry_run: Plans and checks, but writes nothing. The manifest then has no digests.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        The manifest: what was done to each tensor, why, and what was lost.

    Raises:
        restride.Error: The source cannot be read, the recipe does not fit it, the result does not fit `like`, or the
            output cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> weights = {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)}
        >>> _ = restride.connect().prepare(weights, "flax.safetensors", preset="flax")
        >>> restride.load("flax.safetensors")["fc.weight"].shape
        (3, 4)
    """
    destination = destination_of(output, format, alignment=alignment, max_file_size=max_file_size, dry_run=dry_run)
    options = pack_options(
        session,
        alignment=alignment,
        device=device,
        preset=preset,
        recipe=recipe,
        max_bucket_size=max_bucket_size,
        dtype=dtype,
        overflow=overflow,
        shard=shard,
    )
    with within_memory(source if isinstance(source, str | os.PathLike) else "the model"), watching_sources():
        planned = plan_conversion(
            session,
            source,
            options,
            destination.file_format,
            recipe=recipe,
            like=like,
            reverse=reverse,
            config=config,
            module=module,
            key=key,
            with_companions=destination.is_folder and not dry_run,
        )
        contents = _contents(destination, planned, options.recipe, reverse) if destination.is_folder else None
        if not dry_run:
            named = [each for each in (recipe, config, like) if isinstance(each, str | os.PathLike)]
            kept = [*named, *_irreplaceable(planned, is_exact=not (reverse or destination.is_folder))]
            destination.write(
                Writer.converting(session, planned.conversion, progress), planned.manifest, contents, kept
            )
    return planned.manifest


def _contents(destination: Destination, planned: Planned, recipe: Recipe, reverse: bool) -> folder.Contents:
    """In reverse, the folder has the original's config as it is."""
    source, title, path, *_ = planned.model
    recipe, dtype = (Recipe(), "") if reverse else (recipe, cast_dtype(planned.tensor_map))
    if source.prepared and not dtype:  # Its config may date from before its own cast.
        dtype = cast_dtype(source.prepared.tensor_map)
    with error_context(title or "the model"):
        config = ModelConfig(source.config_json).converted(recipe, dtype)
    return destination.contents(config, path and (path if path.is_dir() else path.parent), recipe.file_stem)


def _irreplaceable(planned: Planned, *, is_exact: bool) -> Iterator[str | os.PathLike[str]]:
    """An output may take the place of a source only if `restore` can give that source back."""
    for path in filter(None, (each.path for each in (planned.model, *planned.sources))):
        yield from irreplaceable_files(path)
        if not is_exact or planned.manifest.losses:
            yield path
