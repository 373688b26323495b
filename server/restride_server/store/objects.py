"""What the model store needs of an object store, and the errors of one that is a local disk."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Listed(NamedTuple):
    key: str
    size_bytes: int
    modified: float
    """In seconds since 1970."""


Step = Callable[[], object]
"""Called between the parts of a long transfer. It raises to stop it."""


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
    """`role` says what the folder is, as in "the cache"."""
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
