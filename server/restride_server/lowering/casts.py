"""Checks the cast of a layout call, and adds it to the call's copies.

A cast with vectors has a third operand: each copy also needs strides into `scale` and `shift`. The planners know only
two. So they plan from a stand-in for the source, which lies in C order. Each of their copies is then intersected with
two boxes that lead to that order: one from the source's memory, and one from the vectors.

For example, scale uint8 `HWC` pixels of shape (4, 5, 3) along C. H and W merge, but C stays apart, so the stand-in has
the shape (20, 3). A copy of its 60 elements gets the strides (3, 1) in the source, and (0, 1) in the vectors.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import starmap
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.boxes import Box, intersect
from restride.reasons import Reason
from restride.tensors import casts, dtypes, layout
from restride.tensors.dtypes import DType
from restride.tensors.layout import Axis, Layout, extents, letters_in
from restride.tensors.spec import TensorSpec
from restride.tensors.views import contiguous_strides
from restride.v1 import layout_pb2
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Cast, Constant, Copy, CopyPlan, Input, View
from restride_server.lowering.relayout import StridedView

_FACTOR_BYTES = 4


class _SourceAxis(NamedTuple):
    size: int
    stride_bytes: int
    step: int
    """Its stride in the vectors, in elements."""


class _Indexed(NamedTuple):
    """How the source's axes walk the vectors."""

    axes: list[_SourceAxis]
    length: int | None
    """Of the vectors. None if no axis is named."""


def target_dtype(cast: layout_pb2.Cast, tensor: Tensor, spec: TensorSpec) -> DType:
    """The dtype of the result, once the tensor is known to allow the cast."""
    casts.checked_overflow(cast.overflow)
    target = dtypes.from_code(cast.dtype) if cast.dtype else spec.dtype
    if target is spec.dtype and not _is_affine(cast):
        return target
    if tensor.HasField("quantization"):
        raise InputError(
            Reason.UNSUPPORTED_CAST,
            "the tensor is quantized, so its integers mean nothing without its scale and zero point. Dequantize it, or "
            "pass the bare integers with scale and shift.",
        )
    if not cast.dtype and spec.dtype.carrier.kind in "iu" and spec.dtype.is_builtin:
        raise InputError(
            Reason.UNSUPPORTED_CAST, f"scale and shift give floats, but the tensor is {target.name}. Give dtype too."
        )
    casts.check_cast(spec, target)
    return target


def plan_with_cast(
    cast: layout_pb2.Cast,
    tensor: Tensor,
    target: DType,
    source: StridedView,
    sizes: Mapping[str, int] | None,
    plan: Callable[[StridedView], Iterable[Copy]],
) -> CopyPlan:
    """The copies that `plan` makes from the source, with the cast in each one that reads it.

    `sizes` has the logical size of each letter if the copies skip the source's padding, and is None if not.
    """
    if target.code == tensor.dtype and not _is_affine(cast):
        return tuple(plan(source))
    indexed = _indexed(cast, tensor, source, sizes)
    scale, shift = (_factor_bytes(cast, name, indexed.length) for name in ("scale", "shift"))
    # The kernel stores a constant once only if neighbouring views share it.
    factors = Constant(scale + shift)
    unscaled = Cast(dtypes.from_code(tensor.dtype).name, target.name, casts.checked_overflow(cast.overflow))

    def with_cast(copy: Copy, first: int, steps: tuple[int, ...]) -> Copy:
        def view(values: bytes, start_bytes: int) -> View | None:
            step_bytes = _FACTOR_BYTES if len(values) > _FACTOR_BYTES else 0
            strides_bytes = tuple(step * step_bytes for step in steps)
            return View(factors, start_bytes + first * step_bytes, strides_bytes) if values else None

        if not isinstance(copy.source.buffer, Input):
            return copy
        return copy._replace(cast=unscaled._replace(scale=view(scale, 0), shift=view(shift, len(scale))))

    if max(len(scale), len(shift)) > _FACTOR_BYTES:
        return tuple(starmap(with_cast, _indexed_copies(source, indexed.axes, plan)))
    return tuple(with_cast(copy, 0, (0,) * len(copy.shape)) for copy in plan(source))


