"""S3, through obstore: the client that sources and the model store share, and a `Path` for a source's objects.

A job notes each object's size and ETag when it first meets it, and asks for every range on that condition.
"""

import errno
import io
import os
import re
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, printable, sanitize
from restride.io.aws import NO_KEYS, store_settings
from restride.io.watching import job_notes, source_changed
from restride.reasons import Reason
from restride.tensors.dtypes import Array

_CAUSES = {
    "/latest/(api/token|meta-data)": (NO_KEYS, "UNAUTHENTICATED"),
    "NoSuchBucket": ("The bucket does not exist.", "NOT_FOUND"),
    "403 Forbidden|401 Unauthorized|<Code>(Expired|Invalid)Token": ("The keys were refused.", "PERMISSION_DENIED"),
    "error sending request": ("The endpoint does not answer.", "UNAVAILABLE"),
    "": ("", "UNAVAILABLE"),
}
# pathlib shortens s3:// to s3:/.
_URL = re.compile(r"s3://?(.*)", re.IGNORECASE | re.DOTALL)
_PLACE = re.compile(r"[\w.-]+(/(?!\.\.?(/|$))[^/]+)*/?", re.ASCII)
_PART_BYTES = 2 << 20
_STEP_BYTES, _KEPT_START_BYTES = 4 << 10, 4 << 20
_THREADS, _REQUESTS, _ALL_THREADS, _POLL_SECONDS = 16, 64, 256, 0.05

Item = TypeVar("Item")
Result = TypeVar("Result")

_requests = threading.BoundedSemaphore(_REQUESTS)
_stops: ContextVar[tuple[Cancellation, ...]] = ContextVar("stops", default=())
_used_by: int | None = None
"""The process that started obstore's threads. In a child of that one, every call would hang."""


class Client:
    """Of a bucket, or of a prefix in one. The endpoint, the region and the keys come from the `AWS_*` variables."""

    def __init__(self, url: str, refusal: Callable[[str], Error]) -> None:
        """`refusal` makes the error for settings that cannot work."""
        try:
            from obstore import exceptions
            from obstore.store import S3Store
        except ModuleNotFoundError:
            raise Error(
                Reason.MISSING_DEPENDENCY,
                f"{sanitize(url)}: S3 needs obstore. Install the extra s3, as in restride[s3].",
            ) from None
        _check_not_forked()
        self.exceptions = exceptions
        self._keys: dict[str, str] = {}
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        settings = store_settings(bucket, self._keys, refusal)
        with self.errors(lambda cause, _: refusal(cause), starts_threads=False):
            self.store = S3Store(bucket, prefix=prefix or None, **settings)

    @contextmanager
    def errors(self, failure: Callable[[str, str], Error], *, starts_threads: bool = True) -> Iterator[None]:
        """`failure` makes the error from a cause, which holds no secret, and a status."""
        global _used_by
        _check_not_forked()
        if starts_threads:
            _used_by = os.getpid()
        try:
            yield
        except Error:
            raise
        except (self.exceptions.BaseError, OSError, ValueError) as error:
            cause, status = next(found for sign, found in _CAUSES.items() if re.search(sign, str(error)))
            # A server's answer may repeat the request, with its token.
            details = re.sub(r"(?<=://)\S*@|<\?xml.*|<Error>.*", "", str(error).partition("\n")[0])
            for name, value in self._keys.copy().items():
                details = details.replace(value, name)
            code = "".join(re.findall(r"<Code>(\w+)</Code>", str(error))[:1])
            raise failure(
                f"{cause} Check the AWS_* variables. ({printable(details[:600])}{code})".lstrip(), status
            ) from None


def _check_not_forked() -> None:
    if _used_by not in (None, os.getpid()):
        raise Error(
            Reason.STORE_AFTER_FORK,
            "S3 cannot be used in a process that was forked after its parent had used it. Start the process with the "
            '"spawn" method, or for a store connect to a server.',
        )


@lru_cache(maxsize=8)
def _client(bucket: str, settings: object) -> Client:
    """It is kept for its open connections, while the settings stay the same."""
    url = f"s3://{bucket}"
    return Client(url, lambda cause: Error(Reason.DOWNLOAD_FAILED, f"{sanitize(url)} cannot be read. {cause}"))


def reads_s3() -> bool:
    """Whether the current job has a source there."""
    return S3Path in job_notes()


def stop_job_with(stop: Cancellation | None) -> None:
    """Lets it stop the requests of the current job."""
    job_notes()[Cancellation] = stop


