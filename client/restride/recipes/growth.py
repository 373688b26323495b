"""Lets a caller stop a plan that outgrows its memory. A short recipe can make very many tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from restride import limits

Observer = Callable[[int, int], object]
"""Given the tensors and the strided pieces that a plan will have at least. It raises to stop the planner."""

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing_plans(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def check_growth(tensor_count: int, piece_count: int = 0) -> None:
    limits.TENSORS.check(tensor_count)
    if observer := _observer.get():
        observer(tensor_count, piece_count)
