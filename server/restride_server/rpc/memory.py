"""How much memory this process may have, and how its allocator keeps and returns it."""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path

import psutil

from restride_server.service.engine import memory_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_this_process = cache(psutil.Process)


def default_budget_bytes(root: Path = Path("/")) -> int:
    return memory_bytes(root) // 2


def promised_bytes(budget_bytes: int) -> int:
    """What the server and its worker processes stay within, together. docs/server.md states it."""
    return budget_bytes * 3 // 2 + (150 << 20)


def private_bytes(process: psutil.Process | None = None) -> int:
    """The resident memory of a process, by default this one, apart from mapped files and shared memory."""
    usage = (process or _this_process(os.getpid())).memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def keep_freed_buffers(budget_bytes: int) -> None:
    """Makes malloc the pool of buffers. By default it hands each back to the system, and pays its page faults again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(max(budget_bytes // 32, 4 << 20), 32 << 20))
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(max(budget_bytes // 8, 8 << 20), 256 << 20))
        # One thread allocates what another frees, and each arena would keep a pool of its own.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_freed_buffers() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
