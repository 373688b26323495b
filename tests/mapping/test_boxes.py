"""`are_same`, against lists of the elements that boxes pair."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride.mapping.boxes import Box, are_same, run, simplified
from restride.tensors.views import contiguous_strides
from tests.mapping.oracle import pairs

TRANSPOSITION = Box((3, 4), 0, (1, 3), 0, (4, 1))


def cut(box, axis, at):
    before, after = ((*box.shape[:axis], size, *box.shape[axis + 1 :]) for size in (at, box.shape[axis] - at))
    return box._replace(shape=before), box._replace(shape=after).moved(
        at * box.source_strides[axis], at * box.strides[axis]
    )


@st.composite
def permutations(draw):
    """A transposition of 12 elements, perhaps flipped, cut into boxes of which one may be missing."""
    shape = draw(st.sampled_from([(12,), (3, 4), (4, 3), (2, 6), (2, 2, 3), (3, 2, 2)]))
    order = draw(st.permutations(range(len(shape))))
    sizes, strides = tuple(shape[axis] for axis in order), [contiguous_strides(shape, 1)[axis] for axis in order]
    offset = 0
    if draw(st.booleans()):
        offset, strides[0] = (sizes[0] - 1) * strides[0], -strides[0]
    boxes = [Box(sizes, offset, tuple(strides), 0, contiguous_strides(sizes, 1))]
    for axis in draw(st.lists(st.integers(0, len(shape) - 1), max_size=3)):
        if boxes[-1].shape[axis] > 1:
            boxes[-1:] = cut(boxes[-1], axis, draw(st.integers(1, boxes[-1].shape[axis] - 1)))
    return tuple(map(simplified, boxes[draw(st.sampled_from([0, 0, 0, 1])) :]))


@settings(max_examples=600)
@given(permutations(), permutations())
def test_boxes_are_the_same_if_they_pair_the_same_elements(first, second):
    own, other = ({pair for box in boxes for pair in pairs(box)} for boxes in (first, second))
    assert are_same(first, second) == are_same(second, first) == (own == other)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (cut(TRANSPOSITION, 0, 1), cut(TRANSPOSITION, 1, 3), True),
        (run(0, 0, 12), (Box((3, 4), 0, (4, 1), 0, (4, 1)),), True),
        ((), (), True),
        (run(0, 0, 12), (TRANSPOSITION,), False),
        (run(0, 0, 4), run(1, 0, 4), False),
        (run(0, 0, 4), run(0, 4, 4), False),
        (run(0, 0, 4), run(0, 0, 5), False),
        (run(0, 0, 1), (), False),
    ],
)
def test_only_the_pairs_count_and_not_how_they_are_cut(first, second, expected):
    assert are_same(first, second) == are_same(second, first) == expected
