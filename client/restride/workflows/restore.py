"""Undoes `prepare`."""

import os
from pathlib import Path

from restride.errors import InputError, about
from restride.files import safetensors
from restride.files.atomic import replacing
from restride.files.bundle import open_prepared
from restride.files.locate import locate
from restride.files.source import Source
from restride.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.workflows.batches import Progress, stoppable
from restride.workflows.prepare import plan_file, write_file
from restride.workflows.sources import restored_source
from restride.workflows.writing import write_at, write_tensors


def restore(
    session: Session,
    prepared: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the tensors of a prepared file to `output` as they were, and returns the manifest that it undid.

    A safetensors source comes back byte for byte, and any other as one safetensors file. Every digest is checked.
    """
    session = stoppable(session)
    file = open_prepared(locate(prepared))
    model = restored_source(session, file)
    if model.safetensors_header is None:
        write_file(session, model, plan_file(session, model, PackOptions(), "safetensors"), Path(output), progress)
    else:
        with about(file.path):
            header = _source_header(model, model.safetensors_header)
        _write_verbatim(session, model, header, Path(output), progress)
    return file.manifest


def _source_header(model: Source, text: str) -> safetensors.Header:
    header = safetensors.parse_header(text.encode())
    listed = {name: (entry.dtype, entry.packed_bits, entry.shape) for name, entry in header.entries.items()}
    if listed != {tensor.name: (tensor.dtype, tensor.packed_bits, tensor.shape) for tensor in model.tensors}:
        raise InputError("DAMAGED_MANIFEST", "the manifest's tensors are not those of the source's header in it.")
    return header


def _write_verbatim(
    session: Session, model: Source, header: safetensors.Header, output: Path, progress: Progress | None
) -> None:
    by_name = {tensor.name: tensor for tensor in model.tensors}
    tensors = [by_name[name] for name in header.entries]
    spans = [(header.data_start + entry.begin, entry.end - entry.begin) for entry in header.entries.values()]
    with replacing(output) as file:
        write_at(file.fileno(), memoryview(safetensors.framed(header.text.encode(), header.data_start)), 0)
        write_tensors(session, file.fileno(), spans, lambda batch: model.read([tensors[i] for i in batch]), progress)
