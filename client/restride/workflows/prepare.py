"""Prepares a model: one PlanPack call with no data, then Pack in bounded batches."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from restride.calls.packing import pack_options
from restride.device import Device
from restride.dtypes import Array
from restride.errors import InputError, about, shown
from restride.files import bundle
from restride.files import manifest as manifest_text
from restride.files.atomic import replacing
from restride.files.locate import INDEX_SUFFIX, locate
from restride.files.source import Source
from restride.operations import PLAN_PACK
from restride.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions, PlanPackRequest
from restride.workflows.batches import Progress, stoppable
from restride.workflows.changes import Changes
from restride.workflows.sources import file_format, files_of, open_source
from restride.workflows.writing import write_at, write_tensors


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
        write_file(session, model, manifest, Path(output), progress)
    return manifest


def plan_file(session: Session, model: Source, options: PackOptions, format: str) -> Manifest:
    """The manifest of the file, but for its digests."""
    request = PlanPackRequest(options=options)
    request.options.config_json = model.config_json
    if model.graph is not None:
        request.options.graph.CopyFrom(model.graph)
    for stored in model.tensors:
        tensor = request.tensors.add(name=stored.name, tied_to=stored.tied_to).tensor
        tensor.dtype, tensor.packed_bits = stored.dtype.code, stored.packed_bits
        tensor.shape.extend(stored.shape)
        if stored.quantization is not None:
            tensor.quantization.CopyFrom(stored.quantization)
    response, _ = session.invoke(PLAN_PACK, request)

    manifest = Manifest()
    manifest.CopyFrom(response.manifest)
    file = manifest.file
    file.format, file.config_json = format, model.config_json
    file.metadata.update(model.metadata)
    file.left_out.extend(model.left_out)
    if model.safetensors_header is not None:
        file.source_header = model.safetensors_header
    if model.graph is not None:
        file.graph = model.graph.SerializeToString(deterministic=True)
    return manifest


def write_file(session: Session, model: Source, manifest: Manifest, output: Path, progress: Progress | None) -> None:
    """Carries out a plan, and fills in its digests."""
    entries = list(manifest.tensors)
    for message in (manifest.file, *entries):
        message.digest = bundle.BLANK_DIGEST
    with about(output):
        frame = bundle.frame(manifest)
    offsets_bytes = frame.placement.offsets_bytes
    entry_spans = [(frame.data_start + at, entry.size_bytes) for at, entry in zip(offsets_bytes, entries, strict=True)]
    # Tied tensors may share a span, which is written once.
    writers = {span: index for index, span in enumerate(entry_spans)}
    spans = sorted(writers)
    changes = Changes(session)

    def produce(batch: range) -> Sequence[Array]:
        indices = [writers[spans[index]] for index in batch]
        arrays = model.read([model.tensors[index] for index in indices])
        return changes.apply([entries[index] for index in indices], arrays)

    with replacing(output) as file:
        file.truncate(frame.data_start + frame.placement.data_bytes)
        digests = dict(zip(spans, write_tensors(session, file.fileno(), spans, produce, progress), strict=True))
        for entry, span in zip(entries, entry_spans, strict=True):
            entry.digest = digests[span]
        manifest.file.digest = manifest_text.digest(manifest)
        write_at(file.fileno(), memoryview(frame.header(manifest)), 0)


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
