"""A folder of bundles that can be made again: converted forms, and local copies of published versions.

Any number of processes may share the folder. A file appears by a rename and never changes after that, and a reader that
has it open or mapped is not disturbed by its eviction. Locks only save work: nothing is wrong if two processes build
the same file. Files are not synced, because each process checks a file's digests before it first uses it.
A file's name holds its manifest's digest, so a sound file cannot pass for another.

A spare file is one that costs only a copy to make again. It evicts nothing, and is the first to go.
"""

import fcntl
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, Generic, NamedTuple, TypeVar, cast

from cachetools import LRUCache

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.remote.protocol.models import configured_cache_dir
from restride_server.store.bundles import open_bundle
from restride_server.store.objects import Tick, check_room, disk_errors, free_bytes

DEFAULT_LIMIT_BYTES = 20 << 30

# Only files with such names are ever removed, so the folder may hold others.
_OWN_FILE = re.compile(r"[0-9a-f]{16}-[0-9a-z]+\.(safetensors|copy|lock|partial)")
_WHOLE_SUFFIXES = (".safetensors", ".copy")
# A builder that shows no progress for this long may be frozen, so those that wait for it build for themselves.
_FROZEN_SECONDS = 5.0
_POLL_SECONDS = 0.01
_SPARE = "spare"
_MOST_REMEMBERED = 100_000
_FOLDER_MODES = {"owner": 0o700, "group": 0o750, "all": 0o755}

Value = TypeVar("Value")
Build = Callable[[BinaryIO, Tick], str]
"""Writes a bundle, and returns its manifest's digest."""


class CacheEntry(NamedTuple):
    """A sound file of the cache. Whoever is given one closes it."""

    file: BinaryIO
    name: str
    """The file's name, as `lookup` and `discard` take it."""
    digest: str


def entry_name(content_digest: str, variant: str) -> str:
    return f"{content_digest}-{variant}.safetensors"


def copy_names(content_digest: str) -> tuple[str, str]:
    """The two names of a version's local copy. It gets the second, that of a form, once it is fetched as it is."""
    return f"{content_digest}-published.copy", entry_name(content_digest, "published")


class Remembered(Generic[Value]):
    """The values that were used last, in memory, up to a total size. Threads may share it."""

    def __init__(self, most: int, size_of: Callable[[Value], int]) -> None:
        self._values, self._lock = LRUCache[str, Value](most, size_of), threading.Lock()

    def get(self, key: str) -> Value | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: str, value: Value) -> None:
        with self._lock, suppress(ValueError):  # It may be too large.
            self._values[key] = value


