"""Prepares a model: one PlanPack call with no data, then Pack in bounded batches."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from restride.calls.packing import pack_options
from restride.device import Device
from restride.errors import InputError, about, shown
from restride.files import bundle
from restride.files.locate import INDEX_SUFFIX, locate
from restride.transport.interface import Session
from restride.v1.pack_pb2 import Manifest
from restride.workflows.batches import stoppable
from restride.workflows.changes import Changes
from restride.workflows.planning import plan_file
from restride.workflows.sources import file_format, files_of, open_source
from restride.workflows.writing import Progress, Writer


def prepare(
    session: Session,
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    preset: str | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    device: Device | str | None = None,
    alignment: int = 64,
    format: str = "bundle",
    max_bucket_size: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the model at `source` to `output` with its layouts changed, and returns the file's manifest.

    `source` is a file, a folder or `hf:owner/name[/file]`. `format` is "bundle", or "safetensors" for one entry a
    tensor. With `dry_run` nothing is written, and the manifest has no digests. `progress` is called with the bytes
    that are done and the bytes in all.
    """
    if format not in bundle.FORMATS:
        raise InputError("UNKNOWN_FORMAT", f"format {shown(format)} is not one of {', '.join(bundle.FORMATS)}.")
    session = stoppable(session)
    options = pack_options(
        session, alignment=alignment, device=device, preset=preset, recipe=recipe, max_bucket_size=max_bucket_size
    )
    path = locate(source)
    model = open_source(session, path)
    with about(source), about(recipe) if isinstance(recipe, str | os.PathLike) else nullcontext():
        manifest = plan_file(session, model, options, format)
    if not dry_run:
        _check_source_survives(path, Path(output))
        Writer(Changes(session, undo=False), manifest.tensors, model.read, progress).write_prepared(
            Path(output), manifest
        )
    return manifest


def _check_source_survives(source: Path, output: Path) -> None:
    """Only a safetensors file may be replaced by its prepared form: no other comes back byte for byte."""
    if not os.path.isfile(output):
        return
    if output.samefile(source) and not source.name.endswith(INDEX_SUFFIX) and file_format(source) == "safetensors":
        return
    if any(file.exists() and output.samefile(file) for file in files_of(source)):
        raise InputError(
            "OUTPUT_IS_SOURCE",
            f"{shown(output)}: this file is part of the source, and `restore` could not bring it back. "
            "Choose another output.",
        )
