"""Runs the batches of a long job several at a time, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from restride.remote.transport.interface import Cancellation, Session

Item = TypeVar("Item")

_IN_FLIGHT_BYTES = 64 << 20


def stoppable(session: Session) -> Session:
    """A session in which a batch that fails can stop the others."""
    return Session(session.transport, session.cancellation or Cancellation())


def in_order(session: Session, tasks: Iterable[tuple[int, Callable[[], Sequence[Item]]]]) -> Iterator[Item]:
    """The items of each task in turn, while other threads work on the next. A task comes with the bytes that it holds.

    Once this ends or is closed, none is running.
    """
    workers = session.transport.concurrency
    ahead: deque[tuple[int, Future[Sequence[Item]]]] = deque()
    with ThreadPoolExecutor(workers, "restride-batch") as pool:
        try:
            for size_bytes, task in tasks:
                while ahead and (
                    len(ahead) > workers or sum(held for held, _ in ahead) + size_bytes > _IN_FLIGHT_BYTES
                ):
                    yield from ahead.popleft()[1].result()
                if session.cancellation:
                    session.cancellation.check()
                ahead.append((size_bytes, pool.submit(task)))
            while ahead:
                yield from ahead.popleft()[1].result()
        except BaseException:
            if session.cancellation:
                session.cancellation.cancel()
            raise
