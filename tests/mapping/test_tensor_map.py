"""The operations of a tensor map, on random joins, splits and blocked layouts, against NumPy."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride.manifest.read import read_manifest
from restride.mapping.boxes import Box, intersect, run
from restride.mapping.invert import invert
from restride.mapping.layouts import Padding, block_padding, digits_of, moves
from restride.mapping.tensor_map import Input, Output, Part, TensorMap, restrict
from restride.mapping.validate import losses, validate
from restride.pipeline.sinks import deliver
from restride.tensors import layout
from restride.tensors.views import contiguous_strides
from tests.mapping.files import conversion_of, joining_map, manifest_of, runner, spec_of
from tests.mapping.oracle import LAYOUTS, laid_out, pairs
from tests.refusals import refused

ZERO = bytes(4)


class Tile(NamedTuple):
    """A tensor that holds a run of each axis of one logical tensor."""

    ranges: tuple[range, ...]
    layout: str

    def values(self, logical):
        return np.ascontiguousarray(laid_out(logical[np.ix_(*self.ranges)], self.layout))

    @property
    def sizes(self):
        return dict(zip("ABC", map(len, self.ranges), strict=True))

    def digits(self):
        return digits_of(layout.parse(self.layout), self.sizes)

    def padding(self):
        return block_padding(layout.parse(self.layout), self.sizes, Padding(ZERO), ZERO)


@st.composite
def tilings(draw, count):
    """A logical tensor, and several ways to cut it along one axis and lay out each part."""
    shape = draw(st.tuples(*[st.integers(1, 9)] * 3))

    def tiling():
        axis = draw(st.integers(0, 2))
        borders = sorted({0, shape[axis], *draw(st.sets(st.integers(0, shape[axis]), max_size=2))})
        return [
            Tile(
                tuple(range(*ends) if at == axis else range(shape[at]) for at in range(3)),
                draw(st.sampled_from(LAYOUTS)),
            )
            for ends in pairwise(borders)
        ]

    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape), [tiling() for _ in range(count)]


def map_between(logical, before, after):
    def shared(source, target):
        begin, end = max(source.start, target.start), min(source.stop, target.stop)
        return run(begin - source.start, begin - target.start, end - begin)

    inputs = [Input(f"in{at}", spec_of(tile.values(logical)), tile.padding()) for at, tile in enumerate(before)]
    outputs = []
    for tile in after:
        indices = [dict(zip("ABC", map(shared, each.ranges, tile.ranges), strict=True)) for each in before]
        parts = [Part(at, moves(each.digits(), tile.digits(), indices[at])) for at, each in enumerate(before)]
        parts = (*(part for part in parts if part.boxes), *tile.padding())
        outputs.append(Output(f"out{len(outputs)}", spec_of(tile.values(logical)), parts))
    return TensorMap(inputs, outputs)


def applied(tensor_map, arrays):
    validate(tensor_map)
    results = [np.full(output.spec.shape, -1, np.int32) for output in tensor_map.outputs]
    deliver(runner(), conversion_of(tensor_map, arrays), {at: [result] for at, result in enumerate(results)})
    return [result.tolist() for result in results]


def values(logical, tiles):
    return [tile.values(logical) for tile in tiles]


def lists(logical, tiles):
    return [array.tolist() for array in values(logical, tiles)]


@settings(max_examples=120)
@given(tilings(2))
def test_a_stored_map_gives_what_numpy_does_and_its_inverse_undoes_it(case):
    logical, (before, after) = case
    tensor_map = read_manifest(manifest_of(map_between(logical, before, after))).tensor_map
    assert applied(tensor_map, values(logical, before)) == lists(logical, after)
    assert applied(invert(tensor_map), values(logical, after)) == lists(logical, before)


@settings(max_examples=80)
@given(tilings(2), st.data())
def test_restrictions_add_up_to_the_whole(case, data):
    logical, (before, after) = case
    tensor_map = map_between(logical, before, after)
    for output, expected in zip(tensor_map.outputs, values(logical, after), strict=True):
        borders = sorted({0, expected.size, *data.draw(st.sets(st.integers(0, expected.size), max_size=4))})
        pieces = [restrict(output, range(*ends))._replace(name=str(ends)) for ends in pairwise(borders)]
        results = applied(tensor_map._replace(outputs=pieces), values(logical, before))
        assert np.concatenate(results, axis=None).tolist() == expected.ravel().tolist()


@st.composite
def nested_boxes(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    strides, span = [], 1
    for size in shape:
        strides.append((span + draw(st.integers(0, 3))) * draw(st.sampled_from([1, -1])))
        span += (size - 1) * abs(strides[-1])
    return Box(tuple(shape), 0, contiguous_strides(shape, 1), draw(st.integers(0, 30)), tuple(strides))


@settings(max_examples=500)
@given(nested_boxes(), nested_boxes())
def test_an_intersection_has_each_common_element_once(first, second):
    onward = {place: element for element, place in pairs(second)}
    expected = sorted((element, onward[place]) for element, place in pairs(first) if place in onward)
    assert sorted(pair for box in intersect(first, second.inverse()) for pair in pairs(box)) == expected


@pytest.mark.parametrize(
    ("box", "fault"),
    [
        (Box((3, 2), 0, (1, 3), 3, (6, 1)), "exactly once"),
        (Box((2, 2), 0, (1, 3), 4, (6, 1)), "exactly once"),
        (Box((3, 2), 1, (1, 3), 4, (6, 1)), "leaves its tensor"),
        (Box((3, 2), 0, (1, 3), 5, (6, 1)), "leaves its tensor"),
        (Box((3, 2), 0, (1, 1), 4, (6, 1)), "names an element twice"),
        (Box((3, 2), 0, (1,), 4, (6, 1)), "two strides"),
    ],
)
def test_a_map_that_does_not_write_each_element_once_is_refused(box, fault):
    inputs, [output], *_ = joining_map()
    with refused("INVALID_MANIFEST", "qk: ", fault):
        validate(TensorMap(inputs, [output._replace(parts=(output.parts[0], Part(1, (box,))))]))


def test_a_map_that_lost_something_names_it_and_cannot_be_inverted():
    (q, k), *_ = joining_map()
    half = Output("half", q.spec.reshaped((6,)).as_dtype(spec_of(np.float16(0)).dtype), (Part(0, run(0, 0, 6)),))
    tensor_map = TensorMap([q, k], [half])
    assert [loss.source for loss in losses(tensor_map)] == ["q", "q", "k"]
    with refused("NOT_REVERSIBLE", "narrower dtype (q)", "dropped (k)", "cut (q)", "reverse"):
        invert(tensor_map)
