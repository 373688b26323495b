"""Survives the truncation of a mapped file.

Reading a mapped page that its file no longer has raises SIGBUS, which ends the process. No check beforehand can prevent
that, because the file may shrink at any moment. So while a guard is open, a handler looks the faulting address up among
the protected mappings. It maps zeros over the rest of that mapping, tells the guard's owner, and returns. The read then
goes on, and the owner discards the result. Any other bus error goes to the handler that was there before.

The handler can be Python because the signal is synchronous: it interrupts a loop that reads tensor data, never the
allocator or the interpreter. Windows needs none of this, since it refuses to truncate a mapped file.
"""

import ctypes
import mmap
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from restride.io import libc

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
