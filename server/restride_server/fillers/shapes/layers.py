"""Shapes through the layers of a network, and the sizes that their weights impose."""

from collections.abc import Sequence
from functools import partial

from restride_server.fillers.domain.expressions import (
    UNKNOWN,
    Dim,
    Strength,
    ceiling,
    least,
    product,
    quotient,
    value_of,
)
from restride_server.fillers.domain.steps import AbstractValue, Step, Unknown, table

_MOST_COLOURS = 3


def _channels_first(step: Step, abstract: AbstractValue) -> tuple[Dim, ...]:
    dims = abstract.dims
    step.expect_rank(len(dims) >= 2)
    return (dims[0], dims[-1], *dims[1:-1]) if channels_last(step) else dims


def channels_last(step: Step) -> bool:
    return step.text("order") == "NHWC" or bool(step.integer("channels_last"))


def _set_image(step: Step, batch: Dim, channels: Dim, spatial: Sequence[Dim]) -> None:
    step.out.shape = (batch, *spatial, channels) if channels_last(step) else (batch, channels, *spatial)


def _per_axis(step: Step, name: str, rank: int, default: int) -> list[int]:
    """An attribute of a window, in ONNX's spelling or any of Caffe2's."""
    listed = step.attribute(f"{name}s").ints or step.attribute(f"{name}_shape").ints
    suffixes = ["_t", "_l", "_b", "_r"] if name == "pad" else ["_h", "_w"]
    common = step.integer(name, default)
    if listed or rank != len(suffixes):
        return list(listed) or [common] * rank
    return [step.integer(name + suffix, common) for suffix in suffixes]


def _slide(step: Step, spatial: Sequence[Dim], kernel: Sequence[Dim]) -> list[Dim]:
    rank = len(spatial)
    strides, dilations = _per_axis(step, "stride", rank, 1), _per_axis(step, "dilation", rank, 1)
    pads = _per_axis(step, "pad", 2 * rank, 0)
    if step.integer("legacy_pad"):
        return [UNKNOWN] * rank
    if step.text("auto_pad").startswith("SAME"):
        return [ceiling(size, stride) for size, stride in zip(spatial, strides, strict=True)]
    result = []
    for axis, size in enumerate(spatial):
        window, padding = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis] + pads[rank + axis]
        ceil_mode = step.integer("ceil_mode")
        step.fit(window - padding - ceil_mode * (strides[axis] - 1), size, "elements under its window")
        windows = quotient(size + (padding - window + strides[axis] + ceil_mode * (strides[axis] - 1)), strides[axis])
        # Rounding up adds no window that would start in the padding at the end.
        result.append(least(windows, ceiling(size + pads[axis], strides[axis])) if ceil_mode else windows)
    return result


def _spatial_role(rank: int, channels: float) -> str:
    if rank == 1:
        return "samples" if channels == 1 else "frames"
    return "image" if rank == 2 and channels <= _MOST_COLOURS else "map"


def convolution(step: Step, weight_slot: int = 1) -> None:
    # Caffe2's order covers the weight too. ONNX Runtime's channels_last covers only the image.
    weight = step[weight_slot]
    filters, per_group, *kernel = _channels_first(step, weight) if step.text("order") else weight.dims
    _set_image(step, UNKNOWN, filters, [UNKNOWN] * len(kernel))
    step.ranked(0, len(weight.dims))
    batch, channels, *spatial = _channels_first(step, step[0])
    step.match(channels, per_group * step.integer("group", 1), "channels")
    for dim in spatial:
        step.symbols.suggest(dim, _spatial_role(len(spatial), value_of(per_group) * step.integer("group", 1)))
    _set_image(step, batch, filters, _slide(step, spatial, kernel))


def _transposed_convolution(step: Step) -> None:
    inputs, per_group, *kernel = step[1].dims
    batch, channels, *spatial = step.ranked(0, len(step[1].dims))
    step.match(channels, inputs, "channels")
    rank = len(spatial)
    strides, dilations = _per_axis(step, "stride", rank, 1), _per_axis(step, "dilation", rank, 1)
    pads, extra = _per_axis(step, "pad", 2 * rank, 0), step.attribute("output_padding").ints or [0] * rank
    sizes: Sequence[Dim] = step.attribute("output_shape").ints or [
        size * strides[axis]
        if step.text("auto_pad").startswith("SAME")
        else size * strides[axis]
        + ((kernel[axis] - 1) * dilations[axis] + 1 + extra[axis] - strides[axis] - pads[axis] - pads[rank + axis])
        for axis, size in enumerate(spatial)
    ]
    step.out.shape = (batch, per_group * step.integer("group", 1), *sizes[-rank:])


def pool(step: Step) -> None:
    batch, channels, *spatial = _channels_first(step, step[0])
    if "Global" in step.node.op_type or step.integer("global_pooling"):
        _set_image(step, batch, channels, [1] * len(spatial))
    else:
        kernel = _per_axis(step, "kernel", len(spatial), 1)
        step.expect_rank(len(kernel) == len(spatial))
        _set_image(step, batch, channels, _slide(step, spatial, kernel))


def _product_shape(step: Step, a: Sequence[Dim], b: Sequence[Dim]) -> None:
    step.expect_rank(bool(a and b))
    step.match(a[-1], b[-2] if len(b) > 1 else b[0], "columns")
    step.out.shape = (*step.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def transposes(step: Step, operand: str) -> bool:
    return bool(step.integer(f"trans{operand.upper()}") or step.integer(f"trans_{operand}"))


def matrix_product(step: Step, weight_slot: int = 1) -> None:
    if step.integer("transBatchA") or step.integer("transBatchB"):
        raise Unknown
    if "Gemm" in step.node.op_type:
        step.ranked(0, 2)
    a, b = (
        (*dims[:-2], dims[-1], dims[-2]) if transposes(step, operand) else dims
        for operand, dims in (("a", step[0].dims), ("b", step[weight_slot].dims))
    )
    _product_shape(step, a, b)
    if step.node.op_type == "Gemm" and step.has(2):
        step.broadcast(step.out.dims, step[2].dims)


def _packed_product(step: Step) -> None:
    _product_shape(step, step[0].dims, (step.integer("K"), step.integer("N")))


def _einsum(step: Step) -> None:
    operands, arrow, result = step.text("equation").replace(" ", "").partition("->")
    if not arrow or "." in operands:
        raise Unknown
    sizes: dict[str, Dim] = {}
    for letters, abstract in zip(operands.split(","), step.inputs, strict=True):
        step.expect_rank(len(letters) == len(abstract.dims))
        for letter, dim in zip(letters, abstract.dims, strict=True):
            (sizes[letter],) = step.broadcast([sizes.get(letter, 1)], [dim])
    step.out.shape = tuple(sizes.get(letter, UNKNOWN) for letter in result)


def _normalization(step: Step, axis: int) -> None:
    step.out.shape = step[0].shape
    if len(step[1].dims) == 1 and step[1].dims != (1,):
        step.match(step[0].dims[step.position(axis, len(step[0].dims))], step[1].dims[0], "channels")


def _skip_normalization(step: Step) -> None:
    for output in (step.out, *step.outputs[3:]):
        output.shape = step[0].shape
    step.broadcast(step[0].dims, step[1].dims, step[2].dims)


def _recurrence(step: Step) -> None:
    batch_first = step.integer("layout")
    steps, batch, features = step.ranked(0, 3)
    if batch_first:
        steps, batch = batch, steps
    step.symbols.suggest(steps, "sequence")
    step.symbols.suggest(batch, "batch")
    directions, hidden = step[1].dims[0], step.integer("hidden_size") or UNKNOWN
    state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    everything = (batch, steps, directions, hidden) if batch_first else (steps, *state)
    for output, shape in zip(step.outputs, (everything, state, state), strict=False):
        output.shape = shape
    step.match(features, step[1].dims[1 if step.node.op_type == "DynamicQuantizeLSTM" else 2], "features")
    for slot, expected in ((4, (batch,)), (5, state), (6, state)):
        for dim, size in zip(step[slot].shape or (), expected, strict=False):
            step.match(dim, size, f"elements on an axis of input {slot}")


def _short_time_transform(step: Step) -> None:
    batch, samples, *_ = step[0].dims
    step.symbols.suggest(samples, "samples")
    (hop,), (window,) = step.values(1), step.values(3) or step[2].dims
    step.fit(window, samples, "samples")
    bins = quotient(window, 2) + 1 if step.integer("onesided", 1) else window
    step.out.shape = (batch, quotient(samples - window, hop) + 1, bins, 2)


def _grid_sample(step: Step) -> None:
    step.out.shape = (*step[0].dims[:2], *step[1].dims[1:-1])
    step.match(step[1].dims[0], step[0].dims[0], "grids")


def _fused_embedding(step: Step) -> None:
    batch, length = step.ranked(0, 2)
    for output, shape in zip(step.outputs, [(batch, length, step[2].dims[1]), (batch,)], strict=False):
        output.shape = shape
    if step.node.op_type.startswith("Q") or not step.has(8):
        step.fit(length, step[3].dims[0], "positions")
    for slot in (1, 7):
        for dim, size in zip(step[slot].shape or (), (batch, length), strict=False):
            step.match(dim, size, f"elements on an axis of input {slot}")


def cached_length(step: Step, key_slot: int, past_slot: int) -> Dim:
    """The number of keys that an attention operator sees."""
    keys = step[key_slot if step.has(key_slot) else 0].dims
    length = keys[2] if len(keys) == 4 else keys[1]
    if not step.has(past_slot):
        return length
    past = step[past_slot].dims[-2]
    step.symbols.suggest(past, "past")
    return past + length


def _standard_attention(step: Step) -> None:
    step.out.shape = (*step[0].dims[:-1], UNKNOWN)
    keys = cached_length(step, 1, 4)
    if step.has(6):
        step.match(step.ranked(6, 1)[0], step[0].dims[0], "lengths")
    if step.has(3):
        step.broadcast(step[3].dims[-1:], [keys])


def _attention(step: Step) -> None:
    if not step.node.domain:
        _standard_attention(step)
        return
    quantized = step.node.op_type == "QAttention"
    sizes = step.attribute("qkv_hidden_sizes").ints
    step.out.shape = (*step[0].dims[:-1], sizes[2] if sizes else quotient(step[1].dims[1], 3))
    step.match(step[0].dims[-1], step[1].dims[0], "features")
    mask = step[5 if quantized else 3].dims
    if len(mask) in (2, 3):
        step.match(mask[-1], cached_length(step, 0, 8 if quantized else 4), "mask positions")


def _multi_head_attention(step: Step) -> None:
    step.out.shape = (*step[0].dims[:2], UNKNOWN)
    for slot in (4, 5):
        if len(step[slot].shape or ()) > 1:
            step.match(step[slot].dims[-1], cached_length(step, 1, 6), "mask positions")


def _group_query_attention(step: Step) -> None:
    step.out.shape = (*step[0].dims[:2], step[0].dims[2] if step.has(1) else UNKNOWN)
    total = cached_length(step, 1, 3)
    if step.has(7):
        step.fit(total, step[7].dims[0], "positions")
    # A cache that is shared between past and present is longer, so this is no law.
    step.match(step.counts(6, role="total")[0], total, "positions in all", Strength.PREFERRED)


def _rotary_embedding(step: Step) -> None:
    step.out.shape = step[0].shape
    positions, cosines = (step[1], step[2]) if step.node.domain else (step[3], step[1])
    step.fit(positions.top + 1, cosines.dims[0], "positions")
    if len(positions.dims) == 2:
        step.match(positions.dims[1], step[0].dims[-2], "positions")


def _loss(step: Step) -> None:
    batch, _, *rest = step[0].dims
    for dim, size in zip(step[1].dims, (batch, *rest), strict=True):
        step.match(dim, size, "labels")


def fully_connected(step: Step) -> None:
    x, weight = step[0].dims, step[1].dims
    axis, axis_w = step.integer("axis", 1), step.integer("axis_w", 1)
    outputs, inputs = product(weight[:axis_w]), product(weight[axis_w:])
    if step.node.op_type == "FCTransposed":
        outputs, inputs = inputs, outputs
    step.out.shape = (*x[:axis], outputs)
    step.match(product(x[axis:]), inputs, "features")


RULES = table(
    {
        "Conv ConvInteger FusedConv": convolution,
        "QLinearConv": partial(convolution, weight_slot=3),
        "ConvTranspose": _transposed_convolution,
        "MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool": pool,
        "QLinearAveragePool QLinearGlobalAveragePool": pool,
        "MatMul Gemm MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul FusedMatMul FusedGemm": matrix_product,
        "QLinearMatMul QGemm": partial(matrix_product, weight_slot=3),
        "MatMulNBits MatMulBnb4": _packed_product,
        "Einsum": _einsum,
        "BatchNormalization InstanceNormalization": partial(_normalization, axis=1),
        "LayerNormalization SimplifiedLayerNormalization RMSNormalization": partial(_normalization, axis=-1),
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_normalization,
        "LSTM GRU RNN DynamicQuantizeLSTM": _recurrence,
        "STFT": _short_time_transform,
        "GridSample": _grid_sample,
        "EmbedLayerNormalization QEmbedLayerNormalization": _fused_embedding,
        "Attention QAttention": _attention,
        "MultiHeadAttention": _multi_head_attention,
        "GroupQueryAttention": _group_query_attention,
        "RotaryEmbedding": _rotary_embedding,
        "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss": _loss,
    }
)
