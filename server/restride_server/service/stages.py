"""Cuts a plan into stages, so that a stream can be read, copied and written at the same time.

The inputs are laid end to end, and so are the outputs. A stage reads the next stretch of the one and fills the next
stretch of the other, with no byte of any other stage. Where the copies cross such a border, the stage grows past it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from restride.tensors import dtypes
from restride.tensors.views import byte_extent
from restride_server.kernel import Constant, Copy, CopyPlan, Input, Output, Scratch, View

# Below this mean size of a copy, cutting costs more than overlap saves.
_STAGES_WORTH_OF_COPIES = 32
_MOST_COPIES = 50_000
# Each stage's program has its own copy of the scale and the shift.
_STAGE_BYTES_PER_FACTOR_BYTE = 64
_NEVER = 1 << 62


class Stage(NamedTuple):
    input_bytes: int
    output_bytes: int
    plan: CopyPlan
    """From Input(0), which is the stage's stretch of the inputs, to Output(0)."""


class _PlacedCopy(NamedTuple):
    """A copy, and the stretches of the joined buffers that it touches."""

    output_begin: int
    output_end: int
    input_begin: int
    input_end: int
    copy: Copy


def cut_into_stages(
    plan: CopyPlan, input_sizes_bytes: Sequence[int], output_sizes_bytes: Sequence[int], stage_bytes: int
) -> list[Stage]:
    """Stages of about `stage_bytes` of output that do the plan's work, or none if cutting fails or doesn't pay."""
    input_starts, output_starts = [0, *accumulate(input_sizes_bytes)], [0, *accumulate(output_sizes_bytes)]
    if output_starts[-1] <= stage_bytes or len(plan) > 64 + _STAGES_WORTH_OF_COPIES * output_starts[-1] // stage_bytes:
        return []
    copies = []
    for copy in plan:
        if isinstance(copy.source.buffer, Scratch) or isinstance(copy.destination.buffer, Scratch):
            return []
        if _factors_bytes(copy) > stage_bytes // _STAGE_BYTES_PER_FACTOR_BYTE:
            return []
        if 0 in copy.shape:
            continue
        source, destination = _joined(copy.source, input_starts), _joined(copy.destination, output_starts)
        for part in _parts(copy._replace(source=source, destination=destination), stage_bytes):
            reads = _reads(part) if isinstance(source.buffer, Input) else (_NEVER, 0)
            copies.append(_PlacedCopy(*_writes(part), *reads, part))
            if len(copies) > _MOST_COPIES:
                return []
    copies.sort(key=lambda placed: placed.output_begin)
    stages = list(_grouped(copies, input_starts[-1], output_starts[-1], stage_bytes))
    return stages if len(stages) > 1 else []


def _joined(view: View, starts: Sequence[int]) -> View:
    if isinstance(view.buffer, Input | Output):
        return View(type(view.buffer)(0), starts[view.buffer.index] + view.offset_bytes, view.strides_bytes)
    return view


def _moved(view: View, distance_bytes: int) -> View:
    return View(view.buffer, view.offset_bytes + distance_bytes, view.strides_bytes)


def _reads(copy: Copy) -> tuple[int, int]:
    return _stretch(copy.source, copy.shape, copy.width_bytes)


def _writes(copy: Copy) -> tuple[int, int]:
    width_bytes = dtypes.from_name(copy.cast.target).width_bytes if copy.cast else copy.width_bytes
    return _stretch(copy.destination, copy.shape, width_bytes)


def _stretch(view: View, shape: Sequence[int], width_bytes: int) -> tuple[int, int]:
    begin, end = byte_extent(shape, view.strides_bytes, width_bytes)
    return view.offset_bytes + begin, view.offset_bytes + end


def _factors_bytes(copy: Copy) -> int:
    views = (copy.cast.scale, copy.cast.shift) if copy.cast else ()
    return max((len(view.buffer.data) for view in views if view and isinstance(view.buffer, Constant)), default=0)


def _rows(copy: Copy, axis: int, first: int, count: int) -> Copy:
    def moved(view: View) -> View:
        return _moved(view, first * view.strides_bytes[axis])

    if cast := copy.cast:
        cast = cast._replace(scale=cast.scale and moved(cast.scale), shift=cast.shift and moved(cast.shift))
    shape = (*copy.shape[:axis], count, *copy.shape[axis + 1 :])
    return Copy(copy.width_bytes, shape, moved(copy.source), moved(copy.destination), cast)


def _parts(copy: Copy, stage_bytes: int) -> Iterator[Copy]:
    """Cuts a copy along its outermost axes, for as long as they are outermost on both sides."""
    begin, end = _writes(copy)
    axes = [axis for axis, size in enumerate(copy.shape) if size > 1]
    if end - begin <= stage_bytes or not axes:
        yield copy
        return
    axis = max(axes, key=lambda axis: abs(copy.destination.strides_bytes[axis]))
    source_stride, destination_stride = copy.source.strides_bytes[axis], copy.destination.strides_bytes[axis]
    begin, end = _reads(_rows(copy, axis, 0, 1))
    rows_lie_apart = abs(source_stride) >= end - begin and source_stride * destination_stride > 0
    if not (rows_lie_apart or isinstance(copy.source.buffer, Constant)):
        yield copy
        return
    step = max(1, stage_bytes // abs(destination_stride))
    for first in range(0, copy.shape[axis], step):
        yield from _parts(_rows(copy, axis, first, min(step, copy.shape[axis] - first)), stage_bytes)


def _grouped(copies: Sequence[_PlacedCopy], input_bytes: int, output_bytes: int, stage_bytes: int) -> Iterator[Stage]:
    lowest_input_from = list(accumulate((placed.input_begin for placed in reversed(copies)), min))[::-1]
    first = input_begin = input_end = output_begin = output_end = 0
    for index, placed in enumerate(copies):
        is_border = output_end <= placed.output_begin and input_end <= lowest_input_from[index]
        if index > first and is_border and placed.output_end - output_begin > stage_bytes:
            plan = _rebased(copies[first:index], input_begin, output_begin)
            yield Stage(input_end - input_begin, output_end - output_begin, plan)
            first, input_begin, output_begin = index, input_end, output_end
        input_end, output_end = max(input_end, placed.input_end), max(output_end, placed.output_end)
    plan = _rebased(copies[first:], input_begin, output_begin)
    yield Stage(input_bytes - input_begin, output_bytes - output_begin, plan)


def _rebased(copies: Sequence[_PlacedCopy], input_begin: int, output_begin: int) -> CopyPlan:
    return tuple(
        copy._replace(
            source=_moved(copy.source, -input_begin) if isinstance(copy.source.buffer, Input) else copy.source,
            destination=_moved(copy.destination, -output_begin),
        )
        for *_, copy in copies
    )
