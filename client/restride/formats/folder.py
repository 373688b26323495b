"""Writes a model as the folder that other libraries load: safetensors files, config.json and the tokenizer's files.

Weights that fit in one file are an ordinary prepared file, with one entry per name. Otherwise the shards are plain
safetensors files, and the manifest is in their index. Either way the manifest lists the folder's files, which is how a
later job knows that it may replace the folder.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats import bundle, safetensors
from restride.formats.companions import CONFIG, TEMPLATES_FOLDER, companions
from restride.formats.folder_checks import check_replaceable
from restride.formats.locate import list_files
from restride.formats.shards import WEIGHT_MAP
from restride.io.appending import write_at_start
from restride.io.atomic import as_path, new_file, replacing_folder
from restride.io.memory_map import read_chunks
from restride.manifest import text as manifest_text
from restride.reasons import Reason
from restride.v1.pack_pb2 import Manifest

FORMAT = "folder"
MAX_FILE_BYTES = 5_000_000_000

_STEM = re.compile(r"\w[\w.+ -]{0,49}|[A-Za-z0-9_][A-Za-z0-9_.+ -]{0,199}")

WriteData = Callable[[BinaryIO, int, Mapping[int, int], int], None]
"""Takes a file, where its data starts, the offset in that data of each tensor by its index, and the data's length.

It writes those tensors, and sets their digests in the manifest.
"""


@dataclass(frozen=True, slots=True)
class Contents:
    """What a folder holds besides the tensors, and how their files are named and cut."""

    config: Mapping[str, Any] | None = None
    """What to write as config.json, if anything."""
    file_stem: str = "model"
    copy_from: Path | None = None
    """The folder with the generation config, chat template, tokenizer and processor files."""
    max_file_bytes: int = MAX_FILE_BYTES
    """The most tensor data in one file. A larger tensor gets a file of its own."""

    def __post_init__(self) -> None:
        if not _STEM.fullmatch(self.file_stem):
            raise InputError(
                Reason.INVALID_RECIPE,
                f'file_stem is "{sanitize(self.file_stem)}". Expected the start of a file\'s name, such as "weights".',
            )
        if self.max_file_bytes < 1:
            raise InputError(Reason.INVALID_ARGUMENT, f"max_file_size is {self.max_file_bytes}. Expected 1 or more.")


def output_folder(path: str | os.PathLike[str]) -> Path:
    """Refuses what cannot be the path of a folder to write. A symbolic link is followed."""
    target = Path(os.path.realpath(as_path(path)))
    if os.path.exists(target) and not target.is_dir():
        raise InputError(Reason.CANNOT_WRITE, f"{sanitize(path)}: this is a file. Name a folder to write.")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise InputError(
            Reason.CANNOT_WRITE,
            f"{sanitize(path) or '.'}: the output is replaced as a whole, so it cannot be a mount point or the current "
            "folder. Name a new folder inside it.",
        )
    return target


def write_folder(target: Path, manifest: Manifest, contents: Contents, write_data: WriteData) -> None:
    """Writes the folder whole or not at all, and completes `manifest` with its files and digests."""
    shards = _cut_shards(manifest, contents.max_file_bytes)
    with replacing_folder(target, check_replaceable(target)) as folder:
        listed = manifest.file.folder_files
        listed.clear()
        if contents.config is not None:
            text = json.dumps(contents.config, indent=2, default=str) + "\n"
            listed[CONFIG] = _write_small(folder / CONFIG, [text.encode()])
        if contents.copy_from is not None:
            for name in companions(list_files(contents.copy_from, TEMPLATES_FOLDER)):
                listed[name] = _write_small(folder / name, read_chunks(contents.copy_from / name))
        if len(shards) == 1:
            _write_whole(folder / f"{contents.file_stem}.safetensors", manifest, write_data)
        else:
            _write_shards(folder, contents.file_stem, shards, manifest, write_data)


def _cut_shards(manifest: Manifest, max_file_bytes: int) -> list[range]:
    """Runs of tensors, in the manifest's order."""
    shards, begin, total_bytes = [], 0, 0
    for index, entry in enumerate(manifest.tensors):
        if total_bytes and entry.size_bytes and total_bytes + entry.size_bytes > max_file_bytes:
            shards.append(range(begin, index))
            begin, total_bytes = index, 0
        total_bytes += entry.size_bytes
    return [*shards, range(begin, len(manifest.tensors))]


def _write_small(path: Path, chunks: Iterable[bytes]) -> str:
    """Returns the file's digest."""
    digest = xxhash.xxh3_64()
    with new_file(path) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _write_whole(path: Path, manifest: Manifest, write_data: WriteData) -> None:
    manifest.file.folder_files[path.name] = ""
    with error_context(path.name):
        frame = bundle.frame(manifest)
    with new_file(path) as file:
        write_data(file, frame.data_start, dict(enumerate(frame.placement.offsets_bytes)), frame.placement.data_bytes)
        write_at_start(file.fileno(), frame.header(manifest))


def _write_shards(folder: Path, stem: str, shards: Sequence[range], manifest: Manifest, write_data: WriteData) -> None:
    homes = {}
    for number, indices in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        entries = bundle.named_entries(manifest.tensors[index] for index in indices)
        with error_context(name):
            header = safetensors.header_json(entries, dict(sorted(manifest.file.metadata.items())))
            limits.HEADER_BYTES.check(len(header))
        data_start = bundle.round_up(safetensors.LENGTH_BYTES + len(header), bundle.file_alignment_bytes(manifest))
        offsets_bytes = {index: entries[manifest.tensors[index].name].begin for index in indices}
        with new_file(folder / name) as file:
            write_at_start(file.fileno(), safetensors.framed(header, data_start))
            write_data(file, data_start, offsets_bytes, max(entry.end for entry in entries.values()))
        homes.update(dict.fromkeys(entries, name))
        manifest.file.folder_files[name] = ""

    index_name = f"{stem}.safetensors.index.json"
    manifest.file.folder_files[index_name] = ""
    total_bytes = sum(entry.size_bytes for entry in manifest.tensors)
    metadata = {"total_size": total_bytes, bundle.MANIFEST_KEY: manifest_text.seal(manifest)}
    text = json.dumps({WEIGHT_MAP: dict(sorted(homes.items())), "metadata": metadata}, indent=2) + "\n"
    _write_small(folder / index_name, [text.encode()])
