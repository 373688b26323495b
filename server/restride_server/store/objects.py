"""What the model store needs of an object store, and the two that it can use: a folder, and an S3 bucket."""

import errno
import os
import re
import secrets
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from restride.errors import Error, InputError, sanitize
from restride.io.appending import Appender
from restride.io.s3 import Client
from restride.reasons import Reason

REQUESTS = 8
"""How many requests one job has in flight."""

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PARTIAL_SUFFIX = ".partial"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)
_PART_BYTES = 5 << 20  # The least that S3 takes.
_PARTS_IN_FLIGHT = 4
_MOST_PARTS = 10_000
# `Path("s3://a")` keeps only one slash, and would otherwise be taken for a folder named "s3:".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/+(.*)", re.DOTALL)
_BUCKET_AND_PREFIX = re.compile(r"[A-Za-z0-9._-]+(/[^/?#%\s]+)*")

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Listed(NamedTuple):
    key: str
    size_bytes: int
    modified: float
    """In seconds since 1970."""


Tick = Callable[[], object]
"""Is called often during long work. It raises to stop that work."""


class Objects(Protocol):
    """Byte strings under keys such as `a/b/c`. A write is durable when it returns, and every reader then sees it."""

    def read(self, key: str) -> bytes | None:
        """None if there is no such object."""

    def read_range(self, key: str, begin: int, end: int) -> bytes | None:
        """As `read`, for a range that is not empty. It comes back short if the object ends before it does."""

    def create(self, key: str, data: bytes) -> bool:
        """Writes a small object, whole, unless the key is taken. Of writers that race, exactly one gets True."""

    def replace(self, key: str, data: bytes) -> None:
        """Writes a small object, whole."""

    def delete(self, key: str) -> None:
        """The object need not exist."""

    def list(self, prefix: str) -> Iterator[Listed]:
        """The objects under `prefix/` at any depth, in no particular order."""

    def path_of(self, key: str) -> Path | None:
        """The file that is this object, if objects are files."""

    def upload(self, key: str, parts: Iterable[memoryview], most_bytes: int) -> None:
        """Writes an object of any size, under a new key. Until this returns, the key may hold part of it."""


def cannot_create(store: object, cause: str) -> InputError:
    return InputError(
        Reason.INVALID_STORE,
        f"the store at {sanitize(store)} cannot be published to: {cause}, so two publishers could get the same "
        "version, and one model would be lost. Use a file system with hard links, or S3 with conditional writes.",
    )


