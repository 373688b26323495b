"""Makes many small objects at once, as a model of 100,000 tensors needs."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, TypeVar

Record = TypeVar("Record", bound=tuple[Any, ...])

_pauses: list[None] = []


@contextmanager
def pausing_gc() -> Iterator[None]:
    """For a block that builds large structures without cycles, which the collector would search again and again.

    The thread that paused it resumes it, so blocks that overlap cannot keep it off. Keep the blocks short.
    """
    if not gc.isenabled():  # Whoever paused it may resume it at any moment, so disabling it again could be for good.
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.clear()


# A child has none of its parent's other threads, so nobody would resume it there.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: gc.enable() if _pauses else None)


def records(named_tuple: type[Record], *columns: Iterable[Any]) -> list[Record]:
    """As `list(map(named_tuple, *columns))`, in less than half the time."""
    fields, defaults = named_tuple._fields, named_tuple._field_defaults  # type: ignore[attr-defined]
    rows = zip(*columns, *(repeat(defaults[field]) for field in fields[len(columns) :]), strict=False)
    return list(map(tuple.__new__, repeat(named_tuple), rows))
