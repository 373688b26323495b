"""Reads a sharded model, and writes the folder that other libraries load: weights, config.json and companions.

Weights that fit in one file are an ordinary prepared file, with one entry per name. Otherwise the shards are plain
safetensors files, and the manifest is in their index. Either way the manifest lists the folder's files, which is how a
later job knows that it may replace the folder.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import xxhash

from restride import limits
from restride.bulk import pausing_gc
from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.index import WEIGHT_MAP, Index, read_index
from restride.formats.folder.listing import CONFIG, WEIGHTS_KEY
from restride.formats.safetensors import bundle, prepared
from restride.formats.safetensors import format as safetensors
from restride.formats.safetensors.header import LENGTH_BYTES, framed, header_json
from restride.formats.safetensors.prepared import Prepared, open_prepared
from restride.formats.source import Contents, Opening, Source
from restride.io.appending import write_at_start
from restride.io.atomic import is_inner_name, new_file, replacing_folder
from restride.io.memory_map import read_chunks, reading
from restride.io.ranges import each_read
from restride.io.s3 import is_s3
from restride.io.watching import watching_sources
from restride.manifest import text as manifest_text
from restride.mapping.interfaces import Fill
from restride.reasons import Reason
from restride.tensors.views import round_up
from restride.v1.pack_pb2 import Manifest

_STEM = re.compile(r"\w[\w.+ -]{0,49}|[A-Za-z0-9_][A-Za-z0-9_.+ -]{0,199}")
# The libraries that look for these names read no index.
_NEVER_SHARDED = ("adapter_model", "adapters", "pytorch_lora_weights", "open_clip_model", "learned_embeds")


def read(path: Path, opening: Opening) -> Source:
    """Reads the model whose index is at `path`."""
    with nullcontext() if is_s3(path) else pausing_gc():  # S3 may keep a job waiting for minutes.
        return _read(read_index(path), opening)


def _read(index: Index, opening: Opening) -> Source:
    if prepared.has_manifest(index.metadata):
        return prepared.of_index(index).source()
    paths = [index.shard(file) for file in index.files]
    shards = dict(zip(index.files, each_read(opening.open_shard, paths), strict=True))
    counted = {file: index.counted(file, [tensor.name for tensor in shard.tensors]) for file, shard in shards.items()}
    tensors = [tensor for file, shard in shards.items() for tensor in shard.tensors if tensor.name in counted[file]]
    left_out = [name for shard in shards.values() for name in shard.left_out]
    index.check_complete(
        {*(tensor.name for tensor in tensors), *(name for name in left_out if name.endswith("_extra_state"))}
    )
    return Source(
        tensors,
        metadata={key: value for shard in shards.values() for key, value in shard.metadata.items()},
        left_out=left_out,
        without_data={
            name: error
            for file, shard in shards.items()
            for name, error in shard.without_data.items()
            if name in counted[file]
        },
    )


def files(path: Path) -> list[Path]:
    return [path, *(path.parent / name for name in read_index(path).files)]


def check(manifest: Manifest, contents: Contents) -> None:
    safetensors.check(manifest, contents)
    if not _STEM.fullmatch(contents.file_stem):
        raise InputError(
            Reason.INVALID_RECIPE,
            f'file_stem is "{sanitize(contents.file_stem)}". Expected the start of a file\'s name, such as "weights".',
        )
    own = re.compile(rf"{re.escape(contents.file_stem)}(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    folders = _folders_of(contents.companions)
    for name in contents.companions:
        if own.fullmatch(name.partition("/")[0]) or name.partition("/")[0] == CONFIG or name in folders:
            raise InputError(
                Reason.DUPLICATE_NAME,
                f"the model's file {sanitize(name)} clashes with another name in the output. Rename it, or give the "
                "recipe another file_stem.",
            )


def is_own(path: Path) -> bool:
    """What a folder holds is checked as it is replaced."""
    return path.is_dir()


def write(path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
    is_whole = contents.file_stem in _NEVER_SHARDED
    shards = [range(len(manifest.tensors))] if is_whole else _cut_shards(manifest, contents.max_file_bytes)
    weights_name = f"{contents.file_stem}.safetensors{'' if len(shards) == 1 else '.index.json'}"
    with replacing_folder(path, check_replaceable(path)) as folder:
        listed = manifest.file.folder_files
        listed.clear()
        if contents.config is not None:
            config = {key: weights_name if key == WEIGHTS_KEY else value for key, value in contents.config.items()}
            text = json.dumps(config, indent=2, default=str) + "\n"
            listed[CONFIG] = _write_small(folder / CONFIG, [text.encode()])
        for name, read_companion in contents.companions.items():
            listed[name] = _write_small(folder / name, read_companion())
        if len(shards) == 1:
            _write_whole(folder / weights_name, manifest, fill)
        else:
            _write_shards(folder, contents.file_stem, shards, manifest, fill)


def _cut_shards(manifest: Manifest, max_file_bytes: int) -> list[range]:
    """Runs of tensors, in the manifest's order. Those of one encoded weight stay together."""
    shards, begin, total_bytes = [], 0, 0
    sizes_bytes = [entry.size_bytes for entry in manifest.tensors]
    for encoding in manifest.encodings:
        for index in encoding.tensors[1:]:
            sizes_bytes[encoding.tensors[0]] += sizes_bytes[index]
            sizes_bytes[index] = 0
    for index, size_bytes in enumerate(sizes_bytes):
        if total_bytes and size_bytes and total_bytes + size_bytes > max_file_bytes:
            shards.append(range(begin, index))
            begin, total_bytes = index, 0
        total_bytes += size_bytes
    return [*shards, range(begin, len(manifest.tensors))]


