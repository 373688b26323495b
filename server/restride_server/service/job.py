"""What a handler gives: a checked request, with its cost known before any data is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from restride.remote.protocol.operations import Response
from restride.tensors.casts import overflowed
from restride.tensors.dtypes import Array
from restride_server.kernel import CancelFlag, CastOverflow, CopyPlan, Program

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
    """`plan`, compiled."""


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

    return Job(response, output_sizes_bytes, run, program.scratch_bytes, plan, gaps, program)
