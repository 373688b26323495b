"""Linux's sealed files in memory. They come straight from the C library, since conda's Python is built without them."""

import ctypes
import os
import sys

SOCKET_PREFIX = "restride-"
SECRET_BYTES = 16
"""The length of a ticket, a proof and a segment's key."""
HANDSHAKE_SECONDS = 5.0
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
SUPPORTED = hasattr(_LIBC, "memfd_create")

# These are the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4


def create(name: str) -> int:
    """The descriptor of a new, empty file."""
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def seal(descriptor: int) -> None:
    """Fixes the file's size for good."""
    _call("fcntl", descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def cannot_shrink(descriptor: int) -> bool:
    return bool(_call("fcntl", descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)


def _call(function: str, *arguments: object) -> int:
    result: int = getattr(_LIBC, function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
