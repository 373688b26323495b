"""Notices a tensor in memory that is written to while a job reads it, as by an optimizer's step.

torch counts the writes to each tensor. NumPy does not, and neither does torch through `.data` or in inference mode.
"""

from collections.abc import Iterable

from restride.arrays.pytorch import is_torch
from restride.errors import Error, sanitize
from restride.formats.source import Source
from restride.pipeline.run import Progress
from restride.reasons import Reason
from restride.tensors.tensor import Tensor


def watching_tensors(sources: Iterable[Source], progress: Progress | None) -> Progress:
    """A `progress` that also raises SOURCE_CHANGED once a tensor of the sources has been written to.

    A job reports after each batch that it has read, so the last check comes before its result is committed.
    """
    given = (
        (name, value.array if isinstance(value, Tensor) else value)
        for source in sources
        for name, value in source.given.items()
    )
    counted = [(name, value, value._version) for name, value in given if is_torch(value) and not value.is_inference()]

    def report(done_bytes: int, total_bytes: int) -> None:
        if progress:
            progress(done_bytes, total_bytes)
        for name, tensor, writes in counted:
            if tensor._version != writes:
                raise Error(
                    Reason.SOURCE_CHANGED,
                    f"{sanitize(name)} was written to while the model was being read, so the result would mix two "
                    "states of it. Wait for the call before the next optimizer step, or pass a copy.",
                    "ABORTED",
                )

    return report
