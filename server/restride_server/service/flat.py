"""The handlers of PlanOffsets, PackFlat and SplitFlat, with MegEngine's rules for where parts lie in one buffer."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from restride import limits
from restride.errors import InputError, prefixed
from restride.manifest.placement import DEFAULT_ALIGNMENT_BYTES, check_alignment
from restride.reasons import Reason
from restride.tensors.spec import spec_of
from restride.v1 import pack_pb2 as messages
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Copy, Input, Output
from restride_server.lowering.relayout import StridedView, contiguous, plan_relayout, plan_zeros, source_view
from restride_server.service.job import Job, copy_job

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


class Span(NamedTuple):
    begin: int
    end: int


def _step_elements(alignment_bytes: int, itemsize_bytes: int) -> int:
    check_alignment(alignment_bytes)
    step, rest = divmod(max(alignment_bytes, itemsize_bytes), itemsize_bytes)
    if rest:
        raise InputError(
            Reason.INVALID_ALIGNMENT,
            f"an alignment of {alignment_bytes} bytes is no multiple of itemsize {itemsize_bytes}.",
        )
    return step


def _aligned_spans(counts: Iterable[int], step: int) -> list[Span]:
    """Lays parts end to end, each starting on a multiple of `step`."""
    spans, end = [], 0
    for count in counts:
        begin = end + -end % step
        end = begin + count
        spans.append(Span(begin, end))
    return spans


def _checked_spans(offsets: Sequence[int], counts: Sequence[int]) -> list[Span]:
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


def plan_offsets(request: messages.PlanOffsetsRequest) -> Job[messages.PlanOffsetsResponse]:
    itemsize_bytes = request.itemsize_bytes
    if itemsize_bytes < 1:
        raise InputError(Reason.INVALID_ARGUMENT, f"itemsize is {itemsize_bytes}, but an element has 1 byte or more.")
    is_stated = request.HasField("alignment_bytes")
    step = _step_elements(request.alignment_bytes if is_stated else DEFAULT_ALIGNMENT_BYTES, itemsize_bytes)
    spans = _aligned_spans(_checked_parts(request.parts, lambda _, part: limits.checked_count(part.shape, 1)), step)
    limits.BUFFER_BYTES.check(spans[-1].end * itemsize_bytes if spans else 0)
    return Job(messages.PlanOffsetsResponse(offsets_elements=[offset for span in spans for offset in span]))


def pack_flat(request: messages.PackFlatRequest) -> Job[messages.PackFlatResponse]:
    if not request.parts:
        raise InputError(Reason.NO_PARTS, "there are no parts, so the flat array would have no dtype.")
    parts = _checked_parts(request.parts, lambda _, part: spec_of(part))
    first = parts[0]

    def view(index: int, part: Tensor) -> StridedView:
        parts[index].check_unpacked("be addressed by element")
        if parts[index].dtype is not first.dtype:
            raise InputError(
                Reason.DTYPE_MISMATCH, f"it is {parts[index].dtype.name}, but part 0 is {first.dtype.name}."
            )
        return source_view(part, parts[index], Input(index))

    sources = _checked_parts(request.parts, view)
    spans = _checked_spans(request.offsets_elements[:], [part.elements for part in parts])
    flat, width_bytes = first.reshaped((spans[-1].end,)), first.dtype.width_bytes
    plan: list[Copy] = []
    end = 0
    for part, source, span in zip(parts, sources, spans, strict=True):
        plan += plan_zeros(Output(0), end * width_bytes, span.begin * width_bytes)
        plan += plan_relayout(source, contiguous(part, Output(0), span.begin * width_bytes))
        end = span.end
    return copy_job(messages.PackFlatResponse(flat=flat.message()), [flat.size_bytes], tuple(plan))


def split_flat(request: messages.SplitFlatRequest) -> Job[messages.SplitFlatResponse]:
    flat = spec_of(request.flat)
    flat.check_unpacked("be addressed by element")
    if len(flat.shape) != 1:
        raise InputError(Reason.RANK_MISMATCH, f"a flat array has one axis, but this one has shape {flat.shape}.")
    whole = source_view(request.flat, flat, Input(0))
    parts = _checked_parts(request.parts, lambda _, part: flat.reshaped(tuple(part.shape)))
    spans = _checked_spans(request.offsets_elements[:], [part.elements for part in parts])
    if (end := spans[-1].end if spans else 0) != flat.elements:
        reason = Reason.OFFSETS_OVERRUN if end > flat.elements else Reason.COUNT_MISMATCH
        raise InputError(reason, f"the last part ends at {end}, but the flat array has {flat.elements} elements.")
    plan: list[Copy] = []
    for index, (part, span) in enumerate(zip(parts, spans, strict=True)):
        view = whole.view._replace(offset_bytes=whole.view.offset_bytes + span.begin * whole.view.strides_bytes[0])
        plan += plan_relayout(StridedView(whole.width_bytes, (part.elements,), view), contiguous(part, Output(index)))
    response = messages.SplitFlatResponse(parts=[part.message() for part in parts])
    return copy_job(response, [part.size_bytes for part in parts], tuple(plan))


def _checked_parts(parts: Sequence[_Part], check: Callable[[int, _Part], _Result]) -> list[_Result]:
    """Checks each part, and names the one that is refused."""
    limits.TENSORS.check(len(parts))
    results: list[_Result] = []
    try:
        for index, part in enumerate(parts):
            results.append(check(index, part))
    except InputError as error:
        raise prefixed(f"part {len(results)}", error) from None
    return results
