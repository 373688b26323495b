"""How much memory this process may have, and how its allocator keeps and returns it."""

import ctypes
import gc
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def default_budget_bytes(root: Path = Path("/")) -> int:
    """Half of the machine's memory, or of the tightest cgroup around this process."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            folder = Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controllers / level / name for level in (folder, *folder.parents))
            found += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(found) // 2


def keep_freed_buffers(budget_bytes: int) -> None:
    """Makes malloc the pool of buffers. By default it hands each back to the system, and pays its page faults again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(max(budget_bytes // 32, 4 << 20), 32 << 20))
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(max(budget_bytes // 8, 8 << 20), 256 << 20))
        # One thread allocates what another frees, and each arena would keep a pool of its own.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_freed_buffers() -> None:
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
