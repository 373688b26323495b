"""Finds a form in the cache of a server on this host."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from restride.remote.protocol.models import configured_cache_dir
from restride.v1.model_pb2 import FetchHeader


def open_cached(header: FetchHeader) -> BinaryIO | None:
    """The very file that the server has checked, or None. A container may mount the server's folder anywhere."""
    cached = header.cached
    wanted = cached.inode, header.size_bytes, cached.modified_ns
    folders = [Path(os.fsdecode(cached.folder)), configured_cache_dir()] if cached.name else []
    for folder in filter(None, folders):
        with suppress(OSError, ValueError):
            path = Path(folder, cached.name)
            # The path alone proves nothing: another host may have a file of its own there.
            if path.is_file():
                file = open(path, "rb", 0)  # noqa: SIM115
                status = os.fstat(file.fileno())
                if (status.st_ino, status.st_size, status.st_mtime_ns) == wanted:
                    return file
                file.close()
    return None
