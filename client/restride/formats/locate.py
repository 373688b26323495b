"""Turns what a user typed for a model into a file or a folder: on disk, on S3, or downloaded from Hugging Face."""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from restride.errors import Error, InputError, printable, sanitize, warn
from restride.formats.choosing import check_not_a_rank, choose_model, is_caffe2, is_of_ranks, part_of_model
from restride.formats.folder.index import read_index
from restride.formats.folder.listing import CONFIG, RANK_MODEL, Listing, on_disk
from restride.formats.table import DISTRIBUTED, DTENSORS, FOLDER, GGUF, ONNX, detect
from restride.io.atomic import is_inner_name, partial_path
from restride.io.memory_map import reading
from restride.io.s3 import is_s3, source_path
from restride.reasons import Reason

_HUB_PREFIX = "hf:"
# pathlib shortens hf:// to hf:/.
_NAME = re.compile(
    r"hf:(?:/{1,2}(?:models/(?=[^/@]+/[^/@]))?)?"
    r"(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_VERL_FOLDER = "huggingface"
_LISTED_FOLDERS, _SHOWN_FOLDERS = 32, 8
_LISTING_SECONDS = 10
_LISTINGS = "restride-listings"
_SHOWN_CHARACTERS = 2000
# Asking again cannot change these answers.
_STATUSES = {400: "INVALID_ARGUMENT", 401: "PERMISSION_DENIED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}

around_download = ContextVar[Callable[[], AbstractContextManager[object]]]("around_download", default=nullcontext)
"""The Hub's library draws a bar for each file. A caller that has one of its own hides it with this."""


class Located(NamedTuple):
    path: Path
    """Of the model's file or index. For a Caffe2 model, and for a folder with no file that we know, of the folder."""
    listing: Listing
    """The model's folder."""
    name: str
    """Of `path` in that folder."""
    is_folder: bool
    """Whether the user named the folder, and not the file."""

    @property
    def config_path(self) -> Path | None:
        return self.listing.fetch(CONFIG) if self.listing.has(CONFIG) else None

    def warn_if_part(self) -> None:
        if not self.is_folder and (cause := part_of_model(self.listing, self.name)):
            warn(f"{sanitize(self.name)} is read alone, but it {cause}")


def locate(source: str | os.PathLike[str], *, prefer_graph: bool = False) -> Path:
    """The path of what `find_model` finds."""
    located = find_model(source, prefer_graph=prefer_graph)
    located.warn_if_part()
    return located.path


def find_model(
    source: str | os.PathLike[str], *, prefer_graph: bool = False, prefer_unprepared: bool = False
) -> Located:
    """The model that `source` means: a file, a folder, `s3://bucket/key` or `hf:owner/name[@revision][/file]`.

    With `prefer_unprepared`, earlier outputs that lie in a folder don't hide the model that they were made from.
    """
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str):
        raise InputError(
            Reason.INVALID_SOURCE,
            f"the source is {sanitize(repr(source))}. Expected a path, s3://bucket/key or hf:owner/name.",
        )
    if text.startswith(_HUB_PREFIX):
        return _download(text, partial(_fetch_model, prefer_graph=prefer_graph))
    path = source_path(text)
    if not _is_folder(text):
        check_not_a_rank(os.fspath(path.parent), path.name)
        listing = Listing(text, (), path.parent.joinpath, root=path.parent)
        try:
            listing = listing._replace(names=[sibling.name for sibling in path.parent.iterdir()])
        except (OSError, Error) as error:  # A user may have the right to read a file, but not to list its folder.
            if isinstance(error, Error) and error.status != "PERMISSION_DENIED":
                raise
        return Located(path, listing, path.name, is_folder=False)
    listing = on_disk(text, path)
    name = choose_model(listing, prefer_graph=prefer_graph, prefer_unprepared=prefer_unprepared)
    if name is None and (below := _checkpoints_below(listing)):
        raise InputError(
            Reason.NOT_A_MODEL,
            f"{sanitize(text)}: found no model in the folder, but checkpoints below it. Name one, such as "
            f"{', '.join(map(sanitize, below[:_SHOWN_FOLDERS]))}",
        )
    if name and RANK_MODEL.fullmatch(name) and _has_verl_folder(listing):
        listing = on_disk(text, path / _VERL_FOLDER)
    return Located(path if name is None or is_caffe2(name) else path / name, listing, name or "", is_folder=True)


def _checkpoints_below(listing: Listing) -> list[str]:
    """The latest steps first. verl's lie two levels down. Few folders are listed, since on S3 each takes a request."""
    found, level = list[str](), listing.entries("")
    with suppress(Error):
        for _ in range(2):
            folders = sorted((name for name in level if name[-1] == "/"), key=lambda name: (len(name), name))
            level = [name for folder in folders[::-1][:_LISTED_FOLDERS] for name in listing.entries(folder)]
            found += (folder for folder, _, name in (own.rpartition("/") for own in level) if is_of_ranks(name))
    return list(dict.fromkeys(found))


def _has_verl_folder(listing: Listing) -> bool:
    """verl keeps a model's config and tokenizer in a subfolder, unless they lie beside the ranks' files."""
    return listing.has(f"{_VERL_FOLDER}/{CONFIG}") and not listing.has(CONFIG)


def find_config(config: str | os.PathLike[str]) -> Located:
    """The file that `config` names, or the config.json of a folder, wherever it lies. No other is downloaded."""
    if (text := os.fspath(config)).startswith(_HUB_PREFIX):
        return _download(text, _fetch_config)
    is_folder = _is_folder(text)
    path = source_path(text) / CONFIG if is_folder else source_path(text)
    return Located(path, Listing(text, (), path.parent.joinpath, root=path.parent), path.name, is_folder)


def _is_folder(text: str) -> bool:
    """Refuses a path that does not exist, or that cannot be looked at."""
    if is_s3(text):
        with reading(path := source_path(text)):
            return stat.S_ISDIR(path.stat().st_mode)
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


def _download(text: str, find: Callable[[Listing, str], Located | None]) -> Located:
    """`find` fetches what is wanted of the repository. The listing fetches any other file, from the same commit."""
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
    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    try:
        with _downloading(text):
            seconds = min(constants.HF_HUB_ETAG_TIMEOUT, _LISTING_SECONDS)
            info = hub.model_info(repository, revision=revision, timeout=seconds)
    except Error as error:
        if (cached := _cached(cache, text, revision, error)) and (located := find(cached, wanted)):
            return located
        raise
    commit, names = info.sha or revision, [file.rfilename for file in info.siblings or ()]

    def fetch(name: str) -> Path:
        if name not in fetched:
            with _downloading(text), around_download.get()():
                fetched[name] = Path(hub.hf_hub_download(repository, name, revision=commit))
        return fetched[name]

    fetched: dict[str, Path] = {}
    if located := find(Listing(text, names, fetch, is_local=False), wanted):
        _remember(cache, revision, commit, names)
        return located
    raise InputError(
        Reason.FILE_NOT_FOUND, f"{sanitize(text)}: found no such model file in the repository.", "NOT_FOUND"
    )


@contextmanager
def _downloading(text: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors come from whichever HTTP library its version uses.
        responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
        code = next((response.status_code for response in responses if response is not None), 0)
        status = _STATUSES.get(400 if type(error).__name__ == "HFValidationError" else code, "UNAVAILABLE")
        cause = printable(" ".join(str(error).split())[:_SHOWN_CHARACTERS]) or type(error).__name__
        raise Error(Reason.DOWNLOAD_FAILED, f"{sanitize(text)}: the download failed: {cause}", status) from error


def _remember(cache: Path, revision: str, commit: str, names: list[str]) -> None:
    """Notes what the revision means and which files it has, for a later job that cannot reach the Hub."""
    notes = {f"{_LISTINGS}/{commit}.json": json.dumps(names)} | (
        {} if revision == commit else {f"refs/{revision}": commit}
    )
    for name in filter(is_inner_name, notes):
        # The cache may be read-only.
        with suppress(OSError):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary := partial_path(cache)).write_text(notes[name])
            os.replace(temporary, cache / name)


def _cached(cache: Path, text: str, revision: str, failure: Error) -> Listing | None:
    """Whatever files of the revision any program has downloaded. The hub's own call wants all of them."""
    try:
        reference = cache / "refs" / revision
        snapshot = cache / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        if snapshot.parent != cache / "snapshots" or not snapshot.name.isalnum():
            return None
        present = {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()}
    except (OSError, ValueError):
        return None

    def fetch(name: str) -> Path:
        if name not in present:
            raise Error(failure.reason, f"{failure.message} The cache lacks {sanitize(name)}.", failure.status)
        return snapshot / name

    with suppress(OSError, ValueError):
        return Listing(
            text, json.loads((cache / _LISTINGS / f"{snapshot.name}.json").read_text()), fetch, is_local=False
        )
    advice = f"The cache may lack some of the model's files. To use it as it is, name {printable(str(snapshot))}."
    return Listing(text, present, fetch, doubt=Error(failure.reason, f"{failure.message} {advice}", failure.status))


def _fetch_config(repository: Listing, wanted: str) -> Located | None:
    is_folder = wanted not in repository.names
    folder, _, name = (wanted, "", CONFIG) if is_folder else wanted.rpartition("/")
    listing = repository.subfolder(folder)
    is_config = listing.has(name) and name.endswith(".json")
    return Located(listing.fetch(name), listing, name, is_folder) if is_config else None


def _fetch_model(repository: Listing, wanted: str, prefer_graph: bool) -> Located | None:
    """Fetches the model's weights and its config.json."""
    is_folder = wanted not in repository.names
    folder, _, name = (wanted, "", "") if is_folder else wanted.rpartition("/")
    listing = repository.subfolder(folder)
    if is_folder and not (name := choose_model(listing, prefer_graph=prefer_graph) or ""):
        return None
    if not is_folder:
        check_not_a_rank(listing.subject, name)
    path, parts = listing.fetch(name), set[str]()
    if is_caffe2(name):
        parts.update(file for file in listing.names if is_caffe2(file) and "/" not in file)
    elif (format := detect(path)) is FOLDER:
        parts.update(read_index(path).files)
    elif format is DISTRIBUTED:
        parts.update(file for file in listing.names if file.endswith((".distcp", ".metadata")) and "/" not in file)
    elif format in (GGUF, DTENSORS):
        parts.update(part.name for part in format.files(path))
    elif format is ONNX:
        from restride.formats.onnx.format import external_locations

        parts.update(external_locations(path))
    beside = {CONFIG, *(str(PurePosixPath(name).parent / part) for part in parts)}
    for file in sorted(beside.intersection(listing.names)):
        listing.fetch(file)
    if RANK_MODEL.fullmatch(name) and _has_verl_folder(listing):
        listing = listing.subfolder(_VERL_FOLDER)
    return Located(path.parent if is_caffe2(name) else path, listing, name, is_folder)
