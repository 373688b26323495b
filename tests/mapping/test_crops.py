"""A rank's indices, against `torch.chunk`."""

from itertools import product

import pytest

from restride.mapping.crops import Cut, crop_of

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
