"""Notices a source file that changes while a job reads it.

A job opens and reads its sources inside `watching_sources()`. Each file's status is noted when it is first opened, and
compared when the job ends, and by `check_sources()` before a result is committed. A file that is deleted, or replaced
by a rename, has not changed: the job still reads the old one.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from restride.errors import Error, sanitize
from restride.io.bus_errors import BusErrorGuard
from restride.reasons import Reason


class _Watch:
    def __init__(self, guard: BusErrorGuard) -> None:
        self.guard = guard
        self.statuses: dict[Path, os.stat_result] = {}
        self.changed: list[Path] = []

    def check(self) -> None:
        for path, before in list(self.statuses.items()):
            with suppress(OSError):
                now = path.stat()
                if os.path.samestat(before, now) and _was_written(before, now):
                    self.changed.append(path)
        if self.changed:
            raise Error(
                Reason.SOURCE_CHANGED,
                f"{sanitize(self.changed[0])}: the file changed while it was being read. Try again once nothing is "
                "writing to it.",
                "ABORTED",
            ) from None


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
    if watch := _current.get():
        watch.check()
        watch.statuses.clear()


def forget_sources() -> None:
    """For a job whose result is committed: no change to its sources can fail it now."""
    if watch := _current.get():
        watch.statuses.clear()
        watch.changed.clear()


def watch_file(path: Path) -> None:
    """Notes a file that is about to be read. One that is opened twice must be the same both times."""
    if watch := _current.get():
        now = path.stat()
        before = watch.statuses.setdefault(path.absolute(), now)
        if not os.path.samestat(before, now):
            watch.changed.append(path)


def watch_mapping(path: Path, owner: object, address: int, size_bytes: int) -> None:
    """Notes memory that is mapped from `path` for as long as `owner` lives."""
    if watch := _current.get():
        watch.guard.protect(owner, address, size_bytes, partial(watch.changed.append, path))


def _was_written(before: os.stat_result, now: os.stat_result) -> bool:
    if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
        return True
    # A writer can put the modification time back, but not the status change time. chmod, chown and ln move that too.
    fields = ("st_mode", "st_uid", "st_gid", "st_nlink")
    return before.st_ctime_ns != now.st_ctime_ns and all(getattr(before, each) == getattr(now, each) for each in fields)
