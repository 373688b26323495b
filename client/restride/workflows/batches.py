"""Cuts a model's work into batches, and runs several at a time in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from restride.transport.interface import Cancellation, Session

Progress = Callable[[int, int], object]
"""Takes the bytes that are done, and the bytes in all."""

_BATCH_BYTES = 8 << 20
_BATCH_TENSORS = 1024
_IN_FLIGHT_BYTES = 64 << 20
# Embedded, one batch is written while the next is permuted. Remote, each replica needs work of its own.
_EMBEDDED_WORKERS = 3
_REMOTE_WORKERS = 8


class Batch(NamedTuple):
    indices: range
    size_bytes: int


def cut_batches(sizes_bytes: Sequence[int], most_bytes: int) -> Iterator[Batch]:
    """Runs of neighbours that stay within `most_bytes`. A larger item is a batch of its own."""
    begin = total = 0
    for index, size_bytes in enumerate(sizes_bytes):
        if index > begin and (total + size_bytes > most_bytes or index - begin == _BATCH_TENSORS):
            yield Batch(range(begin, index), total)
            begin, total = index, 0
        total += size_bytes
    if sizes_bytes:
        yield Batch(range(begin, len(sizes_bytes)), total)


def stoppable(session: Session) -> Session:
    """A session in which a batch that fails can stop the others."""
    return Session(session.transport, session.cancellation or Cancellation())


def run_batches(
    session: Session, sizes_bytes: Sequence[int], work: Callable[[range], None], progress: Progress | None
) -> None:
    """Calls `work` on every batch, from other threads. When this returns or raises, none is still running."""
    workers = _EMBEDDED_WORKERS if session.transport.in_process else _REMOTE_WORKERS
    running: dict[Future[None], int] = {}
    done_bytes, total_bytes = 0, sum(sizes_bytes)

    def finish_one() -> None:
        nonlocal done_bytes
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            future.result()
            done_bytes += running.pop(future)
        if progress:
            progress(done_bytes, total_bytes)

    with ThreadPoolExecutor(workers, "restride-batch") as pool:
        try:
            for indices, size_bytes in cut_batches(sizes_bytes, _BATCH_BYTES):
                while running and (len(running) > workers or sum(running.values()) + size_bytes > _IN_FLIGHT_BYTES):
                    finish_one()
                running[pool.submit(work, indices)] = size_bytes
            while running:
                finish_one()
        except BaseException:
            if session.cancellation:
                session.cancellation.cancel()
            raise
