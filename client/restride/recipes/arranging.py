"""Carries out steps on tensors: checks their labels, selects their indices, and gives the results' boxes.

Rules, presets, `convert_layout` and the upgrade of old manifests all come here, so they share their checks.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from restride import limits
from restride.errors import InputError, error_context, prefixed, sanitize
from restride.mapping.layouts import Padding, block_padding
from restride.mapping.tensor_map import Output, Part, bounded, too_many_pieces, whole
from restride.reasons import Reason
from restride.recipes.selections import Selection, parts_of
from restride.recipes.steps import Member, Steps, check_total, check_unit_letters, select
from restride.tensors import layout
from restride.tensors import quantization as quantized
from restride.tensors.device import checked, from_message
from restride.tensors.layout import Axis, Layout, LayoutChange, check_rank, letters_in, logical_sizes, shape_of
from restride.tensors.spec import Shape, TensorSpec, packed_data, quantization_in, spec_of
from restride.v1.tensor_pb2 import NamedTensor, Quantization, Tensor
from restride.values.arithmetic import Arithmetic

# No layout can spell these letters. They stand for a first axis, and for all the axes that no layout names.
_FIRST, _REST = Axis("#"), Axis("_")


class Explanation(NamedTuple):
    """What is known of an output besides its boxes."""

    layout: str = ""
    sizes: Mapping[str, int] = {}
    """Of the letters of `layout`, where its shape does not show them."""
    quantization: Quantization | None = None
    change: LayoutChange | None = None
    """Set if its axes are not in the order of its sources'."""
    steps: str = ""
    """What was done, in words, if that is more than a change of layout."""
    role: str = ""
    groups: int = 0
    reason: str = ""
    arithmetic: Arithmetic | None = None
    format: str = ""
    """The quantized format whose codes it holds."""
    quantize: str = ""
    """The format that it is to be encoded in."""
    left_alone: str = ""
    """Why a model-wide `quantize` did not take it."""
    whole_shape: tuple[int, ...] = ()
    """Set if it is cropped."""


class Arrangement(NamedTuple):
    """What steps make of some tensors. It counts them from 0 and names nothing, so alike layers share it."""

    outputs: Sequence[Output]
    explanations: Sequence[Explanation]
    padding: Sequence[tuple[Part, ...]]
    """Of each source."""
    selections: Sequence[Selection] = ()
    """Of each output, if indices move along the letters of a layout."""


class _Source(NamedTuple):
    name: str
    tensor: Tensor
    spec: TensorSpec
    label: Layout | None
    quantization: Quantization | None


def arrange(steps: Steps, members: Sequence[Sequence[NamedTensor]], *, rewrites_padding: bool = False) -> Arrangement:
    """`members` has a stack of tensors for each part of a join. Where they lie is not looked at.

    Equal layouts copy the whole tensor, padding included, unless `rewrites_padding`.
    """
    sources = [_checked(named, steps.source) for stack in members for named in stack]
    if steps.moves_indices:
        return _moved(steps, sources, len(members[0]))
    with error_context(sources[0].name):
        if steps.source != steps.target or steps.flip or rewrites_padding:
            return _relaid(steps, sources[0])
        return _unchanged(steps, sources[0])


def stated_sizes(tensor: Tensor, steps: Steps) -> dict[str, int]:
    """What the tensor's labels and the steps say of the letters that it is read in."""
    source, target = _layouts(steps)
    own = {}
    if not tensor.layout or layout.parse(tensor.layout) == source:
        added = set(target.letters) - set(source.letters)
        own = {letter: size for letter, size in tensor.sizes.items() if size != 1 or letter.upper() not in added}
    stated = {
        letter: size for letter, size in steps.sizes.items() if letter in source.letters and letter != steps.stack
    }
    return dict(zip(letters_in(source, own, "sizes"), own.values(), strict=True)) | stated


def _checked(named: NamedTensor, read_as: Layout | None) -> _Source:
    tensor = named.tensor
    with error_context(named.name):
        spec, label = spec_of(tensor), layout.parse(tensor.layout) if tensor.layout else None
        if tensor.HasField("device"):
            checked(from_message(tensor.device))
        if label:
            check_rank(label, spec.shape)
        elif tensor.sizes and read_as is None:
            raise InputError(Reason.UNKNOWN_AXIS, "the tensor has sizes, but no layout that they could belong to.")
        if label and read_as and read_as.reorders(label):
            raise InputError(
                Reason.LAYOUT_MISMATCH,
                f"its layout is {sanitize(tensor.layout)}, but the change starts from {read_as.text}. If it was "
                "converted already, convert its original, or go back with restore or reverse.",
            )
    return _Source(named.name, tensor, spec, label, quantization_in(tensor))


