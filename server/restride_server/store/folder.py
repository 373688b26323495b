"""A folder as an object store."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from restride.errors import Error
from restride.io.appending import Appender
from restride.reasons import Reason
from restride_server.store.objects import Listed, cannot_create, disk_errors

PARTIAL_SUFFIX = ".partial"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)


class FolderObjects:
    """A small object is written under another name, synced, and then linked or renamed into place."""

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