@contextmanager
def disk_errors(role: str, folder: Path) -> Iterator[None]:
    """Turns a disk's failure into an `Error`. `role` says what the folder is, as in "the cache"."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or sanitize(error)
        if error.errno in _FULL:
            message = f"{role} at {sanitize(folder)} has no room: {cause}. Free some space there."
            raise Error(Reason.DISK_FULL, message, "RESOURCE_EXHAUSTED") from None
        message = f"{role} at {sanitize(folder)} cannot be used: {cause}."
        raise Error(Reason.STORE_UNAVAILABLE, message, "UNAVAILABLE") from None


def free_bytes(place: Path | int) -> int:
    status = os.statvfs(place)
    # Some network file systems report no size at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else 1 << 62


def check_room(place: Path | int, size_bytes: int) -> None:
    """Fails as the writes would, before any time is spent on them."""
    if (free := free_bytes(place)) < size_bytes:
        raise OSError(errno.ENOSPC, f"{size_bytes:,} bytes are needed, and {free:,} are free")


class FolderObjects:
    """A folder. A small object is written under another name, synced, and then linked or renamed into place."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def _errors(self) -> AbstractContextManager[None]:
        return disk_errors("the store", self._root)

    def __str__(self) -> str:
        return str(self._root)

    def read(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError), open(f"{self._root}/{key}", "rb", 0) as file:
            return file.read()
        return None

    def read_range(self, key: str, begin: int, end: int) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError), open(f"{self._root}/{key}", "rb", 0) as file:
            return os.pread(file.fileno(), end - begin, begin)
        return None

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, data) as staged, suppress(FileExistsError):
            try:
                os.link(staged, self._root / key)
            except OSError as error:
                if error.errno in _NO_LINKS:
                    raise cannot_create(self._root, "its file system has no hard links") from None
                raise
            return True
        return False

    def replace(self, key: str, data: bytes) -> None:
        try:
            with self._staged(key, data) as staged:
                os.replace(staged, self._root / key)
        except Error as error:
            if not (error.reason == Reason.DISK_FULL and self._shrink(key, data)):
                raise

    def _shrink(self, key: str, data: bytes) -> bool:
        """Overwrites a longer object in place, which takes no room, but is not atomic."""
        with suppress(OSError), open(self._root / key, "r+b", 0) as file:
            status = os.fstat(file.fileno())
            # Another link may be a backup's.
            if status.st_nlink == 1 and status.st_size >= len(data):
                file.write(data)
                file.truncate()
                os.fsync(file.fileno())
                return True
        return False

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        folder = (self._root / key).parent
        staged = folder / (secrets.token_hex(8) + PARTIAL_SUFFIX)
        with self._errors():
            _make_folder(folder)
            try:
                with open(staged, "xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                yield staged
            finally:
                staged.unlink(missing_ok=True)
            _sync_folder(folder)

    def delete(self, key: str) -> None:
        with self._errors():
            (self._root / key).unlink(missing_ok=True)

    def list(self, prefix: str) -> Iterator[Listed]:
        with self._errors(), suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            for entry in entries:
                key = f"{prefix}/{entry.name}"
                if entry.is_dir():
                    yield from self.list(key)
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield Listed(key, status.st_size, status.st_mtime)

    def path_of(self, key: str) -> Path:
        return self._root / key

    def upload(self, key: str, parts: Iterable[memoryview], most_bytes: int) -> None:
        path = self._root / key
        with self._errors():
            _make_folder(path.parent)
            with open(path, "xb", 0) as file:
                appender = Appender(file.fileno(), 0)
                for part in parts:
                    appender.append(part)
                appender.flush()
                os.fsync(file.fileno())
            _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    """A new folder survives a power cut only once its parent is synced."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class S3Objects:
    """A bucket, through obstore."""

    def __init__(self, url: str) -> None:
        self._url, self._subject = url, f"the store at {sanitize(url)} cannot be used."
        self._client = Client(url, lambda cause: InputError(Reason.INVALID_STORE, f"{self._subject} {cause}"))
        self._store, self._exceptions = self._client.store, self._client.exceptions
        self.is_refused = False
        """Whether the last failure was one of the keys or the bucket, and not an outage."""

    def __str__(self) -> str:
        return self._url

    def _errors(self) -> AbstractContextManager[None]:
        def failure(cause: str, status: str) -> Error:
            self.is_refused = status != "UNAVAILABLE"
            return Error(Reason.STORE_UNAVAILABLE, f"{self._subject} {cause}", "UNAVAILABLE")

        return self._client.errors(failure)

    @contextmanager
    def _unless_absent(self) -> Iterator[None]:
        """S3 answers 404 for a missing bucket too, which must not look like an empty store."""
        with self._errors():
            try:
                yield
            except (FileNotFoundError, self._exceptions.NotFoundError) as error:
                if "NoSuchBucket" in str(error):
                    raise

    def read(self, key: str) -> bytes | None:
        with self._unless_absent():
            return bytes(self._store.get(key).bytes())
        return None

    def read_range(self, key: str, begin: int, end: int) -> bytes | None:
        with self._unless_absent():
            try:
                return bytes(self._store.get_range(key, start=begin, end=end))
            except self._exceptions.BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
                return b""
        return None

    def create(self, key: str, data: bytes) -> bool:
        with self._errors(), suppress(self._exceptions.AlreadyExistsError):
            self._store.put(key, data, mode="create")
            return True
        return False

    def replace(self, key: str, data: bytes) -> None:
        with self._errors():
            self._store.put(key, data, use_multipart=False)

    def delete(self, key: str) -> None:
        with self._unless_absent():
            self._store.delete(key)

    def list(self, prefix: str) -> Iterator[Listed]:
        with self._errors():
            found = self._store.list(prefix, chunk_size=1000).collect()
        return (Listed(item["path"], item["size"], item["last_modified"].timestamp()) for item in found)

    def path_of(self, key: str) -> None:
        return None

    def upload(self, key: str, parts: Iterable[memoryview], most_bytes: int) -> None:
        part_bytes, rest = max(_PART_BYTES, -(-most_bytes // _MOST_PARTS)), iter(parts)
        first, size_bytes = deque[memoryview](), 0
        for part in rest:
            first.append(part)
            if (size_bytes := size_bytes + len(part)) > part_bytes:
                break
        held = (first.popleft() for _ in range(len(first)))
        with self._errors():
            if size_bytes <= part_bytes:
                self._store.put(key, b"".join(held), use_multipart=False)
            else:
                in_flight = max(1, _PARTS_IN_FLIGHT * _PART_BYTES // part_bytes)
                self._store.put(key, chain(held, rest), chunk_size=part_bytes, max_concurrency=in_flight)


def open_objects(location: object) -> Objects:
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    if url := _URL.fullmatch(text.strip()):
        place = url[2].rstrip("/")
        if url[1].lower() == "s3" and _BUCKET_AND_PREFIX.fullmatch(place) and not {".", ".."} & set(place.split("/")):
            return S3Objects(f"s3://{place}")
    elif text.strip() and "\0" not in text:
        folder = Path(os.path.expanduser(text))
        if os.path.isdir(folder) or not os.path.lexists(folder):
            return FolderObjects(folder)
    raise InputError(
        Reason.INVALID_STORE, f"the store is '{sanitize(location)}'. Expected a folder, or s3://bucket/prefix."
    )


def side_by_side(objects: Objects, work: Callable[[Argument], Result], items: Collection[Argument]) -> list[Result]:
    """Does work of a request or two for each item. On S3 that is mostly waiting, so several run at once."""
    if len(items) < 2 or objects.path_of(""):
        return list(map(work, items))
    with ThreadPoolExecutor(REQUESTS, "store") as pool:
        return list(pool.map(work, items))
