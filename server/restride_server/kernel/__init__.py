"""The executor: the only code that moves tensor bytes. docs/architecture.md explains how."""

from restride_server.kernel._native import (
    NOT_FINITE,
    CallCache,
    CancelFlag,
    CastOverflow,
    Program,
    blank_bytes,
    decode,
    encode,
    kernel_path,
    thread_count,
)
from restride_server.kernel.memory import allocate, reservation
from restride_server.kernel.plan import Buffer, Cast, Constant, Copy, CopyPlan, Input, Output, Scratch, View

__all__ = [
    "NOT_FINITE",
    "Buffer",
    "CallCache",
    "CancelFlag",
    "Cast",
    "CastOverflow",
    "Constant",
    "Copy",
    "CopyPlan",
    "Input",
    "Output",
    "Program",
    "Scratch",
    "View",
    "allocate",
    "blank_bytes",
    "decode",
    "encode",
    "kernel_path",
    "reservation",
    "thread_count",
]
