"""MegEngine's rules for where parts lie in one flat buffer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restride.errors import InputError
from restride.manifest.placement import check_alignment
from restride.reasons import Reason


class Span(NamedTuple):
    begin: int
    end: int


def step_elements(alignment_bytes: int, itemsize_bytes: int) -> int:
    check_alignment(alignment_bytes)
    step, rest = divmod(max(alignment_bytes, itemsize_bytes), itemsize_bytes)
    if rest:
        raise InputError(
            Reason.INVALID_ALIGNMENT,
            f"an alignment of {alignment_bytes} bytes is no multiple of itemsize {itemsize_bytes}.",
        )
    return step


def aligned_spans(counts: Iterable[int], step: int) -> list[Span]:
    """Lays parts end to end, each starting on a multiple of `step`."""
    spans, end = [], 0
    for count in counts:
        begin = end + -end % step
        end = begin + count
        spans.append(Span(begin, end))
    return spans


def checked_spans(offsets: Sequence[int], counts: Sequence[int]) -> list[Span]:
    """A caller's offsets, if they are two for each part, ascending, and as far apart as the part is long."""
    if len(offsets) != 2 * len(counts):
        raise InputError(
            Reason.INVALID_OFFSETS, f"there are {len(offsets)} offsets, but {len(counts)} parts need two each."
        )
    spans = list(map(Span, offsets[::2], offsets[1::2]))
    earliest = 0
    for index, ((begin, end), count) in enumerate(zip(spans, counts, strict=True)):
        if begin < earliest:
            reason, limit = (
                (Reason.OFFSETS_OVERLAP, "the last one ends") if index else (Reason.INVALID_OFFSETS, "the buffer does")
            )
            raise InputError(reason, f"part {index} begins at {begin}, before {limit}, at {earliest}.")
        if end - begin != count:
            raise InputError(Reason.COUNT_MISMATCH, f"part {index} has {count} elements, but spans {begin} to {end}.")
        earliest = end
    return spans
