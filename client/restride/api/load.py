"""Maps a prepared file's tensors into memory."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.api.pack import with_quantization
from restride.arrays.frameworks import check_framework, to_framework, torch_device
from restride.errors import InputError, prefixed
from restride.formats import bundle, safetensors
from restride.formats.detect import Format, detect
from restride.formats.locate import locate
from restride.formats.prepared import has_manifest, open_prepared_shards
from restride.formats.shards import Index, read_index
from restride.io.memory_map import map_copy_on_write, open_weights
from restride.manifest.maps import storage_of, stored_spec
from restride.pipeline.evidence import remember
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.pack_pb2 import Manifest, ManifestEntry


class _Part(NamedTuple):
    """A tensor in a block: a run of the file's data that moves to a device in one transfer."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    block: int
    offset_bytes: int
    entry: ManifestEntry | None = None


class _Mapped(NamedTuple):
    blocks: list[Array]
    parts: list[_Part]
    described_by: Manifest | Mapping[str, str]
    """What tells the layouts: a manifest, or else the file's metadata."""


def load(path: str | os.PathLike[str], *, framework: str = "numpy", device: Any = None) -> dict[str, Any]:
    """Maps a prepared, restored or plain safetensors file into memory, and gives its tensors.

    The data is not read, so its digests are not checked: `verify` does that.

    Args:
        path: The file, or a model folder, whose weights may be sharded.
        framework: "numpy", "torch", "jax" or "mlx". NumPy and torch get copy-on-write views of the file.
        device: Where torch tensors go, as a `Device` or in torch's spelling. Each bucket moves in one transfer.

    Returns:
        The tensors by name. Tied tensors come back tied, quantized ones as `Tensor`s, and data that is packed tighter
        than a byte as its bytes.

    Raises:
        restride.Error: The file is missing or damaged, or the framework lacks the device or a tensor's dtype.

    Example:
        >>> import numpy as np, restride
        >>> np.savez("model.npz", bias=np.zeros(3, np.float32))
        >>> _ = restride.connect().prepare("model.npz", "model.safetensors")
        >>> restride.load("model.safetensors")
        {'bias': array([0., 0., 0.], dtype=float32)}
    """
    check_framework(framework, device)
    located = locate(path)
    mapped = _map_shards(read_index(located)) if detect(located) is Format.INDEX else _map_file(located)
    tensors = _gather(mapped.parts, _viewer(mapped.blocks, framework, device))
    remember(tensors, mapped.described_by)
    return tensors


def bundle_tensors(
    manifest: Manifest, placement: bundle.Placement, data: Array, framework: str, device: Any
) -> dict[str, Any]:
    """As `load`, for the data of a bundle that is in memory already."""
    mapped = _in_buckets(manifest, placement, data)
    tensors = _gather(mapped.parts, _viewer(mapped.blocks, framework, device))
    remember(tensors, manifest)
    return tensors


def _map_file(path: Path) -> _Mapped:
    with open_weights(path) as file:
        header = safetensors.read_header(file)
        if bundle.MANIFEST_KEY not in header.metadata:
            return _Mapped([map_copy_on_write(file, 1)[header.data_start :]], _plain_parts(header), header.metadata)
        manifest, _, placement = bundle.read_manifest(header)
        data = map_copy_on_write(file, bundle.file_alignment_bytes(manifest))[header.data_start :]
    if manifest.file.format == "bundle":
        return _in_buckets(manifest, placement, data)
    return _Mapped([data], _prepared_parts(manifest, [(0, offset) for offset in placement.offsets_bytes]), manifest)


def _in_buckets(manifest: Manifest, placement: bundle.Placement, data: Array) -> _Mapped:
    blocks = [placement.entries[bundle.bucket_name(index)].view(data) for index in range(len(placement.entries))]
    places = [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors]
    return _Mapped(blocks, _prepared_parts(manifest, places), manifest)


def _map_shards(index: Index) -> _Mapped:
    if has_manifest(index):
        prepared = open_prepared_shards(index, lambda file: map_copy_on_write(file, 1))
        places = zip(prepared.homes, prepared.offsets_bytes, strict=True)
        parts = _prepared_parts(prepared.manifest, places)
        return _Mapped([file.data for file in prepared.files], parts, prepared.manifest)
    blocks, parts = list[Array](), list[_Part]()
    described_by: Manifest | Mapping[str, str] = {}
    for file in index.files:
        own_blocks, own_parts, described_by = _map_file(index.shard(file))
        parts += [part._replace(block=len(blocks) + part.block) for part in own_parts if index.counts(part.name, file)]
        blocks += own_blocks
    index.check_complete({part.name for part in parts})
    return _Mapped(blocks, parts, described_by)


def _plain_parts(header: safetensors.Header) -> list[_Part]:
    return [
        _Part(name, dtypes.UINT8, (end - begin,), 0, begin) if packed_bits else _Part(name, dtype, shape, 0, begin)
        for name, (dtype, packed_bits, shape, begin, end) in header.entries.items()
    ]


def _prepared_parts(manifest: Manifest, places: Iterable[tuple[int, int]]) -> list[_Part]:
    return [
        _Part(entry.name, *stored_spec(entry).addressable()[:2], *place, entry)
        for entry, place in zip(manifest.tensors, places, strict=True)
    ]


def _gather(parts: Sequence[_Part], view: Callable[[_Part], Any]) -> dict[str, Any]:
    tensors = {}
    storages: dict[object, Any] = {}
    for part in parts:
        entry = part.entry
        # Ties go by the manifest's spans, because the safetensors format holds a copy for each name.
        storage = part.name if entry is None else storage_of(entry)
        if storage not in storages:
            try:
                storages[storage] = view(part)
            except InputError as error:
                raise prefixed(part.name, error) from None
        tensors[part.name] = storages[storage] if entry is None else with_quantization(storages[storage], entry)
    return tensors


def _viewer(blocks: Sequence[Array], framework: str, device: Any) -> Callable[[_Part], Any]:
    def on_host(part: _Part) -> Any:
        bits = np.ndarray(part.shape, part.dtype.carrier, blocks[part.block], part.offset_bytes)
        return to_framework(bits, part.dtype, framework)

    def on_device(part: _Part) -> Any:
        element = to_framework(np.empty(0, part.dtype.carrier), part.dtype, framework).dtype
        data = moved[part.block][part.offset_bytes :][: math.prod(part.shape) * part.dtype.width_bytes]
        # A plain file's elements may not be aligned, which torch needs.
        return (data.clone() if part.offset_bytes % part.dtype.width_bytes else data).view(element).view(part.shape)

    if torch_device(device) is None:
        return on_host
    moved = [to_framework(block, dtypes.UINT8, framework, device) for block in blocks]
    return on_device
