"""Turns what a user typed for a model into a local file or folder, which it downloads from Hugging Face if need be."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from restride.errors import Error, InputError, printable, sanitize
from restride.formats.choosing import Listing, choose_model, is_caffe2, warn_if_shard
from restride.formats.folder.companions import CONFIG, TEMPLATES_FOLDER, companions
from restride.formats.folder.index import read_index
from restride.formats.table import FOLDER, ONNX, detect
from restride.io.memory_map import read_chunks, reading
from restride.reasons import Reason

_HUB_PREFIX = "hf:"
# pathlib shortens hf:// to hf:/.
_NAME = re.compile(
    r"hf:/{0,2}(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_LISTING_SECONDS = 10
_SHOWN_CHARACTERS = 2000
# Asking again cannot change these answers.
_STATUSES = {400: "INVALID_ARGUMENT", 401: "PERMISSION_DENIED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}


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
    if text.startswith(_HUB_PREFIX):
        return _download(text, prefer_graph=prefer_graph, with_companions=with_companions)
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


def _download(text: str, *, prefer_graph: bool, with_companions: bool) -> Path:
    """Fetches the model's own files and its config.json, and none of its copies in other formats."""
    match = _NAME.fullmatch(text)
    if match is None:
        raise InputError(Reason.INVALID_SOURCE, f"{sanitize(text)}: expected hf:owner/name or hf:owner/name/file.")
    try:
        import huggingface_hub as hub
        from huggingface_hub import constants
    except ImportError:
        raise Error(
            Reason.MISSING_DEPENDENCY,
            f"{sanitize(text)}: downloads need huggingface_hub. Run: pip install huggingface-hub",
        ) from None
    repository, revision = match["repository"], unquote(match["revision"] or "main")
    wanted = (match["file"] or "").strip("/")
    try:
        with _downloading(text):
            seconds = min(constants.HF_HUB_ETAG_TIMEOUT, _LISTING_SECONDS)
            names = [
                file.rfilename for file in hub.model_info(repository, revision=revision, timeout=seconds).siblings or ()
            ]
    except Error:
        if (cached := _cached(constants.HF_HUB_CACHE, text, repository, revision)) and (
            path := _fetch_model(cached, wanted, prefer_graph, with_companions)
        ):
            return path
        raise

    def fetch(name: str) -> Path:
        if name not in fetched:
            with _downloading(text):
                fetched[name] = Path(hub.hf_hub_download(repository, name, revision=revision))
        return fetched[name]

    fetched: dict[str, Path] = {}
    if path := _fetch_model(Listing(text, names, fetch, is_local=False), wanted, prefer_graph, with_companions):
        return path
    raise InputError(
        Reason.FILE_NOT_FOUND, f"{sanitize(text)}: found no such model file in the repository.", "NOT_FOUND"
    )


@contextmanager
def _downloading(text: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors come from whichever HTTP library its version uses.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        code = next((response.status_code for response in responses if response is not None), 0)
        status = _STATUSES.get(400 if type(error).__name__ == "HFValidationError" else code, "UNAVAILABLE")
        cause = printable(" ".join(str(error).split())[:_SHOWN_CHARACTERS]) or type(error).__name__
        raise Error(Reason.DOWNLOAD_FAILED, f"{sanitize(text)}: the download failed: {cause}", status) from error


def _cached(cache: str, text: str, repository: str, revision: str) -> Listing | None:
    """Whatever files of the revision any program has downloaded. The hub's own call wants all of them."""
    root = Path(cache, f"models--{repository.replace('/', '--')}")
    try:
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        if snapshot.parent != root / "snapshots" or not snapshot.name.isalnum():
            return None
        names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
    except (OSError, ValueError):
        return None
    return Listing(text, names, snapshot.joinpath)


def _subfolder(listing: Listing, folder: str) -> Listing:
    prefix = f"{folder}/" if folder else ""
    names = {name.removeprefix(prefix) for name in listing.names if name.startswith(prefix)}
    return listing._replace(names=names, fetch=lambda name: listing.fetch(prefix + name))


def _fetch_model(repository: Listing, wanted: str, prefer_graph: bool, with_companions: bool) -> Path | None:
    is_named = wanted in repository.names
    if not is_named:
        if (chosen := choose_model(_subfolder(repository, wanted), prefer_graph=prefer_graph)) is None:
            return None
        wanted = str(PurePosixPath(wanted, chosen))
    folder, _, name = wanted.rpartition("/")
    listing = _subfolder(repository, folder)
    if is_named:
        warn_if_shard(listing, name)

    path = listing.fetch(name)
    beside = {CONFIG, *(companions(listing.names) if with_companions else ())}
    if is_caffe2(name):
        beside.update(file for file in listing.names if is_caffe2(file) and "/" not in file)
    elif (format := detect(path)) is FOLDER:
        beside.update(read_index(path).files)
    elif format is ONNX:
        from restride.formats.onnx.format import external_locations

        beside.update(external_locations(path))
    for file in sorted(beside.intersection(listing.names)):
        listing.fetch(file)
    return path.parent if is_caffe2(name) else path
