"""The calls that read a prepared file and need no client: `load` and `verify`."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.frameworks import check_framework, to_framework, torch_device
from restride.arrays.pytorch import torch_view
from restride.bulk import pausing_gc
from restride.errors import InputError, abridged, prefixed, sanitize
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
    library = _Library(framework, device)
    # Copying the data may take minutes, which is too long to keep the collector off.
    with nullcontext() if library.copies else pausing_gc():
        return _load_shards(index, library) if index else _load_file(located, library)


def bundle_tensors(manifest: Manifest, buckets: Sequence[Array], framework: str, device: Any) -> dict[str, Any]:
    """As `load`, for the bytes of a bundle's buckets."""
    places = [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors]
    return _Blocks(buckets, _Library(framework, device)).described_by(manifest, places)


class _Library(NamedTuple):
    """Where the tensors go."""

    framework: str
    device: Any

    @property
    def copies(self) -> bool:
        return self.framework not in ("numpy", "torch") or torch_device(self.device) is not None


class _Blocks:
    """Runs of a file's data, each of which moves to a device in one transfer, and the tensors that lie in them."""

    def __init__(self, blocks: Sequence[Array], library: _Library) -> None:
        self._blocks, self._framework, self._moved = blocks, library.framework, list[Any]()
        if torch_device(library.device) is not None:
            self._moved = [to_framework(block, dtypes.UINT8, *library) for block in blocks]

    def view(self, spec: TensorSpec, block: int, offset_bytes: int) -> Any:
        dtype, shape, _ = spec = spec.addressable()
        if self._moved:
            return torch_view(self._moved[block], offset_bytes, spec)
        if self._framework == "numpy":
            return np.ndarray(shape, dtype.numpy, self._blocks[block], offset_bytes)
        return to_framework(np.ndarray(shape, dtype.carrier, self._blocks[block], offset_bytes), dtype, self._framework)

    def named(
        self,
        names: Iterable[str],
        kinds: Collection[Entry | TensorSpec],
        blocks: Iterable[int],
        offsets_bytes: Iterable[int],
    ) -> dict[str, Any]:
        """Takes a column of each tensor's name, its dtype and shape, its block, and its offset in that."""
        types, shapes = list(map(attrgetter("dtype"), kinds)), map(attrgetter("shape"), kinds)
        if self._framework == "numpy" and not any(dtype.has_blocks for dtype in set(types)):
            buffers = map(self._blocks.__getitem__, blocks)
            arrays: Iterable[Array] = map(np.ndarray, shapes, map(attrgetter("numpy"), types), buffers, offsets_bytes)
            return dict(zip(names, arrays, strict=True))
        tensors = {}
        for name, spec, *place in zip(names, map(checked_spec, types, shapes), blocks, offsets_bytes, strict=False):
            try:
                tensors[name] = self.view(spec, *place)
            except InputError as error:
                raise prefixed(name, error) from None
        return tensors

    def described_by(self, manifest: Manifest, places: Sequence[tuple[int, int]]) -> dict[str, Any]:
        """`places` has the block and the offset of each of the manifest's tensors."""
        tensors = named_results(manifest, lambda at: self.view(spec_of(manifest.tensors[at]), *places[at]))
        remember(tensors, manifest)
        return tensors


def _load_file(path: Path, library: _Library) -> dict[str, Any]:
    file = open_file(path, map_copy_on_write)
    entries, metadata = file.header.entries, file.header.metadata
    if prepared.has_manifest(metadata):
        outlined = _load_outlined(metadata[bundle.MANIFEST_KEY], [file], bundle.FORMATS, library)
        return outlined or _load_prepared(prepared.of_file(file), library)
    begins = map(attrgetter("begin"), entries.values())
    tensors = _Blocks([file.data], library).named(entries, entries.values(), repeat(0), begins)
    remember(tensors, metadata)
    return tensors


def _load_shards(index: Index, library: _Library) -> dict[str, Any]:
    if prepared.has_manifest(index.metadata):
        files = []
        with suppress(InputError):  # A fault of the manifest comes first.
            files = [open_file(index.shard(home), map_copy_on_write) for home in index.files]
        homes = {name: home for home, file in zip(index.files, files, strict=False) for name in file.header.entries}
        is_as_listed = homes == index.homes and sum(len(file.header.entries) for file in files) == len(homes)
        text = index.metadata[bundle.MANIFEST_KEY]
        outlined = _load_outlined(text, files, prepared.INDEX_FORMATS, library) if is_as_listed else None
        return outlined or _load_prepared(prepared.of_index(index, map_copy_on_write), library)
    tensors = {}
    for file in index.files:
        shard = _load_file(index.shard(file), library)
        counted = index.counted(file, shard)
        tensors.update({name: tensor for name, tensor in shard.items() if name in counted})
    index.check_complete(set(tensors))
    return tensors


def _load_outlined(
    text: str, files: Sequence[File], formats: Sequence[str], library: _Library
) -> dict[str, Any] | None:
    """As `_load_prepared`, for a manifest of repeated layers. None for any other, which must be read whole."""
    outline = prepared.checked_outline(text, [file.header for file in files], formats)
    if outline is None or any(entry.HasField("quantization") for entry in outline.sample.tensors):
        return None
    if outline.sample.file.format == "bundle":
        blocks = [files[0].bits(entry) for entry in files[0].header.entries.values()]
        homes, offsets_bytes = outline.buckets, outline.offsets_bytes
    else:
        blocks, entries, numbers = [file.data for file in files], dict[str, Entry](), dict[str, int]()
        for number, file in enumerate(files):
            entries |= file.header.entries
            numbers |= dict.fromkeys(file.header.entries if number else (), number)
        homes = [numbers.get(name, 0) for name in outline.names] if numbers else [0] * len(outline.names)
        offsets_bytes = [entries[name].begin for name in outline.names]
    tensors = _Blocks(blocks, library).named(outline.names, outline.specs, homes, offsets_bytes)
    for index, first in outline.tied_to.items():
        tensors[outline.names[index]] = tensors[outline.names[first]]
    remember_lazily(tensors, partial(_upgraded, text))
    return tensors


def _upgraded(text: str) -> Manifest:
    upgrade(manifest := from_text(text))
    return manifest


def _load_prepared(stored: prepared.Prepared, library: _Library) -> dict[str, Any]:
    if stored.manifest.file.format == "bundle":
        [file] = stored.files
        buckets = [file.bits(file.header.entries[bundle.bucket_name(at)]) for at in range(len(stored.manifest.buckets))]
        return bundle_tensors(stored.manifest, buckets, *library)
    places = list(zip(stored.homes, stored.offsets_bytes, strict=True))
    return _Blocks([file.data for file in stored.files], library).described_by(stored.manifest, places)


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
    stored = open_prepared(locate(path))
    entries = stored.manifest.tensors
    damaged: list[tuple[str, InputError]] = []
    done_bytes, total_bytes = 0, sum(entry.size_bytes for entry in entries)
    for index, entry in enumerate(entries):
        try:
            stored.check(index)
        except InputError as error:
            damaged.append((entry.name, error))
        done_bytes += entry.size_bytes
        if progress:
            progress(done_bytes, total_bytes)
    if damaged:
        (_, first), *others = damaged
        names = ", ".join(abridged([sanitize(name) for name, _ in others], _NAMED_TENSORS))
        raise InputError(first.reason, first.message + (f" Also damaged: {names}." if others else ""), first.status)
    stored.check_padding()
    if is_folder(folder := source_path(path)):
        check_companions(folder, stored.manifest)
    return stored.manifest
