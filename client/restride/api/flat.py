"""The calls that join unnamed parts of one dtype in one flat array, with MegEngine's rules."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from restride import arguments, limits
from restride.arrays import operands
from restride.arrays.operands import Wrapping
from restride.errors import InputError, prefixed
from restride.reasons import Reason
from restride.remote.protocol.operations import PACK_FLAT, PLAN_OFFSETS, SPLIT_FLAT
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import PackFlatRequest, PartShape, PlanOffsetsRequest, SplitFlatRequest

_PAGE_BYTES = 4096


def plan_offsets(
    session: Session, shapes: Iterable[Sequence[int]], itemsize: int, *, alignment: int = 64
) -> NDArray[np.int64]:
    """Lays parts end to end in a flat array, each at an aligned offset.

    Args:
        shapes: The shape of each part.
        itemsize: The size of one element, in bytes.
        alignment: Each part begins on a multiple of this many bytes. It must be a power of two.

    Returns:
        `[begin0, end0, begin1, end1, ...]`, in elements, for `pack_flat` and `split_flat`.

    Raises:
        restride.InputError: A shape, `itemsize` or `alignment` is invalid, or the total is past a limit.

    Example:
        >>> import restride
        >>> restride.connect().plan_offsets([(3,), (2, 2)], 4, alignment=16).tolist()
        [0, 3, 4, 8]
    """
    request = PlanOffsetsRequest(
        parts=_part_shapes(shapes),
        itemsize_bytes=arguments.as_int("itemsize", itemsize),
        alignment_bytes=arguments.as_int("alignment", alignment),
    )
    response, _ = session.invoke(PLAN_OFFSETS, request)
    return np.array(response.offsets_elements[:], np.int64)


def pack_flat(session: Session, parts: Iterable[Any], offsets: Any) -> Any:
    """Copies unnamed parts of one dtype into one flat array.

    Args:
        parts: The tensors, with any strides.
        offsets: Where each part begins and ends, in elements, as `plan_offsets` gives them.

    Returns:
        A 1-D array that ends with the last part, and has zeros in the gaps. It is a torch tensor if every part is one.

    Raises:
        restride.InputError: There are no parts, their dtypes differ, or the offsets overlap or do not fit the parts.

    Example:
        >>> import numpy as np, restride
        >>> restride.connect().pack_flat([np.array([1]), np.array([[2, 3]])], [0, 1, 2, 4])
        array([1, 0, 2, 3])
    """
    request = PackFlatRequest(offsets_elements=_offsets(offsets))
    arrays, wrapping = [], Wrapping.TORCH
    listed = arguments.items("parts", parts, "a list of tensors")
    limits.TENSORS.check(len(listed))
    for index, part in enumerate(listed):
        try:
            operand = operands.as_array(part)
            arrays.append(operands.describe(operand, request.parts.add(), session.transport.can_carry))
        except InputError as error:
            raise prefixed(f"part {index}", error) from None
        wrapping &= operand.wrapping
    # The offsets don't say which alignment they were planned for. A page serves any that a device asks for.
    response, [flat] = session.invoke(PACK_FLAT, request, arrays, alignment_bytes=_PAGE_BYTES)
    return operands.wrap_result(operands.typed(flat, response.flat), response.flat, wrapping)


def split_flat(session: Session, flat: Any, offsets: Any, shapes: Iterable[Sequence[int]]) -> list[Any]:
    """Undoes `pack_flat`: copies each part out of a flat array.

    Args:
        flat: A 1-D tensor that ends with the last part.
        offsets: Where each part begins and ends, in elements.
        shapes: The shape of each part.

    Returns:
        The parts, as new tensors: torch tensors for torch, and NumPy arrays for anything else.

    Raises:
        restride.InputError: The offsets overlap, or do not fit `flat` or the shapes.

    Example:
        >>> import numpy as np, restride
        >>> restride.connect().split_flat(np.array([1, 0, 2, 3]), [0, 1, 2, 4], [(1,), (1, 2)])
        [array([1]), array([[2, 3]])]
    """
    request = SplitFlatRequest(offsets_elements=_offsets(offsets), parts=_part_shapes(shapes))
    operand = operands.as_array(flat)
    array = operands.describe(operand, request.flat, session.transport.can_carry)
    response, buffers = session.invoke(SPLIT_FLAT, request, [array])
    return [
        operands.wrap_result(operands.typed(buffer, part), part, operand.wrapping & Wrapping.TORCH)
        for buffer, part in zip(buffers, response.parts, strict=True)
    ]


def _part_shapes(shapes: object) -> list[PartShape]:
    listed = arguments.items("shapes", shapes, "a list of shapes")
    limits.TENSORS.check(len(listed))
    return [PartShape(shape=arguments.shape(shape)) for shape in listed]


def _offsets(offsets: Any) -> list[int]:
    if isinstance(offsets, list | tuple):
        return [arguments.as_int("an offset", offset) for offset in offsets]
    array = operands.as_array(offsets).array
    if array.dtype.name not in ("int32", "int64") or array.ndim != 1 or not array.flags.c_contiguous:
        raise InputError(
            Reason.INVALID_OFFSETS,
            f"the offsets are {array.dtype.name}, with shape {array.shape} and strides {array.strides}. "
            "Expected one contiguous axis of int32 or int64.",
        )
    return list(array.tolist())
