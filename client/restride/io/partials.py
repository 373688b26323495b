"""The hidden files and folders in which outputs are built, and the removal of those that a killed job left.

A job holds a lock on its partial output, which the system releases however the job ends. So an unlocked one is
abandoned. Some network file systems keep locks to one host, so a partial output's name says which host made it, and
another host's is removed only once it has been idle for a day. That rule alone applies where there are no locks.
"""

import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NAME = re.compile(r"\.restride-(?P<host>[0-9a-f]{8})[0-9a-f]{8,16}\.partial")
_IDLE_SECONDS = 24 * 3600


def partial_path(folder: Path) -> Path:
    """A new name in `folder`."""
    return folder / f".restride-{_host()}{secrets.token_hex(8)}.partial"


@contextmanager
def partial_output(folder: Path, create: Callable[[Path], object]) -> Iterator[Path]:
    """A new file or folder in `folder`, made by `create`. It is removed afterwards, unless the block renamed it."""
    _remove_abandoned(folder)
    with ExitStack() as stack:
        while True:
            path = partial_path(folder)
            stack.callback(remove, path)
            create(path)
            # Another job may take it for abandoned in the moment before it is locked.
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(path, owning=True))
                path.lstat()
                break
        yield path


def remove(path: Path) -> None:
    """Removes a file or a folder, as far as that is possible."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _remove_abandoned(folder: Path) -> None:
    try:
        found = [match for name in os.listdir(folder) if (match := _NAME.fullmatch(name))]
    except OSError:
        return
    for match in found:
        path = folder / match.string
        with suppress(OSError), _locked(path, owning=False) as is_locked:
            if (is_locked and match["host"] == _host()) or time.time() - path.lstat().st_mtime > _IDLE_SECONDS:
                remove(path)


@contextmanager
def _locked(path: Path, *, owning: bool) -> Iterator[bool]:
    """Gives False where there are no locks. Anyone but the owner gets BlockingIOError if the lock is held."""
    try:
        import fcntl
    except ImportError:
        yield False
        return
    # NFS grants an exclusive lock only on a file that is open for writing.
    access = os.O_RDWR if owning and path.is_file() else os.O_RDONLY
    descriptor = os.open(path, access | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if owning else fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            raise
        except OSError:
            is_locked = False
        yield is_locked
    finally:
        os.close(descriptor)
