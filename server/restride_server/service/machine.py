"""How much memory this process may have."""

import os
from pathlib import Path


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or that of the tightest cgroup around this process."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            folder = Path(group.lstrip("/"))
            files = (root / "sys/fs/cgroup" / controllers / level / name for level in (folder, *folder.parents))
            found += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(found)
