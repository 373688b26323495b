"""What operators ask of their indices, labels, lengths and attention masks."""

from dataclasses import replace
from functools import partial

import numpy as np

from restride.errors import sanitize
from restride_server.fillers.domain.constraints import (
    Usage,
    ValueConstraint,
    index_into,
    length_of,
    typically,
)
from restride_server.fillers.domain.expressions import UNKNOWN
from restride_server.fillers.domain.steps import Step, Unknown, number, table
from restride_server.fillers.ranges import masks, weights
from restride_server.fillers.ranges.moves import constrain_size, pass_flat, pass_gathered
from restride_server.fillers.shapes.layers import cached_length


def constrain_index(step: Step, slot: int, table_slot: int, axis: int = 0, *, from_end: bool = False) -> None:
    indices, data = step[slot], step[table_slot]
    # Positions that are counted from a mask have a known top, for which the solver has made room.
    if not indices.fed or (indices.top is not UNKNOWN and not indices.plain):
        return
    try:
        rows = number(data.dims[axis])
    except Unknown:
        unsized = data.source.name if data.source and data.source.shape is None else ""
        step.constrain(slot, ValueConstraint(integral=True, dtype="int64", unsized=unsized, doubt=str(step)))
        return
    what = f"{rows} rows" if axis == 0 else f"{rows} positions on axis {axis}"
    step.constrain(slot, index_into(rows, f"indexes the {what} of {sanitize(data.name)}, at {step}", from_end=from_end))


def _gather(step: Step, attribute: str = "axis") -> None:
    constrain_index(step, 1, 0, step.integer(attribute), from_end=True)
    pass_gathered(step, step.integer(attribute))


def _by_element(step: Step) -> None:
    constrain_index(step, 1, 0, step.integer("axis"), from_end=True)
    pass_flat(step, 0, 2)


def _by_coordinates(step: Step) -> None:
    pass_flat(step, 0, 2)
    if step[1].fed and (step[1].top is UNKNOWN or step[1].plain):
        first = step.integer("batch_dims")
        sizes = [number(dim) for dim in step[0].dims[first : first + number(step[1].dims[-1])]]
        reason = f"coordinates in the {' x '.join(map(str, sizes))} of {sanitize(step[0].name)}, at {step}"
        step.constrain(
            1, index_into(np.array(sizes, np.float64) if len(sizes) > 1 else sizes[0], reason, from_end=True)
        )


def _one_hot(step: Step) -> None:
    constrain_size(step, 1)
    depth = number(step.counts(1)[0])
    step.constrain(0, index_into(depth, f"one of the {depth} classes of {step}").loosened())


def constrain_label(step: Step) -> None:
    classes = number(step[0].dims[1])
    step.constrain(1, replace(index_into(classes, f"one of the {classes} classes of {step}"), dtype="int32"))


def _loss(step: Step) -> None:
    step.constrain(2, typically(Usage.PARAMETER, 0.5, 1, f"the class weights of {step}"))
    constrain_label(step)


def _constrain_length(step: Step, slot: int, size: float) -> None:
    step.constrain(slot, length_of(size, f"a length that covers the {size:.0f} positions of {step}"))


def _recurrence(step: Step) -> None:
    weights.recurrence(step)
    if step[4].fed:
        _constrain_length(step, 4, number(step[0].dims[step.integer("layout")]))


def _reverse_sequence(step: Step) -> None:
    pass_flat(step)
    _constrain_length(step, 1, number(step[0].dims[step.integer("time_axis")]))


def _constrain_mask(step: Step, slot: int, key_slot: int, past_slot: int) -> None:
    """A fused operator takes a mask of ones, or one length for each example."""
    if step[slot].shape is not None and len(step[slot].dims) == 1:
        _constrain_length(step, slot, number(cached_length(step, key_slot, past_slot)))
    else:
        masks.hide_nothing(step, slot, on=step[slot].integer)


def _attention(step: Step) -> None:
    if step.node.domain:
        weights.constrain_weight(step, 1, step[1].dims[:1])
        _constrain_mask(step, 3, 0, 4)
        return
    masks.hide_nothing(step, 3, on=step[3].integer)
    if step[6].fed:
        _constrain_length(step, 6, number(cached_length(step, 1, 4)))


def _fused_embedding(step: Step) -> None:
    masks.hide_nothing(step, 7, on=True)
    for slot, table_slot in ((0, 2), (1, 4), *([] if step.node.op_type.startswith("Q") else [(8, 3)])):
        constrain_index(step, slot, table_slot)


def _group_query_attention(step: Step) -> None:
    constrain_index(step, 9, 7)
    total = number(cached_length(step, 1, 3))
    step.constrain(5, typically(Usage.LENGTH, total - 1, total - 1, f"the last of the {total} positions of {step}"))
    step.constrain(6, typically(Usage.LENGTH, total, total, f"the {total} positions of {step}"))


def _rotary_embedding(step: Step) -> None:
    positions, cosines = (1, 2) if step.node.domain else (3, 1)
    constrain_index(step, positions, cosines)


RULES = table(
    {
        "Gather": _gather,
        "GatherBlockQuantized": partial(_gather, attribute="gather_axis"),
        "GatherElements Scatter ScatterElements": _by_element,
        "GatherND ScatterND": _by_coordinates,
        "ArrayFeatureExtractor": lambda step: constrain_index(step, 1, 0, -1),
        "RoiAlign": lambda step: constrain_index(step, 2, 0),
        "OneHot": _one_hot,
        "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss": _loss,
        "LSTM GRU RNN DynamicQuantizeLSTM": _recurrence,
        "ReverseSequence": _reverse_sequence,
        "Attention": _attention,
        "QAttention": partial(_constrain_mask, slot=5, key_slot=0, past_slot=8),
        "MultiHeadAttention": partial(_constrain_mask, slot=4, key_slot=1, past_slot=6),
        "GroupQueryAttention": _group_query_attention,
        "RotaryEmbedding": _rotary_embedding,
        "EmbedLayerNormalization QEmbedLayerNormalization": _fused_embedding,
    }
)