def stoppable(stop: Cancellation, context: Context) -> Context:
    """A copy of a job's context for another thread, in which `stop` also stops the requests."""
    own = context.copy()
    own.run(_stops.set, (*context.get(_stops, ()), stop))
    return own


def _check_stops() -> None:
    for stop in (*_stops.get(), job_notes().get(Cancellation)):
        if stop:
            stop.check()


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], *, is_small: bool = False) -> list[Result]:
    """Raises the first item's error that has one. A cancelled job, or a process that exits, waits for no request.

    `is_small` says that each item is one short request, so that more can be in flight.
    """
    results: list[Any] = [None] * len(items)
    errors, waiting, stop = dict[int, BaseException](), enumerate(items), Cancellation()

    def work() -> None:
        while not (errors or stop.cancelled) and (taken := next(waiting, None)):
            try:
                results[taken[0]] = function(taken[1])
            except BaseException as error:
                errors[taken[0]] = error

    _check_not_forked()
    free = max(_ALL_THREADS - threading.active_count(), 1)  # Calls may be nested.
    count = min(len(items), _REQUESTS if is_small else _THREADS, free)
    contexts = (stoppable(stop, copy_context()) for _ in range(count))
    threads = [threading.Thread(target=context.run, args=(work,), daemon=True) for context in contexts]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                _check_stops()
                thread.join(_POLL_SECONDS)
    finally:
        stop.cancel()
    if errors:
        raise errors[min(errors)]
    return results


class S3Path(type(Path())):  # type: ignore[misc]
    """s3://bucket/key. A prefix that some key continues with a slash is a folder."""

    def __str__(self) -> str:
        return re.sub("^s3:/", "s3://", "/".join(self.parts))  # `relative_to` gives one with no bucket.

    def absolute(self) -> Self:
        return self

    def stat(self, **_: object) -> os.stat_result:
        if (found := self._found()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        mode, size_bytes = (stat.S_IFREG, found.size_bytes) if isinstance(found, S3Object) else (stat.S_IFDIR, 0)
        return os.stat_result((mode, 0, 0, 1, 0, 0, size_bytes, 0, 0, 0))

    def exists(self, **_: object) -> bool:
        return self._found() is not None

    def is_file(self, **_: object) -> bool:
        return isinstance(self._found(), S3Object)

    def is_dir(self, **_: object) -> bool:
        return isinstance(self._found(), S3Path)

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._entries())

    def open(self, *_: object) -> "S3Stream":
        if not isinstance(found := self._found(), S3Object):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return S3Stream(found)

    def client(self) -> Client:
        return _client(self.parts[1], frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))

    def request(self, client: Client, call: Callable[[str], Result]) -> Result:
        """`call` takes the key."""

        def failure(cause: str, status: str) -> Error:
            if status == "NOT_FOUND":
                return InputError(Reason.FILE_NOT_FOUND, cause, status)
            return Error(Reason.DOWNLOAD_FAILED, f"{sanitize(self)} cannot be read. {cause}", status)

        with _requests, client.errors(failure):
            _check_stops()
            return call("/".join(self.parts[2:]))

    def _found(self) -> "S3Object | S3Path | None":
        """The object, or for a folder this path."""
        notes = job_notes()
        if self not in notes:
            notes[S3Path] = True
            is_key = _is_place(str(self).removeprefix("s3://"))
            siblings = notes.get((self.parent, "entries"))
            notes[self] = (
                None if not is_key else siblings.get(self.name) if isinstance(siblings, dict) else self._look()
            )
        return notes[self]  # type: ignore[no-any-return]

    def _look(self) -> "S3Object | S3Path | None":
        client = self.client()

        def head(key: str) -> S3Object | None:
            with suppress(FileNotFoundError):
                return S3Object(self, client, client.store.head(key)) if key else None
            return None

        cannot_list = (self.parent, "entries") in job_notes()
        try:
            [found] = in_parallel(partial(self.request, client), [head])
        except Error as error:
            # To one who may not list a key's folder, S3 answers 403 where there is no such object.
            if error.status != "PERMISSION_DENIED" or not (cannot_list or self._entries()):
                raise
            found = None
        # Some programs mark a folder with an empty object.
        return found if (found and found.size_bytes) or cannot_list or not self._entries() else self

    def _entries(self) -> "dict[str, S3Object | S3Path]":
        notes, client = job_notes(), self.client()
        if notes.setdefault((self, "entries")) is None:  # None stays if the listing fails.
            [listed] = in_parallel(partial(self.request, client), [client.store.list_with_delimiter])
            start = len("".join(f"{part}/" for part in self.parts[2:]))
            entries: dict[str, Any] = {key[start:]: self / key[start:] for key in listed["common_prefixes"]}
            for own in listed["objects"]:
                if (name := own["path"][start:]) and (own["size"] or name not in entries):
                    entries[name] = S3Object(self / name, client, own)
            notes[self, "entries"] = entries
        return notes[self, "entries"]  # type: ignore[no-any-return]


