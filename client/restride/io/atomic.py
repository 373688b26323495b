"""Writes a file or a folder whole or not at all.

A job holds a lock on its partial output, which the system releases however the job ends. So an unlocked one is
abandoned. Some network file systems keep locks to one host, so a partial output's name says which host made it, and
another host's is removed only once it has been idle for a day. That rule alone applies where there are no locks.
"""

import errno
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from restride.errors import Error, InputError, sanitize
from restride.io import libc
from restride.io.s3 import is_s3
from restride.io.watching import finish_watching, unmap_sources
from restride.reasons import Reason

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NAME = re.compile(r"\.restride-(?P<host>[0-9a-f]{8})[0-9a-f]{8,16}\.partial")
_IDLE_SECONDS = 24 * 3600
_SYNC_POLL_SECONDS, _LEAST_SYNC_BYTES = 0.002, 1 << 20
_INNER_NAME = re.compile(r"([^./\\:][^/\\:]*/)*[^./\\:][^/\\:]*")


def is_inner_name(name: str) -> bool:
    """Whether a relative name stays inside its folder on every system, and has no hidden part."""
    return name.isprintable() and len(name.encode()) <= 255 and _INNER_NAME.fullmatch(name) is not None


def as_path(path: str | os.PathLike[str]) -> Path:
    """Refuses an output that cannot be a path."""
    with suppress(TypeError, UnicodeError):
        if is_s3(path):
            raise InputError(
                Reason.CANNOT_WRITE,
                "the output is on S3, where Restride only reads. Write it to a disk and upload it, or publish it to a "
                "store on S3.",
            )
        if b"\0" not in os.fsencode(target := Path(path)):
            return target
    raise InputError(Reason.CANNOT_WRITE, f"the output is {sanitize(repr(path))}. Expected a path.")


def output_path(path: str | os.PathLike[str]) -> Path:
    """Refuses what cannot be the path of a file to write."""
    target = as_path(path)
    if os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(target):
        raise InputError(Reason.CANNOT_WRITE, f"{sanitize(path)}: this is a folder. Name a file to write.")
    if os.path.exists(target) and not target.is_file():
        raise InputError(Reason.CANNOT_WRITE, f"{sanitize(path)}: this is no regular file. Name a file to write.")
    return target


def output_folder(path: str | os.PathLike[str]) -> Path:
    """Refuses what cannot be the path of a folder to write. A symbolic link is followed."""
    target = Path(os.path.realpath(as_path(path)))
    if os.path.exists(target) and not target.is_dir():
        raise InputError(
            Reason.CANNOT_WRITE,
            f"{sanitize(path)}: this is a file, and the output is a folder. Name a folder, or a file that ends in "
            ".safetensors or .pt.",
        )
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise InputError(
            Reason.CANNOT_WRITE,
            f"{sanitize(path) or '.'}: the output is replaced as a whole, so it cannot be a mount point or the current "
            "folder. Name a new folder inside it.",
        )
    return target


def check_not_a_source(output: Path, sources: Iterable[str | os.PathLike[str]]) -> None:
    """Refuses an output that is one of `sources` under any name, or is a folder that holds one at any depth.

    They are looked at only if the output exists.
    """
    is_folder = os.path.isdir(output)
    for file in filter(os.path.exists, sources if os.path.exists(output) else ()):
        paths = [Path(resolve(file)) for resolve in (os.path.abspath, os.path.realpath)]
        places = [place for path in paths for place in (path, *path.parents) if os.path.exists(place)]
        if any(map(output.samefile, places)):
            kind = "folder holds" if is_folder else "file is"
            raise InputError(
                Reason.OUTPUT_IS_SOURCE,
                f"{sanitize(output)}: this {kind} part of the source, which would be lost. Choose another output.",
            )


