"""Fetches one form of a version into a file or a folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from restride.api.store.checks import device_of
from restride.api.store.form import Form, fetch_request, open_form
from restride.errors import error_context
from restride.formats import folder
from restride.manifest.maps import from_manifest
from restride.pipeline.destination import Destination, destination_of
from restride.pipeline.open import ConfigArgument, config_json
from restride.pipeline.options import pack_options
from restride.pipeline.planning import set_format
from restride.pipeline.targets import open_target
from restride.pipeline.writing import Progress, Writer
from restride.recipes.config import ModelConfig, cast_dtype
from restride.recipes.parse import RecipeArgument
from restride.remote.protocol.models import check_file_name
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest


def pull(
    session: Session,
    name: str,
    output: str | os.PathLike[str],
    version: int | None = None,
    device: Any = None,
    *,
    preset: str | None = None,
    recipe: RecipeArgument = None,
    dtype: Any = None,
    overflow: str | None = None,
    shard: tuple[int, int] | None = None,
    like: Any = None,
    config: ConfigArgument = None,
    alignment: int = 64,
    format: str = "bundle",
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> tuple[int, Manifest]:
    """Writes what `prepare` would make of a published model. The store converts it, and memory stays bounded.

    Args:
        name: The model.
        output: The file or folder to write. It appears whole or not at all.
        version: The default is the newest.
        device: The device to record in the manifest. With no `recipe` or `preset`, it picks the version's target.
        preset: As in `prepare`.
        recipe: As in `prepare`.
        dtype: As in `prepare`.
        overflow: As in `prepare`.
        shard: As in `prepare`.
        like: As in `prepare`.
        config: A dict or a path, in place of the config that was published.
        alignment: As in `prepare`.
        format: "bundle", "safetensors", or "folder", which also gets the config and the tokenizer.
        max_bucket_size: As in `prepare`.
        max_file_size: As in `prepare`.
        dry_run: Plans and checks, but converts and writes nothing.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        The version, and the manifest.

    Raises:
        restride.Error: As in `fetch`, or the output cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"w": np.ones(2, np.float32)})
        >>> version, manifest = client.pull("policy", "half.safetensors", dtype="float16")
        >>> restride.load("half.safetensors")
        {'w': array([1., 1.], dtype=float16)}
    """
    destination = destination_of(output, format, alignment=alignment, max_file_size=max_file_size, dry_run=dry_run)
    device = None if device is None else device_of(device)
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
    if config is not None:
        options.config_json = config_json(config)
    request = fetch_request(name, version, device, options, preset is not None or recipe is not None)
    request.dry_run, request.with_files = dry_run, destination.is_folder and not dry_run
    # It is only a label, and cuda:0 and cuda:1 should share one form.
    request.options.ClearField("device")
    expected = None if like is None else open_target(session, like)
    with open_form(session, request) as form:
        if expected is not None:
            form.check_fits(expected, "like")
        manifest = Manifest()
        manifest.CopyFrom(form.manifest)
        set_format(manifest, destination.file_format)
        if device is not None:
            manifest.device_option = options.device.SerializeToString()
        if not dry_run:
            named = [each for each in (recipe, config, like) if isinstance(each, str | os.PathLike)]
            with _contents(destination, form) if destination.is_folder else nullcontext() as contents:
                destination.write(Writer(form.chunks, progress), manifest, contents, named)
    return form.header.version, manifest


@contextmanager
def _contents(destination: Destination, form: Form) -> Iterator[folder.Contents]:
    recipe, dtype = form.header.recipe, cast_dtype(from_manifest(form.manifest).tensor_map)
    with error_context(form.title):
        config = ModelConfig(form.manifest.file.config_json).converted(recipe, dtype)
    with tempfile.TemporaryDirectory(prefix="restride-") as companions:
        for name, content in form.header.files.contents.items():
            path = Path(companions, check_file_name(name))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        yield destination.contents(config, Path(companions), recipe.file_stem)
