import numpy as np
import pytest

from restride.mapping.windows import ArrayReader
from restride.tensors import dtypes
from restride.values.low_rank import Update, updated, values_of
from restride.values.rectangles import rectangle

_FLOAT32 = dtypes.from_name("float32")


@pytest.mark.parametrize("rank", [1, 16, 64, 300])
def test_a_rectangle_has_the_bits_of_the_whole(rank):
    rng = np.random.default_rng(rank)
    weight, b, a = (rng.standard_normal(shape, np.float32) for shape in ((801, 2100), (801, rank), (rank, 2100)))
    base, left, right = (values_of(ArrayReader(own), _FLOAT32, own.shape[1]) for own in (weight, b, a))
    reader = updated("w", weight.shape, 2100, _FLOAT32, base, [Update(left, right, rank, 0.3)])
    whole = reader.read()
    np.testing.assert_allclose(whole, weight + 0.3 * (b.astype(np.float64) @ a), atol=1e-4)
    for top, bottom, first, last in ((0, 1, 0, 2100), (0, 801, 3, 4), (47, 770, 250, 2050), (800, 801, 2099, 2100)):
        found = rectangle(reader, _FLOAT32, range(top, bottom), range(first, last))
        np.testing.assert_array_equal(found, whole[top:bottom, first:last])
