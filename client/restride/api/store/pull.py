"""Fetches one form of a version into a file or a folder."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from restride.api.store.checks import device_of
from restride.api.store.form import Form, fetch_request, open_form
from restride.errors import error_context
from restride.formats.folder.companions import companions
from restride.pipeline.open import ConfigArgument, config_json
from restride.pipeline.options import Options, checked_options
from restride.pipeline.outputs import output_of
from restride.pipeline.run import Progress, Runner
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
    config: ConfigArgument = None,
    alignment: int | None = None,
    format: str | None = None,
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> tuple[int, Manifest]:
    """Writes what `prepare` would make of a published model. The store converts it, and memory stays bounded.

    Args:
        name: The model.
        output: As in `prepare`. A folder also gets the config and the tokenizer.
        version: The default is the newest.
        device: The device to record in the manifest. With no `recipe` or `preset`, it picks the version's target.
        config: A dict or a path, in place of the config that was published.
        alignment: As in `prepare`.
        format: As in `prepare`.
        max_bucket_size: As in `prepare`.
        max_file_size: As in `prepare`.
        dry_run: Plans and checks, but converts and writes nothing.
        progress: Called with the bytes that are done and the bytes in all.
        **options: `preset`, `recipe`, `dtype`, `overflow`, `shard` and `like`. See `Options`.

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
    target = output_of(
        output,
        format,
        alignment=alignment,
        max_bucket_size=max_bucket_size,
        max_file_size=max_file_size,
        dry_run=dry_run,
    )
    device = None if device is None else device_of(device)
    checked = checked_options(options, device=device, alignment=alignment, max_bucket_size=max_bucket_size)
    if config is not None:
        checked.message.config_json = config_json(config)
    request = fetch_request(name, version, device, checked)
    request.dry_run, request.with_files = dry_run, target.has_companions
    with open_form(session, request, checked.like) as form:
        manifest = Manifest()
        manifest.CopyFrom(form.manifest)
        if device is not None:
            manifest.device_option = checked.message.device.SerializeToString()
        with error_context(form.title):
            contents = target.contents(manifest, form.header.recipe, partial(_companions, form))
        if not dry_run:
            target.check_replaceable([checked.recipe_title, config, checked.like])
            target.write(Runner(None, session.cancellation), form.conversion(), manifest, contents, progress)
    return form.header.version, manifest


def _companions(form: Form) -> dict[str, Callable[[], list[bytes]]]:
    files = form.header.files.contents
    return {name: partial(list, [files[name]]) for name in companions(map(check_file_name, files))}
