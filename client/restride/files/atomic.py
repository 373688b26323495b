"""Writes a file whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from restride.errors import Error, InputError, shown

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, synced to disk, if the block succeeds.

    A symbolic link is replaced, and what it points at is left alone: that may be a blob in a shared cache.
    """
    target = Path(path)
    if os.path.exists(target) and not target.is_file():
        kind = "a folder" if target.is_dir() else "no regular file"
        raise InputError("CANNOT_WRITE", f"{shown(path)}: this is {kind}. Name a file to write.")
    temporary = target.parent / f".restride-{secrets.token_hex(8)}.partial"
    try:
        with open(temporary, "x+b") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        message = f"{shown(path)}: cannot be written: {error.strerror or shown(error)}."
        if error.errno in _FULL:
            raise Error("DISK_FULL", message, "RESOURCE_EXHAUSTED") from None
        raise InputError("CANNOT_WRITE", message) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