def _write_small(path: Path, chunks: Iterable[bytes]) -> str:
    """Returns the file's digest."""
    digest = xxhash.xxh3_64()
    with new_file(path) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _write_whole(path: Path, manifest: Manifest, fill: Fill) -> None:
    manifest.file.folder_files[path.name] = ""
    with error_context(path.name):
        frame = bundle.frame(manifest)
    with new_file(path, ends_reading=True) as file:
        safetensors.write_framed(file, manifest, frame, fill)


def _write_shards(folder: Path, stem: str, shards: Sequence[range], manifest: Manifest, fill: Fill) -> None:
    homes = {}
    for number, indices in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        entries = bundle.named_entries(manifest.tensors[index] for index in indices)
        with error_context(name):
            header = header_json(entries, dict(sorted(manifest.file.metadata.items())))
            limits.HEADER_BYTES.check(len(header))
        data_start = round_up(LENGTH_BYTES + len(header), bundle.file_alignment_bytes(manifest))
        offsets_bytes = {index: entries[manifest.tensors[index].name].begin for index in indices}
        with new_file(folder / name, ends_reading=number == len(shards)) as file:
            write_at_start(file.fileno(), framed(header, data_start))
            data_bytes = max(entry.end for entry in entries.values())
            safetensors.write_entries(file, data_start, manifest, offsets_bytes, data_bytes, fill)
        homes.update(dict.fromkeys(entries, name))
        manifest.file.folder_files[name] = ""

    index_name = f"{stem}.safetensors.index.json"
    manifest.file.folder_files[index_name] = ""
    total_bytes = sum(entry.size_bytes for entry in manifest.tensors)
    metadata = {"total_size": total_bytes, bundle.MANIFEST_KEY: manifest_text.seal(manifest)}
    text = json.dumps({WEIGHT_MAP: dict(sorted(homes.items())), "metadata": metadata}, indent=2) + "\n"
    _write_small(folder / index_name, [text.encode()])


def check_companions(folder: Path, manifest: Manifest) -> None:
    """Refuses a folder whose config, or a file that was copied into it, is no longer as it was written."""
    if changed := list(_changed_companions(folder, manifest)):
        raise InputError(
            Reason.DAMAGED_FOLDER,
            f"{sanitize(folder)}: the tensors are intact, but these files were changed or removed after the folder was "
            f"written: {sanitize(', '.join(changed))}.",
            "DATA_LOSS",
        )


def check_replaceable(folder: Path) -> Callable[[], None]:
    """Refuses a folder that holds anything but what Restride wrote there, unchanged.

    That reads the whole folder. The result is a quick check that nothing has been added or changed since.
    """
    top = _contents(folder, ())
    listed, own = _own_files(folder, sorted(top))
    entered = _folders_of(listed)
    before = _contents(folder, entered) | {name: status for name, status in top.items() if name not in entered}
    _refuse_foreign(folder, before.keys() - own)

    def check_again() -> None:
        now = _contents(folder, entered)
        _refuse_foreign(folder, {name for name, status in now.items() if before.get(name) != status})

    return check_again


def _refuse_foreign(folder: Path, names: set[str]) -> None:
    if names:
        raise InputError(
            Reason.OUTPUT_HAS_OTHER_FILES,
            f"{sanitize(folder)}: replacing this folder would lose files that Restride did not write, or that were "
            f"changed since: {sanitize(', '.join(sorted(names)))}. Move them, or name another folder.",
        )


def _folders_of(names: Iterable[str]) -> set[str]:
    return {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}


def _contents(folder: Path, entered: Collection[str]) -> dict[str, tuple[int, int]]:
    """The size and time of each entry. A subfolder is one entry, unless it is among `entered`."""
    found = {}
    with reading(folder):
        paths = list(folder.iterdir()) if os.path.lexists(folder) else []
        for path in paths:
            if path.relative_to(folder).as_posix() in entered and path.is_dir() and not path.is_symlink():
                paths += path.iterdir()
            else:
                status = path.lstat()
                found[path.relative_to(folder).as_posix()] = status.st_size, status.st_mtime_ns
    return found


@watching_sources()
def _own_files(folder: Path, names: list[str]) -> tuple[set[str], set[str]]:
    """The files that Restride wrote there, and those of them that are unchanged."""
    for name in names:
        if name.endswith((".safetensors", ".safetensors.index.json")):
            with suppress(InputError):
                prepared = open_prepared(folder / name)
                if name in (listed := prepared.manifest.file.folder_files):
                    changed = {*_changed_companions(folder, prepared.manifest), *_changed_weights(prepared)}
                    return set(listed), {file for file in set(listed) - changed if not os.path.islink(folder / file)}
    return set(), set()


def _changed_weights(prepared: Prepared) -> Iterator[str]:
    for index, home in enumerate(prepared.homes):
        try:
            prepared.check(index)
        except InputError:
            yield prepared.files[home].path.name


def _changed_companions(folder: Path, manifest: Manifest) -> Iterator[str]:
    listed = manifest.file.folder_files
    # A manifest must never make us read outside the folder.
    for name in sorted(name for name in listed if listed[name] and is_inner_name(name)):
        digest = xxhash.xxh3_64()
        if exists := (folder / name).is_file() if is_s3(folder) else os.path.isfile(folder / name):
            for chunk in read_chunks(folder / name):
                digest.update(chunk)
        if not exists or digest.hexdigest() != listed[name]:
            yield name
