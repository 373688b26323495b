"""Checks a tensor's labels and a layout change of it, and makes the two ends of that change in a tensor map."""

import math

import numpy as np

from restride.errors import InputError, sanitize
from restride.mapping.boxes import run
from restride.mapping.layouts import Padding, block_padding, digits_of, moves, reversed_run
from restride.mapping.tensor_map import Input, Output, Part, whole
from restride.reasons import Reason
from restride.tensors import dtypes, layout
from restride.tensors import quantization as quantized
from restride.tensors.device import checked, from_message
from restride.tensors.layout import Layout
from restride.tensors.layout_change import check_rank, letters_in, logical_sizes, resolve, shape_of
from restride.tensors.spec import TensorSpec, packed_data, spec_of
from restride.v1.recipe_pb2 import Transform
from restride.v1.tensor_pb2 import Quantization, Tensor


class ChangePlanner:
    """Plans each distinct change of a model once, so that layers that are alike share their boxes."""

    def __init__(self) -> None:
        self._planned: dict[tuple[bytes, bytes | None], tuple[Input, Output]] = {}

    def plan(
        self, index: int, tensor: Tensor, transform: Transform | None, name: str = "", role: str = "", reason: str = ""
    ) -> tuple[Input, Output]:
        """As `plan_change`, for the input with this index. The output gets the name, the role and the reason."""
        key = tensor.SerializeToString(), None if transform is None else transform.SerializeToString()
        source, result = self._planned.get(key) or self._planned.setdefault(key, plan_change(tensor, transform))
        data, *padding = result.parts
        parts = (Part(index, data.boxes), *padding)
        return source, Output(name, result.spec, parts, result.change, result.quantization, result.layout, role, reason)


def plan_change(tensor: Tensor, transform: Transform | None, *, even_if_equal: bool = False) -> tuple[Input, Output]:
    """Input 0 of a map and its output, both unnamed. Checks all that describes the tensor, but not where it lies.

    Equal layouts copy the whole tensor, padding included, unless they are to count as a change `even_if_equal`.
    """
    before = spec_of(tensor)
    labelled = layout.parse(tensor.layout) if tensor.layout else None
    quantization = tensor.quantization if tensor.HasField("quantization") else None
    if tensor.HasField("device"):
        checked(from_message(tensor.device))
    if labelled:
        check_rank(labelled, before.shape)
    elif tensor.sizes and transform is None:
        raise InputError(Reason.UNKNOWN_AXIS, "the tensor has sizes, but no layout that they could belong to.")
    if transform is not None:
        source, target = layout.parse(transform.source_layout), layout.parse(transform.target_layout)
        if labelled and labelled != source and set(labelled.letters) == set(source.letters):
            raise InputError(
                Reason.LAYOUT_MISMATCH,
                f"it is labelled {sanitize(tensor.layout)}, but the change starts from {source.text}.",
            )
        if source != target or transform.flip or even_if_equal:
            return _changed(tensor, before, source, target, transform, labelled)
        check_rank(source, before.shape)
    if quantization and labelled:
        letters = quantized.axis_letters(quantization, labelled)
        sizes = _with_vector_length(dict(tensor.sizes), quantization, letters, labelled, before)
        quantized.check_along(quantization, before.dtype, letters, logical_sizes(labelled, before.shape, sizes))
    elif quantization:
        quantized.check_without_layout(quantization, before.dtype, before.shape)
    elif labelled and tensor.sizes:
        logical_sizes(labelled, before.shape, tensor.sizes)
    return Input("", before, labels=tensor), Output("", before, whole(0, before), None, quantization, tensor.layout)


def _changed(
    tensor: Tensor, before: TensorSpec, source: Layout, target: Layout, transform: Transform, labelled: Layout | None
) -> tuple[Input, Output]:
    if before.packed_bits or before.dtype is dtypes.FLOAT4_PAIR:
        raise packed_data("change its layout")
    sizes: dict[str, int] = {}
    added = set(target.letters) - set(source.letters)
    for given in (tensor.sizes if labelled in (None, source) else {}, transform.sizes):
        stated = {letter: size for letter, size in given.items() if size != 1 or letter.upper() not in added}
        sizes.update(zip(letters_in(source, stated, "sizes"), stated.values(), strict=True))
    quantization = tensor.quantization if tensor.HasField("quantization") else None
    if quantization:
        letters = quantized.axis_letters(quantization, source, labelled)
        sizes = _with_vector_length(sizes, quantization, letters, source, before)
    change = resolve(source, target, before.shape, sizes, transform.flip)
    zero = bytes(before.dtype.width_bytes)
    source_padding = padding = Padding(zero)
    if quantization:
        quantized.check_along(quantization, before.dtype, letters, change.sizes)
        source_padding = _zero_points(quantization, letters, before)
        quantization = quantized.carried(quantization, letters, change)
        padding = _zero_points(quantization, quantization.axis, before)
    after = before.reshaped(shape_of(target, change.sizes))
    indices = {
        letter: reversed_run(size) if letter in change.flip else run(0, 0, size)
        for letter, size in change.sizes.items()
    }
    data = Part(0, moves(digits_of(source, change.sizes), digits_of(target, change.sizes), indices))
    return (
        Input("", before, block_padding(source, change.sizes, source_padding, zero), None, tensor, source.text),
        Output(
            "", after, (data, *block_padding(target, change.sizes, padding, zero)), change, quantization, target.text
        ),
    )


def _zero_points(quantization: Quantization, letters: str, spec: TensorSpec) -> Padding:
    if not any(quantization.zero_point):
        return Padding(bytes(spec.dtype.width_bytes))
    return Padding(np.array(quantization.zero_point[:]).astype(spec.dtype.numpy).tobytes(), letters)


def _with_vector_length(
    sizes: dict[str, int], quantization: Quantization, letters: str, source: Layout, what: TensorSpec
) -> dict[str, int]:
    """The vectors have the logical length of their axis, so they tell where its padding begins."""
    length = quantized.stated_length(quantization)
    if len(letters) != 1 or length < 2 or letters in map(str.upper, sizes) or not source.blocks(letters):
        return sizes
    check_rank(source, what.shape)
    padded = math.prod(size for axis, size in zip(source.axes, what.shape, strict=True) if letters in axis.letters)
    return {**sizes, letters: length} if length <= padded else sizes
