"""The calls that read a prepared file and need no client: `load` and `verify`."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from restride.arrays.frameworks import check_framework, to_framework, torch_device
from restride.bulk import pausing_gc
from restride.errors import InputError, prefixed, sanitize
from restride.formats.folder.format import check_companions
from restride.formats.folder.index import Index, is_index, read_index
from restride.formats.locate import locate
from restride.formats.safetensors import bundle, prepared
from restride.formats.safetensors.header import Entry, File, open_file
from restride.formats.safetensors.prepared import open_prepared
from restride.io.memory_map import map_copy_on_write
from restride.io.s3 import is_folder, is_s3, source_path
from restride.io.watching import watching_sources
from restride.manifest.text import from_text
from restride.manifest.upgrade import upgrade
from restride.pipeline.evidence import remember, remember_lazily
from restride.pipeline.results import named_results
from restride.pipeline.run import Progress
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec, checked_spec, spec_of
from restride.v1.pack_pb2 import Manifest

_View = Callable[[TensorSpec, int, int], Any]
"""Gives a tensor that lies at an offset in a block: a run of a file's data that moves to a device in one transfer."""
_NAMED_TENSORS = 10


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
        >>> _ = restride.prepare("model.npz", "model.safetensors")
        >>> restride.load("model.safetensors")
        {'bias': array([0., 0., 0.], dtype=float32)}
    """
    check_framework(framework, device)
    if isinstance(path, str | os.PathLike) and is_s3(path):
        raise InputError(
            Reason.INVALID_SOURCE, "load maps a local file. To read a model on S3 into memory, use convert."
        )
    with watching_sources():
        located = locate(path)
        index = read_index(located) if is_index(located) else None
    return _load_shards(index, framework, device) if index else _load_file(located, framework, device)


def bundle_tensors(manifest: Manifest, buckets: Sequence[Array], framework: str, device: Any) -> dict[str, Any]:
    """As `load`, for the bytes of a bundle's buckets."""
    places = [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors]
    return _prepared_tensors(manifest, places, _viewer(buckets, framework, device))


@pausing_gc()
def _load_file(path: Path, framework: str, device: Any) -> dict[str, Any]:
    file = open_file(path, map_copy_on_write)
    if prepared.has_manifest(file.header.metadata):
        outlined = _load_outlined(file.header.metadata[bundle.MANIFEST_KEY], [file], framework, device)
        return outlined or _load_prepared(prepared.of_file(file), framework, device)
    entries = file.header.entries
    places = ((checked_spec(dtype, shape), 0, begin) for dtype, shape, begin, _ in entries.values())
    tensors = _viewed(entries, places, _viewer([file.data], framework, device))
    remember(tensors, file.header.metadata)
    return tensors


@pausing_gc()
def _load_shards(index: Index, framework: str, device: Any) -> dict[str, Any]:
    if prepared.has_manifest(index.metadata):
        files = []
        with suppress(InputError):  # A fault of the manifest comes first.
            files = [open_file(index.shard(home), map_copy_on_write) for home in index.files]
        homes = {name: home for home, file in zip(index.files, files, strict=False) for name in file.header.entries}
        is_as_listed = homes == index.homes and sum(len(file.header.entries) for file in files) == len(homes)
        if is_as_listed and (outlined := _load_outlined(index.metadata[bundle.MANIFEST_KEY], files, framework, device)):
            return outlined
        return _load_prepared(prepared.of_index(index, map_copy_on_write), framework, device)
    tensors = {}
    for file in index.files:
        shard = _load_file(index.shard(file), framework, device)
        counted = index.counted(file, shard)
        tensors.update({name: tensor for name, tensor in shard.items() if name in counted})
    index.check_complete(set(tensors))
    return tensors


def _load_outlined(text: str, files: Sequence[File], framework: str, device: Any) -> dict[str, Any] | None:
    """As `_load_prepared`, unless that takes the whole manifest."""
    outline = prepared.checked_outline(text, [file.header for file in files])
    if outline is None or any(entry.HasField("quantization") for entry in outline.sample.tensors):
        return None
    if outline.sample.file.format == "bundle":
        blocks = [files[0].bits(entry) for entry in files[0].header.entries.values()]
        homes, offsets_bytes = outline.buckets, outline.offsets_bytes
    else:
        blocks, begins, numbers = [file.data for file in files], dict[str, Entry](), dict[str, int]()
        for number, file in enumerate(files):
            begins |= file.header.entries
            numbers |= dict.fromkeys(file.header.entries if number else (), number)
        homes = [numbers.get(name, 0) for name in outline.names] if numbers else [0] * len(outline.names)
        offsets_bytes = [begins[name].begin for name in outline.names]
    places = zip(outline.specs, homes, offsets_bytes, strict=True)
    tensors = _viewed(outline.names, places, _viewer(blocks, framework, device))
    for index, first in outline.tied_to.items():
        tensors[outline.names[index]] = tensors[outline.names[first]]
    remember_lazily(tensors, partial(_upgraded, text))
    return tensors


