"""Maps a prepared file's tensors into memory."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from restride import dtypes
from restride.dtypes import Array, DType
from restride.errors import Error, InputError, prefixed, shown
from restride.files import bundle, safetensors
from restride.files.locate import locate
from restride.files.mapping import map_copy_on_write, open_weights
from restride.files.safetensors import Header
from restride.tensor import Tensor, quantization_of, to_torch
from restride.v1.pack_pb2 import Manifest, ManifestEntry

_FRAMEWORKS = ("numpy", "torch")


class _Part(NamedTuple):
    """A tensor in a block: a run of the file's data that moves to a device in one transfer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    block: int
    begin: int
    end: int
    entry: ManifestEntry | None


def load(path: str | os.PathLike[str], *, framework: str = "numpy", device: Any = None) -> dict[str, Any]:
    """The tensors of a prepared, restored or plain safetensors file, as copy-on-write views of the mapped file.

    With `framework="torch"` and a `device`, each bucket moves there in one transfer. Tied tensors come back tied,
    quantized ones as `Tensor`s, and data that is packed tighter than a byte as its bytes. The data is not read, so
    its digests are not checked: `verify` does that.
    """
    if framework not in _FRAMEWORKS:
        raise InputError("UNKNOWN_FRAMEWORK", f"framework {shown(framework)} is not one of {', '.join(_FRAMEWORKS)}.")
    if device is not None and framework != "torch":
        raise InputError("DEVICE_NEEDS_TORCH", f'NumPy has no device {shown(device)}. Pass framework="torch".')
    with open_weights(locate(path)) as file:
        header = safetensors.read_header(file)
        manifest, placement = bundle.read_manifest(header) if bundle.MANIFEST_KEY in header.metadata else (None, None)
        data = map_copy_on_write(file, bundle.file_alignment_bytes(manifest) if manifest else 1)[header.data_start :]
    blocks = [data]
    if manifest is None or placement is None:
        parts = _plain_parts(header)
    elif manifest.file.format == "bundle":
        blocks = [bucket.view(data) for bucket in placement.entries.values()]
        parts = _prepared_parts(manifest, [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors])
    else:
        parts = _prepared_parts(manifest, [(0, offset_bytes) for offset_bytes in placement.offsets_bytes])
    return _gather(parts, _numpy_viewer(blocks) if framework == "numpy" else _torch_viewer(blocks, device))


def _plain_parts(header: Header) -> Iterator[_Part]:
    for name, (dtype, packed_bits, shape, begin, end) in header.entries.items():
        yield _Part(name, *_as_loaded(dtype, shape, packed_bits, end - begin), 0, begin, end, None)


def _prepared_parts(manifest: Manifest, places: list[tuple[int, int]]) -> Iterator[_Part]:
    for entry, (block, begin) in zip(manifest.tensors, places, strict=True):
        source, size_bytes = entry.source, entry.size_bytes
        loaded = _as_loaded(dtypes.from_code(source.dtype), tuple(entry.shape), source.packed_bits, size_bytes)
        yield _Part(entry.name, *loaded, block, begin, begin + size_bytes, entry)


def _as_loaded(dtype: DType, shape: tuple[int, ...], packed_bits: int, size: int) -> tuple[DType, tuple[int, ...]]:
    return (dtypes.UINT8, (size,)) if packed_bits else (dtype, shape)


def _gather(parts: Iterator[_Part], view: Callable[[_Part], Any]) -> dict[str, Any]:
    tensors = {}
    storages: dict[object, Any] = {}
    for part in parts:
        entry = part.entry
        # Ties go by the manifest's spans, because the safetensors format holds a copy for each name.
        owner = entry.tied_to if entry is not None and entry.HasField("tied_to") else part.name
        storage = (owner, entry.bucket, entry.offset_bytes, part.shape) if entry is not None else owner
        try:
            if storage not in storages:
                storages[storage] = view(part)
        except InputError as error:
            raise prefixed(part.name, error) from None
        tensors[part.name] = storages[storage]
        if entry is not None and entry.HasField("quantization"):
            tensors[part.name] = _quantized(storages[storage], entry)
    return tensors


def _numpy_view(blocks: list[Array], part: _Part) -> Array:
    return np.ndarray(part.shape, part.dtype.numpy, blocks[part.block], part.begin)
