"""Tensors past 2 GiB, and the memory formula at scale. They need 16 GiB of memory, so `make check-large` runs them."""

import numpy as np
import pytest

import restride
from tests.rpc.footprint import SCENARIOS, share_of_the_promise


@pytest.mark.parametrize("shape", [(40, 64, 512, 512), (1, 40, 4096, 4096)], ids=["in stages", "whole"])
def test_two_and_a_half_gib_go_there_and_back(server, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with server.restored(), restride.connect(server.address) as client:
        result = client.convert_layout(array, "NCHW", "NHWC")
    for image in range(shape[0]):
        for row in range(0, shape[2], 8):
            assert np.array_equal(result[image, row : row + 8], array[image, :, row : row + 8].transpose(1, 2, 0))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("scale", "budget_scale"), [(1, 1), (10, 1), (10, 10)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_memory_formula_holds_at_scale(scenario, scale, budget_scale):
    assert share_of_the_promise(SCENARIOS[scenario] * budget_scale, scenario, scale) <= 1
