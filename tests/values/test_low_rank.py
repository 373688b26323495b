from types import SimpleNamespace

import numpy as np
import pytest

from restride.mapping.windows import ArrayReader
from restride.tensors import dtypes
from restride.tensors.spec import checked_spec
from restride.values.low_rank import Update, updated, values_of
from restride.values.rectangles import rectangle

_SHAPE = (801, 2100)


def _merged(rank, dtype, engine):
    """A reader, and its values in float64."""
    rng = np.random.default_rng(rank)
    weight, b, a = (rng.standard_normal(shape, np.float32) for shape in (_SHAPE, (_SHAPE[0], rank), (rank, _SHAPE[1])))
    weight = weight.astype(dtype.numpy)
    base, left, right = (values_of(ArrayReader(own), dtypes.as_dtype(own.dtype)) for own in (weight, b, a))
    reader = updated("w", checked_spec(dtype, _SHAPE), base, [Update(left, right, rank, 0.3)], engine)
    return reader, weight.astype(np.float64) + 0.3 * (b.astype(np.float64) @ a)


@pytest.mark.parametrize("rank", [1, 16, 64, 300])
def test_a_rectangle_has_the_bits_of_the_whole(embedded, rank):
    reader, expected = _merged(rank, dtype := dtypes.from_name("float32"), embedded._session.engine())
    np.testing.assert_allclose(whole := reader.read(), expected, atol=1e-4)
    for top, bottom, first, last in ((0, 1, 0, 2100), (0, 801, 3, 4), (47, 770, 250, 2050), (800, 801, 2099, 2100)):
        found = rectangle(reader, dtype, range(top, bottom), range(first, last))
        np.testing.assert_array_equal(found, whole[top:bottom, first:last])


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_the_kernel_rounds_as_numpy_does(embedded, name):
    dtype = dtypes.from_name(name)
    reader, expected = _merged(8, dtype, embedded._session.engine())
    np.testing.assert_allclose(reader.read().view(dtype.numpy).astype(np.float64), expected, rtol=2**-8, atol=1e-5)
    np.testing.assert_array_equal(reader.read(), _merged(8, dtype, SimpleNamespace(is_local=False))[0].read())
