"""What a handler gives: a checked request, with its cost known before any data is read. Jobs are cached."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from cachetools import FIFOCache

from restride.cancellation import Cancellation
from restride.remote.protocol.operations import Response
from restride.tensors.casts import overflowed
from restride.tensors.dtypes import Array
from restride_server.kernel import CancelFlag, CastOverflow, Constant, CopyPlan, Program

_CACHE_BYTES = 32 << 20
# About what a job, and each copy of its plan, take in Python and compiled.
_JOB_BYTES, _COPY_BYTES = 4096, 1536

Run = Callable[[Sequence[Array], Sequence[Array], CancelFlag | None], None]


def _nothing(inputs: Sequence[Array], outputs: Sequence[Array], cancel: CancelFlag | None) -> None:
    """The run of a job whose response says everything."""


@dataclass(frozen=True, slots=True)
class Job(Generic[Response]):
    """Immutable, so that it can be cached and run many times at once."""

    response: Response
    """Complete but for its tensors' data."""
    output_sizes_bytes: Sequence[int] = ()
    run: Run = _nothing
    """Fills the output buffers, which may hold anything before."""
    scratch_bytes: int = 0
    """The most that `run` allocates besides."""
    plan: CopyPlan | None = None
    """The copies that `run` makes, if it does nothing else: such a job can be cut into stages."""
    leaves_gaps: bool = False
    """Set if `run` skips output bytes, between the elements of a strided destination. Zero them before sending."""
    program: Program | None = None
    """The copies that `run` makes, compiled, even if it does more."""

    def run_until(self, inputs: Sequence[Array], outputs: Sequence[Array], cancellation: Cancellation | None) -> None:
        flag = CancelFlag()
        with cancellation.stopping(flag.set) if cancellation else nullcontext():
            self.run(inputs, outputs, flag)


def copy_job(
    response: Response, output_sizes_bytes: Sequence[int], plan: CopyPlan, *, gaps: bool = False
) -> Job[Response]:
    program = Program(plan)

    def run(inputs: Sequence[Array], outputs: Sequence[Array], cancel: CancelFlag | None) -> None:
        try:
            program.run(inputs, outputs, cancel)
        except CastOverflow as overflow:
            cast = plan[overflow.args[0]].cast
            assert cast is not None
            raise overflowed(cast.subject, cast.target, is_scaled=bool(cast.scale or cast.shift)) from None

    return Job(response, output_sizes_bytes, run, program.scratch_bytes, plan=plan, leaves_gaps=gaps, program=program)


class _Cached(NamedTuple):
    job: Job[Any]
    size_bytes: int


def _start_cache() -> None:
    global _jobs, _lock
    _jobs, _lock = FIFOCache(_CACHE_BYTES, lambda cached: cached.size_bytes), threading.Lock()


_jobs: FIFOCache[Hashable, _Cached]
_lock: threading.Lock
_start_cache()
# Another thread may hold the lock, halfway through a change, at the moment of a fork.
os.register_at_fork(after_in_child=_start_cache)


def cached_job(key: Hashable, key_bytes: int, plan: Callable[[], Job[Response]]) -> Job[Response]:
    """Plans a job only once, for as long as there is room to keep it."""
    try:
        # Reading a FIFO cache changes nothing in it, so it takes no lock.
        return _jobs[key].job
    except KeyError:
        pass
    job = plan()
    if (size_bytes := _size_bytes(job) + key_bytes) <= _CACHE_BYTES // 4:
        with _lock:
            _jobs[key] = _Cached(job, size_bytes)
    return job


def _size_bytes(job: Job[Any]) -> int:
    sources = [copy.source.buffer for copy in job.program.plan] if job.program else []
    constants_bytes = sum(len(source.data) for source in sources if isinstance(source, Constant))
    return _JOB_BYTES + _COPY_BYTES * len(sources) + 2 * constants_bytes + 4 * int(job.response.ByteSize())
