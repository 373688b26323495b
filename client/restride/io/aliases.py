"""Finds memory that is the same although its addresses differ, as two mappings of one file are.

Linux lists a process's mappings. Reading that list takes about a millisecond, which a small call cannot spare, so
`is_mapped` tells from an array's owner whether there is cause to.
"""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.tensors.overlaps import Extent, nearness

_LINE = rb"\n(\w+)-(\w+) (\S+) (\w+) (\w+):(\w+) (%s) +(.*)"
_SHARED_INODE = re.compile(rb" rw.s \w+ \S+ (\d+) ")


class FileMapping(NamedTuple):
    begin: int
    end: int
    offset_bytes: int
    """Of `begin` in the file."""
    file: tuple[int, int]
    """Its device and its inode."""
    path: bytes
    writes_file: bool

    def is_of(self, status: os.stat_result) -> bool:
        """An overlay or btrfs gives a mapping another device than its file, so the path is tried too."""
        with suppress(OSError):
            return self.file == (status.st_dev, status.st_ino) or os.path.samestat(os.stat(self.path), status)
        return False


def is_mapped(array: object) -> bool:
    """Whether its owner is known to be a mapping. A torch tensor that was made from an array hides that array."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    # A subclass is left out, so that memory which is mapped only once can be spared the cost.
    return owner is not None and (type(owner) is mmap.mmap or (hasattr(owner, "is_shared") and owner.is_shared()))


def written_files(extents: Sequence[Extent]) -> list[FileMapping]:
    """All the mappings of each file that changes when these extents are written."""
    try:
        listing = b"\n" + Path("/proc/self/maps").read_bytes()
    except OSError:
        return []
    if not (inodes := set(_SHARED_INODE.findall(listing))):
        return []
    mappings = []
    for *numbers, inode, path in re.findall(_LINE % b"|".join(sorted(inodes)), listing):
        mode = numbers.pop(2)
        begin, end, offset_bytes, major, minor = (int(number, 16) for number in numbers)
        file = os.makedev(major, minor), int(inode)
        mappings.append(FileMapping(begin, end, offset_bytes, file, path, mode.endswith(b"s")))
    is_near = nearness(extents)
    files = {own.file for own in mappings if own.writes_file and is_near(("cpu", own.begin, own.end))}
    return [mapping for mapping in mappings if mapping.file in files]


def aliases(extents: Sequence[Extent], mappings: Sequence[FileMapping]) -> Iterator[Extent]:
    """The other addresses at which a write to these extents shows. `mappings` are their `written_files`."""
    for own in mappings:
        others = [other for other in mappings if other.file == own.file and other is not own]
        for device, begin, end in extents if own.writes_file and others else ():
            for other in others if device == "cpu" else ():
                shift = (other.begin - other.offset_bytes) - (own.begin - own.offset_bytes)
                first = max(max(begin, own.begin) + shift, other.begin)
                last = min(min(end, own.end) + shift, other.end)
                if first < last:
                    yield "cpu", first, last
