"""Reads the weights of a PyTorch checkpoint, and writes a state dict."""

import math
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.pytorch.loading import LEGACY_MAGIC, Archive, Saved, parsing
from restride.formats.pytorch.nesting import distributed_tensors, model_tensors
from restride.formats.pytorch.saving import MANIFEST_MEMBER, pickled_state_dict, write_archive
from restride.formats.source import Contents, Opening, Source, StoredTensor, described_source, within_memory
from restride.io.atomic import replacing
from restride.manifest.read import read_manifest
from restride.manifest.text import from_text
from restride.mapping.interfaces import Fill, Reader
from restride.reasons import Reason
from restride.tensors.tensor import Quantization, quantization_message
from restride.v1.pack_pb2 import Manifest


def read(path: Path, opening: Opening) -> Source:
    checkpoint = (archive := Archive(path)).load()
    tensors, firsts, without_data = [], dict[object, str](), dict[str, InputError]()
    with error_context(path):
        found, left_out = model_tensors(
            {path.stem: checkpoint} if type(checkpoint) is Saved else checkpoint, opening.key
        )
        for name, saved in found:
            with error_context(name):
                tensors.append(_stored(archive, name, saved, firsts))
            if saved.storage is None:
                message = f"{sanitize(path)}: {sanitize(name)} is a meta tensor, which has a shape but no data."
                without_data[name] = InputError(Reason.UNSUPPORTED_TENSOR, f"{message} Save the loaded model.")
                tensors[-1] = tensors[-1]._replace(open=partial(_refuse, without_data[name]))
        # Only a file that Restride wrote has a manifest. `torch.save` does not carry it over.
        if (member := MANIFEST_MEMBER.partition("/")[2]) not in archive.members:
            return Source(tensors, metadata={"format": "pt"}, left_out=left_out, without_data=without_data)
        manifest = from_text(archive.record(member).decode(errors="replace"))
        return described_source(tensors, manifest, read_manifest(manifest).tensor_map)


def check(manifest: Manifest, contents: Contents) -> None:
    pickled_state_dict(manifest)


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        if LEGACY_MAGIC.to_bytes(10, "little") in file.read(32):
            return True
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "data.pkl" for name in archive.namelist())
    return False


def write(path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
    with replacing(path) as file:
        write_archive(file, manifest, fill)


def _stored(archive: Archive, name: str, saved: Saved, firsts: dict[object, str]) -> StoredTensor:
    if saved.kind == "a DTensor":
        raise distributed_tensors("DTensor")
    if saved.kind:
        raise InputError(Reason.UNSUPPORTED_TENSOR, f"it is {sanitize(saved.kind)}. Expected a plain, dense tensor.")
    length = limits.checked_count(saved.shape, saved.dtype.width_bytes)
    if saved.storage:
        archive.checked_member(saved)
    quantization = None
    if saved.state is not None:
        with parsing():
            quantization = quantization_message(Quantization(*(_numbers(archive, own) for own in saved.state[1:4])))
    scales = None if quantization is None else quantization.SerializeToString()
    first = firsts.setdefault((saved.memory, scales), name) if length else name
    opened = partial(_open, archive, saved)
    return StoredTensor(name, saved.dtype, saved.shape, opened, quantization, None if first == name else first)


def _numbers(archive: Archive, value: Any) -> Any:
    """A scale, a zero point or an axis."""
    if not isinstance(value, Saved):
        return value
    if math.prod(value.shape) > value.end_bytes:
        raise ValueError("its scales are not all stored")
    return archive.reader(value).read().view(value.dtype.numpy)


def _open(archive: Archive, saved: Saved) -> Reader:
    with within_memory(archive.file.path), error_context(archive.file.path):
        return archive.reader(saved)


def _refuse(error: InputError) -> NoReturn:
    raise error