def _unchanged(steps: Steps, source: _Source) -> Arrangement:
    _, tensor, spec, label, quantization = source
    stated = dict(tensor.sizes)
    if steps.source:
        check_rank(steps.source, spec.shape)
        if steps.sizes:
            logical_sizes(steps.source, spec.shape, read := stated_sizes(tensor, steps))
            stated = read if label in (None, steps.source) else stated
    if quantization and label:
        letters = quantized.axis_letters(quantization, label)
        stated = _with_vector_length(stated, quantization, letters, label, spec)
        quantized.check_along(quantization, spec.dtype, letters, logical_sizes(label, spec.shape, stated))
    elif quantization:
        quantized.check_without_layout(quantization, spec.dtype, spec.shape)
    explanation = Explanation(quantization=quantization)
    if known := label or steps.source:
        sizes = logical_sizes(known, spec.shape, stated) if stated or not known.has_merged_axes else {}
        explanation = Explanation(tensor.layout or known.text, {} if known.is_plain else sizes, quantization)
    return Arrangement([Output("", spec, whole(0, spec))], [explanation], [()])


def _relaid(steps: Steps, source: _Source) -> Arrangement:
    """A change of layout alone can carry scales and zero points that run along an axis."""
    _, tensor, spec, label, quantization = source
    before, after = _layouts(steps)
    _check_has_strides(spec)
    stated = stated_sizes(tensor, steps)
    if quantization:
        letters = quantized.axis_letters(quantization, before, label)
        stated = _with_vector_length(stated, quantization, letters, before, spec)
    sizes = logical_sizes(before, spec.shape, stated)
    [selection] = select(steps, [[Member(0, "", sizes)]])
    check_unit_letters(steps, selection)
    change = _change(steps, selection)
    source_padding = padding = _padding(None, spec)
    if quantization:
        quantized.check_along(quantization, spec.dtype, letters, sizes)
        source_padding = _padding(quantization, spec, letters)
        quantization = quantized.carried(quantization, letters, change)
        padding = _padding(quantization, spec, quantization.axis)
    return Arrangement(
        [_output(steps, selection, spec, padding)],
        [Explanation(after.text, _hidden_sizes(after, selection), quantization, change)],
        [block_padding(before, sizes, source_padding, bytes(spec.dtype.width_bytes))],
    )


def _moved(steps: Steps, sources: Sequence[_Source], stack_length: int) -> Arrangement:
    first, quantization = sources[0], _common_quantization(sources)
    lettered, rest = _on_first_axis(steps, sources) if steps.on_first_axis else (steps, None)
    before, after = _layouts(lettered)
    members = [Member(at, source.name, _sizes(lettered, source, rest)) for at, source in enumerate(sources)]
    selections, spare_boxes = list[Selection](), 0
    for selection in select(lettered, [members[at : at + stack_length] for at in range(0, len(members), stack_length)]):
        selections.append(selection)
        if (spare_boxes := spare_boxes + max(selection.spare_boxes, 0)) > limits.MAP_PIECES.most:
            raise prefixed(first.name, too_many_pieces(len(selections), limits.MAP_PIECES.most))
    padding = _padding(quantization, first.spec)

    def output(selection: Selection) -> Output:
        check_unit_letters(lettered, selection)
        made = _output(lettered, selection, first.spec, padding)
        return made if rest is None else made._replace(spec=made.spec.reshaped((*made.spec.shape[:-1], *rest)))

    counter = lettered.stack or lettered.unstack
    is_relaid = bool(steps.flip) or (before != after and before.without(counter) != after.without(counter))
    is_idle = len(selections) == len(sources) == 1 and not counter and _moves_no_index(steps, selections[0])
    relayout = [f"{steps.source.text} to {steps.target.text}"] if steps.source and steps.target else []
    words = "" if is_idle else ", ".join([*(relayout if steps.source != steps.target else ()), *steps.describe()])

    def explanation(selection: Selection) -> Explanation:
        change = _change(steps, selection) if is_relaid else None
        if steps.on_first_axis:
            return Explanation("", {}, quantization, change, words)
        return Explanation(after.text, _hidden_sizes(after, selection), quantization, change, words)

    with error_context(first.name):
        outputs = list(bounded(map(output, selections), len(selections)))
    zero = bytes(first.spec.dtype.width_bytes)
    return Arrangement(
        outputs,
        list(map(explanation, selections)),
        [block_padding(before, member.sizes, padding, zero) for member in members],
        () if steps.on_first_axis or is_idle else selections,
    )