def _is_place(text: str) -> bool:
    return text.isprintable() and _PLACE.fullmatch(text) is not None


def is_s3(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def source_path(path: str | os.PathLike[str]) -> Path:
    """The path of a file or a folder to read, on disk or on S3."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path)
    if not _is_place(url[1]):
        shown = f"s3://{url[1].rpartition('@')[2]}"  # It may hold keys.
        raise InputError(
            Reason.INVALID_SOURCE,
            f"{sanitize(shown)}: expected s3://bucket/key, where no part of the key is empty, . or .., and the "
            "credentials are in the AWS_* variables.",
        )
    return S3Path("s3:", url[1])


def is_folder(path: Path) -> bool:
    """Like `os.path.isdir`, it takes a local path that cannot be looked at for none."""
    return path.is_dir() if isinstance(path, S3Path) else os.path.isdir(path)


def is_file(path: Path) -> bool:
    """A local link that leads nowhere counts, so that reading it says so."""
    return path.is_file() if isinstance(path, S3Path) else os.path.lexists(path) and not os.path.isdir(path)


def not_on_s3() -> InputError:
    return InputError(
        Reason.INVALID_SOURCE,
        "from S3, Restride reads safetensors and PyTorch's files and checkpoints. Download any other model first.",
    )


class S3Object:
    """One version of an object."""

    def __init__(self, path: S3Path, client: Client, listed: Any) -> None:
        self.path, self._client, self.size_bytes, self._tag = path, client, int(listed["size"]), listed["e_tag"]
        self.start = b""
        """Its first bytes, as far as they have been read. Telling a format and reading it both need them."""

    def get(self, begin: int, into: Array) -> None:
        """Fills `into` with one request."""

        def call(key: str) -> None:
            with suppress(FileNotFoundError, self._client.exceptions.PreconditionError):
                options: Any = {"range": (begin, begin + len(into))} | ({"if_match": self._tag} if self._tag else {})
                answer: Any = self._client.store.get(key, options=options)
                # Not every server heeds the condition.
                tags = {tag.strip('"') for tag in (self._tag, answer.meta["e_tag"]) if tag}
                if len(tags) < 2 and answer.meta["size"] == self.size_bytes:
                    into[:] = np.frombuffer(answer.bytes(), np.uint8)
                    return
            raise source_changed(self.path)

        self.path.request(self._client, call)


def download(wanted: Iterable[tuple[S3Object, int, Array]]) -> None:
    """Fills each array with its object's bytes from that offset on. Large ones take several requests at once."""
    parts = [
        (stored, begin + at, into[at : at + _PART_BYTES])
        for stored, begin, into in wanted
        for at in range(0, len(into), _PART_BYTES)
    ]
    in_parallel(lambda part: S3Object.get(*part), parts)


class S3Stream(io.BufferedIOBase):
    """An object as an open file."""

    def __init__(self, stored: S3Object) -> None:
        self.stored, self._position = stored, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.stored.size_bytes)[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stored, begin, start = self.stored, self._position, self.stored.start
        end = stored.size_bytes if size is None or size < 0 else min(begin + size, stored.size_bytes)
        self._position = max(begin, end)
        if end <= max(begin, len(start)):
            return start[begin:end]
        # A pickle is read a few bytes at a time, so the start grows in larger steps.
        is_kept = begin <= len(start) and (end <= _KEPT_START_BYTES or end - begin < _STEP_BYTES)
        ahead = min(len(start) + max(_STEP_BYTES, len(start) // 8), stored.size_bytes)
        first, last = (len(start), max(end, ahead)) if is_kept else (begin, end)
        download([(stored, first, data := np.empty(last - first, np.uint8))])
        if is_kept:
            stored.start = start = start + data.tobytes()
        return start[begin:end] if is_kept else data.tobytes()

    def fileno(self) -> int:
        raise not_on_s3()
