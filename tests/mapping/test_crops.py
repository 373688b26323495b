"""A rank's indices, against `torch.chunk`."""

from itertools import product

import pytest

from restride.manifest.write import plan_tensors
from restride.mapping.crops import Cut, crop_of
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor
from tests.refusals import refused

torch = pytest.importorskip("torch")


def chunk(indices, index, count):
    return [*indices.chunk(count), *[indices[:0]] * count][index]


def kept(size, *cuts):
    return [index for run in crop_of((size,), cuts).runs[0] for index in run]


@pytest.mark.parametrize(("outer", "inner"), [(2, 2), (3, 2), (3, 4), (4, 1)])
def test_a_strided_cut_comes_after_the_cut_that_it_steps_over(outer, inner):
    for size, first, second in product(range(30), range(outer), range(inner)):
        indices = torch.arange(size)
        strided, plain, last = Cut(0, first, outer, inner), Cut(0, first, outer), Cut(0, second, inner)
        assert kept(size, strided, last) == chunk(chunk(indices, second, inner), first, outer).tolist()
        assert kept(size, plain, last) == chunk(chunk(indices, first, outer), second, inner).tolist()
        groups = [chunk(chunk(indices, group, inner), first, outer) for group in range(inner)]
        assert kept(size, strided) == torch.cat(groups).tolist()


@pytest.mark.parametrize("bounds", [[0], [-1, 2], [2, 5], [3, 1], [1, 1], [0, 3, 2, 4]])
def test_runs_that_leave_their_axis_or_overlap_are_refused(bounds):
    tensor = NamedTensor(name="w", tensor={"dtype": "DATA_TYPE_FLOAT32", "shape": [4]})
    with refused("INVALID_ARGUMENT", "crop"):
        plan_tensors([tensor], PackOptions(crops={"w": {"axes": [{"size": 4, "bounds": bounds}]}}))
