"""Plans strided copies between checked views: for the outputs of a tensor map, or in element order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from restride import limits
from restride.errors import InputError
from restride.mapping.boxes import Boxes
from restride.mapping.tensor_map import Output, TensorMap
from restride.mapping.windows import from_memory
from restride.reasons import Reason
from restride.tensors import views
from restride.tensors.spec import Shape, TensorSpec
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Buffer, Cast, Constant, Copy, CopyPlan, Scratch, View

_ZERO = View(Constant(bytes(1)), 0, (0,))


class StridedView(NamedTuple):
    """A view that is known to lie in its buffer. A tensor of a dtype with blocks is one axis of bytes."""

    width_bytes: int
    shape: Shape
    view: View
    keeps_axes: bool = False
    """Set if it stands in for a view whose axes cannot be merged, whatever its own strides allow."""


def contiguous(spec: TensorSpec, buffer: Buffer, offset_bytes: int = 0) -> StridedView:
    width_bytes, shape = spec.dtype.width_bytes, spec.addressable().shape
    return StridedView(width_bytes, shape, View(buffer, offset_bytes, views.contiguous_strides(shape, width_bytes)))


def source_view(tensor: Tensor, spec: TensorSpec, buffer: Buffer) -> StridedView:
    return _view(tensor, spec, buffer, tensor.size_bytes)


def destination_view(tensor: Tensor, spec: TensorSpec, buffer: Buffer) -> tuple[StridedView, int]:
    """The view, and the size of its buffer: as stated, or else just enough."""
    size_bytes = tensor.size_bytes
    if not size_bytes and spec.length:
        strided = _unchecked(tensor, spec, buffer)
        _, end = views.byte_extent(strided.shape, strided.view.strides_bytes, strided.width_bytes)
        size_bytes = max(tensor.offset_bytes + end, 0)
    strided = _view(tensor, spec, buffer, size_bytes)
    views.check_no_overlap(strided.shape, strided.view.strides_bytes, strided.width_bytes)
    return strided, size_bytes


def _view(tensor: Tensor, spec: TensorSpec, buffer: Buffer, size_bytes: int) -> StridedView:
    limits.BUFFER_BYTES.check(size_bytes)
    if size_bytes < 0 or not (tensor.strides_elements or tensor.offset_bytes or size_bytes == spec.size_bytes):
        raise InputError(
            Reason.DATA_SIZE_MISMATCH,
            f"the data has {size_bytes} bytes, but {spec.dtype.name} of shape {spec.shape} takes {spec.size_bytes}.",
        )
    strided = _unchecked(tensor, spec, buffer)
    if spec.length and (tensor.strides_elements or tensor.offset_bytes):
        begin, end = views.byte_extent(strided.shape, strided.view.strides_bytes, strided.width_bytes)
        begin, end = tensor.offset_bytes + begin, tensor.offset_bytes + end
        if begin < 0 or end > size_bytes:
            raise InputError(
                Reason.VIEW_OUT_OF_BOUNDS,
                f"the view covers bytes {begin} to {end}, but its buffer has bytes 0 to {size_bytes}. "
                "Check strides_elements and offset_bytes.",
            )
    return strided


def _unchecked(tensor: Tensor, spec: TensorSpec, buffer: Buffer) -> StridedView:
    strides = tensor.strides_elements
    if not strides:
        return contiguous(spec, buffer, tensor.offset_bytes)
    spec.check_unpacked("have strides")
    if len(strides) != len(spec.shape):
        raise InputError(Reason.RANK_MISMATCH, f"there are {len(strides)} strides for the shape {spec.shape}.")
    width_bytes = spec.dtype.width_bytes
    # No step is taken along an axis of one element, so its stride may be anything.
    strides_bytes = [stride * width_bytes if size > 1 else 0 for size, stride in zip(spec.shape, strides, strict=True)]
    return StridedView(width_bytes, spec.shape, View(buffer, tensor.offset_bytes, tuple(strides_bytes)))


def lower(
    tensor_map: TensorMap, output: Output, source_of: Callable[[int], StridedView], destination: StridedView
) -> Iterator[Copy]:
    """The copies that fill one output. `source_of` says where an untied input lies."""
    dtype = output.spec.dtype
    for source, boxes in output.parts:
        cast = None
        if isinstance(source, bytes):
            width_bytes, view = dtype.width_bytes, View(Constant(source), 0, ())
        else:
            strided = source_of(tensor_map.untied(source))
            width_bytes, view, boxes = strided.width_bytes, strided.view, _in_memory(strided, boxes)
            spec = tensor_map.inputs[source].spec
            if spec.dtype is not dtype:
                cast = Cast(spec.dtype.name, dtype.name, tensor_map.overflow, subject=output.name)
        for box in _in_memory(destination, tuple(box.inverse() for box in boxes)):
            yield Copy(
                width_bytes,
                box.shape,
                _scaled(view, box.offset, box.strides, width_bytes),
                _scaled(destination.view, box.source_offset, box.source_strides, destination.width_bytes),
                cast,
            )


def _in_memory(strided: StridedView, boxes: Boxes) -> Boxes:
    return from_memory(strided.shape, [stride // strided.width_bytes for stride in strided.view.strides_bytes], boxes)


def _scaled(view: View, offset: int, strides: tuple[int, ...], width_bytes: int) -> View:
    return View(view.buffer, view.offset_bytes + offset * width_bytes, tuple([step * width_bytes for step in strides]))


def plan_relayout(source: StridedView, destination: StridedView) -> CopyPlan:
    """The views have the same element count. If their widths differ, the copy that reads the source needs a cast."""
    if 0 in source.shape:
        return ()
    if source.shape == destination.shape:
        return (Copy(source.width_bytes, source.shape, source.view, destination.view),)
    copy = _paired(source, destination)
    if copy is not None:
        return (copy,)
    staged = _in_scratch(source.shape, destination.width_bytes)
    reshaped = _in_scratch(destination.shape, destination.width_bytes)
    return plan_relayout(source, staged) + plan_relayout(reshaped, destination)


def plan_zeros(buffer: Buffer, begin_bytes: int, end_bytes: int) -> CopyPlan:
    if end_bytes <= begin_bytes:
        return ()
    return (Copy(1, (end_bytes - begin_bytes,), _ZERO, View(buffer, begin_bytes, (1,))),)


def _in_scratch(shape: tuple[int, ...], width_bytes: int) -> StridedView:
    return StridedView(width_bytes, shape, View(Scratch(), 0, views.contiguous_strides(shape, width_bytes)))


def _paired(source: StridedView, destination: StridedView) -> Copy | None:
    """One copy, over the finest axes of both sides, if each axis of one side is whole axes of the other."""
    source_runs, destination_runs = _runs(source), _runs(destination)
    axes = []
    while source_runs:
        (source_size, source_stride), (destination_size, destination_stride) = source_runs[-1], destination_runs[-1]
        size = min(source_size, destination_size)
        if max(source_size, destination_size) % size:
            return None
        axes.append((size, source_stride, destination_stride))
        for runs in (source_runs, destination_runs):
            whole, stride = runs.pop()
            if whole > size:
                runs.append((whole // size, stride * size))
    shape, source_strides, destination_strides = zip(*reversed(axes), strict=True) if axes else ((), (), ())
    return Copy(
        source.width_bytes,
        shape,
        source.view._replace(strides_bytes=source_strides),
        destination.view._replace(strides_bytes=destination_strides),
    )


def _runs(strided: StridedView) -> list[tuple[int, int]]:
    """The size and stride of each axis, with neighbours merged wherever one stride walks both."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(strided.shape, strided.view.strides_bytes, strict=True):
        if runs and runs[-1][1] == size * stride and not strided.keeps_axes:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs
