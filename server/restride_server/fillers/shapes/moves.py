"""Shapes and small values through operators that rearrange, join or select elements."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from restride_server.fillers.domain.dead_ends import latest
from restride_server.fillers.domain.expressions import (
    UNKNOWN,
    Dim,
    Size,
    Strength,
    apply,
    at_most,
    ceiling,
    decide,
    equal,
    greatest,
    least,
    product,
    quotient,
    value_of,
)
from restride_server.fillers.domain.steps import MOST_TRACED, Step, Unknown, fixed, table

_FAR = 2**31 - 2
"""A slice's bound beyond this means the end of the axis."""


def _regroup(step: Step, dims: Sequence[Dim]) -> None:
    x, out = step[0], step.out
    out.shape = tuple(dims)
    if x.data is not None:
        out.data = x.data.reshape([fixed(dim) for dim in dims])


def identity(step: Step) -> None:
    x, out = step[0], step.out
    out.take_elements(x)
    out.shape, out.data = x.shape, x.data


def reshape(step: Step) -> None:
    x = step[0]
    step.out.take_elements(x)
    dims = step.counts(1, "shape")
    for axis, dim in enumerate(dims):
        if dim == 0 and not step.integer("allowzero"):
            dims[axis] = UNKNOWN if x.shape is None else x.shape[axis]
    count = UNKNOWN if x.shape is None else product(x.shape)
    if step.counted and value_of(count) == 0 and not step.integer("allowzero"):
        step.checked = False  # A zero in the shape would copy an axis.
    if -1 in dims:
        dims[dims.index(-1)] = quotient(count, product(dim for dim in dims if dim != -1))
    step.match(count, product(dims), "elements")
    _regroup(step, dims)


def flatten(step: Step) -> None:
    step.out.take_elements(step[0])
    dims, axis = step[0].dims, step.integer("axis", 1)
    _regroup(step, (product(dims[:axis]), product(dims[axis:])))


def squeeze(step: Step, attribute: str = "axes") -> None:
    step.out.take_elements(step[0])
    dims = step[0].dims
    axes = {step.position(axis, len(dims)) for axis in step.integers(1, attribute)}
    for axis in axes:
        step.match(dims[axis], 1, "elements on the axis to remove")
    if not axes:
        if UNKNOWN in dims:
            raise Unknown
        for axis, dim in enumerate(dims):
            choice = step.symbols.dead_ends.choose(f"{step.out.name}:{axis}", at_most(dim, 1))
            step.out.choices = latest(step.out.choices, choice)
        axes = {axis for axis, dim in enumerate(dims) if decide(at_most(dim, 1))}
    _regroup(step, [dim for axis, dim in enumerate(dims) if axis not in axes])


def unsqueeze(step: Step, attribute: str = "axes") -> None:
    step.out.take_elements(step[0])
    dims, axes = list(step[0].dims), step.integers(1, attribute)
    for axis in sorted(step.position(axis, len(dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    _regroup(step, dims)


def permutation(step: Step) -> list[int]:
    given = step.attribute("perm").ints or step.attribute("axes").ints
    return list(given or reversed(range(len(step[0].dims))))


def transpose(step: Step) -> None:
    x, out = step[0], step.out
    out.take_elements(x)
    step.ranked(0, len(permutation(step)))
    out.shape = tuple(x.dims[axis] for axis in permutation(step))
    if x.data is not None:
        out.data = x.data.transpose(permutation(step))


def _expand(step: Step) -> None:
    x, out = step[0], step.out
    out.take_elements(x)
    out.shape = step.broadcast(x.dims, step.counts(1))
    if x.data is not None and math.prod(map(fixed, out.shape)) <= MOST_TRACED:
        out.data = np.broadcast_to(x.data, out.sizes)


def _tile(step: Step) -> None:
    step.out.take_elements(step[0])
    repeats = step.counts(1)
    step.out.shape = tuple(dim * times for dim, times in zip(step.ranked(0, len(repeats)), repeats, strict=True))


def concat(step: Step, default_axis: int = 0) -> None:
    out = step.out
    out.plain = all(operand.plain for operand in step.inputs)
    # An empty vector joins a tensor of any rank.
    parts = [operand.dims for operand in step.inputs if operand.dims != (0,)] or [(0,)]
    step.expect_rank(all(len(part) == len(parts[0]) for part in parts))
    axis = step.position(step.integer("axis", default_axis), len(parts[0]))
    dims = list(parts[0])
    for part in parts[1:]:
        for position, dim in enumerate(part):
            if position == axis:
                dims[axis] += dim
                continue
            step.match(dim, dims[position], f"elements on axis {position}")
            if dims[position] is UNKNOWN or not isinstance(dim, Size):
                dims[position] = dim
    out.shape = tuple(dims)
    if axis == len(dims) - 1 and all(operand.dims[-1] == 1 for operand in step.inputs):
        out.tops = tuple(operand.top for operand in step.inputs)
    if len(dims) == 1 and fixed(dims[0]) <= MOST_TRACED and any(operand.data is not None for operand in step.inputs):
        out.hold(np.array([value for slot in range(len(step.inputs)) for value in step.values(slot)], object))


def split(step: Step, default_axis: int = 0) -> None:
    x, axis, parts = step[0], step.axis(default_axis), len(step.outputs)
    sizes = step.values(1, "split")
    if not sizes:
        share = ceiling(x.dims[axis], parts)
        sizes = [share] * (parts - 1) + [x.dims[axis] - share * (parts - 1) if step.integer("num_outputs") else share]
    step.match(x.dims[axis], sum(sizes), "elements to split")
    start: Dim = 0
    for output, size in zip(step.outputs, sizes, strict=True):
        output.shape = (*x.dims[:axis], size, *x.dims[axis + 1 :])
        output.integer, output.plain, output.uniform = x.integer, x.plain, x.uniform
        if x.data is not None:
            output.hold(x.data.take(range(fixed(start), min(fixed(start + size), x.data.shape[axis])), axis))
        start += size


def slices(step: Step) -> Iterator[tuple[int, Dim, Dim, int]]:
    """The axis, start, end and stride of each cut of a Slice."""
    # Bounds that a loop picks from a list come in an unknown number. That is one for each axis, or else one.
    unknown = [UNKNOWN] * (len(step.values(3)) or 1)
    starts, ends = (
        unknown if step[slot].shape == (UNKNOWN,) else step.values(slot, name)
        for slot, name in ((1, "starts"), (2, "ends"))
    )
    axes = [step.position(axis, len(step[0].dims)) for axis in step.integers(3, "axes") or range(len(starts))]
    return zip(axes, starts, ends, step.integers(4) or [1] * len(axes), strict=True)


def _position(bound: Dim, size: Dim, lowest: int) -> Dim:
    """A slice's bound, counted from the front and clamped to the axis."""
    if not isinstance(bound, Size) and (bound == 0 or abs(bound) > _FAR):
        return 0 if bound == 0 else size + lowest if bound > 0 else lowest
    if decide(at_most(bound, -1)):
        return greatest(size + bound, lowest)
    # An axis is taken to have a first element, so that a cut of just that broadcasts.
    return 1 if bound == 1 and not lowest and size != 0 else least(bound, size + lowest)


def _slice(step: Step) -> None:
    x, out = step[0], step.out
    out.plain, out.uniform, out.alike = x.plain, x.uniform, x.alike
    dims = list(x.dims)
    out.shape = (UNKNOWN,) * len(dims)
    cuts = list(slices(step))
    for axis, start, end, stride in cuts:
        if (offsets := step[1].origin) is not None and offsets.shape and offsets.shape[-1] != 1:
            step.symbols.suggest(dims[axis], "items")
            step.fit(2 * offsets.shape[-1], dims[axis], "items for its bags", Strength.PREFERRED)
        if not x.ramp and stride == 1 and value_of(end) > _FAR:
            out.top = x.top
        lowest = 0 if stride > 0 else -1
        first, last = _position(start, dims[axis], lowest), _position(end, dims[axis], lowest)
        length = ceiling(last - first if stride > 0 else first - last, abs(stride))
        if x.ramp and stride == 1 and dims[axis] == product(x.dims):
            out.ramp, out.top = True, x.top - dims[axis] + last
        if isinstance(end, Size) and not isinstance(dims[axis], Size) and stride > 0:
            step.fit(end, dims[axis], "positions", Strength.PREFERRED)
        dims[axis] = length if first == 0 and stride > 0 else greatest(length, 0)
    out.shape = tuple(dims)
    if x.data is not None:
        index = [slice(None)] * len(dims)
        for axis, start, end, stride in cuts:
            index[axis] = slice(fixed(start), fixed(end), stride)
        out.hold(x.data[tuple(index)])


def _look_up(step: Step, rows: Dim, top: Dim) -> None:
    """For an axis of input 0 that input 1 indexes, with values up to `top`."""
    if top is not UNKNOWN or not step[1].fed:  # Filled indices are made to fit.
        step.fit(top + 1, rows, "positions")
    if step[0].fed and step[0].top == 1 and isinstance(top, Size):
        step.match(top + 1, rows, "positions in its mask", Strength.PREFERRED)
    if step[1].source is not None:
        step.symbols.suggest(rows, "sequence")


def _look_up_coordinates(step: Step, axes: Sequence[Dim]) -> None:
    tops = step[1].tops or [step[1].top if len(axes) == 1 else UNKNOWN] * len(axes)
    for rows, top in zip(axes, tops, strict=True):
        _look_up(step, rows, top)


def gather(step: Step, attribute: str = "axis") -> None:
    x, indices, out = step[0], step[1], step.out
    axis = step.position(step.integer(attribute), len(x.dims))
    _look_up(step, x.dims[axis], indices.top)
    if indices.source is not None and len(indices.shape or ()) > 1:
        step.symbols.settle(indices.dims[-1])
    out.uniform = x.uniform
    if not indices.fed:
        out.plain, out.alike = x.plain, x.alike
    out.shape = (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :])
    if x.data is not None and indices.data is not None and out.count <= MOST_TRACED:
        chosen = np.array(step.integers(1), np.int64).reshape(indices.data.shape)
        out.hold(np.asarray(x.data.take(chosen, axis), x.data.dtype))


def _gather_block_quantized(step: Step) -> None:
    gather(step, "gather_axis")
    # Bytes may hold two values each.
    step.out.shape, step.out.data, step.out.integer = (*step.out.dims[:-1], UNKNOWN), None, False


def _gather_elements(step: Step) -> None:
    step.out.shape = step[1].shape
    _fit_indices(step)


def _fit_indices(step: Step) -> None:
    for axis, (dim, size) in enumerate(zip(step[1].dims, step[0].dims, strict=True)):
        if axis != step.axis():
            step.fit(dim, size, f"elements on axis {axis}")
        else:
            _look_up(step, size, step[1].top)


def _scatter_elements(step: Step) -> None:
    step.out.shape = step[0].shape
    _fit_indices(step)
    for dim, size in zip(step[2].dims, step[1].dims, strict=True):
        step.match(dim, size, "updates")


def _gather_nd(step: Step) -> None:
    *outer, depth = step[1].dims
    batch = step.integer("batch_dims")
    for dim, size in zip(outer[:batch], step[0].dims, strict=False):
        step.match(dim, size, "rows of indices")
    step.out.shape, step.out.uniform = (*outer, *step[0].dims[batch + fixed(depth) :]), step[0].uniform
    _look_up_coordinates(step, step[0].dims[batch : batch + fixed(depth)])


def _scatter_nd(step: Step) -> None:
    step.out.shape = step[0].shape
    *outer, depth = step[1].dims
    _look_up_coordinates(step, step[0].dims[: fixed(depth)])
    for dim, size in zip(step[2].dims, (*outer, *step[0].dims[fixed(depth) :]), strict=True):
        step.match(dim, size, "updates")


def _pad(step: Step) -> None:
    dims = list(step[0].dims)
    step.out.shape = (UNKNOWN,) * len(dims)
    axes = [step.position(axis, len(dims)) for axis in step.integers(3)] or range(len(dims))
    pads = step.counts(1, "pads", "padding") or step.attribute("paddings").ints
    step.expect_rank(len(pads) == 2 * len(axes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if step.text("mode") == "reflect":
            step.fit(greatest(before, after) + 1, dims[axis], "elements to reflect")
        dims[axis] += before + after
    step.out.shape = tuple(dims)


def _keep_batch_and_channels(step: Step, sizes: Mapping[int, Dim]) -> None:
    """ONNX Runtime interpolates an image or a volume along its spatial axes only."""
    dims, mode = step[0].dims, step.text("mode")
    for axis in range(2 if len(dims) > 2 else 0):
        step.symbols.suggest_value(sizes[axis], value_of(dims[axis]))
    if len(dims) > 3 and mode not in ("", "nearest"):
        step.match(sizes[0], dims[0], "examples")
        keeps_channels = equal(sizes[1], dims[1])
        if len(dims) == 4 and mode == "linear":
            keeps_channels = greatest(keeps_channels, equal(sizes[3], dims[3]))
        step.require(keeps_channels, "must keep its {} channels", dims[1])


def _resize(step: Step) -> None:
    dims = list(step[0].dims)
    step.out.shape = (UNKNOWN,) * len(dims)
    axes = [step.position(axis, len(dims)) for axis in step.attribute("axes").ints] or range(len(dims))
    if sizes := step.counts(3, role="image" if len(dims) <= 4 else "map"):
        step.expect_rank(len(sizes) == len(axes))
        if step.counted:
            _keep_batch_and_channels(step, dict(enumerate(dims)) | dict(zip(axes, sizes, strict=True)))
        if step.text("keep_aspect_ratio_policy") not in ("", "stretch"):
            raise Unknown
    else:
        scales = step.values(2 if len(step.inputs) > 2 else 1) or step.attribute("scales").floats
        step.expect_rank(len(scales) == len(axes))
        sizes = [
            dims[axis] * scale
            if isinstance(scale, float) and scale.is_integer()
            else apply("floor", dims[axis] * scale)
            for axis, scale in zip(axes, scales, strict=True)
        ]
    for axis, size in zip(axes, sizes, strict=True):
        dims[axis] = size
    step.out.shape = tuple(dims)


def _depth_to_space(step: Step) -> None:
    (batch, channels, height, width), block = step.ranked(0, 4), step.integer("blocksize")
    step.out.shape = (batch, quotient(channels, block * block), height * block, width * block)


def _space_to_depth(step: Step) -> None:
    (batch, channels, height, width), block = step.ranked(0, 4), step.integer("blocksize")
    step.out.shape = (batch, channels * block * block, quotient(height, block), quotient(width, block))
    step.match(product(step[0].dims), product(step.out.dims), "elements")


def _split_to_sequence(step: Step) -> None:
    x, axis = step[0], step.axis()
    sizes = step.values(1)
    if not sizes and not step.integer("keepdims", 1):
        step.out.item_shape = (*x.dims[:axis], *x.dims[axis + 1 :])
    else:
        alike = not sizes or sizes == [1] or (step[1].dims != () and len(set(sizes)) == 1)
        step.out.item_shape = (*x.dims[:axis], (sizes or [1])[0] if alike else UNKNOWN, *x.dims[axis + 1 :])


def _sequence_at(step: Step) -> None:
    step.out.shape = step[0].item_shape


RULES = table(
    {
        "Identity": identity,
        "Reshape": reshape,
        "Flatten": flatten,
        "Squeeze": squeeze,
        "Unsqueeze": unsqueeze,
        "Transpose": transpose,
        "Expand": _expand,
        "Tile": _tile,
        "Concat": concat,
        "Split": split,
        "Slice": _slice,
        "Gather": gather,
        "GatherBlockQuantized": _gather_block_quantized,
        "GatherElements": _gather_elements,
        "GatherND": _gather_nd,
        "Scatter ScatterElements": _scatter_elements,
        "ScatterND": _scatter_nd,
        "SplitToSequence": _split_to_sequence,
        "SequenceAt": _sequence_at,
        "Pad": _pad,
        "Resize Upsample": _resize,
        "DepthToSpace": _depth_to_space,
        "SpaceToDepth": _space_to_depth,
    }
)
