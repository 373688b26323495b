"""Tensors past 2 GiB, with default settings. This needs about 16 GiB of memory, so only `make test-large` runs it."""

import numpy as np
import pytest

import restride


@pytest.mark.parametrize("shape", [(40, 64, 512, 512), (1, 40, 4096, 4096)], ids=["in slabs", "whole"])
def test_two_and_a_half_gib_go_there_and_back(server, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with server.restored(), restride.connect(server.address) as client:
        result = client.convert_layout(array, "NCHW", "NHWC")
    for image in range(shape[0]):
        for row in range(0, shape[2], 8):
            assert np.array_equal(result[image, row : row + 8], array[image, :, row : row + 8].transpose(1, 2, 0))