def _upgraded(text: str) -> Manifest:
    upgrade(manifest := from_text(text))
    return manifest


def _viewed(names: Iterable[str], places: Iterable[tuple[TensorSpec, int, int]], view: _View) -> dict[str, Any]:
    tensors = {}
    for name, place in zip(names, places, strict=True):
        try:
            tensors[name] = view(*place)
        except InputError as error:
            raise prefixed(name, error) from None
    return tensors


def _load_prepared(stored: prepared.Prepared, framework: str, device: Any) -> dict[str, Any]:
    if stored.manifest.file.format == "bundle":
        [file] = stored.files
        buckets = [file.bits(file.header.entries[bundle.bucket_name(at)]) for at in range(len(stored.manifest.buckets))]
        return bundle_tensors(stored.manifest, buckets, framework, device)
    view = _viewer([file.data for file in stored.files], framework, device)
    return _prepared_tensors(stored.manifest, list(zip(stored.homes, stored.offsets_bytes, strict=True)), view)


def _prepared_tensors(manifest: Manifest, places: Sequence[tuple[int, int]], view: _View) -> dict[str, Any]:
    tensors = named_results(manifest, lambda at: view(spec_of(manifest.tensors[at]), *places[at]))
    remember(tensors, manifest)
    return tensors


def _viewer(blocks: Sequence[Array], framework: str, device: Any) -> _View:
    def on_host(spec: TensorSpec, block: int, offset_bytes: int) -> Any:
        dtype, shape, _ = spec.addressable() if spec.dtype.has_blocks else spec
        if framework == "numpy":
            return np.ndarray(shape, dtype.numpy, blocks[block], offset_bytes)
        return to_framework(np.ndarray(shape, dtype.carrier, blocks[block], offset_bytes), dtype, framework)

    def on_device(spec: TensorSpec, block: int, offset_bytes: int) -> Any:
        spec = spec.addressable()
        element = to_framework(np.empty(0, spec.dtype.carrier), spec.dtype, framework).dtype
        data = moved[block][offset_bytes:][: spec.size_bytes]
        # A plain file's elements may not be aligned, which torch needs.
        return (data.clone() if offset_bytes % spec.dtype.width_bytes else data).view(element).view(spec.shape)

    if torch_device(device) is None:
        return on_host
    moved = [to_framework(block, dtypes.UINT8, framework, device) for block in blocks]
    return on_device


@watching_sources()
def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Manifest:
    """Checks that a prepared file or folder is as it was written: its headers, its padding and every digest.

    It needs no server.

    Args:
        path: A file or folder that `prepare` wrote. A folder's config and tokenizer files are checked too.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        Its manifest.

    Raises:
        restride.Error: It is damaged, or was not prepared. The message names the damaged tensors or files.

    Example:
        >>> import numpy as np, restride
        >>> np.save("w.npy", np.zeros(3))
        >>> _ = restride.connect().prepare("w.npy", "w.safetensors")
        >>> [entry.name for entry in restride.verify("w.safetensors").tensors]
        ['w']
    """
    prepared = open_prepared(locate(path))
    entries = prepared.manifest.tensors
    damaged: list[tuple[str, InputError]] = []
    done_bytes, total_bytes = 0, sum(entry.size_bytes for entry in entries)
    for index, entry in enumerate(entries):
        try:
            prepared.check(index)
        except InputError as error:
            damaged.append((entry.name, error))
        done_bytes += entry.size_bytes
        if progress:
            progress(done_bytes, total_bytes)
    if damaged:
        (_, first), *others = damaged
        names = ", ".join(sanitize(name) for name, _ in others[:_NAMED_TENSORS])
        more = f" and {len(others) - _NAMED_TENSORS} more" if len(others) > _NAMED_TENSORS else ""
        raise InputError(
            first.reason, first.message + (f" Also damaged: {names}{more}." if others else ""), first.status
        )
    prepared.check_padding()
    if is_folder(folder := source_path(path)):
        check_companions(folder, prepared.manifest)
    return prepared.manifest
