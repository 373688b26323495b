"""Turns what a user typed for a model into a local file or folder."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from restride.errors import InputError, sanitize
from restride.formats import hub
from restride.formats.choosing import Listing, choose_model, is_caffe2, warn_if_shard
from restride.formats.folder.companions import TEMPLATES_FOLDER, companions
from restride.io.memory_map import read_chunks, reading
from restride.reasons import Reason


def locate(
    source: str | os.PathLike[str],
    *,
    prefer_graph: bool = False,
    prefer_unprepared: bool = False,
    with_companions: bool = False,
) -> Path:
    """The model file that `source` means: a file, a folder or `hf:owner/name[@revision][/file]`.

    A sharded model gives its index, and a Caffe2 model its folder. So does a folder with no file that we know by name.
    With `prefer_unprepared`, earlier outputs that lie in a folder don't hide the model that they were made from.
    `with_companions` also downloads the tokenizer and the other files that a model folder copies.
    """
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str):
        raise InputError(
            Reason.INVALID_SOURCE, f"the source is {sanitize(repr(source))}. Expected a path, or hf:owner/name."
        )
    if text.startswith(hub.PREFIX):
        return hub.download(text, prefer_graph=prefer_graph, with_companions=with_companions)
    path = Path(text)
    if not _is_folder(text):
        with suppress(OSError):
            warn_if_shard(Listing(text, os.listdir(path.parent), path.parent.joinpath), path.name)
        return path
    listing = Listing(text, list_files(path, "onnx"), path.joinpath)
    name = choose_model(listing, prefer_graph=prefer_graph, prefer_unprepared=prefer_unprepared)
    return path if name is None or is_caffe2(name) else path / name


def companion_readers(folder: Path | None) -> dict[str, Callable[[], Iterator[bytes]]]:
    """What reads each of the tokenizer's files and the like, by its name."""
    if folder is None:
        return {}
    return {name: partial(read_chunks, folder / name) for name in companions(list_files(folder, TEMPLATES_FOLDER))}


def list_files(folder: Path, subfolder: str) -> set[str]:
    """The names of the files in `folder`, and in its `subfolder` if it has one."""
    with reading(folder):
        names = os.listdir(folder)
    if os.path.isdir(folder / subfolder):
        with reading(folder / subfolder):
            names += [f"{subfolder}/{name}" for name in os.listdir(folder / subfolder)]
    return {name for name in names if not os.path.isdir(folder / name)}


def _is_folder(text: str) -> bool:
    """Refuses a path that does not exist, or that cannot be looked at."""
    try:
        os.lstat(text and Path(text))
    except PermissionError:
        pass
    except (OSError, ValueError):
        raise InputError(
            Reason.FILE_NOT_FOUND,
            f"{sanitize(text)}: no such file or folder. A model on Hugging Face is written hf:owner/name.",
            "NOT_FOUND",
        ) from None
    with reading(Path(text)):
        return stat.S_ISDIR(Path(text).stat().st_mode)