def _indexed_copies(
    source: StridedView, axes: Iterable[_SourceAxis], plan: Callable[[StridedView], Iterable[Copy]]
) -> Iterator[tuple[Copy, int, tuple[int, ...]]]:
    """Each copy that `plan` makes, with its offset and its strides in the vectors."""
    buffer, offset_bytes, _ = source.view
    shape, strides_bytes, steps = zip(*_merged(axes), strict=True)
    order = contiguous_strides(shape, source.width_bytes)
    in_memory, in_vectors = Box(shape, offset_bytes, strides_bytes, 0, order), Box(shape, 0, steps, 0, order)
    stand_in = StridedView(source.width_bytes, shape, View(buffer, 0, order), keeps_axes=True)
    for copy in plan(stand_in):
        read, written = copy.source, copy.destination
        if read.buffer != buffer:
            yield copy, 0, ()
            continue
        if (copy.shape, read) == (shape, stand_in.view):  # Most relayouts are one such copy, and intersecting is slow.
            yield copy._replace(source=View(buffer, offset_bytes, strides_bytes)), 0, steps
            continue
        box = Box(copy.shape, read.offset_bytes, read.strides_bytes, written.offset_bytes, written.strides_bytes)
        # The sides that meet are the same in both, so the results pair up.
        for data, indices in zip(intersect(in_memory, box), intersect(in_vectors, box), strict=True):
            piece = copy._replace(
                shape=data.shape,
                source=View(buffer, data.source_offset, data.source_strides),
                destination=View(written.buffer, data.offset, data.strides),
            )
            yield piece, indices.source_offset, indices.source_strides


def _merged(axes: Iterable[_SourceAxis]) -> list[_SourceAxis]:
    """Merges neighbours wherever one stride walks both, in the source and in the vectors."""
    merged: list[_SourceAxis] = []
    for size, stride_bytes, step in axes:
        if merged and (merged[-1].stride_bytes, merged[-1].step) == (size * stride_bytes, size * step):
            size *= merged.pop().size
        if size != 1:
            merged.append(_SourceAxis(size, stride_bytes, step))
    return merged


def _is_affine(cast: layout_pb2.Cast) -> bool:
    return cast.HasField("scale") or cast.HasField("shift")


def _factor_bytes(cast: layout_pb2.Cast, name: str, length: int | None) -> bytes:
    if not cast.HasField(name):
        return b""
    factors: layout_pb2.Factors = getattr(cast, name)
    if factors.HasField("number"):
        if factors.vector:
            raise InputError(Reason.INVALID_ARGUMENT, f"{name} has both a number and a vector.")
    elif length is None:
        raise InputError(
            Reason.INVALID_ARGUMENT, f'{name} is a vector, so say which axis it runs along, as in axis="C" or axis=1.'
        )
    elif len(factors.vector) != length:
        axis = sanitize(cast.axis) or cast.axis_index
        raise InputError(
            Reason.SHAPE_MISMATCH, f"{name} has length {len(factors.vector)}, but axis {axis} has length {length}."
        )
    values = np.array([factors.number] if factors.HasField("number") else factors.vector[:], np.float32)
    if not np.isfinite(values).all():
        raise InputError(Reason.INVALID_ARGUMENT, f"{name} has a value that is not a finite float32.")
    return values.tobytes()


def _indexed(cast: layout_pb2.Cast, tensor: Tensor, source: StridedView, sizes: Mapping[str, int] | None) -> _Indexed:
    rank = len(source.shape)
    if cast.HasField("axis_index"):
        if cast.axis or not -rank <= cast.axis_index < rank:
            raise InputError(
                Reason.UNKNOWN_AXIS, f"axis must be either a letter or the position of one of the source's {rank} axes."
            )
        return _along_position(source, cast.axis_index % rank)
    if not cast.axis:
        return _Indexed([], None)
    if not tensor.layout:
        raise InputError(
            Reason.UNKNOWN_AXIS,
            f"axis is {sanitize(cast.axis)}, but the tensor has no layout to name it. Give its position, such as 0.",
        )
    parsed = layout.parse(tensor.layout)
    letter = letters_in(parsed, [cast.axis], "axis")
    if Axis(letter) in parsed.axes and not parsed.blocks(letter):
        return _along_position(source, parsed.axes.index(Axis(letter)))
    if sizes is None:
        raise InputError(
            Reason.UNKNOWN_AXIS, f"axis {letter} is blocked or merged in {parsed.text}. Use convert_layout with sizes."
        )
    return _along_letter(source, parsed, sizes, letter)


def _along_position(source: StridedView, position: int) -> _Indexed:
    axes = [_SourceAxis(size, stride, 0) for size, stride in zip(source.shape, source.view.strides_bytes, strict=True)]
    axes[position] = axes[position]._replace(step=1)
    return _Indexed(axes, source.shape[position])


def _along_letter(source: StridedView, parsed: Layout, sizes: Mapping[str, int], letter: str) -> _Indexed:
    """Takes merged axes apart. Each digit of the letter steps through the vectors by its place value."""
    axes, block_place_value = list[_SourceAxis](), 1
    for axis, stride in zip(parsed.axes[::-1], source.view.strides_bytes[::-1], strict=True):
        for own_letter, length in zip(axis.letters[::-1], extents(parsed, axis, sizes)[::-1], strict=True):
            place_value = 0
            if own_letter == letter:
                place_value = block_place_value if axis.block else math.prod(parsed.blocks(letter))
                block_place_value *= axis.block or 1
            axes.insert(0, _SourceAxis(length, stride, place_value))
            stride *= length
    return _Indexed(axes, sizes[letter])
