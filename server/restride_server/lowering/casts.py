"""Checks the cast of a layout call, and adds it to the call's copies.

A cast with vectors has a third operand: each copy also needs strides into `scale` and `shift`. The planners know only
two, and merge and split axes freely. So the index into the vectors rides along in the high bits of the source's
addresses, which Python's integers have to spare. Whatever a planner does to the source's strides then happens to the
vectors' strides too, and it merges two axes only if that is right for both.

For example, scale uint8 `HWC` pixels of shape (4, 5, 3) along C. With T for `_TAG`, the strides (15, 3, 1) become
(15, 3, T + 1). H and W merge, but C no longer merges with them. The copy has the shape (20, 3) and the strides
(3, T + 1), which are (3, 1) in the source and (0, 1) in the vectors.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors import casts, dtypes, layout
from restride.tensors.dtypes import DType
from restride.tensors.layout import Axis, Layout, extents, letters_in
from restride.tensors.spec import TensorSpec
from restride.v1 import layout_pb2
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Cast, Constant, Copy, CopyPlan, Input, View
from restride_server.lowering.relayout import StridedView

_TAG = 1 << 80
_FACTOR_BYTES = 4


class _Indexed(NamedTuple):
    """A source whose addresses carry an index into the vectors."""

    source: StridedView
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

    def with_cast(copy: Copy) -> Copy:
        if not isinstance(copy.source.buffer, Input):
            return copy
        first, offset_bytes = _untagged(copy.source.offset_bytes)
        pairs = [_untagged(stride) for stride in copy.source.strides_bytes]

        def view(values: bytes, start_bytes: int) -> View | None:
            step_bytes = _FACTOR_BYTES if len(values) > _FACTOR_BYTES else 0
            strides_bytes = tuple(step * step_bytes for step, _ in pairs)
            return View(factors, start_bytes + first * step_bytes, strides_bytes) if values else None

        return copy._replace(
            source=View(copy.source.buffer, offset_bytes, tuple(stride for _, stride in pairs)),
            cast=unscaled._replace(scale=view(scale, 0), shift=view(shift, len(scale))),
        )

    has_vectors = max(len(scale), len(shift)) > _FACTOR_BYTES
    return tuple(map(with_cast, plan(indexed.source if has_vectors else source)))


def _is_affine(cast: layout_pb2.Cast) -> bool:
    return cast.HasField("scale") or cast.HasField("shift")


def _untagged(address: int) -> tuple[int, int]:
    """An index into the vectors, and bytes in the source. Either may be negative."""
    index = (address + _TAG // 2) // _TAG
    return index, address - index * _TAG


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
        return _Indexed(source, None)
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
    strides = list(source.view.strides_bytes)
    strides[position] += _TAG
    return _Indexed(source._replace(view=source.view._replace(strides_bytes=tuple(strides))), source.shape[position])


def _along_letter(source: StridedView, parsed: Layout, sizes: Mapping[str, int], letter: str) -> _Indexed:
    """Merged axes are taken apart, and each digit of the letter is tagged with its place value."""
    shape, strides, block_place_value = list[int](), list[int](), 1
    for axis, stride in zip(parsed.axes[::-1], source.view.strides_bytes[::-1], strict=True):
        for own_letter, length in zip(axis.letters[::-1], extents(parsed, axis, sizes)[::-1], strict=True):
            place_value = 0
            if own_letter == letter:
                place_value = block_place_value if axis.block else math.prod(parsed.blocks(letter))
                block_place_value *= axis.block or 1
            shape.insert(0, length)
            strides.insert(0, stride + _TAG * place_value)
            stride *= length
    view = source.view._replace(strides_bytes=tuple(strides))
    return _Indexed(StridedView(source.width_bytes, tuple(shape), view), sizes[letter])