def _on_first_axis(steps: Steps, sources: Sequence[_Source]) -> tuple[Steps, Shape | None]:
    """The same steps with a letter for the first axis. If they have no layouts, also the shape that `_REST` has."""
    shape = sources[0].spec.shape
    if steps.unstack:
        with error_context(sources[0].name):
            if not shape:
                raise InputError(Reason.RANK_MISMATCH, "it is a scalar, so it has no first axis to unstack.")
            check_total(steps, steps.unstack, shape[0])
        return Steps(layout.of_axes([_FIRST, _REST]), layout.of_axes([_REST]), unstack=_FIRST.letters), shape[1:]
    for source in sources:
        if source.spec.shape != shape:
            raise unlike(source.name, source.spec.shape, sources[0].name, shape)
    before, after = steps.source or layout.of_axes([_REST]), steps.target or layout.of_axes([_REST])
    lettered = Steps(before, layout.of_axes([_FIRST, *after.axes]), steps.sizes, steps.flip, stack=_FIRST.letters)
    return lettered, None if steps.source else shape


def unlike(name: str, found: object, first_name: str, expected: object) -> InputError:
    return InputError(
        Reason.SHAPE_MISMATCH,
        f"{sanitize(name)} gives {found}, but {sanitize(first_name)} gives {expected}. Tensors that are stacked must "
        "be alike.",
    )


def _sizes(steps: Steps, source: _Source, rest: Shape | None) -> dict[str, int]:
    """Of each letter that the source is read in."""
    before, _ = _layouts(steps)
    with error_context(source.name):
        if rest is not None:
            first = {_FIRST.letters: source.spec.shape[0]} if steps.unstack else {}
            return {**first, _REST.letters: math.prod(rest)}
        _check_has_strides(source.spec)
        return logical_sizes(before, source.spec.shape, stated_sizes(source.tensor, steps))


def _layouts(steps: Steps) -> tuple[Layout, Layout]:
    assert steps.source is not None
    assert steps.target is not None
    return steps.source, steps.target


def _output(steps: Steps, selection: Selection, spec: TensorSpec, padding: Padding) -> Output:
    before, after = _layouts(steps)
    shape = shape_of(after, {letter: selection.size(letter) for letter in after.letters})
    parts = parts_of(selection, before, after, padding, bytes(spec.dtype.width_bytes))
    return Output("", spec.reshaped(shape), tuple(parts))


def _change(steps: Steps, selection: Selection) -> LayoutChange:
    before, after = _layouts(steps)
    sizes = {letter: selection.size(letter) for letter in before.letters + after.letters}
    return LayoutChange(before, after, sizes, steps.flip)


def _hidden_sizes(target: Layout, selection: Selection) -> dict[str, int]:
    return {} if target.is_plain else {letter: selection.size(letter) for letter in target.letters}


def _moves_no_index(steps: Steps, selection: Selection) -> bool:
    """As when a tensor already has the size that `resize` gives."""
    return len(selection.shares) == 1 and all(
        list(selection.shares[0].indices[letter]) == [range(size)[:: -1 if letter in steps.flip else 1]]
        for letter, size in selection.shares[0].source_sizes.items()
    )


def _check_has_strides(spec: TensorSpec) -> None:
    if spec.dtype.holds_several:
        raise packed_data("change its layout")


def _padding(quantization: Quantization | None, spec: TensorSpec, letters: str = "") -> Padding:
    """Padding stands for zero, so in a quantized tensor it holds the zero point."""
    if quantization is None or not any(quantization.zero_point):
        return Padding(bytes(spec.dtype.width_bytes))
    return Padding(np.array(quantization.zero_point[:]).astype(spec.dtype.numpy).tobytes(), letters)


def _with_vector_length(
    sizes: dict[str, int], quantization: Quantization, letters: str, source: Layout, spec: TensorSpec
) -> dict[str, int]:
    """The vectors have the logical length of their axis, so they tell where its padding begins."""
    length = quantized.stated_length(quantization)
    if len(letters) != 1 or length < 2 or letters in map(str.upper, sizes) or not source.blocks(letters):
        return sizes
    check_rank(source, spec.shape)
    padded = math.prod(size for axis, size in zip(source.axes, spec.shape, strict=True) if letters in axis.letters)
    return {**sizes, letters: length} if length <= padded else sizes


def _common_quantization(sources: Sequence[_Source]) -> Quantization | None:
    """Checks that tensors can be cut apart or put together, and gives the quantization that they share."""
    first = sources[0]
    for name, _, spec, _, own in sources:
        with error_context(name):
            spec.check_unpacked("be cut or joined")
        if spec.dtype is not first.spec.dtype:
            raise InputError(
                Reason.DTYPE_MISMATCH,
                f"{sanitize(name)} is {spec.dtype.name}, but {sanitize(first.name)} is {first.spec.dtype.name}. "
                "Tensors that are joined or stacked must share a dtype.",
            )
        if own != first.quantization or (own and (own.axis or own.HasField("axis_index"))):
            raise InputError(
                Reason.INVALID_QUANTIZATION,
                f"{sanitize(name)} carries scales of its own, which cannot be cut or joined with it. Pass its "
                "integers and its scales as separate tensors, with a rule for each.",
            )
    if first.quantization:
        with error_context(first.name):
            quantized.check_without_layout(first.quantization, first.spec.dtype, first.spec.shape)
    return first.quantization
