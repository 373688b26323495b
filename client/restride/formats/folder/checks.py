"""Compares a model folder with the list of files in its manifest."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from restride.errors import InputError, sanitize
from restride.formats.folder.companions import CONFIG, TEMPLATES_FOLDER, companions
from restride.formats.safetensors.prepared import Prepared, open_prepared
from restride.io.memory_map import read_chunks, reading
from restride.io.watching import watching_sources
from restride.reasons import Reason
from restride.v1.pack_pb2 import Manifest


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
    before = _contents(folder)
    _refuse_foreign(folder, before.keys() - _own_files(folder, sorted(before)))

    def check_again() -> None:
        _refuse_foreign(folder, {name for name, status in _contents(folder).items() if before.get(name) != status})

    return check_again


def _refuse_foreign(folder: Path, names: set[str]) -> None:
    if names:
        raise InputError(
            Reason.OUTPUT_HAS_OTHER_FILES,
            f"{sanitize(folder)}: replacing this folder would lose files that Restride did not write, or that were "
            f"changed since: {sanitize(', '.join(sorted(names)))}. Move them, or name another folder.",
        )


def _contents(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each entry. Only the subfolders that Restride may have written are entered."""
    found = {}
    with reading(folder):
        paths = list(folder.iterdir()) if os.path.lexists(folder) else []
        for path in paths:
            if path == folder / TEMPLATES_FOLDER and path.is_dir() and not path.is_symlink():
                paths += path.iterdir()
            else:
                status = path.lstat()
                found[path.relative_to(folder).as_posix()] = status.st_size, status.st_mtime_ns
    return found


@watching_sources()
def _own_files(folder: Path, names: list[str]) -> set[str]:
    for name in names:
        if name.endswith((".safetensors", ".safetensors.index.json")):
            with suppress(InputError):
                prepared = open_prepared(folder / name)
                if name in (listed := prepared.manifest.file.folder_files):
                    changed = {*_changed_companions(folder, prepared.manifest), *_changed_weights(prepared)}
                    return {each for each in listed if each not in changed and not os.path.islink(folder / each)}
    return set()


def _changed_weights(prepared: Prepared) -> Iterator[str]:
    for index, home in enumerate(prepared.homes):
        try:
            prepared.checked_bytes(index)
        except InputError:
            yield prepared.files[home].path.name


def _changed_companions(folder: Path, manifest: Manifest) -> Iterator[str]:
    listed = manifest.file.folder_files
    # A manifest can name only such files, and so never makes us read outside the folder.
    for name in sorted({CONFIG, *companions(listed)}.intersection(listed)):
        digest = xxhash.xxh3_64()
        if exists := os.path.isfile(folder / name):
            for chunk in read_chunks(folder / name):
                digest.update(chunk)
        if not exists or digest.hexdigest() != listed[name]:
            yield name