def check_can_create(path: Path) -> None:
    """Refuses an output whose folder is missing or read-only, without writing to it."""
    with _writing(path):
        if not stat.S_ISDIR(path.parent.stat().st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not os.access(path.parent, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, synced to disk, if the block succeeds.

    A symbolic link is replaced, and what it points at is left alone: that may be a blob in a shared cache.
    """
    target = output_path(path)
    with _writing(path), partial_output(target.parent, _create_file) as temporary:
        with temporary.open("r+b") as file, _synced(file, ends_reading=True):
            _copy_permissions(target, temporary)
            yield file
        finish_watching()
        os.replace(temporary, target)


@contextmanager
def replacing_folder(target: Path, check_replaceable: Callable[[], object]) -> Iterator[Path]:
    """A new folder that takes the place of `target` if the block succeeds. Fill it with `new_file`.

    `check_replaceable` is called last of all, because the old folder may have gained files in the meantime.
    """
    with _writing(target), partial_output(target.parent, Path.mkdir) as temporary:
        _copy_permissions(target, temporary)
        yield temporary
        for folder, _, _ in os.walk(temporary):
            _sync_folder(Path(folder))
        finish_watching()
        check_replaceable()
        # If the job is killed between the two renames, no later job takes a folder of this name for abandoned.
        old = target.with_name(f"{target.name[:50]}.previous-{secrets.token_hex(4)}")
        try:
            with suppress(FileNotFoundError):
                os.rename(target, old)
            os.rename(temporary, target)
        finally:
            if not os.path.exists(temporary):
                _sync_folder(target.parent)
                with suppress(OSError):
                    os.rename(old, discarded := partial_path(target.parent))
                    remove(discarded)
            elif os.path.exists(old):
                os.rename(old, target)


@contextmanager
def new_file(path: Path, *, ends_reading: bool = False) -> Iterator[BinaryIO]:
    """A file in the folder that `replacing_folder` gave, synced to disk when the block ends.

    `ends_reading` says that the job reads no tensors after this file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x+b") as file, _synced(file, ends_reading=ends_reading):
        yield file


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if hasattr(error, "__notes__"):  # It comes from a caller's function, and its note says where.
            raise
        message = f"{sanitize(path)}: cannot be written: {error.strerror or sanitize(error)}."
        if error.errno in _FULL:
            raise Error(Reason.DISK_FULL, message, "RESOURCE_EXHAUSTED") from None
        raise InputError(Reason.CANNOT_WRITE, message) from None


def _create_file(path: Path) -> None:
    path.touch(exist_ok=False)


def _copy_permissions(old: Path, new: Path) -> None:
    """As far as this user may: only root can give a file away, but a member can give it to a group."""
    with suppress(OSError):
        status = old.stat()
        if hasattr(os, "chown"):
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):
                    os.chown(new, *owner)
        new.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def _synced(file: BinaryIO, *, ends_reading: bool) -> Iterator[None]:
    """Syncs what the block writes. A disk's own cache fills until a sync, so a thread keeps emptying it meanwhile."""
    is_written, failures = threading.Event(), list[OSError]()
    # A daemon, since the block may run in one, which must not keep its program from ending.
    syncer = threading.Thread(
        target=_sync_as_it_grows, name="restride-sync", args=(file.fileno(), is_written, failures), daemon=True
    )
    try:
        # Only on a block device. A file system on an object store may upload the whole file at each sync.
        if sys.platform == "linux" and os.major(os.fstat(file.fileno()).st_dev) != 0:
            with suppress(RuntimeError):  # A program that saves as it exits gets no new thread.
                syncer.start()
        yield
        is_written.set()
        file.flush()
        if ends_reading and sys.platform == "linux":  # The last bytes travel while the sources' pages are unmapped.
            libc.start_writeback(file.fileno(), 0, 0)
            unmap_sources()
    finally:
        is_written.set()
        if syncer.is_alive():
            syncer.join()
    if failures:
        raise failures[0]  # Linux reports a failed write to only one sync.
    os.fsync(file.fileno())


def _sync_as_it_grows(descriptor: int, is_written: threading.Event, failures: list[OSError]) -> None:
    synced_bytes = 0
    try:
        while not is_written.wait(_SYNC_POLL_SECONDS):
            if (held_bytes := os.fstat(descriptor).st_blocks * 512) >= synced_bytes + _LEAST_SYNC_BYTES:
                os.fdatasync(descriptor)
                synced_bytes = held_bytes
    except OSError as error:
        failures.append(error)


def _sync_folder(folder: Path) -> None:
    """Windows cannot open a folder, and some file systems cannot sync one."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
    """Removes a file or a folder, as far as that is possible. A large folder takes long enough for a second Ctrl-C."""
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    except OSError:
        pass
    except (KeyboardInterrupt, SystemExit):
        remove(path)
        raise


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
