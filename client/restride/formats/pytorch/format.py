"""Reads the weights of a PyTorch checkpoint, and writes a state dict."""

import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from restride import limits
from restride.arrays.pytorch import from_torch, torch_quantization
from restride.errors import InputError, error_context, sanitize
from restride.formats.pytorch.loading import (
    Opaque,
    distributed_tensors,
    import_torch,
    load_checkpoint,
    needs_code,
)
from restride.formats.pytorch.nesting import holds_tensors, leaves, unwrap
from restride.formats.pytorch.saving import MANIFEST_MEMBER, pickled_state_dict, write_archive
from restride.formats.source import Contents, Opening, Source, StoredTensor, described_source, loading
from restride.io.atomic import replacing
from restride.io.memory_map import reading
from restride.io.watching import watch_mapping
from restride.manifest.read import read_manifest
from restride.manifest.text import from_text
from restride.mapping.interfaces import Fill
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.tensor import quantization_message
from restride.v1.pack_pb2 import Manifest

# Before torch 1.6, a checkpoint began with the pickle of this number.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_QUANTIZED_DTYPES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def read(path: Path, opening: Opening) -> Source:
    torch = import_torch(f"{sanitize(path)}: a PyTorch checkpoint")
    with reading(path):
        checkpoint = load_checkpoint(torch, path)
        weights, left_out = unwrap({path.stem: checkpoint} if torch.is_tensor(checkpoint) else checkpoint, opening.key)
        tensors, opaque = [], []
        firsts: dict[object, str] = {}
        without_data: dict[str, InputError] = {}
        for name, value in leaves(weights):
            if torch.is_tensor(value):
                with error_context(name):
                    tensors.append(_stored(torch, name, value, firsts))
                if value.is_meta:
                    message = f"{sanitize(path)}: {sanitize(name)} is a meta tensor, which has a shape but no data."
                    without_data[name] = InputError(Reason.UNSUPPORTED_TENSOR, f"{message} Save the loaded model.")
                    tensors[-1] = tensors[-1]._replace(open=partial(_refuse, without_data[name]))
                else:
                    storage = value.untyped_storage()
                    watch_mapping(path, value, storage.data_ptr(), storage.nbytes())
                continue
            left_out.append(name)
            if isinstance(value, Opaque):
                opaque.append(value)
        # An object with tensors in it, such as a whole module, may be the model or a part of it.
        if opaque and (not tensors or holds_tensors(opaque)):
            raise needs_code(dict.fromkeys(each.name for each in opaque))
        if not tensors:
            raise InputError(Reason.INVALID_FILE, "the checkpoint holds no tensors.")
        if (text := _manifest_text(path)) is None:
            return Source(tensors, metadata={"format": "pt"}, left_out=left_out, without_data=without_data)
        manifest = from_text(text)
        return described_source(tensors, manifest, read_manifest(manifest).tensor_map)


def files(path: Path) -> list[Path]:
    return [path]


def check(manifest: Manifest, contents: Contents) -> None:
    pickled_state_dict(manifest)


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        if _LEGACY_MAGIC in file.read(32):
            return True
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "data.pkl" for name in archive.namelist())
    return False


def write(path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
    with replacing(path) as file:
        write_archive(file, manifest, fill)


def _manifest_text(path: Path) -> str | None:
    """Only a file that Restride wrote has one. `torch.save` does not carry it over."""
    with suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        limits.HEADER_BYTES.check(archive.getinfo(MANIFEST_MEMBER).file_size)
        return archive.read(MANIFEST_MEMBER).decode(errors="replace")
    return None


def _stored(torch: Any, name: str, tensor: Any, firsts: dict[object, str]) -> StoredTensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(Reason.UNSUPPORTED_TENSOR, "it is sparse or nested. Expected a dense tensor.")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = sanitize(type(tensor).__name__)
        if type(tensor).__module__.startswith("torch.distributed."):
            raise distributed_tensors(kind)
        raise InputError(Reason.UNSUPPORTED_TENSOR, f"it is a {kind}, which wraps other tensors. Expected a plain one.")
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtypes.from_name(_QUANTIZED_DTYPES.get(dtype_name, dtype_name))
    quantization = quantization_message(torch_quantization(tensor)) if tensor.is_quantized else None
    # Every meta tensor has the address 0.
    memory = ("meta", id(tensor)) if tensor.is_meta else tensor.data_ptr()
    tie_key = (memory, dtype_name, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    scales = None if quantization is None else quantization.SerializeToString()
    first = firsts.setdefault((tie_key, scales), name) if tensor.numel() else name
    tied_to = None if first == name else first
    return StoredTensor(name, dtype, tuple(tensor.shape), loading(partial(_read, tensor)), quantization, tied_to)


def _refuse(error: InputError) -> NoReturn:
    raise error


def _read(tensor: Any) -> Array:
    array, _ = from_torch(tensor)
    return array