class Cache:
    def __init__(self, folder: Path | None, limit_bytes: int) -> None:
        folder = folder or configured_cache_dir()
        # The store may be private, so only the operator can say who else may read its models.
        readers = os.environ.get("RESTRIDE_CACHE_READERS", "").strip().lower() or "owner"
        if readers not in _FOLDER_MODES:
            message = f"RESTRIDE_CACHE_READERS is '{sanitize(readers)}'. Expected owner, group or all."
            raise InputError(Reason.INVALID_ARGUMENT, message)
        self._mode = _FOLDER_MODES[readers]
        self.folder = (
            (folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "restride")).expanduser().absolute()
        )
        self.limit_bytes = limit_bytes
        self._sound: dict[str, tuple[tuple[int, ...], str]] = {}
        """The files that this process wrote or checked: how each looked then, and its digest."""

    def errors(self) -> AbstractContextManager[None]:
        return disk_errors("the cache", self.folder)

    def make_folder(self) -> None:
        with self.errors():
            if not self.folder.is_dir():
                self.folder.mkdir(self._mode, parents=True, exist_ok=True)
                with suppress(OSError):  # The umask may have left out readers that were asked for.
                    self.folder.chmod(self.folder.stat().st_mode | self._mode)

    def folder_inode(self) -> int:
        self.make_folder()
        return self.folder.stat().st_ino

    def lookup(self, name: str, *, is_spare: bool = False) -> CacheEntry | None:
        """The file, if it is there and known to be sound. This is quick."""
        return self._open(name, None, is_spare=is_spare) if name in self._sound else None

    def find(self, name: str, tick: Tick, digest: str = "") -> CacheEntry | None:
        """The file, if it is there and sound.

        `digest` is its manifest's, if `name` holds that already. Otherwise the file's name has it at the end.
        """
        stem = name.removesuffix(".safetensors")
        with self.errors():
            found = [name] if digest else [path.name for path in self.folder.glob(f"{stem}{'?' * 16}.safetensors")]
        entries = (self._open(own, tick, digest or Path(own).stem.removeprefix(stem)) for own in found)
        return next(filter(None, entries), None)

    def find_copy(self, content_digest: str, tick: Tick) -> CacheEntry | None:
        return next(filter(None, (self.find(name, tick, content_digest) for name in copy_names(content_digest))), None)

    def obtain(self, name: str, size_bytes: int, build: Build, tick: Tick) -> CacheEntry:
        """The file, which is built unless it is there and sound, or another thread or process is building it."""
        with self.turn(name, tick) as progress:
            if entry := self.find(name, progress):
                return entry
            with self.new_file(size_bytes) as file, self.errors():
                digest = build(file, progress)
                return self.keep(file, f"{name.removesuffix('.safetensors')}{digest}.safetensors", digest)

    @contextmanager
    def scratch(self) -> Iterator[BinaryIO]:
        """A file with no name, on the cache's disk."""
        self.make_folder()
        with self.errors():
            file = TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115
        with file:
            yield cast(BinaryIO, file)

    @contextmanager
    def new_file(self, size_bytes: int, *, is_spare: bool = False) -> Iterator[BinaryIO]:
        """A file that is removed after the block unless it was kept. Its lock tells others that its writer lives."""
        self.make_folder()
        path = self.folder / f"{secrets.token_hex(8)}-{_SPARE if is_spare else 'new'}.partial"
        with ExitStack() as stack:
            self.make_room(size_bytes, size_bytes if is_spare else 0)
            with self.errors():
                file = stack.enter_context(open(path, "x+b", 0, opener=partial(os.open, mode=self._mode & 0o666)))
                stack.callback(path.unlink, missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def make_room(self, size_bytes: int, counted_bytes: int = 0) -> None:
        """Evicts files for `size_bytes`. Of those, `counted_bytes` need only the disk: they are spare, or a hole."""
        with self.errors():
            self._evict(size_bytes, counted_bytes=counted_bytes)
            check_room(self.folder, size_bytes)

    def keep(self, file: BinaryIO, name: str, digest: str, *, is_spare: bool = False) -> CacheEntry:
        """Takes in a complete file from `new_file`, under a name that holds its digest."""
        with self.errors():
            _mark_used(file, 0 if is_spare else time.time_ns())
            self._remember(file, name, digest)
            with suppress(PermissionError):  # In a sticky folder, another user may have the name.
                os.replace(file.name, self.folder / name)
            self._evict(0, kept="" if is_spare else name)
            return CacheEntry(open(os.dup(file.fileno()), "rb", 0), name, digest)

    def renamed(self, entry: CacheEntry, name: str) -> CacheEntry:
        """Renames a file, which is a use. If it was evicted meanwhile, only those who have it open can read it."""
        with self.errors():
            _mark_used(entry.file, time.time_ns())
            self._remember(entry.file, name, entry.digest)
            try:
                os.replace(self.folder / entry.name, self.folder / name)
            except PermissionError:  # In a sticky folder, it may be another user's.
                return entry
            except FileNotFoundError:
                pass
            return entry._replace(name=name)

    def discard(self, name: str) -> None:
        self._sound.pop(name, None)
        with suppress(OSError):
            (self.folder / name).unlink()

    def discard_content(self, content_digest: str) -> None:
        forms = [path.name for path in self.folder.glob(entry_name(content_digest, "*"))]
        for name in (*copy_names(content_digest), *forms):
            self.discard(name)

    def used_bytes(self) -> int:
        with suppress(OSError):
            return sum(status.st_size for _, status in self._files())
        return 0

    def tidy(self) -> None:
        self.make_folder()
        with self.errors():
            self._evict(0)

    def _open(
        self, name: str, tick: Tick | None, expected_digest: str = "", *, is_spare: bool = False
    ) -> CacheEntry | None:
        """Opens a sound file. With `tick`, an unknown one is checked, and removed if it is damaged or another's."""
        with self.errors(), ExitStack() as stack:
            try:
                file = stack.enter_context(open(self.folder / name, "rb", 0))
            except (FileNotFoundError, PermissionError):
                return None
            looks, digest = self._sound.get(name, ((), ""))
            if looks != _looks(file):
                if tick is None:
                    return None
                if (digest := _checked_digest(file, name, tick)) != expected_digest:
                    self.discard(name)
                    return None
                self._remember(file, name, digest)
            if not is_spare:
                _mark_used(file, time.time_ns())
            stack.pop_all()
            return CacheEntry(file, name, digest)

    def _remember(self, file: BinaryIO, name: str, digest: str) -> None:
        """Notes that a file is sound. Many readers will map it, so it becomes read-only."""
        with suppress(OSError):  # It may be another user's.
            os.fchmod(file.fileno(), self._mode & 0o444)
        if len(self._sound) >= _MOST_REMEMBERED:
            self._sound.clear()
        self._sound[name] = _looks(file), digest

    @contextmanager
    def turn(self, name: str, tick: Tick) -> Iterator[Tick]:
        """Waits for whoever is building the file. The block gets a `tick` that also shows others its progress."""
        self.make_folder()
        path = (self.folder / name).with_suffix(".lock")
        with self.errors():
            lock = open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), "rb", 0)  # noqa: SIM115

        def progress() -> None:
            tick()
            with suppress(OSError):
                os.utime(lock.fileno())

        with lock:
            while not _try_lock(lock) and abs(time.time() - os.fstat(lock.fileno()).st_mtime) < _FROZEN_SECONDS:
                tick()
                time.sleep(_POLL_SECONDS)
            try:
                progress()
                yield progress
            finally:
                with suppress(OSError):
                    path.unlink()

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if _OWN_FILE.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        yield entry.name, entry.stat()

    def _evict(self, needed_bytes: int, kept: str = "", counted_bytes: int = 0) -> None:
        """Removes what dead processes left, and then the least recently used files until `needed_bytes` more fit."""
        files = [(name, status) for name, status in self._files() if not self._discard_if_abandoned(name, status)]
        counted = (status.st_size for name, status in files if not name.endswith(f"-{_SPARE}.partial"))
        excess_bytes = sum(counted) + needed_bytes - counted_bytes - self.limit_bytes
        evictable = [(name, status) for name, status in files if name.endswith(_WHOLE_SUFFIXES) and name != kept]
        # A full disk is a cause to evict only if that would make enough room.
        if (lacking_bytes := needed_bytes - free_bytes(self.folder)) <= sum(own.st_size for _, own in evictable):
            excess_bytes = max(excess_bytes, lacking_bytes)
        else:
            excess_bytes -= needed_bytes - counted_bytes
        for name, status in sorted(evictable, key=lambda file: file[1].st_atime_ns):
            if excess_bytes <= 0:
                break
            self.discard(name)
            excess_bytes -= status.st_size

    def _discard_if_abandoned(self, name: str, status: os.stat_result) -> bool:
        # An empty file may be so new that its writer has not locked it yet.
        if name.endswith(_WHOLE_SUFFIXES) or (not status.st_size and time.time() - status.st_mtime < _FROZEN_SECONDS):
            return False
        with suppress(OSError), open(self.folder / name, "rb", 0) as file:
            if _try_lock(file):
                self.discard(name)
                return True
        return False


def _checked_digest(file: BinaryIO, name: str, tick: Tick) -> str:
    """The digest of the file's manifest, or "" if the file is damaged."""
    with suppress(InputError):
        found = open_bundle(file, name, tick)
        found.check_all()
        return found.manifest.file.digest
    return ""


def _looks(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _mark_used(file: BinaryIO, time_ns: int) -> None:
    """The time of last use is the file's access time, so that all who share the folder see it."""
    with suppress(OSError):
        os.utime(file.fileno(), ns=(time_ns, os.fstat(file.fileno()).st_mtime_ns))


def _try_lock(file: BinaryIO) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
