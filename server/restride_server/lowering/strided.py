"""Checks a tensor's description against its buffer. Python's integers cannot overflow, so neither can these checks."""

from typing import NamedTuple

from restride import limits
from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors import views
from restride.tensors.spec import Shape, TensorSpec
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Buffer, View


class StridedView(NamedTuple):
    """A view that is known to lie in its buffer. A tensor of a dtype with blocks is one axis of bytes."""

    width_bytes: int
    shape: Shape
    view: View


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
