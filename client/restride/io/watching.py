"""Notices a source file that changes while a job reads it, and survives its truncation.

A job opens and reads its sources inside `watching_sources()`. Each file's status is noted when it is first opened, and
compared when the job ends, and by `check_sources()` before a result is committed. A file that is deleted, or replaced
by a rename, has not changed: the job still reads the old one.

Reading a mapped page that its file no longer has raises SIGBUS, which ends the process. No check beforehand can prevent
that, because the file may shrink at any moment. So while a guard is open, a handler looks the faulting address up among
the protected mappings. It maps zeros over the rest of that mapping, tells the guard's owner, and returns. The read then
goes on, and the owner discards the result. Any other bus error goes to the handler that was there before.

The handler can be Python because the signal is synchronous: it interrupts a loop that reads tensor data, never the
allocator or the interpreter. Windows needs none of this, since it refuses to truncate a mapped file.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from restride.errors import Error, sanitize
from restride.io import libc
from restride.reasons import Reason

_IS_MACOS = sys.platform == "darwin"
_SA_SIGINFO = 0x40 if _IS_MACOS else 0x4


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * (4 if _IS_MACOS else 128)),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalInfo(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int * (6 if _IS_MACOS else 3)), ("address", ctypes.c_size_t))


class _Mapping(NamedTuple):
    owner: Callable[[], object]
    begin: int
    end: int
    on_fault: Callable[[], object]


class BusErrorGuard:
    """A context in which reading a protected mapping cannot end the process. Several may be open, in any threads."""

    def __init__(self) -> None:
        self.mappings: list[_Mapping] = []

    def protect(self, owner: object, address: int, size_bytes: int, on_fault: Callable[[], object]) -> None:
        """The memory must stay mapped for as long as `owner` lives."""
        self.mappings.append(_Mapping(weakref.ref(owner), address, address + size_bytes, on_fault))

    def __enter__(self) -> Self:
        with _lock:
            if not _guards and _is_needed():
                action = _SignalAction(handler=ctypes.cast(_handler, ctypes.c_void_p), flags=_SA_SIGINFO)
                libc.sigaction(signal.SIGBUS, action, _previous)
            _guards.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _guards.remove(self)
            if not _guards and _is_needed():
                libc.sigaction(signal.SIGBUS, _previous, None)


def _is_needed() -> bool:
    return sys.platform in ("linux", "darwin") and hasattr(signal, "SIGBUS")


def _on_bus_error(number: int, info: Any, context: int) -> None:
    address = info.contents.address
    page = address - address % mmap.PAGESIZE
    for guard in list(_guards):
        for owner, begin, end, on_fault in guard.mappings:
            # Vector loads may start a little before a tensor, so any address in one of its pages counts.
            if begin < page + mmap.PAGESIZE and page < end and owner() is not None:
                on_fault()
                if libc.map_zeros_at(page, end - page):
                    return
    libc.sigaction(number, _previous, None)
    signal.raise_signal(number)


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)(_on_bus_error)
_previous = _SignalAction()
_guards: list[BusErrorGuard] = []
_lock = threading.Lock()


class _Watch:
    def __init__(self, guard: BusErrorGuard) -> None:
        self.guard = guard
        self.statuses: dict[Path, os.stat_result] = {}
        self.changed: list[Path] = []
        self.notes: dict[object, Any] = {}
        self.other_checks: list[Callable[[], None]] = []

    def check(self) -> None:
        for path, before in list(self.statuses.items()):
            with suppress(OSError):
                now = path.stat()
                if os.path.samestat(before, now) and _was_written(before, now):
                    self.changed.append(path)
        if self.changed:
            raise source_changed(self.changed[0]) from None
        for check in self.other_checks:
            check()


def source_changed(path: Path) -> Error:
    message = f"{sanitize(path)}: the file changed while it was being read. Try again once nothing is writing to it."
    return Error(Reason.SOURCE_CHANGED, message, "ABORTED")


_current: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching_sources() -> Iterator[None]:
    """Raises SOURCE_CHANGED, in place of any other error, if a file that the block opened has been written to."""
    with BusErrorGuard() as guard:
        token = _current.set(watch := _Watch(guard))
        try:
            yield
        except Exception:
            watch.check()
            raise
        else:
            watch.check()
        finally:
            _current.reset(token)


def check_sources() -> None:
    """Raises SOURCE_CHANGED if what has been read so far cannot be trusted."""
    if watch := _current.get():
        watch.check()


def finish_watching() -> None:
    """As `check_sources`, for a job that has read everything. A later change cannot fail it."""
    check_sources()
    forget_sources()


def forget_sources() -> None:
    """For a job whose result is committed: no change to its sources can fail it now."""
    if watch := _current.get():
        watch.statuses.clear()
        watch.changed.clear()
        watch.other_checks.clear()


def watch_with(check: Callable[[], None]) -> None:
    """Has `check` called whenever the files are compared, for a source that is no file."""
    if watch := _current.get():
        watch.other_checks.append(check)


def watch_file(path: Path) -> None:
    """Notes a file that is about to be read. One that is opened twice must be the same both times."""
    if watch := _current.get():
        now = path.stat()
        before = watch.statuses.setdefault(path.absolute(), now)
        if not os.path.samestat(before, now):
            watch.changed.append(path)


def watched_files() -> dict[Path, os.stat_result]:
    """The files that the job has opened so far."""
    watch = _current.get()
    return watch.statuses if watch else {}


def job_notes() -> dict[object, Any]:
    """What the job has learnt of its sources. Outside a job, nothing is kept."""
    watch = _current.get()
    return watch.notes if watch else {}


def watch_mapping(path: Path, owner: object, address: int, size_bytes: int) -> None:
    """Notes memory that is mapped from `path` for as long as `owner` lives."""
    if watch := _current.get():
        watch.guard.protect(owner, address, size_bytes, partial(watch.changed.append, path))


def unmap_sources() -> None:
    """Does most of the work of closing the job's mappings now, for a job that is about to wait. Linux only."""
    watch = _current.get()
    for owner, begin, end, _ in watch.guard.mappings if watch else ():
        if (_kept_mapped := owner()) is not None:
            libc.unmap_pages(begin, end - begin)


def _was_written(before: os.stat_result, now: os.stat_result) -> bool:
    if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
        return True
    # A writer can put the modification time back, but not the status change time. chmod, chown and ln move that too.
    others = attrgetter("st_mode", "st_uid", "st_gid", "st_nlink")
    return before.st_ctime_ns != now.st_ctime_ns and others(before) == others(now)
