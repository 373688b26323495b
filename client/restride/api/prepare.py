"""Converts a model into a file or a folder."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, Unpack

from restride.errors import error_context
from restride.formats.folder.companions import CONFIG
from restride.formats.locate import companion_readers
from restride.formats.source import Source, within_memory
from restride.formats.table import FOLDER, SAFETENSORS, detect
from restride.io.watching import watching_sources
from restride.pipeline.open import ConfigArgument
from restride.pipeline.options import Options, checked_options
from restride.pipeline.outputs import output_of
from restride.pipeline.plan import Given, plan_conversion
from restride.pipeline.run import Progress, Runner
from restride.remote.transport.interface import Session
from restride.tensors.device import Device
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe


def prepare(
    session: Session,
    source: Any,
    output: str | os.PathLike[str],
    *,
    reverse: bool = False,
    config: ConfigArgument = None,
    module: Any = None,
    device: Device | str | None = None,
    alignment: int | None = None,
    format: str | None = None,
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    key: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Manifest:
    """Converts a model as `convert` does, and writes it as a file or a folder. Memory stays bounded at any size.

    Args:
        source: A file, a folder, `hf:owner/name[/file]`, or tensors in memory as `convert` takes them.
        output: A name that ends in .safetensors or .pt, or else a folder. It appears whole or not at all.
        reverse: Runs the recipe backwards. `like` is then the original model, and a list as `source` its shards.
        config: A dict or a path, in place of the model's config.json.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        device: The device to record in the manifest. It moves nothing.
        alignment: Makes a safetensors file a bundle, in which each tensor starts on a multiple of this many bytes.
        format: "safetensors", "bundle", "pytorch" or "folder". By default the output's name says which.
        max_bucket_size: Makes a bundle too. A bucket ends before it would outgrow this many bytes.
        max_file_size: A folder's weights are written as shards above this many bytes. The default is 5 GB.
        key: The entry of a PyTorch checkpoint that holds the model.
        dry_run: Plans and checks, but writes nothing, and needs no engine. The manifest then has no digests.
        progress: Called with the bytes that are done and the bytes in all.
        **options: `preset`, `recipe`, `dtype`, `overflow`, `shard` and `like`. See `Options`.

    Returns:
        The manifest: what was done to each tensor, why, and what was lost.

    Raises:
        restride.Error: The source cannot be read, the recipe does not fit it, the result does not fit `like`, or the
            output cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> weights = {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)}
        >>> _ = restride.prepare(weights, "flax.safetensors", preset="flax")
        >>> restride.load("flax.safetensors")["fc.weight"].shape
        (3, 4)
    """
    target = output_of(
        output,
        format,
        alignment=alignment,
        max_bucket_size=max_bucket_size,
        max_file_size=max_file_size,
        dry_run=dry_run,
    )
    checked = checked_options(options, device=device, alignment=alignment, max_bucket_size=max_bucket_size)
    with within_memory(source if isinstance(source, str | os.PathLike) else "the model"), watching_sources():
        given = Given(source, reverse, config, module, key)
        planned = plan_conversion(session, given, checked, with_companions=target.has_companions)
        manifest, model = planned.manifest, planned.model
        # In reverse, a folder has the original's config as it is.
        recipe = Recipe() if reverse else checked.message.recipe
        with error_context(model.title or "the model"):
            contents = target.contents(manifest, recipe, partial(companion_readers, model.folder))
        if not dry_run:
            is_restorable = not (reverse or target.format is FOLDER or manifest.losses)
            files = (path for held in (model, *planned.sources) for path in _irreplaceable(held, is_restorable))
            target.check_replaceable(chain([checked.recipe_title, config, checked.like], files))
            target.write(
                Runner(session.engine(), session.cancellation), planned.conversion, manifest, contents, progress
            )
    return manifest


def _irreplaceable(source: Source, is_restorable: bool) -> Iterator[os.PathLike[str]]:
    """An output may take the place of a source only if `restore` can give that source back."""
    if source.path is None:
        return
    yield source.path.parent / CONFIG
    if (format := detect(source.path)) is not SAFETENSORS or not is_restorable:
        yield from format.module.files(source.path)
