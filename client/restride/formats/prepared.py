"""Opens what `prepare` wrote: one file, or the shards of a model folder by their index."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from restride.errors import InputError, error_context, sanitize
from restride.formats import bundle, safetensors
from restride.formats.bundle import MANIFEST_KEY, DataFile, Prepared
from restride.formats.detect import Format, detect
from restride.formats.shards import Index, read_index
from restride.io.memory_map import map_read_only, open_weights
from restride.manifest import text as manifest_text
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest

MapFile = Callable[[BinaryIO], Array]


def open_prepared(path: Path) -> Prepared:
    """The prepared model at a path that `locate` gave."""
    if detect(path) is Format.INDEX:
        return open_prepared_shards(read_index(path))
    with open_weights(path) as file:
        header = safetensors.read_header(file)
        return bundle.as_prepared(path, header, map_read_only(file))


def manifest_of(path: Path) -> Manifest | None:
    """The manifest of a prepared model, or None for any other."""
    match detect(path):
        case Format.INDEX if has_manifest(index := read_index(path)):
            return open_prepared_shards(index).manifest
        case Format.SAFETENSORS:
            with open_weights(path) as file:
                header = safetensors.read_header(file)
                return bundle.read_manifest(header)[0] if MANIFEST_KEY in header.metadata else None
    return None


def has_manifest(index: Index) -> bool:
    return isinstance(index.metadata.get(MANIFEST_KEY), str)


def open_prepared_shards(index: Index, map_file: MapFile = map_read_only) -> Prepared:
    with error_context(index.path):
        if not has_manifest(index):
            raise InputError(Reason.NOT_PREPARED, "this index has no manifest. Make one with `restride prepare`.")
        manifest = manifest_text.from_text(index.metadata[MANIFEST_KEY])
        tensor_map = bundle.checked_map(manifest)
        expected = bundle.named_entries(manifest.tensors)
        for name in sorted(expected.keys() ^ index.homes.keys()):
            raise InputError(
                Reason.DAMAGED_MANIFEST, f"the index is damaged: it and the manifest disagree on {sanitize(name)}."
            )
    wanted: dict[str, dict[str, safetensors.Entry]] = {file: {} for file in index.files}
    for name, file in index.homes.items():
        wanted[file][name] = expected[name]

    files, places = list[DataFile](), {}
    for file in index.files:
        with open_weights(path := index.shard(file)) as opened:
            header, mapped = safetensors.read_header(opened), map_file(opened)
            bundle.check_entries(wanted[file], header)
            bundle.check_metadata(manifest, header)
            bundle.check_header_padding(header)
        places.update({name: (len(files), entry.begin) for name, entry in header.entries.items()})
        files.append(DataFile(path, mapped[header.data_start :]))
    homes, offsets_bytes = zip(*(places[entry.name] for entry in manifest.tensors), strict=True)
    return Prepared(index.path, manifest, tensor_map, files, homes, offsets_bytes)
